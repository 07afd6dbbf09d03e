"""Removing whole residual branches."""

import architectures as zoo
import keras
import numpy as np
import pytest
from helpers import array, predict
from keras import layers

import keras_iobox as iobox

X = np.random.default_rng(0).normal(size=(128, 5, 6)).astype("float32")


def convolutions(x, name):
    hidden = layers.Conv1D(8, 3, padding="same", activation="relu")(x)
    last = layers.Conv1D(6, 1, use_bias=False, name=name)
    norm = layers.BatchNormalization(momentum=0.0)
    return layers.Add()([x, norm(last(hidden))]), norm


def attention(x, name):
    last = layers.MultiHeadAttention(2, 4, name=name)
    return x + layers.Dropout(0.1)(last(x, x)), last


@pytest.mark.parametrize("block", [convolutions, attention])
def test_a_branch_that_does_little_goes_and_leaves_its_mean(block, tmp_path):
    x, faint = block(inputs := keras.Input((5, 6)), "faint")
    model = zoo.randomize(keras.Model(inputs, block(x, "strong")[0]), np.random.default_rng(0))
    scale = faint.gamma if block is convolutions else faint.output_dense.kernel
    scale.assign(array(scale) * 1e-3)
    model(X, training=True)
    small = iobox.prune_units(model, X, fraction=iobox.Budget(0.5, of="flops"), verbose=0)
    names = [layer.name for layer in small.layers]
    assert ("faint" in names, "strong" in names) == (False, True)
    assert small.count_params() == model.count_params() // 2
    small.save(tmp_path / "m.keras")
    loaded = keras.models.load_model(tmp_path / "m.keras")
    assert predict(loaded, X) == pytest.approx(predict(model, X), abs=0.02)


def test_a_branch_that_is_another_constant_in_training_stays():
    x, norm = convolutions(inputs := keras.Input((5, 6)), "last")
    model = keras.Model(inputs, x)
    model.get_layer("last").kernel.assign(np.zeros((1, 8, 6)))
    assert iobox.remove_dead_units(model).count_params() == 0
    norm.moving_mean.assign(np.ones(6))
    assert iobox.remove_dead_units(model).get_layer("last").kernel.shape == (1, 1, 6)


def test_a_head_counts_as_its_channels_toward_a_multiple():
    inputs = keras.Input((5, 6))
    model = keras.Model(inputs, layers.MultiHeadAttention(8, 4, name="heads")(inputs, inputs))
    small = iobox.prune_units(model, X, fraction=iobox.Budget(0.7, multiple_of=8), verbose=0)
    assert small.get_layer("heads").num_heads == 2
