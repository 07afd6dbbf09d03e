"""Measuring, at each layer that reads a group, what its units hold and how much they matter."""

import functools
import math
from typing import Any

import keras
import numpy as np

from keras_iobox._data import Batch, rebatch, to_numpy, to_tensors
from keras_iobox._graph.probes import inference, record, values_and_gradients
from keras_iobox._graph.readers import Reader
from keras_iobox._graph.running import dense_on_rows
from keras_iobox._graph.units import Group, Units
from keras_iobox._methods.least_squares import InputStatistics, input_statistics, symmetric
from keras_iobox._pruning.calibration import Calibration
from keras_iobox._pruning.curvature import random_projection

# A gradient costs several forward passes, and only weighs the units: it needs fewer rows.
_GRADIENT_BATCHES = 2
_GRADIENT_NUMBERS = 2**23  # In the inputs of all readers. A gradient holds 400 MB for these.
_REFERENCE_BATCHES = 2  # Enough for the scale of each output.
# Neighbouring positions of an image add little, so a batch gives at most this many, or if the
# units are repeated (as after Flatten) that many in all but at least `_FEWEST_ROWS` of each copy.
_ROWS_A_BATCH, _FEWEST_ROWS = 8192, 256
_ROWS_AN_UPDATE = 256  # With fewer, moving a Gram matrix through the cache takes most of the time.
# A unit's channels, such as a head's, are each measured on their own if there are at most this
# many in all, and this many rows for each. Otherwise they count as further rows of one channel.
_MOST_CHANNELS, _ROWS_A_CHANNEL = 2048, 8

# How much each row of a reader's input counts, by the reader and the number of the batch.
type RowWeights = dict[tuple[Reader, int], np.ndarray]


