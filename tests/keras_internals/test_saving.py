"""These fail when Keras changes the undocumented behaviour that the package leans on."""

import keras
import numpy as np

from keras_iobox._keras_internals.saving import (
    before_each_variable,
    known_copy,
    one_copy_each,
    remember_copy,
)


def test_a_variable_is_announced_before_it_is_allocated():
    sizes = []
    with before_each_variable(sizes.append):
        keras.Variable(lambda shape, dtype: np.zeros(shape) + sizes[0], (3, 5), "float16")
    keras.Variable("zeros", (2,))
    assert sizes == [30]


def test_a_layer_is_deserialized_once_however_often_it_is_serialized():
    def copy(layer):
        return keras.layers.deserialize(keras.layers.serialize(layer))

    first, second = keras.layers.Dense(2), keras.layers.Dense(2)
    with one_copy_each([first, second]):
        assert copy(first) is copy(first) is known_copy(first) is not first
        remember_copy(second, second)
        assert copy(second) is second
