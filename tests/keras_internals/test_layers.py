"""These fail when Keras changes the undocumented behaviour that the package leans on."""

import keras
import numpy as np
import pytest
from helpers import array, mlp
from keras import layers, ops

from keras_iobox._graph.plain_rules import _ELEMENTWISE_OPS
from keras_iobox._keras_internals.layers import (
    as_function,
    attention_projections,
    cell_weights,
    child_layers,
    comes_with_keras,
    graph_calls,
    graph_inputs,
    has_mask,
    lora_settings,
    on_call,
    on_preactivation,
    op_name,
    op_setting,
    with_mask_of,
)


def test_only_a_model_that_runs_its_graph_is_a_function():
    class OwnCall(keras.Sequential):
        def call(self, inputs):
            return super().call(inputs) * 2

    calls = graph_calls(as_function(mlp()))
    assert [call[0].name for call in calls] == ["first", "second", "last"]
    assert as_function(OwnCall([keras.Input((2,)), keras.layers.Dense(2)])) is None
    assert as_function(keras.layers.Dense(2)) is None


def test_a_mask_moves_to_another_tensor():
    masked = keras.layers.Masking()(np.array([[[1.0], [0.0]]], "float32"))
    errors = with_mask_of(masked, keras.ops.convert_to_tensor([[[2.0], [100.0]]]))
    assert float(keras.losses.MeanAbsoluteError()(np.zeros((1, 2, 1)), errors)) == pytest.approx(2)


@pytest.mark.parametrize(
    "attention",
    [lambda: layers.MultiHeadAttention(2, 3), lambda: layers.GroupQueryAttention(3, 2, 2)],
)
def test_the_projections_of_attention_and_the_axes_of_their_heads(attention):
    (layer := attention()).build((None, 7, 4), (None, 7, 5), (None, 7, 6))
    shapes = {role: dense.kernel.shape for role, dense in attention_projections(layer).items()}
    assert shapes == {"query": (4, 2, 3), "value": (5, 2, 3), "key": (6, 2, 3), "output": (2, 3, 4)}


def test_a_call_is_tapped_for_a_while():
    layer, x = layers.ReLU(), np.array([[-1, 2]], "float32")
    with on_call(layer, lambda call, inputs: call(-inputs)):
        assert array(layer(x)).tolist() == [[1, 0]]
    assert array(layer(x)).tolist() == [[0, 2]]


@pytest.mark.parametrize(
    "layer",
    [
        lambda **options: layers.Dense(1, **options),
        lambda **options: layers.Conv1D(1, 1, **options),
        lambda **options: layers.Conv1DTranspose(1, 1, **options),
        lambda **options: layers.SeparableConv1D(1, 1, **options),
        lambda **options: layers.EinsumDense("abc,cd->abd", (1, 1), **options),
    ],
)
@pytest.mark.parametrize(("activation", "expected"), [(None, -3), ("relu", 0)])
def test_a_preactivation_is_tapped(layer, activation, expected):
    with on_preactivation(layer := layer(activation=activation), lambda tensor: tensor - 3):
        assert array(layer(np.zeros((1, 1, 1), "float32"))).item() == expected


@pytest.mark.parametrize(
    ("apply", "name", "settings"),
    [
        (lambda x: ops.concatenate([x, x], 1), "Concatenate", {"axis": 1}),
        (lambda x: ops.transpose(x, (0, 2, 1)), "Transpose", {"axes": (0, 2, 1)}),
        (lambda x: ops.reshape(x, (-1, 4)), "Reshape", {"newshape": (-1, 4)}),
        (lambda x: ops.expand_dims(x, 1), "ExpandDims", {"axis": 1}),
        (lambda x: ops.squeeze(x, 1), "Squeeze", {"axis": 1}),
        (lambda x: x[:, 0], "GetItem", {}),
        *(
            (getattr(ops, name.lower()), name, {"axis": None, "keepdims": False})
            for name in ("Mean", "Sum", "Max", "Min")
        ),
        (layers.ReLU(), None, {}),
    ],
)
def test_the_names_and_settings_of_ops(apply, name, settings):
    x = keras.Input((1, 4), 2)
    ((operation, *_),) = graph_calls(keras.Model(x, apply(x)))
    assert op_name(operation) == name
    assert {key: op_setting(operation, key) for key in settings} == settings


def test_each_elementwise_op_has_a_class_of_that_name():
    modules = (keras.src.ops.core, keras.src.ops.math, keras.src.ops.nn, keras.src.ops.numpy)
    assert [n for n in _ELEMENTWISE_OPS if not any(hasattr(m, n) for m in modules)] == []


def test_a_tensor_of_a_graph_knows_its_mask():
    assert not has_mask(x := keras.Input((3, 2)))
    assert has_mask(layers.Masking()(x))


def test_inputs_take_the_order_and_dtypes_of_the_graph():
    inputs = {"b": keras.Input((1,), name="b"), "a": keras.Input((1,), dtype="int32", name="a")}
    model = keras.Model(inputs, [inputs["b"] * 2, inputs["a"] * 2])
    first, second = graph_inputs(model, {"b": np.array([[1]]), "a": np.array([[2]])})
    assert (array(first).item(), array(second).dtype) == (2, np.float32)


def test_the_parts_of_layers_and_the_names_of_their_weights():
    recurrent, separable = layers.GRU(2), layers.SeparableConv1D(2, 1)
    table, norm = layers.ReversibleEmbedding(3, 2, False), layers.BatchNormalization()
    for layer in (recurrent, separable, table, norm):
        layer.build((None, 5, 4))
    assert [weight.shape for weight in cell_weights(recurrent)[:2]] == [(4, 6), (2, 6)]
    assert child_layers(recurrent) == [recurrent.cell]
    assert [weight.name for weight in recurrent.weights] == ["kernel", "recurrent_kernel", "bias"]
    assert separable.weights[0].name == "depthwise_kernel"
    assert [weight.name for weight in table.weights] == ["embeddings", "reverse_embeddings"]
    assert norm.weights[-1].name == "moving_variance"


def test_lora_settings():
    (layer := layers.Dense(4)).build((None, 4))
    assert lora_settings(layer) is None
    layer.enable_lora(2, 3)
    assert lora_settings(layer) == (2, 3)


def test_what_comes_with_keras():
    own = type("Own", (layers.Dense,), {"__module__": "keras_like"})
    assert comes_with_keras(layers.Dense)
    assert comes_with_keras(own.from_config)
    assert not comes_with_keras(own)