class _Moments:
    """The weighted mean and Gram matrix of the channels at `positions`, (copies, columns).

    Copies count as further rows, each with its own mean. The sums are of differences from the first
    rows' mean, so that float32 does for them.
    """

    def __init__(self, positions: np.ndarray) -> None:
        self._positions = positions
        self._origin: Any = None
        self._packed_gram = np.zeros(math.comb(positions.shape[1] + 1, 2), np.float32)
        self._waiting: list[np.ndarray] = []
        self._sums: Any = 0
        self._weight = 0.0
        self.offered_rows = 0

    def add(
        self, rows: np.ndarray, weights: np.ndarray | None, share: float, rng: np.random.Generator
    ) -> None:
        """`share` is the part of a batch that the rows come from."""
        copies, columns = self._positions.shape
        self.offered_rows += len(rows) * copies
        weights = np.ones(len(rows), np.float32) if weights is None else weights
        chosen, most = (
            np.flatnonzero(weights),
            max(int(_ROWS_A_BATCH * share) // copies, _FEWEST_ROWS),
        )
        if len(chosen) > most:
            chosen = rng.choice(chosen, most, replace=False)
        table, roots = rows[chosen], np.sqrt(weights[chosen])
        if not np.array_equal(self._positions.ravel(), np.arange(rows.shape[1])):
            table = table.take(self._positions, axis=1)
        table = table.reshape(-1, copies, columns)
        if self._origin is None:
            self._origin = table.mean(axis=0)
        table -= self._origin
        table *= roots[:, None, None]
        self._sums += np.tensordot(roots, table, 1).astype(float)
        self._weight += float(roots @ roots)
        self._waiting.append(table.reshape(-1, columns))
        if sum(map(len, self._waiting)) >= _ROWS_AN_UPDATE:
            self._update_gram()

    def _update_gram(self) -> None:
        from scipy.linalg.lapack import ssfrk

        first, *others = self._waiting
        table, self._waiting = (np.concatenate(self._waiting) if others else first).T, []
        self._packed_gram = ssfrk(*table.shape, 1, table, 1, self._packed_gram, overwrite_c=True)

    def mean_product(self, centred: bool = False) -> np.ndarray:
        """E[x x'], or with `centred` the covariance, with shape (columns, columns)."""
        from scipy.linalg.blas import dgemm
        from scipy.linalg.lapack import stfttr

        if self._waiting:
            self._update_gram()
        shift = self._sums / self._weight
        upper = stfttr(shift.shape[1], self._packed_gram / self._weight)[0]
        product = dgemm(-1, shift.T, shift, 1, symmetric(upper).T, overwrite_c=True)
        if not centred:
            mean = self._origin + shift
            product = dgemm(1, mean.T, mean, 1, product, overwrite_c=True)
        product /= len(shift)
        return product.T


class Measurements:
    """What passes the readers of `groups` on the calibration data. No labels are used."""

    def __init__(
        self, units: Units, groups: list[Group], calibration: Calibration, rng: np.random.Generator
    ) -> None:
        self._units, self._rng = units, rng
        self._groups: dict[Reader, list[Group]] = {}
        for group in groups:
            for reader in group.readers:
                self._groups.setdefault(reader, []).append(group)
        self._moments: dict[tuple[Group, Reader], tuple[_Moments, _Moments, int]] = {}
        self._examples = 0
        self._rows = sum(batch.size for batch in calibration.batches)
        self.row_weights: RowWeights = {}

        self._taps = [reader.tap for reader in self._groups]
        self._batch_size = max(batch.size for batch in calibration.batches)
        reference = calibration.outputs(calibration.batches[:_REFERENCE_BATCHES])
        self._numbers_a_row: dict[Any, int] = {}
        for index, batch in enumerate(calibration.batches):
            self._weighs_units = index < _GRADIENT_BATCHES
            with_slopes = self._weighs_units or bool(self.row_weights)
            parts = [batch]
            if with_slopes and not calibration.limits.exact:
                parts = self._parts(batch)
            found = [self._measure(part, reference if with_slopes else None) for part in parts]
            for reader in self._groups:
                if all(reader in weights for weights in found):
                    self.row_weights[reader, index] = np.concatenate([own[reader] for own in found])

    def _inputs_of_readers(self, batch: Batch) -> list[list[Any]]:
        with inference():
            return record(self._taps, functools.partial(self._units.model, to_tensors(batch.x)))

    def _parts(self, batch: Batch) -> list[Batch]:
        """Equal ones, small enough for a gradient, which holds the activations of all layers."""
        if batch.row_shapes not in self._numbers_a_row:
            seen = keras.tree.flatten(self._inputs_of_readers(batch.take(slice(1))))
            self._numbers_a_row[batch.row_shapes] = sum(math.prod(own.shape) for own in seen)
        count = 1 + batch.size * self._numbers_a_row[batch.row_shapes] // _GRADIENT_NUMBERS
        return rebatch([batch], math.ceil(batch.size / count))

    def _measure(self, batch: Batch, reference: list | None) -> dict[Reader, np.ndarray]:
        """Add the activations, and with usual outputs for `reference` the gradients too."""
        if reference is None:
            seen = self._inputs_of_readers(batch)
            slopes: list[list[Any]] = [[] for _ in seen]
        else:
            run = functools.partial(self._units.model, to_tensors(batch.x))
            objective = functools.partial(random_projection, run, reference, self._rng)
            with dense_on_rows(self._units.model):
                seen, slopes = values_and_gradients(self._taps, objective)
            self._examples += batch.size if self._weighs_units else 0
        # Each reader's tensors are let go as soon as it is done.
        weights = {r: self._add(r, batch.size, seen.pop(0), slopes.pop(0)) for r in self._groups}
        return {reader: own for reader, own in weights.items() if own is not None}

    def _add(self, reader: Reader, examples: int, inputs: list, slopes: list) -> np.ndarray | None:
        """Gives the weights of the rows, if they differ."""
        if not inputs:
            return None
        inputs, slopes = (
            [reader.geometry.rows(to_numpy(t)) for t in own] for own in (inputs, slopes)
        )
        weights, share = None, examples / self._batch_size
        if reader.geometry.reads_rows and len(slopes) == 1:
            weights = _position_weights(slopes[0], examples)
        for group in self._groups[reader]:
            if (group, reader) not in self._moments:
                self._start(group, reader, sum(map(len, inputs)) * self._rows / examples)
            activations, sensitivities, _ = self._moments[group, reader]
            for rows in inputs:
                activations.add(rows, weights, share, self._rng)
            for rows in slopes if self._weighs_units else ():
                sensitivities.add(rows, None, share, self._rng)
        return weights

    def _start(self, group: Group, reader: Reader, rows: float) -> None:
        positions, span = self._units.positions(reader.slots, group.units), 1
        if positions.size <= min(_MOST_CHANNELS, rows / _ROWS_A_CHANNEL):
            positions, span = positions.T.reshape(1, -1), len(positions)
        self._moments[group, reader] = _Moments(positions), _Moments(positions), span

    def statistics(self, group: Group, refit: bool) -> list[InputStatistics]:
        """Those of `group` at each of its readers. They can be asked for only once."""
        found = []
        for reader in group.readers:
            if (group, reader) not in self._moments:  # A block's code never called it on this data.
                found.append(InputStatistics(*np.eye(len(group.units))[None].repeat(2, axis=0)))
                continue
            activations, slopes, span = self._moments.pop((group, reader))
            rebuilt = refit and reader.kernel.trainable
            sensitivity = slopes.mean_product()
            # Summed over an example's positions, and averaged over the examples.
            sensitivity *= slopes.offered_rows / self._examples
            moment = activations.mean_product(centred=rebuilt and reader.offset is not None)
            found.append(input_statistics(moment, sensitivity, rebuilt, span))
        return found


def _position_weights(slopes: np.ndarray, examples: int) -> np.ndarray | None:
    """How much each position of a sequence matters, with a mean of 1 in each example.

    Padding counts for nothing, and a class token for much. It is the length of the outputs'
    gradient there, and not its square, which would leave too few rows to fit.
    """
    if len(slopes) <= examples or len(slopes) % examples:
        return None
    lengths = np.linalg.norm(slopes, axis=1).reshape(examples, -1)
    lengths[~(np.isfinite(lengths).all(axis=1) & lengths.any(axis=1))] = 1
    return (lengths / lengths.mean(axis=1, keepdims=True)).ravel()
