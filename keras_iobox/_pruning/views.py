"""Measuring, at each layer that reads a group, what its units hold and how much they matter."""

import functools
from collections import defaultdict
from typing import Any

import numpy as np

from keras_iobox._data import to_numpy, to_tensors
from keras_iobox._graph.probes import gradients, inference, record
from keras_iobox._graph.units import Group, Units
from keras_iobox._methods.least_squares import View, make_view
from keras_iobox._pruning.calibration import Calibration, random_projection

_GRADIENT_BATCHES = 8
_ROWS_A_BATCH = 8192


class _Moments:
    """Running moments of some columns. Each copy of the units counts as further rows."""

    def __init__(self, positions: np.ndarray) -> None:
        self._positions = positions
        self._gram = np.zeros((positions.shape[1],) * 2)
        self._sums = np.zeros(positions.shape)
        self._rows = 0
        self.total_rows = 0

    def add(self, rows: np.ndarray, rng: np.random.Generator) -> None:
        self.total_rows += len(rows) * len(self._positions)
        most = max(_ROWS_A_BATCH // len(self._positions), 256)
        if len(rows) > most:
            rows = rows[rng.choice(len(rows), most, replace=False)]
        copies = rows.take(self._positions, axis=1).astype(np.float64)
        table = copies.reshape(-1, copies.shape[-1])
        self._gram += table.T @ table
        self._sums += copies.sum(axis=0)
        self._rows += len(rows)

    def mean_product(self, centred: bool) -> np.ndarray:
        gram = self._gram - self._sums.T @ self._sums / self._rows if centred else self._gram
        return gram / (self._rows * len(self._positions))


def measure_views(
    units: Units,
    groups: list[Group],
    calibration: Calibration,
    refit: bool,
    rng: np.random.Generator,
) -> list[list[View]]:
    """For each group, a view from each of its readers. No labels are used."""
    activations, slopes, by_reader = {}, {}, defaultdict(list)
    for group in groups:
        for reader in group.readers:
            positions = units.positions(reader.slots, group.units)
            activations[group, reader] = _Moments(positions)
            slopes[group, reader] = _Moments(positions)
            by_reader[reader].append(group)

    def add(moments: dict[Any, _Moments], tensors: list[list[Any]]) -> None:
        for (reader, read), calls in zip(by_reader.items(), tensors, strict=True):
            for tensor in calls:
                rows = reader.geometry.rows(to_numpy(tensor))
                for group in read:
                    moments[group, reader].add(rows, rng)

    taps = [reader.tap for reader in by_reader]
    reference = calibration.reference
    examples = 0
    for index, batch in enumerate(calibration.batches):
        run = functools.partial(units.graph.finish, units.graph.feed(to_tensors(batch.x)))
        with inference():
            seen = record(taps, run)
        add(activations, seen)
        if index < _GRADIENT_BATCHES:
            add(
                slopes,
                gradients(taps, seen, functools.partial(random_projection, run, reference, rng)),
            )
            examples += batch.size

    def view(group: Group, reader: Any) -> View:
        rebuilt = refit and reader.kernel.trainable
        moment = activations[group, reader].mean_product(rebuilt and reader.offset is not None)
        slope = slopes[group, reader]
        return make_view(moment, slope.mean_product(False) * slope.total_rows / examples, rebuilt)

    return [[view(group, reader) for reader in group.readers] for group in groups]
