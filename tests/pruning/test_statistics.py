"""Which rows and channels the choice and the refit go by."""

import keras
import numpy as np
import pytest
from helpers import array, predict
from keras import layers

import keras_iobox as iobox
from keras_iobox._methods import least_squares as ls
from keras_iobox._pruning.calibration import Calibration


def test_positions_that_no_output_depends_on_cost_the_others_nothing():
    """The one position that counts varies in two directions, so two units can rebuild all eight."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(256, 4, 8)).astype("float32")
    x[:, 0] = rng.normal(size=(256, 2)) @ rng.normal(size=(2, 8))
    inputs = keras.Input((4, 8))
    model = keras.Model(inputs, layers.Dense(3)(layers.Dense(8)(inputs))[:, 0])
    small = iobox.prune_units(model, x, fraction=0.75, verbose=0)
    assert np.std(predict(small, x) - predict(model, x)) < 0.05 * predict(model, x).std()


def test_a_head_that_repeats_another_in_other_channels_is_the_one_to_go():
    x = np.random.default_rng(0).normal(size=(128, 4, 8)).astype("float32")
    inputs, heads = keras.Input((4, 8)), layers.MultiHeadAttention(3, 2)
    model = keras.Model(inputs, heads(inputs, inputs))
    for dense in (heads.query_dense, heads.key_dense, heads.value_dense):
        values = array(dense.kernel).copy()
        values[:, 1] = values[:, 0, ::-1]
        dense.kernel.assign(values)
    heads.output_dense.kernel.assign(array(heads.output_dense.kernel) * [[[1]], [[1]], [[0.4]]])
    small = iobox.prune_units(model, x, fraction=1 / 3, verbose=0)
    assert np.std(predict(small, x) - predict(model, x)) < 0.03 * predict(model, x).std()


def test_the_cost_of_units_with_several_channels_is_what_a_regression_leaves():
    rng = np.random.default_rng(0)
    channels, kernel = rng.normal(size=(50, 8)) @ rng.normal(size=(8, 8)), rng.normal(size=(8, 3))
    own = [ls.InputStatistics(np.linalg.inv(channels.T @ channels), kernel @ kernel.T, span=2)]
    order, costs = ls.greedy_order(own)
    keep = np.isin(range(4), order[2:])
    left = np.linalg.lstsq(channels[:, keep.repeat(2)], channels @ kernel, rcond=None)[1].sum()
    assert costs == pytest.approx(ls.costs_along(own, order))
    assert costs[:2].sum() == pytest.approx(left)
    assert ls.residuals(own, keep[None]) == pytest.approx([left])


@pytest.mark.parametrize("kind", [layers.LSTM, layers.GRU])
def test_twin_recurrent_units_are_merged_in_the_recurrent_kernel_too(kind):
    x = np.random.default_rng(0).normal(size=(64, 4, 3)).astype("float32")
    model = keras.Sequential([keras.Input((4, 3)), layer := kind(6), layers.Dense(2)])
    for weight in layer.weights:  # Along the last axis, each gate's units 3 to 5 repeat 0 to 2.
        gates = array(weight).reshape(*weight.shape[:-1], -1, 2, 3)
        weight.assign(2 * gates[..., [0, 0], :].reshape(weight.shape))
    small = iobox.prune_units(model, x, fraction=0.5, verbose=0)
    assert small.layers[0].units == 3
    assert np.std(predict(small, x) - predict(model, x)) < 0.05 * predict(model, x).std()


@pytest.mark.parametrize("ignores_padding", [True, False])
def test_padding_is_cut_off_only_if_the_model_ignores_it(ignores_padding):
    inputs = {key: keras.Input((None,), dtype="int32", name=key) for key in ("ids", "padding_mask")}
    mask = keras.ops.greater(inputs["padding_mask"], 0 if ignores_padding else -1)
    pooled = layers.GlobalAveragePooling1D()(layers.Embedding(9, 4)(inputs["ids"]), mask=mask)
    model, rng = keras.Model(inputs, layers.Dense(2)(pooled)), np.random.default_rng(0)
    is_real = np.arange(16) < rng.integers(1, 8, (64, 1))
    x = {"ids": rng.integers(9, size=(64, 16)), "padding_mask": is_real.astype("int32")}
    (batch,) = Calibration(model, x, False, rng, trim=True).batches
    assert batch.x["ids"].shape == (64, 8 if ignores_padding else 16)
    assert batch.x["ids"][batch.x["padding_mask"] > 0].sum() == x["ids"][is_real].sum()


def test_a_bidirectional_layer_loses_units_under_a_mask():
    rng = np.random.default_rng(0)
    tokens = rng.integers(1, 9, (64, 5)) * (np.arange(5) < rng.integers(2, 6, (64, 1)))
    stack = [layers.Embedding(9, 4, mask_zero=True), layers.Bidirectional(layers.GRU(8))]
    model = keras.Sequential([keras.Input((None,), dtype="int32"), *stack, layers.Dense(2)])
    small = iobox.prune_units(model, tokens, fraction=0.25, verbose=0)
    assert small.layers[1].forward_layer.units == 6
    error = predict(small, np.pad(tokens, ((0, 0), (0, 2)))) - predict(model, tokens)
    assert error.std() < 0.3 * predict(model, tokens).std()
