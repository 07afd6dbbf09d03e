"""Rounding kernels by their inputs and by the gradients at their outputs."""

import keras
import numpy as np
import pytest
from helpers import once, predict
from keras import layers

import keras_iobox as iobox
from keras_iobox._compress import grams
from keras_iobox._compress.rounder import Rounder
from keras_iobox._compress.variables import usable_kernels
from keras_iobox._files import tensors
from keras_iobox._files.bitstream import Writer
from keras_iobox._methods import matrix_rounding
from keras_iobox._methods.matrix_rounding import Columns, column_groups, round_matrix
from keras_iobox._pruning.calibration import Calibration


def uneven_gram(size, rng):
    """Correlated, with scales far apart and a mean diagonal of 1."""
    rows = rng.normal(size=(2000, 8)) @ rng.normal(size=(8, size)) + rng.normal(size=(2000, size))
    rows *= rng.lognormal(sigma=0.6, size=size)
    return (rows.T @ rows / np.mean(np.sum(rows**2, axis=0))).astype("f4")


def columns_for(gram):
    return Columns([gram[own, own] for own in column_groups(len(gram))], samples=10**6)


@once
@pytest.mark.parametrize("widest_group", [1024, 70])
def test_columns_make_up_for_each_other_and_zeros_stay(widest_group, monkeypatch):
    monkeypatch.setattr(matrix_rounding, "_WIDEST_GROUP", widest_group)
    rng = np.random.default_rng(0)
    weights = (rng.normal(size=(150, 200)) * (rng.random((150, 200)) > 0.01)).astype("f4")
    of_inputs, of_gradients = uneven_gram(150, rng), uneven_gram(200, rng)

    def error_at_equal_bits(gram):
        rounded, bits = round_matrix(weights, of_inputs, columns_for(gram), 1e-2)
        assert not rounded[weights == 0].any()
        error = rounded - weights
        return np.trace(error.T @ of_inputs @ error @ of_gradients) * 4 ** (bits / weights.size)

    whole = error_at_equal_bits(of_gradients)
    steps_alone = error_at_equal_bits(np.diag(np.diagonal(of_gradients)))
    assert whole < 0.6 * steps_alone
    assert steps_alone < 0.9 * error_at_equal_bits(np.eye(200, dtype="f4"))


@once
@pytest.mark.parametrize("outlier", [1, 300])
def test_a_file_takes_the_bits_that_rounding_counted(outlier):
    """With an outlier, the finest steps would need more levels than a file's grid has."""
    rng = np.random.default_rng(0)
    weights = rng.normal(size=(300, 400)).astype("f4")
    weights[0, 0] = outlier
    columns = columns_for(uneven_gram(400, rng))
    rounded, bits = round_matrix(weights, uneven_gram(300, rng), columns, 1e-2)
    tensors.write(writer := Writer(adaptive=False), rounded)
    assert bits < 8 * len(writer.words()) < 1.05 * bits


def test_gradients_are_taken_before_the_activation_and_every_example_counts_alike():
    first, head = layers.Dense(3, "relu", use_bias=False), layers.Dense(1, use_bias=False)
    model = keras.Sequential([keras.Input((3,)), first, head])
    model.set_weights([np.eye(3), np.array([[3.0], [4.0], [100.0]])])
    x = np.tile(np.float32([[1, 1, -1], [-1, -1, 1], [-1, -1, -1]]), (8, 1))
    calibration = Calibration(model, x, False, np.random.default_rng(0))
    matrix = grams.as_matrix(usable_kernels(model)[0])
    grams.watch(model, [outlet := grams.matrix_outlet(matrix)], calibration)
    expected = np.array([[0.36, 0.48, 0], [0.48, 0.64, 0], [0, 0, 1]]) / 2
    assert outlet.samples == 16
    np.testing.assert_allclose(outlet.moments[0].mean_product(), expected, atol=1e-6)


@once
def test_many_steps_give_a_closer_model_in_a_file_of_the_same_size(monkeypatch, tmp_path):
    rng = np.random.default_rng(0)
    x = (rng.normal(size=(1500, 4, 64)) * rng.lognormal(size=64)).astype("f4")
    stack = [layers.Conv1D(128, 3), layers.GlobalAveragePooling1D(), layers.Dense(4)]
    model = keras.Sequential([keras.Input((4, 64)), *stack])
    monkeypatch.setattr("keras_iobox._compress.huge_rounding_search._HUGE_MODEL", 0)

    def error():
        options = {"validation_data": x[1000:1200], "max_bytes": 12_000, "epochs": 0, "verbose": 0}
        iobox.compress(model, x[:1000], **options).save(path := tmp_path / "m.iobox")
        return np.std(predict(iobox.load_compact(path), x[1200:]) - predict(model, x[1200:]))

    with_many = error()
    monkeypatch.setattr(grams, "_FEWEST_WEIGHTS", 10**9)
    assert with_many < 0.7 * error()


@once
def test_errors_are_made_up_for_on_new_rows_too_when_the_sample_is_small(monkeypatch):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(1100, 200)).astype("f4")
    model = keras.Sequential([keras.Input((200,)), layers.Dense(90, use_bias=False)])
    calibration = Calibration(model, x[:100], False, rng)
    (weights,) = model.get_weights()

    def error_at_equal_bits():
        model.set_weights([weights])
        bits = Rounder(model, usable_kernels(model), [], calibration, many_steps=True).round(1e-8)
        change = x[100:] @ (model.get_weights()[0] - weights)
        return np.mean(change**2) * 4 ** (bits / weights.size)

    damped = error_at_equal_bits()
    monkeypatch.setattr(grams, "_DAMPING_A_COLUMN", 0)
    assert damped < 0.5 * error_at_equal_bits()


@pytest.mark.parametrize("policy", ["float32", "mixed_float16"])
def test_every_kind_of_matrix_gets_steps_of_its_own(policy, monkeypatch):
    monkeypatch.setattr(grams, "_FEWEST_WEIGHTS", 0)
    keras.config.set_dtype_policy(policy)
    tokens, shared = keras.Input((6,), dtype="int32"), layers.Dense(8, "gelu")
    x = layers.Conv1D(8, 3)(layers.Embedding(20, 8)(tokens))
    x = shared(shared(x + layers.MultiHeadAttention(2, 4)(x, x)))
    unreached = keras.ops.stop_gradient(layers.Dense(8)(x))
    model = keras.Model(tokens, layers.Dense(3, "softmax")(layers.Flatten()(x + unreached)))
    ids = np.random.default_rng(0).integers(20, size=(64, 6), dtype="i4")
    calibration = Calibration(model, ids, False, np.random.default_rng(0))
    before, weights = predict(model, ids), model.get_weights()
    rounder = Rounder(model, usable_kernels(model), [], calibration, many_steps=True)
    rounder.round(1e-9)
    assert len(rounder._columns) == 7
    assert not np.array_equal(model.get_weights()[1], weights[1])
    np.testing.assert_allclose(predict(model, ids), before, atol=1e-3)
