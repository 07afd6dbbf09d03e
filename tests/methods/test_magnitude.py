import numpy as np
import pytest
from helpers import array, once

from keras_iobox._methods import magnitude
from keras_iobox._methods.magnitude import Scoring

WEIGHTS = np.random.default_rng(0).normal(size=(120, 50)).astype("float32")


def histogram(kernel, stride=1):
    return array(magnitude.histogram(kernel, Scoring(), pattern=None, stride=stride))


def counts(kernels, share):
    return magnitude.counts_to_prune(np.array(list(map(histogram, kernels))), share, True).tolist()


@once
def test_one_threshold_by_hand():
    big, small = np.float32([[5, -1], [-4, 3]]), np.float32([[0.1, -0.2], [0.3, 2]])
    assert counts([big, small], 0.5) == [1, 3]
    assert counts([big, small / 100], 0.5) == [1, 3]  # A kernel's scale does not count.
    # A large kernel that lies wholly under the threshold still keeps a tenth of the density.
    assert counts([np.ones(100, "float32"), np.ones(400, "float32")], 0.8) == [8, 392]
    assert magnitude.lowest(abs(big), 2).tolist() == [[0, 1], [0, 1]]
    assert magnitude.lowest(np.ones((10, 10)), 30).sum(axis=1).tolist() == [3] * 10
    assert [magnitude.ramp(done) for done in (0, 0.5, 1)] == [0, 0.875, 1]


@pytest.mark.parametrize("weights", [WEIGHTS, np.sign(WEIGHTS)], ids=["trained", "clustered"])
def test_the_device_prunes_about_the_lowest(weights):
    pruned = array(magnitude.prune_about(weights, Scoring(), None, histogram(weights, 7), 1800))
    assert (pruned == 0).mean() == pytest.approx(0.3, abs=0.02)
    assert abs(weights[pruned == 0]).max() <= 1.01 * abs(pruned[pruned != 0]).min()


def test_a_pattern_holds_with_and_without_the_dead_inputs():
    is_live = np.random.default_rng(1).random(120) < 0.5
    is_live[np.flatnonzero(is_live)[52:]] = False
    weights = WEIGHTS * is_live[:, None]
    kept = np.isinf(array(magnitude.scores(weights, Scoring.of([], is_live), pattern=(2, 4))))
    assert kept.reshape(30, 4, 50).sum(axis=1).max() == 2
    assert kept[is_live].reshape(13, 4, 50).sum(axis=1).max() == 2
    assert kept[is_live].mean() > 0.46
