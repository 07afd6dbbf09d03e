import keras
import numpy as np
import pytest
from helpers import array
from keras import layers

from keras_iobox._graph.units import Units


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (lambda: layers.Dense(4), (5, 6)),
        (lambda: layers.Conv1D(4, 3, padding="causal", dilation_rate=2), (9, 6)),
        (lambda: layers.Conv2D(4, (3, 2), strides=2, padding="same"), (19, 18, 6)),
        (lambda: layers.Conv2D(4, 3, groups=2), (5, 5, 6)),
        (lambda: layers.Conv3D(4, 2), (3, 4, 3, 6)),
        (lambda: layers.Conv2DTranspose(4, 3, strides=2, padding="same"), (3, 4, 6)),
        (lambda: layers.SeparableConv2D(4, 3, strides=2, depth_multiplier=2), (5, 5, 6)),
    ],
)
def test_patches_times_matrix_is_what_the_layer_computes(layer, shape):
    model = keras.Sequential([keras.Input(shape), layer()])
    x = keras.ops.array(np.random.default_rng(0).normal(size=(2, *shape)), "float32")
    (reader,) = Units(model).readers
    matrix = reader.matrix(array(reader.kernel))
    found = np.tensordot(reader.patches(x, 10**6, 0), matrix)
    assert found == pytest.approx(array(model(x)).reshape(-1, 4), abs=1e-5)
    assert np.array_equal(reader.kernel_from(matrix), array(reader.kernel))
