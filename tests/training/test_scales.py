"""A scale that the model undoes changes nothing about it, so the defaults must not mind one."""

import keras
import numpy as np
import pytest
from helpers import blobs, compiled, distinct, kernel, mlp, once, predict
from keras import layers

import keras_iobox as iobox
from keras_iobox._methods.channel_gains import channel_gains, weight_gains

X, Y = blobs()


@pytest.fixture(scope="module")
def weights():
    keras.utils.set_random_seed(0)
    (model := mlp()).fit(X, Y, batch_size=64, epochs=5, verbose=0)
    return model.get_weights()


def rescaled(weights, where):
    """The same function of the returned inputs, from kernels that differ a thousandfold."""
    w1, b1, w2, b2, w3, b3 = weights
    rows = np.logspace(0, 3 * (where == "rows"), 12, dtype="float32")
    units = np.logspace(0, 3 * (where == "channels"), 24, dtype="float32")
    if where == "layers":
        units *= 1000
    model = mlp()
    model.set_weights([w1 / rows[:, None] / units, b1 / units, w2 * units[:, None], b2, w3, b3])
    return model, X * rows


def damage(weights, where, stage):
    model, x = rescaled(weights, where)
    before = predict(model, x)
    model.fit(x, Y, batch_size=64, epochs=0, callbacks=[stage], verbose=0)
    return abs(predict(model, x) - before).mean(), model


@pytest.mark.parametrize("where", ["layers", "rows", "channels"])
def test_pruning_does_about_the_same_damage(weights, where):
    usual, _ = damage(weights, "nowhere", iobox.PruneWeights(0.5))
    assert damage(weights, where, iobox.PruneWeights(0.5))[0] < 1.5 * usual


@pytest.mark.parametrize("where", ["rows", "channels"])
def test_clusters_serve_the_small_channels_too(weights, where, monkeypatch):
    moved, model = damage(weights, where, iobox.ClusterAfter())
    assert distinct(kernel(model, "first")) <= 20
    monkeypatch.setattr("keras_iobox._training.gains.is_uneven", lambda weights: False)
    assert moved < min(0.03, damage(weights, where, iobox.ClusterAfter())[0] / 2)


@once
def test_only_channels_that_the_model_amplifies_get_a_gain():
    even = np.random.default_rng(0).choice([-1.0, 1.0], (4, 6))
    scales = np.array([[1], [1], [0.01], [0.001]])
    amplified = np.array([[1], [1], [100], [1]]) * np.ones((4, 6))
    gains = weight_gains(channel_gains(even * scales, amplified))
    assert gains[:3] == pytest.approx(amplified[:3])
    assert gains[3].max() < 3
    assert (weight_gains(channel_gains(even * scales, np.ones((4, 6)))) == 1).all()


@once
def test_a_depthwise_kernel_keeps_its_channels():
    stack = [layers.Reshape((4, 3)), layers.Conv1D(32, 1), layers.DepthwiseConv1D(3, name="depth")]
    stack += [layers.BatchNormalization(), layers.Conv1D(64, 1), layers.Flatten()]
    model = compiled(keras.Sequential([keras.Input((12,)), *stack, layers.Dense(3, "softmax")]))
    model.get_layer("depth").kernel.assign(kernel(model, "depth") / 10)
    model.fit(X, Y, epochs=0, callbacks=[iobox.PruneWeights(0.8)], verbose=0)
    assert kernel(model, "depth").any(axis=0).sum() >= 30


def test_an_accurate_regressor_stays_accurate():
    stack = [keras.Input((2,)), layers.Dense(48, "tanh"), layers.Dense(1)]
    model = compiled(keras.Sequential(stack), loss="mse")
    x, trained = X[:, :2], model.get_weights()
    exact = predict(model, x)
    y = exact + 0.02 * exact.std() * np.random.default_rng(0).normal(size=exact.shape)

    def error_after(fraction):
        model.set_weights(trained)
        stage = iobox.PruneHiddenUnits(x, fraction=fraction)
        model.fit(x, y, epochs=0, callbacks=[stage], verbose=0)
        assert any(layer.removed for layer in stage.result.layers.values())
        return np.mean((predict(model, x) - y) ** 2) / np.mean((exact - y) ** 2)

    assert error_after(None) < 1.15
    assert error_after(iobox.Budget(distance=0.079)) > 2
