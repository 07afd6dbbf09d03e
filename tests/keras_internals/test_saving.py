"""These fail when Keras changes the undocumented behaviour that the package leans on."""

from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import pytest

from keras_iobox._keras_internals import saving
from keras_iobox._keras_internals.saving import (
    known_copy,
    limited_variables,
    one_copy_each,
    remember_copy,
)


def test_a_variable_is_counted_once_and_refused_before_it_is_allocated():
    def never(shape, dtype):
        pytest.fail("It was allocated.")

    with limited_variables(100, MemoryError):
        keras.Variable("zeros", (3, 5), "float16")
        keras.Variable(np.zeros(5, "float32"))
        with keras.name_scope("outer"):
            (layer := keras.layers.Dense(2, name="dense")).build((None, 3))
        with pytest.raises(ValueError, match=r"(?i)negative"):
            keras.Variable(never, (-1000,))
        with pytest.raises(MemoryError, match=f"^{30 + 20 + 32 + 40}$"):
            keras.Variable(never, (10,))
        with pytest.raises(MemoryError):  # Keras may have swallowed the first error.
            keras.Variable(never, ())
    assert layer.kernel.path == "outer/dense/kernel"


def test_the_limit_is_for_one_thread_and_ends_with_its_block():
    with limited_variables(10, MemoryError), ThreadPoolExecutor() as pool:
        pool.submit(keras.Variable, "zeros", (100,)).result()
    keras.Variable("zeros", (100,))


def test_a_limit_that_does_not_work_says_so(monkeypatch):
    monkeypatch.setattr(saving._CountingScopes, "__iter__", list.__iter__)
    with pytest.warns(UserWarning, match="cannot be checked"), limited_variables(10, MemoryError):
        pass


def test_a_layer_is_deserialized_once_however_often_it_is_serialized():
    def copy(layer):
        return keras.layers.deserialize(keras.layers.serialize(layer))

    first, second = keras.layers.Dense(2), keras.layers.Dense(2)
    with one_copy_each([first, second]):
        assert copy(first) is copy(first) is known_copy(first) is not first
        remember_copy(second, second)
        assert copy(second) is second
