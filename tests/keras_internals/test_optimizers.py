"""These fail when Keras changes the undocumented behaviour that the package leans on."""

import keras
import numpy as np
import pytest
from helpers import fit, mlp

from keras_iobox._keras_internals.optimizers import moving_averages, squared_gradients


def test_moving_averages_are_found_behind_loss_scaling():
    model = mlp(keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(use_ema=True)))
    fit(model, epochs=1)
    pairs = moving_averages(model)
    assert len(pairs) == 6
    for variable, average in pairs:
        assert np.array_equal(variable.numpy(), average.numpy())


def test_squared_gradients_are_adams_and_sgd_has_none():
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, None, False, "ones")])

    def after_a_step(optimizer):
        model.compile(optimizer, "mse")
        model.train_on_batch(np.full((1, 1), 2.0), np.zeros((1, 1)))
        return squared_gradients(model, model.weights[0])

    assert after_a_step("adam").numpy().item() == pytest.approx(0.001 * 8**2, 1e-3)
    assert after_a_step("sgd") is None
