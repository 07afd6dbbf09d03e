"""These fail when Keras changes the undocumented behaviour that the package leans on."""

import keras
import numpy as np
import pytest
from helpers import blobs, fit, kernel, mlp

from keras_iobox import _keras_internals as internals


def test_a_callback_finds_its_siblings_and_the_training_inputs():
    class Curious(keras.callbacks.Callback):
        def on_train_begin(self, logs=None):
            self.found = internals.calling_list(self).callbacks, internals.training_inputs().shape

    curious, sibling = Curious(), keras.callbacks.TerminateOnNaN()
    fit(mlp(), curious, sibling, epochs=1)
    assert sibling in curious.found[0]
    assert curious.found[1] == (64, 12)


def test_a_lent_constraint_holds_for_its_steps_only():
    model, peaks = mlp(), []
    variable = model.get_layer("first").kernel
    lent = [(variable, lambda weights: keras.ops.clip(weights, -1e-3, 1e-3))]
    function = internals.new_train_function(model)

    def lend(batch, logs):
        if batch == 2:
            internals.run_next_step_with(model, function, lent)

    class Watch(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            peaks.append(abs(kernel(self.model, "first")).max() < 1.001e-3)

    fit(model, keras.callbacks.LambdaCallback(on_train_batch_begin=lend), Watch(), epochs=1)
    assert peaks == [False, False, True, False]
    assert variable.constraint is None


def test_moving_averages_are_found_behind_loss_scaling():
    model = mlp(keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(use_ema=True)))
    fit(model, epochs=1)
    pairs = internals.moving_averages(model)
    assert len(pairs) == 6
    for variable, average in pairs:
        assert np.array_equal(variable.numpy(), average.numpy())


def test_asking_whether_a_checkpoint_saves_does_not_count_as_a_batch():
    checkpoint = keras.callbacks.ModelCheckpoint("unused.keras", save_freq=3)
    assert [internals.saves_after_batch(checkpoint, n) for n in (3, 3, 1)] == [True, True, False]


def test_a_skipped_save_counts_as_one_and_a_threshold_is_told_from_a_score(tmp_path):
    checkpoint = keras.callbacks.ModelCheckpoint(tmp_path / "m.keras", "loss", save_freq=5)
    internals.skip_save(checkpoint, 5)
    assert not internals.saves_after_batch(checkpoint, 6)
    assert not internals.has_seen_an_epoch(checkpoint)
    checkpoint.on_epoch_end(0)
    assert internals.has_seen_an_epoch(checkpoint)


def test_only_a_model_that_runs_its_graph_is_a_function():
    class OwnCall(keras.Sequential):
        def call(self, inputs):
            return super().call(inputs) * 2

    calls = internals.graph_calls(internals.as_function(mlp()))
    assert [call[0].name for call in calls] == ["first", "second", "last"]
    assert internals.as_function(OwnCall([keras.Input((2,)), keras.layers.Dense(2)])) is None
    assert internals.as_function(keras.layers.Dense(2)) is None


def test_batches_and_compile_arguments():
    batches, count = internals.numpy_batches(*blobs(), None, 100)
    assert ([len(x) for x, _ in batches], count) == ([100, 100, 56], 3)
    assert internals.compile_arguments(mlp())["loss"] == "sparse_categorical_crossentropy"
    with pytest.raises(RuntimeError, match="only run inside"):
        internals.training_inputs()


def test_squared_gradients_are_adams_and_sgd_has_none():
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, None, False, "ones")])

    def after_a_step(optimizer):
        model.compile(optimizer, "mse")
        model.train_on_batch(np.full((1, 1), 2.0), np.zeros((1, 1)))
        return internals.squared_gradients(model, model.weights[0])

    assert after_a_step("adam").numpy().item() == pytest.approx(0.001 * 8**2, 1e-3)
    assert after_a_step("sgd") is None


def test_the_direction_of_a_metric():
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, "sigmoid")])
    model.compile("sgd", "mse", metrics=["accuracy", "mae", lambda y, p: y - p])
    model.evaluate(np.ones((1, 1)), np.ones((1, 1)), verbose=0)
    found = [internals.higher_is_better(model, name) for name in ("accuracy", "mae", "lambda")]
    assert found == [True, False, None]


def test_a_variable_is_announced_before_it_is_allocated():
    sizes = []
    with internals.before_each_variable(sizes.append):
        keras.Variable(lambda shape, dtype: np.zeros(shape) + sizes[0], (3, 5), "float16")
    keras.Variable("zeros", (2,))
    assert sizes == [30]


def test_a_mask_moves_to_another_tensor():
    masked = keras.layers.Masking()(np.array([[[1.0], [0.0]]], "float32"))
    errors = internals.with_mask_of(masked, keras.ops.convert_to_tensor([[[2.0], [100.0]]]))
    assert float(keras.losses.MeanAbsoluteError()(np.zeros((1, 2, 1)), errors)) == pytest.approx(2)


def test_a_layer_is_deserialized_once_however_often_it_is_serialized():
    def copy(layer):
        return keras.layers.deserialize(keras.layers.serialize(layer))

    first, second = keras.layers.Dense(2), keras.layers.Dense(2)
    with internals.one_copy_each([first, second]):
        assert copy(first) is copy(first) is internals.known_copy(first) is not first
        internals.remember_copy(second, second)
        assert copy(second) is second
