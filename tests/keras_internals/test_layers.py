"""These fail when Keras changes the undocumented behaviour that the package leans on."""

import keras
import numpy as np
import pytest
from helpers import mlp
from keras import layers

from keras_iobox._keras_internals.layers import (
    as_function,
    attention_projections,
    graph_calls,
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
