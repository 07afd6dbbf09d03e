import pickle

import numpy as np
import pandas as pd
import pytest
from helpers import once
from scipy import sparse
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import check_estimator

import keras_iobox as iobox

pytestmark = once
RNG = np.random.default_rng(0)
X = RNG.normal(size=(600, 12))
SUM = X[:, 2] + X[:, 7]
Y = SUM > 0


def chosen(x, y, count=None, sample_weight=None, **options):
    selector = iobox.IOWFISelector(count, random_state=0, **options).fit(x, y, sample_weight)
    names = hasattr(selector, "feature_names_in_")
    return list(selector.get_feature_names_out() if names else selector.get_support(indices=True))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_scikit_learns_checks():
    results = check_estimator(iobox.IOWFISelector(), on_fail=None)
    assert len(results) > 40
    assert [(r["check_name"], r["exception"]) for r in results if r["status"] == "failed"] == []


@pytest.mark.parametrize(
    "y",
    [
        X[:, 2] * X[:, 7] > 0,
        np.array(["low", "Mid ", "mid", "high"])[np.digitize(SUM, [-1, 0, 1])],
        np.eye(3)[np.digitize(SUM, [-1, 1])],
        X[:, [2, 7]] > 0,
        1e6 + 1e3 * SUM,
        np.round(100 * SUM).astype(int),
        X[:, [2, 7]] ** 2,
        SUM > 2.4,
    ],
    ids=["xor", "text", "one-hot", "multi-label", "amount", "whole", "two outputs", "rare class"],
)
def test_every_kind_of_target(y):
    assert chosen(X, y) == [2, 7]


def test_sample_weights_decide_which_rows_count():
    first_half = np.arange(600) < 300
    y = np.where(first_half, X[:, 1], X[:, 4]) > 0
    assert chosen(X, y, sample_weight=first_half * 0.7 + 1e-3) == [1]
    assert chosen(X, y, sample_weight=~first_half) == [4]


def test_a_table_as_people_hold_it():
    rng = np.random.default_rng(1)
    colour, gaps = rng.integers(3, size=600), rng.random(600) < 0.3
    frame = pd.DataFrame(
        {
            "id": [f"P{row}" for row in range(600)],
            "colour": np.array(["red", " RED", "green", "Green", "blue", "blue"])[
                2 * colour + (X[:, 0] > 0)
            ],
            "flag": pd.array(X[:, 1] > 0, "boolean"),
            "date": pd.Timestamp("2020") + pd.to_timedelta(X[:, 2] * 100, "D"),
            "tiny": np.where(np.arange(600) == 5, 1e3, X[:, 3] * 1e-9),
            "typed": np.where(rng.random(600) < 0.05, "?", X[:, 4].round(2).astype(str)),
            "gappy": np.where(gaps, np.nan, X[:, 5]),
            "constant": 7,
            "empty": None,
            "kind": pd.Categorical(rng.choice(["a", "b", None], 600)),
            "noise": X[:, 6] * 1e12,
            "noise again": X[:, 6] * 1e12,
        }
    )
    y = 2 * ((colour == 1) * 1 + (X[:, 1] > 0) + gaps) + X[:, 2:5].sum(axis=1)
    with pytest.warns(UserWarning, match="'id'.*as in an id"):
        selector = iobox.IOWFISelector(random_state=0).fit(frame, y)
    wanted = ["colour", "flag", "date", "tiny", "typed", "gappy"]
    pd.testing.assert_frame_equal(selector.transform(frame), frame[wanted])
    assert set(selector.scores_.nlargest(6).index) == set(wanted)
    assert list(selector.report_["read_as"]) == [
        *("id", "category", "number", "date", "number, by rank"),
        *["number, with gaps"] * 2,
        *("constant", "constant", "category", "number", "number"),
    ]


@pytest.mark.parametrize("names", [list("abcdefghijkl"), list(range(12))])
def test_a_reordered_frame_is_refused(names):
    frame = pd.DataFrame(X, columns=names)
    selector = iobox.IOWFISelector(2).fit(frame, Y)
    with pytest.raises(ValueError, match="same order"):
        selector.transform(frame[names[::-1]])


@pytest.mark.parametrize("library", ["polars", "pyarrow"])
def test_other_libraries_tables_keep_their_names_and_types(library):
    module = pytest.importorskip(library)
    days = np.datetime64("2020-01-01") + (30 * X[:200, 0]).astype("timedelta64[D]")
    columns = {"day": days, "noise": X[:200, 1], "kind": np.where(Y[:200], "u", "v")}
    columns["flag"] = [None, *(X[1:200, 3] > 0).tolist()]
    if library == "polars":
        table = module.DataFrame(columns).cast({"kind": module.Categorical})
    else:
        table = module.table(columns | {"kind": module.array(columns["kind"]).dictionary_encode()})
    selector = iobox.IOWFISelector(keep=["flag"], random_state=0).fit(table, X[:200, 0] + Y[:200])
    assert selector.transform(table).equals(table.select(["day", "kind", "flag"]))
    assert list(selector.report_["read_as"]) == ["date", "number", "category", "number, with gaps"]
    with pytest.raises(ValueError, match="same order"):
        selector.transform(table.select(list(columns)[::-1]))
    (layer := iobox.IOWFI(1)).adapt(table.select(["flag", "noise"]), X[:200, 1])
    assert layer.selected_names == ["noise"]


