"""These fail when Keras changes the undocumented behaviour that the package leans on."""

import keras
import numpy as np
import pytest
from helpers import blobs, mlp
from keras.src.trainers.data_adapters import data_adapter_utils

from keras_iobox._keras_internals.data import (
    BATCHES_THAT_SET_SHAPES,
    declared_output_names,
    numpy_batches,
    reporting_each_batch,
)
from keras_iobox._keras_internals.fit import training_batch
from keras_iobox._keras_internals.layers import compile_arguments


def test_batches_and_compile_arguments():
    batches, count = numpy_batches(*blobs(), None, 100)
    assert ([len(x) for x, _ in batches], count) == ([100, 100, 56], 3)
    assert compile_arguments(mlp())["loss"] == "sparse_categorical_crossentropy"
    with pytest.raises(RuntimeError, match="only run inside"):
        training_batch()


def test_the_first_batches_set_the_shapes():
    assert data_adapter_utils.NUM_BATCHES_FOR_TENSOR_SPEC == BATCHES_THAT_SET_SHAPES


def test_each_batch_is_reported_and_outputs_have_the_names_of_their_losses():
    inputs = keras.Input((2,))
    model = keras.Model(inputs, [keras.layers.Dense(1, name=name)(inputs) for name in "ba"])
    model.compile(loss=["mse", "mae"], steps_per_execution=3)
    heard = []
    listener = keras.callbacks.LambdaCallback(
        on_test_batch_end=lambda batch, logs: heard.append(batch)
    )
    x, y = np.ones((6, 2)), [np.ones(6)] * 2
    with reporting_each_batch(model):
        logs = model.evaluate(x, y, 2, verbose=0, callbacks=[listener], return_dict=True)
    assert (heard, model.steps_per_execution) == ([0, 1, 2], 3)
    assert declared_output_names(model) == ["b", "a"]
    assert set(logs) == {"loss", "a_loss", "b_loss"}
