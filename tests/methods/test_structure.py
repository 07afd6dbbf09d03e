import ml_dtypes
import numpy as np
import pytest
from helpers import array, once

from keras_iobox._methods import codebook
from keras_iobox._methods.structure import structure_of

WEIGHTS = np.random.default_rng(0).normal(size=(200, 60)).astype("float32")
HALF_PRUNED = WEIGHTS * (abs(WEIGHTS) > 0.67)
NOTHING, PRUNED, CLUSTERED, BOTH = (False, False), (True, False), (False, True), (True, True)


def clustered(values, count, channels=None):
    book = codebook.cluster(values, count, pruned=values == 0, channels=channels)
    return array(book.centroids)[array(book.assignments)].reshape(values.shape)


def quantized(values, largest_level, axis=None):
    scale = abs(values).max(axis) / np.float32(largest_level)
    return np.rint(values / scale) * scale


CASES = {
    "2 clusters": (lambda: clustered(WEIGHTS, 2), CLUSTERED),
    "pruned clusters": (lambda: clustered(WEIGHTS * (WEIGHTS > 1), 64), BOTH),
    "clusters by channel": (lambda: clustered(WEIGHTS, 16, np.arange(60)), CLUSTERED),
    "a tiny kernel": (lambda: clustered(WEIGHTS[:10, :3], 20), CLUSTERED),
    "our grid": (lambda: np.rint(WEIGHTS / 0.375) * 0.375, BOTH),
    "trained": (lambda: WEIGHTS, NOTHING),
    "pruned": (lambda: WEIGHTS * (WEIGHTS > 2.5), PRUNED),
    "one masked unit": (lambda: WEIGHTS * (np.arange(200) > 0)[:, None], PRUNED),
    "stray zeros": (lambda: WEIGHTS * (abs(WEIGHTS) > 1e-3), NOTHING),
    "clipped": (lambda: WEIGHTS[:10, :10].clip(-1.2, 1.2), NOTHING),
    "bfloat16": (lambda: WEIGHTS.astype(ml_dtypes.bfloat16).astype("float32"), NOTHING),
    "float16": (lambda: WEIGHTS.astype("float16").astype("float32"), NOTHING),
    "int4": (lambda: quantized(WEIGHTS, 7), NOTHING),
    "int4 by channel": (lambda: quantized(WEIGHTS, 7, 0), NOTHING),
    "int8 by channel": (lambda: quantized(WEIGHTS, 127, 0), NOTHING),
    "pruned, then int8": (lambda: quantized(HALF_PRUNED, 127, 0), PRUNED),
    "identity": (lambda: np.eye(4, 6), NOTHING),
    "ones": (lambda: np.ones((20, 20)), NOTHING),
    "zeros": (lambda: np.zeros((4, 4)), NOTHING),
}


@once
@pytest.mark.parametrize("case", CASES)
def test_pruning_and_clusters_are_told_from_rounding_clipping_and_initializers(case):
    make, expected = CASES[case]
    values = make()
    assert structure_of(values, np.arange(values.shape[1])) == expected
