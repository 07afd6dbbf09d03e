"""The selector keeps what matters, shows why, and is not fooled."""

import numpy as np
import pandas as pd
import pytest
import sklearn
from helpers import once
from sklearn.linear_model import Ridge
from sklearn.model_selection import GroupKFold, KFold, StratifiedKFold, TimeSeriesSplit
from sklearn.pipeline import make_pipeline

import keras_iobox as iobox
from keras_iobox._selection import select

pytestmark = once
RNG = np.random.default_rng(0)
X = RNG.normal(size=(1000, 8))
NOISE = RNG.normal(size=1000)
SUBJECTS = np.arange(1000) // 20


def fitted(x, y, *, sample_weight=None, groups=None, cv=2, **options):
    selector = iobox.IOWFISelector(cv=cv, random_state=0, **options)
    return selector.fit(x, y, sample_weight, groups=groups)


def chosen(x, y, **options):
    return list(fitted(x, y, **options).get_support(indices=True))


def test_the_curve_the_ranking_and_the_report():
    frame = pd.DataFrame(X, columns=list("abcdefgh"))
    y = 3 * X[:, 5] + 2 * X[:, 1] + X[:, 3] + NOISE
    selector = fitted(frame, y, cv=None)
    assert selector.curve_["score"][:4].tolist() == pytest.approx(
        [9 / 15, 13 / 15, 14 / 15, 14 / 15], abs=0.03
    )
    # The standard error of an R2 is 2 R (1 - R2) / sqrt(n).
    assert selector.curve_["std_error"][1] == pytest.approx(2 * 0.6**0.5 * 0.4 / 1000**0.5, rel=0.2)
    assert list(selector.ranking_[[1, 3, 5]]) == [1, 1, 1]
    assert sorted(selector.ranking_) == [1, 1, 1, 2, 3, 4, 5, 6]
    best = selector.report_.sort_values("rank")[:3]
    assert list(best.index) == ["f", "b", "d"]
    assert list(best["fold_share"]) == [1, 1, 1]
    assert list(best["probability"]) == pytest.approx([(4 + 1 + 2 * 3 / 8) / 7] * 3)
    assert list(selector.posterior_.probabilities) == list(selector.report_["probability"])
    assert selector.task_ == selector.report_.attrs["task"] == "regression"
    assert [chosen(frame, y, tolerance=loss) for loss in (0.1, 0.4)] == [[1, 5], [5]]


def test_the_curve_is_not_flattered_by_the_choice_among_many():
    with pytest.warns(UserWarning, match="may be arbitrary"):
        selector = fitted(X.reshape(40, 200), NOISE[:40] > 0, n_features_to_select=10, cv=None)
    assert selector.curve_["score"].max() < 0.7


@pytest.mark.parametrize("count", [None, 4])
def test_a_dominant_column_hides_no_other(count):
    y = 30 * X[:, 0] + X[:, 1:4].sum(axis=1) + 0.5 * NOISE
    assert chosen(X, y, n_features_to_select=count) == [0, 1, 2, 3]


def test_many_moderate_effects_all_stay():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(1500, 24))
    picks = chosen(x, 0.35 * x[:, :12].sum(axis=1) + rng.logistic(size=1500) > 0, cv=None)
    assert picks[:12] == list(range(12))
    assert len(picks) <= 14


def test_a_column_that_only_repeats_another_goes():
    x = np.column_stack([X[:, :4], 2 * X[:, 0]])
    assert set(chosen(x, X[:, 0] + X[:, 1] + 0.5 * NOISE)) & {0, 1, 4} in ({0, 1}, {1, 4})


def test_columns_that_must_stay_may_repeat_each_other():
    x = np.column_stack([X[:, :2], X[:, 0], np.ones(1000)])
    assert chosen(x, X[:, 0] + NOISE, keep=[0, 2, 3]) == [0, 2, 3]


def test_the_curve_sees_a_weak_product_beside_strong_effects():
    y = 4 * X[:, 0] + 4 * X[:, 1] + X[:, 2] + X[:, 0] * X[:, 1] + 0.5 * NOISE
    assert fitted(X, y).curve_["score"][3] == pytest.approx(34 / 34.25, abs=0.002)


def test_the_curve_sees_sharp_steps():
    y = 2 * X[:, 0] + 3 * (np.abs(X[:, 1] - 0.3) < 0.2) + 0.3 * NOISE
    assert fitted(X, y).curve_["score"][2] > 0.94


def test_a_curved_effect_is_found_in_a_wide_table():
    x = np.random.default_rng(0).normal(size=(400, 500))
    report = fitted(x, 4 * x[:, 0] + 0.4 * x[:, 1] ** 2 + 0.5 * NOISE[:400]).report_
    assert list(report["rank"][:2]) == [1, 2]
    assert 2 <= report["selected"].sum() <= 4


def test_weights_and_copies_are_the_same_and_make_no_signal():
    x, y, weights = X[:150], NOISE[:150] > 0, RNG.integers(1, 6, 150)
    with pytest.warns(UserWarning, match="none is selected"):
        fits = [
            fitted(x, y, sample_weight=weights),
            fitted(x, y, sample_weight=weights / 4),
            fitted(x.repeat(weights, axis=0), y.repeat(weights)),
        ]
    for selector in fits:
        assert not selector.support_.any()
        pd.testing.assert_frame_equal(selector.curve_, fits[0].curve_)


