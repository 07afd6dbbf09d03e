"""Networks that between them have each kind of layer that is quantized."""

import keras
import numpy as np
import pytest
from keras import layers, ops


class Residual(keras.Layer):
    """Not registered, as a block in a user's script is not."""

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.convolution = layers.Conv2D(4, 3, padding="same", use_bias=False)
        self.normalization = layers.BatchNormalization()

    def build(self, shape):
        self.convolution.build(shape)
        self.normalization.build(shape)

    def call(self, x, training=False):
        return ops.relu(x + self.normalization(self.convolution(x), training=training)) / 2


@pytest.fixture
def images():
    return np.random.default_rng(0).normal(size=(64, 6, 6, 3)).astype("float32")


@pytest.fixture
def network():
    stem = [keras.Input((6, 6, 3)), layers.Conv2D(4, 3, padding="same", activation="hard_silu")]
    x = skip = keras.Sequential(stem)(inputs := keras.Input((6, 6, 3)))
    x = Residual()(layers.DepthwiseConv2D(2, 2, activation="silu")(x))
    x = x * layers.Dense(4, "sigmoid")(layers.GlobalAveragePooling2D(keepdims=True)(x))
    x = layers.Conv2DTranspose(3, 2, 2, activation="relu")(x)
    x = layers.BatchNormalization()(layers.Concatenate()([x, skip]))
    x = layers.SeparableConv2D(4, 2)(layers.AveragePooling2D(2)(x))
    model = keras.Model(inputs, layers.Dense(3, name="head")(layers.Flatten()(x)))
    rng = np.random.default_rng(0)
    for weight in model.weights:
        if weight.ndim == 1:
            weight.assign(rng.uniform(0.2, 1, weight.shape))
    return model


@pytest.fixture
def uneven():
    """Makes a model whose first hidden unit is 1,000 times as wide as the rest, and its inputs."""

    def make(activation):
        stack = [layers.Dense(6, name="plain"), layers.Dense(8, activation, name="wide")]
        model = keras.Sequential([keras.Input((4,)), *stack, layers.Dense(3)])
        weights = model.get_weights()
        weights[2][:, 0] *= 1e3
        weights[4][0] /= 1e3
        model.set_weights(weights)
        return model, np.random.default_rng(0).normal(size=(256, 4)).astype("float32")

    return make
