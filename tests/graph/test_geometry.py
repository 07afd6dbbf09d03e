import keras
import numpy as np
import pytest
from keras import layers

from keras_iobox._graph.geometry import has_input_rows, is_lookup_table, output_channels
from keras_iobox._graph.layers import kernels


class OwnTransposed(layers.Conv1DTranspose):
    pass


class Unknown(keras.Layer):
    def __init__(self, weight_name="table"):
        super().__init__()
        self.table = self.add_weight((2, 3), name=weight_name)

    def call(self, x):
        return x @ self.table


def kernels_of(layer, shape):
    x = keras.Input(shape)
    is_attention = isinstance(layer, layers.MultiHeadAttention)
    return kernels(keras.Model(x, layer(x, x) if is_attention else layer(x)))


@pytest.mark.parametrize(
    ("layer", "shape", "channel_shapes", "patterned"),
    [
        (lambda: layers.Dense(3), (2,), [(1, 3)], True),
        (lambda: layers.Conv1D(4, 3, groups=2), (5, 6), [(1, 1, 4)], True),
        (lambda: layers.Conv1DTranspose(4, 3), (5, 2), [(1, 4, 1)], False),
        (lambda: OwnTransposed(4, 3), (5, 2), [(1, 4, 1)], False),
        (lambda: layers.DepthwiseConv1D(3, depth_multiplier=2), (5, 4), [(1, 4, 2)], False),
        (
            lambda: layers.SeparableConv1D(5, 3, depth_multiplier=2),
            (5, 4),
            [(1, 4, 2), (1, 1, 5)],
            False,
        ),
        (lambda: layers.EinsumDense("ab,cbd->acd", (3, 4)), (2,), [(3, 1, 4)], False),
        (lambda: layers.MultiHeadAttention(2, 3), (5, 4), [(1, 2, 3)] * 3 + [(1, 1, 4)], False),
        (lambda: layers.GRU(2), (5, 4), [(1, 6), (1, 6)], True),
        (lambda: layers.Embedding(9, 4), (5,), [(1, 4)], False),
        (Unknown, (2,), [(1, 3)], False),
    ],
)
def test_output_channels_and_input_rows(layer, shape, channel_shapes, patterned):
    found = kernels_of(layer(), shape)
    for kernel, expected in zip(found, channel_shapes, strict=True):
        numbered = np.arange(np.prod(expected)).reshape(expected)
        assert np.array_equal(output_channels(kernel), numbered)
        assert has_input_rows(kernel) == patterned


@pytest.mark.parametrize(
    ("layer", "expected"),
    [
        (lambda: layers.Embedding(9, 4), [True]),
        (lambda: layers.ReversibleEmbedding(9, 4, tie_weights=False), [True, False]),
        (lambda: Unknown("embeddings"), [True]),
        (Unknown, [False]),
        (lambda: layers.Dense(3), [False]),
    ],
)
def test_lookup_tables(layer, expected):
    assert [is_lookup_table(kernel) for kernel in kernels_of(layer(), (2,))] == expected
