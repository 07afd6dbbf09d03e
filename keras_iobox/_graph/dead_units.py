"""Finding the units that cannot change a model's outputs."""

import keras
import numpy as np

from keras_iobox._data import to_numpy
from keras_iobox._graph.probes import inference, record
from keras_iobox._graph.readers import Reader
from keras_iobox._graph.units import Units

_PROBE_SIZE = 96  # For axes of unknown length; large enough for a deep CNN's poolings.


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
            shift = lost @ reader.matrix(to_numpy(reader.kernel)).sum(axis=0)
            shifts[id(reader.offset)] = reader.offset_sign * shift.reshape(reader.offset.shape)
    return alive, shifts


def _absorbable_constants(units: Units) -> dict[Reader, np.ndarray]:
    """The value of each input channel that a reader can absorb; NaN for the others."""
    # The slots of a shared layer describe only its first call.
    readers = [r for r in units.readers if len(r.steps) == 1 and units.constant[r.slots].any()]
    if not readers:
        return {}
    graph = units.graph
    probe = {
        value: keras.ops.convert_to_tensor(
            np.zeros(
                [value.shape[0] or 1, *(size or _PROBE_SIZE for size in value.shape[1:])],
                str if value.dtype == "string" else np.float32,
            ),
            value.dtype,
        )
        for value in graph.inputs
    }
    with inference():
        seen = record([reader.tap for reader in readers], lambda: graph.finish(probe))
    # Padding can make a constant depend on the input's size; a zero stays zero at any size.
    fixed_size = all(None not in value.shape[1:] for value in graph.inputs)
    constants = {}
    for reader, (inputs,) in zip(readers, seen, strict=True):
        rows = reader.rows(to_numpy(inputs))
        uniform = np.isclose(rows, rows[0], rtol=1e-6, atol=0).all(axis=0)
        absorbable = uniform & ((rows[0] == 0) | (reader.absorbs_constants and fixed_size))
        constants[reader] = np.where(units.constant[reader.slots] & absorbable, rows[0], np.nan)
    return constants
