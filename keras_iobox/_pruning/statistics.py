"""Measuring, at each layer that reads a group, what its units hold and how much they matter."""

import functools
from collections import defaultdict
from typing import Any

import numpy as np

from keras_iobox._data import to_numpy, to_tensors
from keras_iobox._graph.probes import gradients, inference, record
from keras_iobox._graph.readers import Reader
from keras_iobox._graph.units import Group, Units
from keras_iobox._methods.least_squares import InputStatistics, Moments, input_statistics
from keras_iobox._pruning.calibration import Calibration
from keras_iobox._pruning.curvature import random_projection

# A gradient costs several forward passes, and only weighs the units: it needs fewer rows.
_GRADIENT_BATCHES = 8
# Neighbouring positions of an image add little, so a batch gives at most this many, or if the
# units are repeated (as after Flatten) that many in all but at least `_FEWEST_ROWS` of each copy.
_ROWS_A_BATCH, _FEWEST_ROWS = 8192, 256


class _UnitMoments(Moments):
    """The moments of one group's channels, which stand at `positions` (copies, units)."""

    def __init__(self, positions: np.ndarray) -> None:
        super().__init__()
        self._positions = positions
        self.offered_rows = 0

    def add_sample(self, rows: np.ndarray, rng: np.random.Generator) -> None:
        self.offered_rows += len(rows) * len(self._positions)
        most = max(_ROWS_A_BATCH // len(self._positions), _FEWEST_ROWS)
        if len(rows) > most:
            rows = rows[rng.choice(len(rows), most, replace=False)]
        self.add(rows.take(self._positions, axis=1).astype(np.float64))


def measure_statistics(
    units: Units,
    groups: list[Group],
    calibration: Calibration,
    refit: bool,
    rng: np.random.Generator,
) -> list[list[InputStatistics]]:
    """For each group, the statistics at each of its readers. No labels are used."""
    activations, output_gradients, by_reader = {}, {}, defaultdict(list)
    for group in groups:
        for reader in group.readers:
            positions = units.positions(reader.slots, group.units)
            activations[group, reader] = _UnitMoments(positions)
            output_gradients[group, reader] = _UnitMoments(positions)
            by_reader[reader].append(group)

    def add(moments: dict[Any, _UnitMoments], tensors: list[list[Any]]) -> None:
        for (reader, read), calls in zip(by_reader.items(), tensors, strict=True):
            for tensor in calls:
                rows = reader.geometry.rows(to_numpy(tensor))
                for group in read:
                    moments[group, reader].add_sample(rows, rng)

    taps = [reader.tap for reader in by_reader]
    reference = calibration.reference
    examples = 0
    for index, batch in enumerate(calibration.batches):
        run = functools.partial(units.model, to_tensors(batch.x))
        with inference():
            seen = record(taps, run)
        add(activations, seen)
        if index < _GRADIENT_BATCHES:
            objective = functools.partial(random_projection, run, reference, rng)
            add(output_gradients, gradients(taps, seen, objective))
            examples += batch.size

    def statistics(group: Group, reader: Reader) -> InputStatistics:
        rebuilt = refit and reader.kernel.trainable
        centred = rebuilt and reader.offset is not None
        gradient = output_gradients[group, reader]
        # Summed over an example's positions, and averaged over the examples.
        sensitivity = gradient.mean_product() * gradient.offered_rows / examples
        moment = activations[group, reader].mean_product(centred)
        return input_statistics(moment, sensitivity, rebuilt)

    return [[statistics(group, reader) for reader in group.readers] for group in groups]
