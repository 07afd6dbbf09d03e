import keras
import numpy as np
import pytest
from helpers import array

from keras_iobox._keras_internals.muon import Muon


def first_step(gradient, is_chosen):
    variable = keras.Variable(np.zeros_like(gradient))
    optimizer = Muon(0.1, [variable] if is_chosen else [])
    optimizer.apply([keras.ops.convert_to_tensor(gradient)], [variable])
    return -array(variable)


@pytest.mark.parametrize("shape", [(3, 3, 4, 8), (1, 1, 8, 36)])
def test_a_convolution_steps_about_as_far_along_each_singular_vector(shape):
    rng = np.random.default_rng(0)
    noise = rng.normal(size=shape).reshape(-1, shape[-1])
    left, _, right = np.linalg.svd(noise, full_matrices=False)
    gradient = (left * np.geomspace(1, 50, 8)) @ right
    step = first_step(gradient.reshape(shape).astype("float32"), True)
    along = left.T @ step.reshape(noise.shape) @ right.T / (0.1 * 0.3 * 6)
    assert along == pytest.approx(np.eye(8), abs=0.35)


@pytest.mark.parametrize(("shape", "is_chosen"), [((), False), ((8, 8), False), ((9, 8, 1), True)])
def test_other_weights_and_thin_ones_take_adam_s_step(shape, is_chosen):
    gradient = np.asarray(np.random.default_rng(0).normal(size=shape), "float32")
    assert first_step(gradient, is_chosen) == pytest.approx(0.1 * np.sign(gradient), rel=1e-2)
