"""The variables of a model that `compress` may change."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import keras
import numpy as np

from keras_iobox._compress.rounder import vectors
from keras_iobox._data import to_numpy
from keras_iobox._graph.layers import Kernel, kernels
from keras_iobox._projections import plan
from keras_iobox._projections.constraints import can_be_tied
from keras_iobox._projections.shared_values import SharedValues
from keras_iobox._training import eligibility


def sort_kernels(model: keras.Model) -> tuple[list[Kernel], dict[str, str]]:
    """The kernels that may be compressed, and why the others may not."""
    found = kernels(model)
    bound = {id(kernel.layer_path.owner) for kernel in found if not can_be_tied(kernel.variable)}

    def objection(kernel: Kernel) -> str | None:
        is_bound = id(kernel.layer_path.owner) in bound
        return "its layer's constraint leaves no room for shared values" if is_bound else None

    return eligibility.sort_kernels(found, objection)


def usable_kernels(model: keras.Model) -> list[Kernel]:
    return sort_kernels(model)[0]


def changing_variables(model: keras.Model) -> list[keras.Variable]:
    """The usable kernels, and then the biases, scales and moving statistics."""
    return [*(kernel.variable for kernel in usable_kernels(model)), *vectors(model)]


def record_shared_values(model: keras.Model) -> None:
    """Put into the plan that the kernels were rounded, so that a later fit keeps them so."""
    for kernel in usable_kernels(model):
        others = [own for own in plan.read(kernel.variable) if not own.shares_values]
        plan.write(kernel.variable, [*others, SharedValues.of(to_numpy(kernel.variable))])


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
