"""These fail when Keras changes the undocumented behaviour that the package leans on."""

import pytest
from helpers import blobs, mlp

from keras_iobox._keras_internals.data import numpy_batches
from keras_iobox._keras_internals.fit import training_inputs
from keras_iobox._keras_internals.layers import compile_arguments


def test_batches_and_compile_arguments():
    batches, count = numpy_batches(*blobs(), None, 100)
    assert ([len(x) for x, _ in batches], count) == ([100, 100, 56], 3)
    assert compile_arguments(mlp())["loss"] == "sparse_categorical_crossentropy"
    with pytest.raises(RuntimeError, match="only run inside"):
        training_inputs()
