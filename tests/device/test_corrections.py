import keras
import numpy as np
import pytest
from helpers import array, distinct, once, predict
from keras import layers

import keras_iobox as iobox
from keras_iobox._data import Batch
from keras_iobox._device import corrections
from keras_iobox._device.aware import unrounded_copy
from keras_iobox._device.ranges import channel_ranges, in_float, rounders, set_ranges


def calibrated(model, x, bits=8):
    aware = unrounded_copy(model, Batch(x), bits).model
    set_ranges(channel_ranges(aware, [Batch(x)]))
    return aware


@once
def test_evening_out_leaves_the_float_outputs(network, images):
    network.weights[0].assign(array(network.weights[0]) * [30, 1, 1, 1])
    depthwise = next(own for own in network.layers if isinstance(own, layers.DepthwiseConv2D))
    depthwise.kernel.assign(array(depthwise.kernel) * [[1], [30], [1], [1]])
    aware = calibrated(network, images)
    before = aware.get_weights()
    corrections.even_out_channels(aware, [Batch(images)])
    assert not all(map(np.array_equal, before, aware.get_weights(), strict=True))
    with in_float(aware):
        assert predict(aware, images) == pytest.approx(predict(network, images), abs=1e-3)


def test_biases_make_up_for_the_rounding_of_weights_and_activations():
    """Most inputs are a background of 0.3, which lies between two levels."""
    x = np.full((64, 4, 8), 0.3, "float32")
    x[:, 0] = np.random.default_rng(0).uniform(0, 50, (64, 8))
    model = keras.Sequential([keras.Input((4, 8)), layers.Conv1D(8, 1)])
    aware, batches = calibrated(model, x, bits=4), [Batch(x[:40]), Batch(x[40:])]

    def shift():
        found, expected = (array(own(x, training=False)) for own in (aware, model))
        return np.abs((found - expected).mean(axis=(0, 1))).max()

    before = shift()
    corrections.correct_biases(aware, batches, corrections.float_means(aware, batches))
    assert shift() < before / 3  # The rest is the rounding of the outputs.


@once
def test_a_kernel_is_rounded_with_feedback_and_not_shrunk():
    """The inputs go together, which feedback needs, and one is far wider than the others."""
    rng = np.random.default_rng(0)
    x = (rng.normal(size=(256, 1)) + rng.normal(size=(256, 32)) / 20).astype("float32")
    x[:, 0] = 10 * rng.normal(size=256)
    aware = calibrated(keras.Sequential([keras.Input((32,)), layers.Dense(16)]), x, bits=4)
    kernel = aware.trainable_weights[0]
    exact = array(kernel)
    steps = np.abs(exact).max(axis=0) / 7
    corrections.round_kernels(aware, [Batch(x)])
    nearest, found = (
        x[:, 1:] @ (own - exact)[1:] for own in (np.rint(exact / steps) * steps, array(kernel))
    )
    assert found.std() < nearest.std() * 0.7
    assert np.linalg.norm(array(kernel)) > 0.95 * np.linalg.norm(exact)


@once
def test_feedback_makes_up_for_errors_along_the_inputs():
    exact = np.random.default_rng(0).uniform(-127, 127, (32, 16)).astype("float32")
    gram = np.ones((32, 32), "float32") + np.eye(32, dtype="float32") / 1000
    levels = corrections._levels_with_feedback(exact, gram)
    plain, corrected = (np.std((own - exact).sum(axis=0)) for own in (np.rint(exact), levels))
    assert corrected < plain / 2


@once
def test_a_range_leaves_out_a_rare_outlier():
    x = np.random.default_rng(0).uniform(0, 1, (1000, 500)).astype("float32")
    x[0, 0] = 10
    aware = calibrated(keras.Sequential([keras.Input((500,)), layers.Dense(1)]), x)
    outputs = array(rounders(aware)[1].range)
    corrections.clip_ranges(aware, [Batch(x)])
    assert np.ptp(array(rounders(aware)[1].range)) > 1.2 * np.ptp(outputs)
    # (10 - h)^2 / 500,000 + (h / 255)^2 / 12 is least at h = 6.09.
    assert array(rounders(aware)[0].range) == pytest.approx([0, 6])


@once
def test_shared_values_are_left_as_they_are(uneven):
    model, x = uneven("relu")
    aware = calibrated(iobox.cluster_weights(model, 4, data=x, verbose=0), x)
    corrections.calibrate(aware, [Batch(x)])
    assert [distinct(weight) for weight in aware.weights if weight.ndim == 2] == [4, 4, 4]
