"""Finding the units that cannot change a model's outputs."""

import functools
from typing import Any

import keras
import numpy as np

from keras_iobox._data import to_numpy, to_tensors
from keras_iobox._graph.equivalence import probe_inputs, without_noise
from keras_iobox._graph.graph import is_plain_graph
from keras_iobox._graph.probes import inference, record
from keras_iobox._graph.readers import Reader
from keras_iobox._graph.units import Units

# BatchNormalization's moving statistics only approach a constant channel's own.
_TRAINING_ERROR = 1e-3


def find_dead(units: Units) -> tuple[np.ndarray, dict[int, np.ndarray]]:
    """Which units are alive, and what to add to each bias (by id) for the constant dead ones.

    A unit is dead if nothing reads it, or if it is constant and its readers can absorb that.
    """
    constants = _absorbable_constants(units)
    alive = units.alive({reader: ~np.isnan(values) for reader, values in constants.items()})
    shifts = {}
    for reader, values in constants.items():
        lost = np.where(alive[units.of[reader.slots]], 0, np.nan_to_num(values))
        if lost.any() and reader.offset is not None:
            shift = lost @ reader.matrix().sum(axis=0)
            shifts[id(reader.offset)] = reader.offset_sign * shift.reshape(reader.offset.shape)
    return alive, shifts


def live_inputs(model: keras.Model) -> dict[int, np.ndarray]:
    """By a kernel's id, whether each row along axis -2 is alive, going by the weights alone.

    There is no entry for a kernel, or a model, that no rule describes.
    """
    if not is_plain_graph(model):
        return {}
    units = Units(model)
    alive, _ = find_dead(units)
    return {
        id(variable): alive[units.of[slots]]
        for variable, axis, slots in units.ledger.carried.values()
        if axis == variable.ndim - 2
    }


def _absorbable_constants(units: Units) -> dict[Reader, np.ndarray]:
    """The value of each input channel that a reader can absorb; NaN for the others."""
    # The slots of a shared layer describe only its first call.
    readers = [r for r in units.readers if len(r.steps) == 1 and units.constant[r.slots].any()]
    if not readers:
        return {}
    model = units.model
    if (inputs := probe_inputs(model)) is None:
        return {}

    def received(training: bool, dropped: bool) -> list[list[Any]]:
        run = functools.partial(model, to_tensors(inputs), training=training)
        with inference(), without_noise(model, dropped):
            return record([reader.tap for reader in readers], run)

    # A constant must be the same one in training, whatever dropout does to it.
    runs = [received(False, False), received(True, False), received(False, True)]
    # Padding can make a constant depend on the input's size; a zero stays zero at any size.
    fixed_size = all(None not in value.shape[1:] for value in units.graph.inputs)
    constants = {}
    for reader, *calls in zip(readers, *runs, strict=True):
        usual, training, dropped = (reader.geometry.rows(to_numpy(tensor)) for (tensor,) in calls)
        value = usual[0]
        uniform = np.isclose([usual, dropped], value, rtol=1e-6, atol=0).all(axis=(0, 1))
        uniform &= np.isclose(training, value, rtol=_TRAINING_ERROR, atol=_TRAINING_ERROR).all(
            axis=0
        )
        absorbable = uniform & ((value == 0) | (reader.absorbs_constants and fixed_size))
        constants[reader] = np.where(units.constant[reader.slots] & absorbable, value, np.nan)
    return constants
