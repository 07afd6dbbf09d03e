"""The variables of a model that `compress` may change."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import keras
import numpy as np

from keras_iobox._compress.rounder import vectors
from keras_iobox._data import to_numpy
from keras_iobox._graph.layers import Kernel, kernels
from keras_iobox._training.hold import can_be_tied
from keras_iobox._training.state import ineligible


def sort_kernels(model: keras.Model) -> tuple[list[Kernel], dict[str, str]]:
    """The kernels that may be compressed, and why the others may not."""
    found = kernels(model)
    bound = {id(kernel.place.owner) for kernel in found if not can_be_tied(kernel.variable)}
    usable, skipped = [], {}
    for kernel in found:
        if reason := ineligible(kernel):
            skipped[kernel.name] = reason
        elif id(kernel.place.owner) in bound:
            skipped[kernel.name] = "its layer's constraint leaves no room for shared values"
        else:
            usable.append(kernel)
    return usable, skipped


def usable_kernels(model: keras.Model) -> list[Kernel]:
    return sort_kernels(model)[0]


def changing_variables(model: keras.Model) -> list[keras.Variable]:
    """The usable kernels, and then the biases, scales and moving statistics."""
    return [*(kernel.variable for kernel in usable_kernels(model)), *vectors(model)]


@contextmanager
def assigned(changes: Iterable[tuple[keras.Variable, np.ndarray]]) -> Iterator[None]:
    """Each variable holds its new values until the block ends."""
    originals = []
    try:
        for variable, values in changes:
            originals.append((variable, to_numpy(variable)))
            variable.assign(values)
        yield
    finally:
        for variable, values in reversed(originals):
            variable.assign(values)