def test_sparse_stays_sparse_and_agrees_with_dense():
    rng = np.random.default_rng(0)
    x = sparse.random_array((1500, 300), density=0.04, format="csr", random_state=rng)
    y = x[:, [5, 50, 200]].sum(axis=1) > 0
    fits = [iobox.IOWFISelector(random_state=0).fit(table, y) for table in (x, x.toarray())]
    found = fits[0].get_support(indices=True)
    assert np.array_equal(fits[0].scores_, fits[1].scores_)
    assert len(found) <= 4
    assert {5, 50, 200} <= set(found)
    assert (fits[0].transform(x) != x[:, found]).nnz == 0


def test_groups_and_columns_that_must_stay():
    frame = pd.DataFrame(X, columns=list("abcdefghijkl"))
    assert chosen(frame, Y, groups=[["c", "d"], ["a", "b"]], keep=["l"]) == ["c", "d", "h", "l"]
    assert chosen(X, Y, 3, groups=[[2, 3]], keep=[0]) == [0, 2, 3, 7]


def test_no_signal_selects_nothing_and_all_signal_selects_all():
    for y in (np.random.default_rng(0).permutation(Y), RNG.normal(size=600)):
        with pytest.warns(UserWarning, match="none is selected"):
            assert chosen(X, y) == []
    assert chosen(X, X.sum(axis=1)) == list(range(12))
    assert chosen(X[:, :1], X[:, 0] > 0) == [0]


def test_a_seed_repeats_whatever_the_order_and_global_state_is_untouched():
    before, order = np.random.get_state()[1].copy(), np.random.default_rng(0).permutation(600)
    fits = [
        iobox.IOWFISelector(random_state=3).fit(X[rows], Y[rows]) for rows in (order, slice(None))
    ]
    mirrored = iobox.IOWFISelector(random_state=3).fit(X[:, ::-1], Y)
    assert np.array_equal(mirrored.scores_[::-1], fits[0].scores_)
    assert np.array_equal(mirrored.ranking_[::-1], fits[0].ranking_)
    for state in (None, np.random.RandomState(0)):
        assert iobox.IOWFISelector(1, random_state=state).fit(X[:60], X[:60, 3]).support_[3]
    assert np.array_equal(fits[0].scores_, fits[1].scores_)
    assert np.array_equal(np.random.get_state()[1], before)


def test_a_fixed_count_is_filled_even_with_constant_columns():
    picks = chosen(np.column_stack([np.ones((600, 9)), SUM]), Y, 2)
    assert len(picks) == 2
    assert 9 in picks
    with pytest.warns(UserWarning, match="none is selected"):
        assert chosen(np.ones((60, 3)), Y[:60]) == []


def test_grid_search_set_output_and_pickle():
    selector = iobox.IOWFISelector(random_state=0).set_output(transform="pandas")
    grid = {"iowfiselector__n_features_to_select": [1, 2]}
    search = GridSearchCV(make_pipeline(selector, LogisticRegression()), grid, cv=2).fit(X, Y)
    best = pickle.loads(pickle.dumps(search.best_estimator_))
    assert list(best[0].transform(X).columns) == ["x2", "x7"]


@pytest.mark.parametrize(
    ("x", "y", "options", "message"),
    [
        (X[:0], Y[:0], {}, "0 sample"),
        (pd.DataFrame(), [], {}, "not empty"),
        (X, np.ones(600), {}, "one class"),
        (X, np.where(SUM > 3, np.nan, Y), {}, "missing"),
        (X, [None, *"ab" * 299, " "], {}, "missing.*2 rows"),
        (X, np.where(SUM > 3, np.inf, SUM), {}, "infinite"),
        (pd.DataFrame({"a": [np.inf, *SUM[1:]], "b": "t"}), Y, {}, "'a' holds infinite"),
        (X, Y[:9], {}, "600 rows"),
        (X, Y, {"n_features_to_select": 13}, "from 1 to 12"),
        (X, Y, {"keep": ["age"]}, "'age'"),
        (X, Y, {"groups": [1, 2]}, "list of columns"),
        (X, Y, {"lam": 2}, "lam"),
        (X, Y, {"tolerance": -0.1}, "tolerance"),
        (X, Y, {"tolerance": 0.01}, "only one of them"),
        (X, Y, {"cv": 1}, "`cv` must be an integer of at least 2"),
        (X, Y, {"cv": []}, "no split"),
        (X, Y, {"cv": [([0, 1], [600])]}, "row positions below 600"),
        (X, Y, {"cv": [([0, 1], [1, 2])]}, "row 1 for both"),
        (X, np.zeros(600, [("event", bool), ("time", float)]), {}, "survival"),
    ],
)
def test_bad_input_names_its_cause_and_keeps_the_earlier_fit(x, y, options, message):
    selector = iobox.IOWFISelector(1).fit(X[:40, :3], X[:40, 1] > 0).set_params(**options)
    with pytest.raises(ValueError, match=message):
        selector.fit(x, y)
    assert np.array_equal(selector.transform(X[:, :3]), X[:, [1]])
