"""A small trained classifier and its data, for the tests of `compress`."""

import functools

from helpers import blobs, mlp

import keras_iobox as iobox

X, Y = blobs(640)
TRAIN, VALIDATION = (X[:512], Y[:512]), (X[512:], Y[512:])


@functools.cache
def _weights(epochs):
    (model := mlp()).fit(*TRAIN, epochs=epochs, verbose=0)
    return model.get_weights()


def trained(epochs=6, **options):
    weights = _weights(epochs)
    (model := mlp(**options)).set_weights(weights)
    return model


def compress(model, train=TRAIN, **options):
    return iobox.compress(model, train, **{"validation_data": VALIDATION, "verbose": 0, **options})
