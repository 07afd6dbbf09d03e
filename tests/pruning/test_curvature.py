import keras
import numpy as np
import pytest

from keras_iobox._pruning.curvature import mean_squared_gradients

# Each row meets one weight, so the random signs drop out of the squares.
X = np.diag([2, 6]).astype("float32")


def one_unit(activation=None):
    unit = keras.layers.Dense(1, activation, use_bias=False, kernel_initializer="ones")
    return keras.Sequential([keras.Input((2,)), unit])


def test_a_linear_model_gives_its_mean_squared_inputs_over_the_outputs_variance():
    model = one_unit()
    (found,) = mean_squared_gradients(model, model.weights, [X] * 3)
    assert found.ravel() == pytest.approx(np.array([4, 36]) / 2 / 4)
    (found,) = mean_squared_gradients(model, model.weights, [X], [np.array([[-1.0], [1]])])
    assert found.ravel() == pytest.approx(np.array([4, 36]) / 2)


@pytest.mark.parametrize("log", [False, True])
def test_probabilities_count_by_their_roots_or_logarithms(log):
    model, x = one_unit("sigmoid"), -np.diag(X)
    p = 1 / (1 + np.exp(-x))
    slopes = x * (1 - p) * (1 if log else np.sqrt(p) / 2)
    variance = np.var(np.log(p) if log else np.sqrt(p))
    (found,) = mean_squared_gradients(model, model.weights, [-X], log_probabilities=log)
    assert found.ravel() == pytest.approx(slopes**2 / 2 / variance, rel=1e-3)
