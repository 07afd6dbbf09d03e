import itertools

import numpy as np
import pytest
from helpers import array, once

from keras_iobox._methods import centroids, codebook

WEIGHTS = np.random.default_rng(0).normal(size=(200, 60)).astype("float32")


def decoded(book):
    return array(book.centroids)[array(book.assignments)]


def error(values, count):
    return np.mean((decoded(codebook.cluster(values, count)) - values.ravel()) ** 2)


def after(book, change):
    book, shared = codebook.update(book, decoded(book) + np.float32(change))
    assert np.array_equal(array(shared), decoded(book))
    return book


@once
def test_optimal_matches_exhaustive_search():
    for seed in range(20):
        values = np.sort(np.random.default_rng(seed).standard_t(2, 12))
        best = min(
            sum(part.var() * len(part) for part in np.split(values, cuts))
            for cuts in itertools.combinations(range(1, 12), 3)
        )
        assert 12 * error(values, 4) == pytest.approx(best)


@once
def test_huge_tensors_come_within_a_thousandth_of_optimal(monkeypatch):
    exact = error(WEIGHTS, 8)
    monkeypatch.setattr(centroids, "_LARGEST_TABLE", 20_000)
    assert exact <= error(WEIGHTS, 8) < exact * 1.001


@pytest.mark.parametrize("count", [255, 256, 1000])
def test_any_number_of_clusters_is_near_the_best_possible(count):
    values = np.random.default_rng(0).normal(size=40_000).astype("float32")
    shared = decoded(after(codebook.cluster(values, count), 0))
    assert 0.95 * count < len(np.unique(shared)) <= count
    # Panter and Dite's limit for a Gaussian.
    assert np.mean((shared - values) ** 2) < 2.72 / count**2


@pytest.mark.parametrize("small_kernel", [0, 100])
def test_centroids_move_by_their_mean_drift_and_weights_are_reassigned(monkeypatch, small_kernel):
    monkeypatch.setattr(codebook, "_SMALL_KERNEL", small_kernel)
    values = np.float32([0, 1, 1.2, 1.4, 3, 3.2])
    book = codebook.cluster(values, 3, pruned=values == 0)
    assert decoded(book) == pytest.approx([0, 1.2, 1.2, 1.2, 3.1, 3.1])
    change = [5, 0, 0, 1.2, 0.1, 0.3]
    assert decoded(after(book, change)) == pytest.approx([0, 1.6, 1.6, 3.3, 3.3, 3.3])
    frozen = book._replace(latent=None)
    assert decoded(after(frozen, change)) == pytest.approx([0, 1.6, 1.6, 1.6, 3.3, 3.3])


def test_a_large_kernel_is_counted_anew_after_pruning_has_changed_it(monkeypatch):
    monkeypatch.setattr(codebook, "_SMALL_KERNEL", 0)
    book = after(codebook.existing(np.float32([2, 2, 2, 2])), 0)
    for _ in range(codebook._COUNTING_INTERVAL):
        book = codebook.release_zeros(book, np.float32([0, 0, 2, 2]))
    assert decoded(after(book, [0, 0, 1, 1])) == pytest.approx([0, 0, 3, 3])


def test_weights_that_are_not_finite_leave_the_codebook_as_it_was():
    book = codebook.cluster(np.float32([0, 1, 1.2, 1.4, 3, 3.2]), 3)
    broken = np.float32([0, 1, np.nan, 9, 3, 3])
    same, weights = codebook.update(book, broken)
    assert np.array_equal(array(weights), broken, equal_nan=True)
    assert np.array_equal(decoded(same), decoded(book))
    assert np.array_equal(array(same.latent), array(book.latent))


def test_important_weights_get_the_centroids_and_steer_them():
    weights = np.float32([-0.002, -0.001, 0.001, 0.002, 1, 1.1, 1.2, 1.3])
    shared = decoded(codebook.cluster(weights, 5, importance=np.array([1e8] * 4 + [1] * 4)))
    assert shared == pytest.approx(weights, rel=0.51)
    assert len(np.unique(shared)) == 5
    book = codebook.cluster(np.ones(2, "float32"), 2, importance=np.array([1, 3]))
    assert decoded(after(book, [0, 1])) == pytest.approx([1.75, 1.75])


def test_weights_never_cross_into_another_channel():
    book = codebook.cluster(WEIGHTS, 3, channels=np.arange(60))
    for _ in range(5):
        book = after(book, WEIGHTS[::-1].ravel() * 3)
    columns = [set(column) for column in decoded(book).reshape(WEIGHTS.shape).T]
    assert max(map(len, columns)) == 3
    assert sum(map(len, columns)) == len(set.union(*columns))
