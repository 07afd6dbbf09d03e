"""Rounding embedding tables."""

import keras
import numpy as np
import pytest
from helpers import once
from keras import layers

import keras_iobox as iobox
from keras_iobox._compress import lookups, rounder
from keras_iobox._compress.variables import usable_kernels
from keras_iobox._methods.table_rounding import expected_counts, round_table, row_curvatures
from keras_iobox._pruning.calibration import Calibration


def calibration_on(model, ids):
    return Calibration(model, ids, False, np.random.default_rng(0))


def counted(model, ids):
    tables = list(filter(rounder._is_plain_table, usable_kernels(model)))
    return list(lookups.count_lookups(model, tables, calibration_on(model, ids)).values())


@once
def test_a_table_s_columns_make_up_for_each_other_s_rounding(monkeypatch):
    keras.utils.set_random_seed(0)
    stack = [layers.Embedding(200, 32), layers.Flatten(), layers.Dense(4)]
    model = keras.Sequential([keras.Input((1,), dtype="int32"), *stack])
    ids = np.arange(200)[:, None]
    calibration = calibration_on(model, ids)
    before, weights = model.predict(ids, verbose=0), model.get_weights()

    def error_for_a_step():
        model.set_weights(weights)
        rounder.Rounder(model, usable_kernels(model)[:1], [], calibration).round(1e-7)
        step = np.diff(np.unique(model.get_weights()[0])).min()
        return np.std(model.predict(ids, verbose=0) - before) / step

    with_feedback = error_for_a_step()
    monkeypatch.setattr(rounder, "_is_plain_table", lambda kernel: False)
    assert with_feedback < 0.7 * error_for_a_step()


class Tied(layers.Embedding):
    def call(self, inputs, reverse=False):
        return inputs @ keras.ops.transpose(self.embeddings) if reverse else super().call(inputs)

    def compute_output_spec(self, inputs, reverse=False):
        shape = (*inputs.shape[:-1], self.input_dim) if reverse else (*inputs.shape, 4)
        return keras.KerasTensor(shape)


def test_each_lookup_of_a_shared_table_counts_and_its_use_as_a_head_does_not():
    table, first, second = Tied(6, 4), *(keras.Input((1,), dtype="int32") for _ in range(2))
    hidden = layers.Dense(4)(table(first)) + table(second + 1)
    model = keras.Model([first, second], table(hidden, reverse=True))
    (counts,) = counted(model, [np.repeat([[0], [1]], [15, 5], 0), np.full((20, 1), 3)])
    assert list(counts / counts.sum()) == [15 / 40, 5 / 40, 0, 0, 20 / 40, 0]


def test_a_subclass_that_does_more_than_look_up_gets_no_counts():
    class Bag(layers.Embedding):
        def call(self, pair):
            return keras.ops.sum(super().call(pair[0]) * pair[1][..., None], axis=1)

        def compute_output_spec(self, pair):
            return keras.KerasTensor((None, 4))

    ids, amounts = keras.Input((3,), dtype="int32"), keras.Input((3,))
    model = keras.Model([ids, amounts], Bag(6, 4, autocast=False)([ids, amounts]))
    (counts,) = counted(model, [np.ones((20, 3), "int32"), np.ones((20, 3), "f")])
    assert not counts.any()


def test_tokens_are_counted_beyond_the_sample_without_running_the_rest_of_the_model():
    class Spy(layers.Identity):
        rows = 0

        def call(self, inputs):
            Spy.rows += inputs.shape[0] or 0
            return inputs

    stack = [keras.Input((1,), dtype="int32"), layers.Embedding(9000, 2), Spy()]
    (counts,) = counted(keras.Sequential(stack), np.arange(9000)[:, None])
    assert counts.min() >= 1
    assert Spy.rows < 2000


def test_an_unseen_row_that_resembles_those_in_use_is_expected_more_often():
    rng = np.random.default_rng(0)
    table = rng.normal(size=(4000, 8)).astype("f4")
    is_on_topic = table[:, 0] > 0.5
    counts = rng.poisson(is_on_topic.astype(float))
    expected, unseen = expected_counts(table, counts), counts == 0
    assert expected[unseen & is_on_topic].mean() > 3 * expected[unseen & ~is_on_topic].mean()
    assert expected[unseen].mean() == pytest.approx(0.3, rel=0.1)
    assert (expected > counts).all()


def test_a_table_s_size_and_error_fall_smoothly_with_the_multiplier():
    rng = np.random.default_rng(0)
    table, curvatures = rng.normal(size=(2000, 16)).astype("f4"), rng.lognormal(sigma=2, size=2000)

    def rounded(multiplier):
        return round_table(table, np.eye(16, dtype="f4"), curvatures, multiplier, 8)

    bits = [rounded(multiplier)[1] / table.size for multiplier in 0.02 * 1.1 ** np.arange(50)]
    assert bits[0] > 3 > 1 > bits[-1]
    assert np.abs(np.diff(bits)).max() < 0.1
    assert np.abs(rounded(1e-15)[0] - table).max() < np.abs(table).max() / 2000


def test_an_output_head_keeps_its_unseen_rows_as_fine_as_the_others():
    counts = np.array([0.3, 0.3, 0.3, 1000.0])
    as_head = row_curvatures(np.array([1, 1, 1, 5.0]), counts)
    as_table = row_curvatures(np.array([0, 0, 0, 4.0]), counts)
    assert as_head == pytest.approx([1, 1, 1, 5], abs=0.03)
    assert as_table == pytest.approx(as_head - 1)
    assert as_table.min() > 0


@once
def test_steps_by_count_give_a_closer_model_in_a_file_of_the_same_size(monkeypatch, tmp_path):
    rng, shares = np.random.default_rng(0), 1 / np.arange(1, 2001) ** 1.2
    train, validation, test = rng.choice(2000, (3, 2000, 4), p=shares / shares.sum())
    keras.utils.set_random_seed(0)
    stack = [layers.Embedding(2000, 16), layers.GlobalAveragePooling1D()]
    model = keras.Sequential([keras.Input((4,), dtype="int32"), *stack])

    def error():
        options = {"validation_data": validation, "max_bytes": 8000, "epochs": 0, "verbose": 0}
        iobox.compress(model, train, **options).save(path := tmp_path / "m.iobox")
        return np.std(iobox.load_compact(path).predict(test, verbose=0) - before)

    before = model.predict(test, verbose=0)
    by_count = error()
    monkeypatch.setattr(rounder, "count_lookups", lambda *_: {})
    assert by_count < 0.6 * error()
