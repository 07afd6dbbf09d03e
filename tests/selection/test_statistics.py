import numpy as np
import pytest
from helpers import once
from scipy.stats import chi2
from sklearn.linear_model import LinearRegression
from sklearn.metrics import r2_score, roc_auc_score

from keras_iobox._methods.additive import ForwardSelection, Regression, basis
from keras_iobox._methods.curve import Curve, Scores
from keras_iobox._methods.folds import Folds, standard_error
from keras_iobox._methods.light_network import Target

pytestmark = once


@pytest.mark.parametrize(("kind", "metric"), [("labels", roc_auc_score), ("numbers", r2_score)])
def test_scores_match_scikit_learn_and_their_errors_the_bootstrap(kind, metric):
    rng, rows = np.random.default_rng(0), np.arange(300)
    y, weights = rng.integers(2, size=300), rng.uniform(0.5, 2, 300)
    predicted = (y / 2 + rng.random(300)).round(1)
    scores = Scores.measure(predicted[None, :, None], Target(y[:, None], kind, weights), rows, rows)
    assert scores.values[0] == pytest.approx(metric(y, predicted, sample_weight=weights))
    resampled = [
        metric(y[r], predicted[r], sample_weight=weights[r]) for r in rng.choice(300, (100, 300))
    ]
    assert scores.errors()[0] == pytest.approx(np.std(resampled), rel=0.2)


def test_rows_of_one_block_count_once():
    assert standard_error(np.array([1.0, 2, -4]), np.array([0, 0, 1])) == 5


@pytest.mark.parametrize(
    ("values", "error", "tolerance", "expected"),
    [
        ([0.5, 0.7, 0.7, 0.7, 0.7], 0, 0, 2),
        ([0.5, 0.6995, 0.7, 0.7, 0.7], 0, 0, 2),
        ([0.5, 0.698, 0.7, 0.7, 0.7], 0, 0, 3),
        ([0.5, 0.7, 0.7, 0.7, 0.7], 0.005, 0, 3),
        ([0.5, 0.6, 0.7, 0.7, 0.8], 0.01, 0, 5),
        ([0.5, 0.6, 0.7, 0.7, 0.8], 0.05, 0, 3),
        ([0.5, 0.6, 0.7, 0.7, 0.7], 0.01, 0.15, 2),
        ([0.998, 0.9985, 0.999, 0.999, 0.999], 0, 0, 3),
    ],
    ids=[
        *("no loss", "a loss below the price", "a loss above it", "an unsure loss"),
        *("a gain", "an unsure gain", "tolerance", "near perfect"),
    ],
)
def test_how_many_of_three_significant_features_are_enough(values, error, tolerance, expected):
    influence = error * np.diag([1, 1, 0, 1, 1])
    scores = Scores(np.array(values), influence, np.arange(5))
    assert Curve(np.arange(1, 6), scores, "R2").enough(3, scores.values, tolerance) == expected


def test_many_small_losses_do_not_add_up_to_a_large_one():
    sizes = np.arange(1, 31)
    scores = Scores(0.7 + 0.0004 * sizes, np.zeros((5, 30)), np.arange(5))
    assert Curve(sizes, scores, "R2").enough(30, scores.values, tolerance=0) == 12


@pytest.mark.parametrize(
    ("metric", "score", "gain", "expected"),
    [("R2", 0.3, 0.001, 1), ("R2", 0.3, 0.003, 2), ("AUC", 0.6, 0.005, 1), ("AUC", 0.9, 0.005, 2)],
)
def test_a_gain_on_training_rows_counts_half_on_the_curves_scale(metric, score, gain, expected):
    scores = Scores(np.full(2, score), np.zeros((5, 2)), np.arange(5))
    explained = np.array([0.3, 0.3 + gain])
    assert Curve(np.array([1, 2]), scores, metric).enough(2, explained, tolerance=0) == expected


@pytest.mark.parametrize(("width", "expected"), [(100, 1), (500, 2)])
def test_a_feature_is_cheaper_in_a_wide_table(width, expected):
    scores = Scores(np.array([0.7, 0.7005, 0.7005]), np.zeros((5, 3)), np.arange(5))
    curve = Curve(np.array([1, 2, width]), scores, "R2")
    assert curve.enough(2, np.append(0.7, np.full(width - 1, 0.7005)), tolerance=0) == expected


def test_a_bend_that_is_rare_in_training_stays_small_on_other_rows():
    column = np.append(np.repeat([-1.0, 1.0, 0.7], [200, 200, 3]), 0)[:, None]
    inputs, is_bend = basis(column, np.arange(403), bent=True)
    assert is_bend.any()
    assert np.abs(inputs[-1]).max() <= np.abs(inputs[:-1]).max()


def test_forward_selection_gives_the_partial_correlation():
    rng, rows = np.random.default_rng(0), np.arange(2000)
    x = rng.normal(size=(2000, 3)) @ np.triu(np.ones((3, 3)))
    y = x[:, :1] + 0.3 * x[:, 2:] + rng.normal(size=(2000, 1))
    precision = np.linalg.inv(np.cov(np.hstack([x, y]).T))
    regression = Regression(x, y, np.ones(2000), rows)
    search = ForwardSelection(regression, np.arange(3), 3, np.zeros(3, bool), 0 * y, rows)
    search.add(0)
    search.add(1)
    squared = precision[2, 3] ** 2 / (precision[2, 2] * precision[3, 3])
    unexplained = 1 - LinearRegression().fit(x[:, :2], y).score(x[:, :2], y)
    p_values, gains = search.test()
    assert search.explained() == pytest.approx(1 - unexplained, abs=0.002)
    assert gains[2] == pytest.approx(unexplained * (squared - 1 / 1998), rel=0.02)
    assert np.log(p_values[2]) == pytest.approx(chi2.logsf(1998 * squared, 1), rel=0.02)


@pytest.mark.parametrize("is_series", [False, True])
def test_decoys_keep_dependent_rows_together(is_series):
    rows = np.arange(60)
    shuffled = Folds([], rows // 6, rows, 0 * rows, is_series).shuffle(np.random.default_rng(0))
    assert sorted(shuffled) == list(rows) != list(shuffled)
    breaks = np.flatnonzero(np.diff(shuffled) != 1) + 1
    assert len(breaks) == 1 if is_series else (breaks % 6 == 0).all()
