"""These fail when Keras changes the undocumented behaviour that the package leans on."""

import keras
from helpers import fit, kernel, mlp

from keras_iobox._keras_internals.fit import (
    calling_list,
    new_train_function,
    run_next_step_with,
    training_batch,
)


def test_a_callback_finds_its_siblings_and_the_training_batch():
    class Curious(keras.callbacks.Callback):
        def on_train_begin(self, logs=None):
            self.found = calling_list(self).callbacks, training_batch()[0].shape

    curious, sibling = Curious(), keras.callbacks.TerminateOnNaN()
    fit(mlp(), curious, sibling, epochs=1)
    assert sibling in curious.found[0]
    assert curious.found[1] == (64, 12)


def test_a_lent_constraint_holds_for_its_steps_only():
    model, peaks = mlp(), []
    variable = model.get_layer("first").kernel
    lent = [(variable, lambda weights: keras.ops.clip(weights, -1e-3, 1e-3))]
    function = new_train_function(model)

    def lend(batch, logs):
        if batch == 2:
            run_next_step_with(model, function, lent)

    class Watch(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            peaks.append(abs(kernel(self.model, "first")).max() < 1.001e-3)

    fit(model, keras.callbacks.LambdaCallback(on_train_batch_begin=lend), Watch(), epochs=1)
    assert peaks == [False, False, True, False]
    assert variable.constraint is None
