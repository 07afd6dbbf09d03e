import keras
import numpy as np
import pytest
from helpers import array
from keras import layers

from keras_iobox._graph.flops import multiplications
from keras_iobox._graph.geometry import has_input_rows, is_lookup_table, output_channels
from keras_iobox._graph.layers import kernels
from keras_iobox._graph.units import Units


class OwnTransposed(layers.Conv1DTranspose):
    pass


class Unknown(keras.Layer):
    def __init__(self, weight_name="table"):
        super().__init__()
        self.table = self.add_weight((2, 3), name=weight_name)

    def call(self, x):
        return x @ self.table


def flops(model):
    uses = multiplications(model, model.input)
    return sum(2 * np.prod(weight.shape) * uses.get(id(weight), 0) for weight in model.weights)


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
    geometry, matrix = reader.geometry, reader.matrix()
    found = np.tensordot(geometry.patches(x, 10**6, 0), matrix)
    assert found == pytest.approx(array(model(x)).reshape(-1, 4), abs=1e-5)
    assert np.array_equal(geometry.kernel_from(matrix), array(reader.kernel))


@pytest.mark.parametrize("tie_weights", [True, False])
def test_the_flops_of_an_embedding_that_is_also_the_output_head(tie_weights):
    table = layers.ReversibleEmbedding(1000, 16, tie_weights)
    hidden = layers.Dense(16)(table(tokens := keras.Input((8,), dtype="int32")))
    model = keras.Model(tokens, table(hidden, reverse=True))
    assert flops(model) == 2 * 8 * (16 * 16 + 16 * 1000) == 260_096


@pytest.mark.parametrize(
    ("apply", "shape", "multiply_adds"),
    [
        (lambda x: layers.EinsumDense("...c,cde->...de", (2, 3))(x), (5, 4), 5 * 24),
        (lambda x: layers.ConvLSTM1D(2, 3)(x), (5, 6, 1), 5 * 4 * 3 * (1 + 2) * 8),
        # Queries, keys and values, and outputs; then 25 pairs, twice, in 4 heads of width 3.
        (lambda x: layers.GroupQueryAttention(3, 4, 2)(x, x), (5, 2), 5 * 2 * 36 + 2 * 25 * 12),
        (
            lambda x: layers.MultiHeadAttention(2, 3)(value=x, query=x[:, :1]),
            (5, 4),
            (1 + 5 + 5 + 1) * 24 + 2 * 5 * 6,
        ),
    ],
)
@pytest.mark.parametrize("batch_size", [None, 3])
def test_flops_by_hand(apply, shape, multiply_adds, batch_size):
    x = keras.Input(shape, batch_size)
    assert flops(keras.Model(x, apply(x))) == pytest.approx(2 * multiply_adds)