def test_rows_that_are_equal_by_chance_are_not_copies():
    flags = X[:, :3] > 0
    assert chosen(flags, flags[:, 1]) == [1]
    tally, counts = np.unique(
        np.column_stack([flags, X[:, 1] + NOISE > 0]), axis=0, return_counts=True
    )
    assert chosen(tally[:, :3], tally[:, 3], sample_weight=counts) == [1]


def by_subject():
    x = X[SUBJECTS] + 0.3 * X
    return x, NOISE[SUBJECTS] > 0


@pytest.mark.parametrize(
    "options",
    [
        {"cv": None, "groups": SUBJECTS.astype(str)},
        {"cv": GroupKFold(3), "groups": SUBJECTS},
        {"cv": list(GroupKFold(3).split(X, groups=SUBJECTS))},
    ],
)
def test_subjects_stay_together(options):
    with pytest.warns(UserWarning, match="none is selected"):
        assert chosen(*by_subject(), **options) == []


def test_subjects_arrive_by_metadata_routing():
    assert len(chosen(*by_subject())) > 4
    pipeline = make_pipeline(iobox.IOWFISelector(1, cv=GroupKFold(2), random_state=0), Ridge())
    with sklearn.config_context(enable_metadata_routing=True), pytest.warns(match="arbitrary"):
        pipeline.fit(*by_subject(), groups=SUBJECTS)


def test_random_walks_are_noise_but_a_real_effect_in_time_is_not():
    walks, cv = X.cumsum(axis=0), TimeSeriesSplit(3)
    with pytest.warns(UserWarning, match="none is selected"):
        assert chosen(walks, NOISE.cumsum(), cv=cv) == []
    assert chosen(walks, walks[:, 2] + NOISE, cv=cv) == [2]


@pytest.mark.parametrize(
    "options", [{"cv": KFold(2)}, {"cv": StratifiedKFold(2)}, {"groups": np.arange(300) % 3}]
)
def test_few_long_folds_still_show_a_signal(options):
    assert chosen(X[:300], X[:300, 4] + 0.5 * NOISE[:300] > 0, **options) == [4]


@pytest.mark.parametrize(
    ("y", "task"),
    [
        (RNG.poisson(np.exp(1 + 0.3 * X[:, :2].sum(axis=1))), "regression"),
        (np.array([2, 0, 3, 1])[2 * (X[:, 0] > 0) + (X[:, 1] > 0)], "classification"),
        (pd.Categorical(np.digitize(X[:, :2].sum(axis=1), [-1, 1])), "classification"),
        (pd.cut(X[:, :2].sum(axis=1), 5, labels=list("edcba")), "regression"),
        (np.where(np.arange(1000) == 5, 1e6, X[:, :2].sum(axis=1)), "regression on ranks"),
        (np.where(NOISE > 1, -999, X[:, :2].sum(axis=1)), "regression on ranks"),
    ],
    ids=["counts", "class numbers", "categories", "grades", "wild value", "code"],
)
def test_how_a_target_is_read(y, task):
    selector = fitted(X[:, :4], y)
    assert (selector.task_, list(selector.get_support(indices=True))) == (task, [0, 1])


def test_a_count_stays_ordered_if_one_column_only_moves_its_middle():
    counts = np.random.default_rng(1).poisson(np.exp(1.2 + 0.4 * X[:, :2].sum(axis=1)))
    x = np.column_stack([X[:, :3], NOISE + 0.7 * (counts == 3)])
    assert fitted(x, counts).task_ == "regression"


def test_many_rare_classes_do_not_make_noise_significant():
    y = np.where(np.arange(1000) < 40, np.arange(1000) // 2 + 2, X[:, 0] + 0.5 * NOISE > 0)
    assert chosen(X, y, task="classification", cv=None) == [0]


def test_codes_for_gaps_and_heavy_tails_hide_no_column():
    x = X.copy()
    x[X[:, 7] > 0.5, 0], x[:, 1] = -999, np.exp(4 * X[:, 1])
    assert chosen(x[:, :6], X[:, :3].sum(axis=1) + NOISE) == [0, 1, 2]


@pytest.mark.filterwarnings("ignore:Most rows")
def test_categories_with_many_levels_count_and_ids_do_not():
    levels = np.random.default_rng(0).integers(150, size=(3, 1000))
    frame = pd.DataFrame(
        {
            "shop": pd.Categorical(levels[0]),
            "zip": [f"{level:05d}" for level in levels[1]],
            "unrelated": pd.Categorical(levels[2]),
            "id": [f"P{row}" for row in range(1000)],
        }
    )
    report = fitted(frame, X[levels[0], 0] + X[levels[1], 1] + NOISE, cv=None).report_
    assert list(report["selected"]) == [True, True, False, False]
    assert report["read_as"]["zip"] == "number, and as a category"


@pytest.mark.parametrize("count", [None, 3])
def test_a_difference_of_near_equal_columns(count):
    x = np.column_stack([X[:, :5], X[:, 4] + 0.005 * X[:, 5]])
    assert chosen(x, X[:, 0] + X[:, 5] + 0.3 * NOISE, n_features_to_select=count) == [0, 4, 5]


def test_a_sample_of_a_long_table_keeps_its_rare_class(monkeypatch):
    monkeypatch.setattr(select, "_MOST_ROWS", 200)
    assert chosen(X, X[:, 6] > 1.8) == [6]
