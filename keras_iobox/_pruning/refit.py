"""Masking units where they are read, and refitting those layers to the original's results."""

import functools
import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np

from keras_iobox._data import Batch, to_numpy, to_tensors
from keras_iobox._graph.branches import Branch
from keras_iobox._graph.readers import Reader
from keras_iobox._graph.running import Weights, side_by_side
from keras_iobox._graph.units import Units
from keras_iobox._methods import least_squares
from keras_iobox._projections import plan
from keras_iobox._projections.mask import Mask
from keras_iobox._pruning.statistics import RowWeights

# A regression takes this many rows for each unknown of a column, so that it does not overfit;
# but no fewer than are cheap anyway, and no more than fit in 256 MB.
_ROWS_AN_UNKNOWN, _CHEAP_ROWS, _CHEAP_NUMBERS, _DESIGN_NUMBERS = 8, 2**15, 2**23, 2**26
# Neighbouring positions are alike, so the rows come from many more, and from this share at least.
_POSITIONS_AN_UNKNOWN, _SHARE_OF_BATCHES = 48, 1 / 3

# New values for some variables, by each variable's id.
type Changes = dict[int, tuple[keras.Variable, np.ndarray]]


class _Sample(NamedTuple):
    """The pruned model's `inputs`, (rows, kept inputs), and what its masked results lack."""

    inputs: np.ndarray
    errors: np.ndarray
    weights: np.ndarray


def masks(units: Units, removed: np.ndarray) -> dict[Reader, np.ndarray]:
    """For each reader of a removed unit, the weights of its kernel that read one."""
    found = {reader: reader.mask(removed[units.of[reader.slots]]) for reader in units.readers}
    return {reader: mask for reader, mask in found.items() if mask is not None}


def masked(units: Units, removed: np.ndarray, emptied: Sequence[Branch] = ()) -> Changes:
    """Zeros for the weights that read `removed` units. The `emptied` branches become constants."""
    changes = {
        id(reader.kernel): (reader.kernel, np.where(mask, 0, to_numpy(reader.kernel)))
        for reader, mask in masks(units, removed).items()
    }
    for branch in _normalized(emptied):
        changes.update(_centred(branch))
    return changes


