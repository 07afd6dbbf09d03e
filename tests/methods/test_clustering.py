import itertools

import ml_dtypes
import numpy as np
import pytest

from keras_iobox._methods import centroids, structure
from keras_iobox._methods.clustering import Ties

WEIGHTS = np.random.default_rng(0).normal(size=(200, 60)).astype("float32")


def cluster(weights, count, per_channel=False):
    return Ties.cluster(weights, structure.pruned(weights), count, "optimal", per_channel, False)


def test_optimal_matches_exhaustive_search():
    for seed in range(20):
        values = np.sort(np.random.default_rng(seed).standard_t(2, 12))
        best = min(
            sum(part.var() * len(part) for part in np.split(values, cuts))
            for cuts in itertools.combinations(range(1, 12), 3)
        )
        assert np.sum((cluster(values, 4).weights() - values) ** 2) == pytest.approx(best)


def test_huge_tensors_come_within_a_thousandth_of_optimal(monkeypatch):
    exact = np.mean((cluster(WEIGHTS, 8).weights() - WEIGHTS) ** 2)
    monkeypatch.setattr(centroids, "_LARGEST_TABLE", 20_000)
    assert exact <= np.mean((cluster(WEIGHTS, 8).weights() - WEIGHTS) ** 2) < exact * 1.001


def test_centroids_move_by_their_groups_mean_change_and_weights_change_group():
    ties = cluster(np.array([0, 1, 1.2, 1.4, 3, 3.2]), 3)
    assert ties.weights() == pytest.approx([0, 1.2, 1.2, 1.2, 3.1, 3.1])
    ties.follow(ties.weights() + np.array([5, 0, 0, 1.2, 0.1, 0.3]), regroup=True)
    assert ties.weights() == pytest.approx([0, 1.6, 1.6, 3.3, 3.3, 3.3])


def test_important_weights_get_the_centroids_and_steer_them():
    weights = np.array([-0.002, -0.001, 0.001, 0.002, 1, 1.1, 1.2, 1.3])
    importance = np.array([1e8] * 4 + [1] * 4)
    ties = Ties.cluster(weights, None, 5, "optimal", False, True, importance)
    assert ties.weights() == pytest.approx(weights, rel=0.51)
    assert len(np.unique(ties.weights())) == 5
    ties = Ties.cluster(np.ones(2), None, 2, "optimal", False, True, np.array([1, 3]))
    ties.follow(np.array([1, 2.0]), regroup=False)
    assert ties.weights() == pytest.approx([1.75, 1.75])


def test_weights_never_cross_into_another_channel():
    ties = cluster(WEIGHTS, 3, per_channel=True)
    for _ in range(5):
        ties.follow(ties.weights() + WEIGHTS[::-1] * 3, regroup=True)
    columns = [set(column) for column in ties.weights().T]
    assert max(map(len, columns)) == 3
    assert sum(map(len, columns)) == len(set.union(*columns))


@pytest.mark.parametrize(
    ("weights", "expected"),
    [
        (cluster(WEIGHTS, 2).weights(), True),
        (cluster(WEIGHTS * (WEIGHTS > 1), 64).weights(), True),
        (cluster(WEIGHTS, 16, per_channel=True).weights(), True),
        (cluster(WEIGHTS[:10, :3], 20).weights(), True),
        (WEIGHTS, False),
        (WEIGHTS * (WEIGHTS > 2.5), False),
        (WEIGHTS[:10, :10].clip(-1.2, 1.2), False),
        (WEIGHTS.astype(ml_dtypes.bfloat16).astype("float32"), False),
        (WEIGHTS.astype("float16").astype("float32"), False),
        (np.eye(20), False),
        (np.ones((20, 20)), False),
    ],
)
def test_clusters_are_told_from_rounding_clipping_and_initializers(weights, expected):
    assert structure.is_clustered(weights) is expected


def test_an_initializers_zeros_are_not_pruning():
    assert structure.pruned(np.zeros((4, 4))) is None
    assert structure.pruned(np.eye(4, 6)) is None
    assert structure.pruned(np.array([[0, 1.0], [2, 3]])).tolist() == [[True, False], [False] * 2]


@pytest.mark.parametrize("count", [255, 256, 1000])
def test_any_number_of_clusters_is_near_the_best_possible(count):
    values = np.random.default_rng(0).normal(size=40_000).astype("float32")
    ties = Ties.cluster(values, None, count, "optimal", False, False)
    assert 0.95 * count < len(np.unique(ties.weights())) <= count
    # Panter and Dite's limit for a Gaussian.
    assert np.mean((ties.weights() - values) ** 2) < 2.72 / count**2
