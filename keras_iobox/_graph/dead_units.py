"""Finding the units that cannot change a model's outputs."""

import functools
from typing import Any

import keras
import numpy as np

from keras_iobox._data import to_numpy, to_tensors
from keras_iobox._graph.equivalence import without_noise
from keras_iobox._graph.patterns import rows_to_keep
from keras_iobox._graph.probes import inference, record
from keras_iobox._graph.readers import Reader
from keras_iobox._graph.running import all_time_steps_at_once
from keras_iobox._graph.units import Units
from keras_iobox._projections import plan
from keras_iobox._projections.mask import Mask

# BatchNormalization's moving statistics only approach a constant channel's own.
_TRAINING_ERROR = 1e-3
_ROUNDING_ERROR = 1e-6  # A few steps of float32.


def find_dead(units: Units) -> tuple[np.ndarray, dict[int, np.ndarray]]:
    """Which units stay, and what to add to each bias (by id) for the constant ones that go.

    A unit is dead if nothing reads it, or if it is constant and its readers can absorb that. It
    stays all the same if a recorded m:n pattern needs it.
    """
    constants = _absorbable_constants(units)
    alive = _alive_with_patterns(units, _absorbed(constants))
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
    units = Units(model)
    alive = units.alive(_absorbed(_absorbable_constants(units)))
    return {id(variable): alive[rows] for variable, rows in units.row_units()}


def _alive_with_patterns(units: Units, absorbed: dict[Reader, np.ndarray]) -> np.ndarray:
    masks = [(plan.find(variable, Mask), rows) for variable, rows in units.row_units()]
    required = np.zeros(units.count, bool)
    # A unit that stays for one kernel's pattern can upset another's, so this repeats.
    while True:
        alive = units.alive(absorbed, required)
        missing = np.zeros(units.count, bool)
        for mask, rows in masks:
            if mask is not None:
                missing[rows[rows_to_keep(mask, alive[rows]) & ~alive[rows]]] = True
        if not missing.any():
            return alive
        required |= missing


def _absorbed(constants: dict[Reader, np.ndarray]) -> dict[Reader, np.ndarray]:
    return {reader: ~np.isnan(values) for reader, values in constants.items()}


def _absorbable_constants(units: Units) -> dict[Reader, np.ndarray]:
    """The value of each input channel that a reader can absorb; NaN for the others."""
    # The slots of a shared layer describe only its first call.
    readers = [r for r in units.readers if len(r.steps) == 1 and units.constant[r.slots].any()]
    if not readers:
        return {}
    model, inputs = units.model, units.probe
    if inputs is None:
        return {}

    def received(training: bool, dropped: bool) -> list[list[Any]]:
        run = functools.partial(model, to_tensors(inputs), training=training)
        with inference(), without_noise(model, dropped), all_time_steps_at_once(model):
            return record([reader.tap for reader in readers], run)

    # A constant must be the same one in training, whatever dropout does to it.
    runs = [received(False, False), received(True, False), received(False, True)]
    # Padding can make a constant depend on the input's size; a zero stays zero at any size.
    sizes = [value.shape[1:] for value in units.graph.inputs]
    fixed_size = bool(sizes) and all(None not in size for size in sizes)
    constants = {}
    for reader, *calls in zip(readers, *runs, strict=True):
        if any(len(own) != 1 for own in calls):  # A block's code may call it again in training.
            continue
        usual, training, dropped = (reader.geometry.rows(to_numpy(tensor)) for (tensor,) in calls)
        value = usual[0]
        in_inference = np.isclose([usual, dropped], value, rtol=_ROUNDING_ERROR, atol=0)
        in_training = np.isclose(training, value, rtol=_TRAINING_ERROR, atol=_TRAINING_ERROR)
        uniform = in_inference.all(axis=(0, 1)) & in_training.all(axis=0)
        absorbable = uniform & ((value == 0) | (reader.absorbs_constants and fixed_size))
        constants[reader] = np.where(units.constant[reader.slots] & absorbable, value, np.nan)
    return constants
