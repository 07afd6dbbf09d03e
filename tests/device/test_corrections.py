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
    assert not all(map(np.array_equal, before, aware.get_weights()))
    with in_float(aware):
        assert predict(aware, images) == pytest.approx(predict(network, images), abs=1e-3)


@pytest.mark.parametrize(
    "layer", [layers.Conv1D(8, 4), pytest.param(layers.DepthwiseConv1D(4), marks=once)]
)
def test_rounded_kernels_err_less_than_the_nearest_levels(layer):
    """The channels of the inputs go together, which feedback needs, and have a mean."""
    rng = np.random.default_rng(0)
    x = (2 + rng.normal(size=(256, 1, 1)) * 0.5 + rng.normal(size=(256, 4, 8)) / 20).astype("f4")
    model = keras.Sequential([keras.Input((4, 8)), layer])
    aware = calibrated(model, x, bits=4)
    before = predict(aware, x) - predict(model, x)
    corrections.round_kernels(aware, [Batch(x)])
    after = predict(aware, x) - predict(model, x)
    assert np.abs(after.mean(axis=0)).max() < np.abs(before.mean(axis=0)).max() / 4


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