def refitted(
    units: Units,
    removed: np.ndarray,
    batches: list[Batch],
    row_weights: RowWeights,
    emptied: list[Branch],
) -> Changes:
    """The masks, with each trainable reader solved again. The model itself is not touched.

    The original and the pruned model advance together, so that each layer is fitted from the
    pruned model's inputs to the original's results, and makes up for errors before it.
    """
    changes, normalized = masked(units, removed, emptied), _normalized(emptied)
    to_solve = [r for r in units.readers if id(r.kernel) in changes and r.kernel.trainable]
    to_solve = [r for r in to_solve if all(r is not branch.reader for branch in normalized)]
    kept = {reader: ~removed[units.of[reader.slots]] for reader in to_solve}
    weights = _as_tensors(changes)
    tables: dict[Reader, _Table] = {}
    calls: Counter[Reader] = Counter()

    def solve(reader: Reader) -> None:
        solved = _solve(reader, kept.pop(reader), tables.pop(reader).whole())
        changes.update(solved)
        weights.update(_as_tensors(solved))

    inputs = [to_tensors(batch.x) for batch in batches]
    with side_by_side(units.program, [reader.layer for reader in kept], inputs, weights) as stops:
        used = len(batches)
        while kept and (stop := next(stops, None)):
            readers = [reader for reader in kept if reader.layer is stop.layer]
            for index, pair in stop.inputs:
                if not index:
                    needs = (_batches_needed(r, kept[r], pair[0], len(batches)) for r in readers)
                    used = max(needs, default=1)
                for reader in readers:
                    most = _most_rows(reader, kept[reader])
                    table = _Table((most + len(batches)) * len(reader.steps))
                    own = row_weights.get((reader, index))
                    sample = _sample(reader, kept[reader], pair, own, most // used + 1, index)
                    tables.setdefault(reader, table).add(sample)
                if index + 1 >= used:
                    break
            calls.update(readers)
            for reader in readers:
                if calls[reader] == len(reader.steps) and reader in tables:
                    solve(reader)
    for reader in list(tables):  # A loop in a block's code called it less often than when traced.
        solve(reader)
    return changes


def _normalized(branches: Sequence[Branch]) -> list[Branch]:
    return [branch for branch in branches if branch.norm and branch.norm.trainable]


def _centred(branch: Branch) -> Changes:
    """Have an emptied branch's BatchNormalization give its mean, beta, as it will in training."""
    mean, offset = branch.norm.moving_mean, branch.reader.offset  # type: ignore[union-attr]
    values = (
        np.zeros(mean.shape, "float32") if offset is None or offset is mean else to_numpy(offset)
    )
    return {id(mean): (mean, values)}


def _as_tensors(changes: Changes) -> Weights:
    """Converted once, for all passes."""
    convert = keras.ops.convert_to_tensor
    return {key: (own, convert(values, own.dtype)) for key, (own, values) in changes.items()}


def _width(reader: Reader) -> int:
    """The weights of each output."""
    outputs = reader.geometry.output_channels().max() + 1
    return math.prod(reader.kernel.shape) // outputs * reader.geometry.groups


def _most_rows(reader: Reader, kept: np.ndarray) -> int:
    width = _width(reader)
    unknowns = int(width * kept.mean())
    cheap = min(_CHEAP_ROWS, _CHEAP_NUMBERS // width)
    return min(max(_ROWS_AN_UNKNOWN * unknowns, cheap), _DESIGN_NUMBERS // width)


def _batches_needed(reader: Reader, kept: np.ndarray, inputs: Any, count: int) -> int:
    """A few large images give a convolution rows enough, and the others take no memory so far."""
    if reader.geometry.reads_rows or reader.geometry.reads_states:
        return count
    positions = math.prod(inputs.shape) / reader.geometry.input_width
    wanted = _POSITIONS_AN_UNKNOWN * _width(reader) * kept.mean()
    return min(math.ceil(max(wanted / positions, _SHARE_OF_BATCHES * count)), count)


def _sample(
    reader: Reader,
    kept: np.ndarray,
    inputs: tuple[Any, Any],
    weights: np.ndarray | None,
    most: int,
    seed: int,
) -> _Sample:
    """One batch's share of the regression, from the reader's `inputs` in the two models."""
    geometry = reader.geometry
    if weights is not None:
        rows = np.random.default_rng(seed).permutation(np.flatnonzero(weights))[:most]
        before, after = (geometry.rows(to_numpy(tensor))[rows, None] for tensor in inputs)
    elif geometry.reads_states:
        # The pruned layer's states depend on the very kernel to be solved: the original's stand in.
        before = after = geometry.patches(inputs[0], most, seed)
    else:
        before, after = (geometry.patches(tensor, most, seed) for tensor in inputs)
    kernel, inputs_left = reader.matrix(), after.compress(kept, axis=2)
    lacking = after * -kept.astype(after.dtype)
    lacking += before
    return _Sample(
        inputs_left.reshape(len(after), -1),
        lacking.reshape(len(before), -1) @ kernel.reshape(-1, kernel.shape[2]),
        np.ones(len(after), np.float32) if weights is None else weights[rows],
    )


class _Table:
    """A regression's samples, written end to end. Memory for rows that never come is not used."""

    def __init__(self, most_rows: int) -> None:
        self._most_rows, self._filled = most_rows, 0
        self._columns: list[np.ndarray] = []

    def add(self, sample: _Sample) -> None:
        if not self._columns:
            self._columns = [np.empty((self._most_rows, *a.shape[1:]), a.dtype) for a in sample]
        start, self._filled = self._filled, self._filled + len(sample.inputs)
        for column, part in zip(self._columns, sample, strict=True):
            column[start : self._filled] = part

    def whole(self) -> _Sample:
        return _Sample(*(column[: self._filled] for column in self._columns))


def _solve(reader: Reader, kept: np.ndarray, sample: _Sample) -> Changes:
    kernel = reader.matrix()
    inputs, errors, weights = sample
    start = kernel[:, kept].reshape(inputs.shape[1], kernel.shape[2])
    change, shift = least_squares.refit(
        inputs,
        errors,
        reader.offset is not None,
        _allowed(reader, kept, start),
        weights if np.ptp(weights) else None,
    )
    matrix = np.zeros_like(kernel)
    matrix[:, kept] = (start + change).reshape(len(kernel), kept.sum(), kernel.shape[2])
    changes = {id(reader.kernel): (reader.kernel, reader.geometry.kernel_from(matrix))}
    if (offset := reader.offset) is not None:
        shift = reader.offset_sign * shift.reshape(offset.shape).astype(kernel.dtype)
        changes[id(offset)] = (offset, to_numpy(offset) + shift)
    return changes


def _allowed(
    reader: Reader, kept: np.ndarray, start: np.ndarray
) -> Callable[[np.ndarray], np.ndarray] | None:
    """The projection on those changes of `start` that keep the kernel's shared values and mask."""
    projections = plan.read(reader.kernel)
    if any(projection.shares_values for projection in projections):
        return least_squares.keeping_ties(start)
    for mask in projections:
        if isinstance(mask, Mask):
            is_live = reader.geometry.matrix(~mask.pruned)[:, kept].reshape(start.shape)
            return None if is_live.all() else functools.partial(np.multiply, is_live)
    return None
