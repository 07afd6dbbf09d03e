"""Batches of tokens without their padding, which is half of the work or more."""

import math
from collections.abc import Iterable

import numpy as np

from keras_iobox._data import Batch, by_shape, map_arrays, rebatch

MASK = "padding_mask"  # As KerasHub's models name it.
_LENGTH_STEP = 4  # Few lengths, since JAX compiles each operation for each.
_FEW_LENGTHS = 4  # Where a whole model is compiled for each.


def has_mask(batch: Batch) -> bool:
    """Whether the inputs are a padding mask, (rows, positions), and others of its shape."""
    if not isinstance(batch.x, dict) or MASK not in batch.x:
        return False
    return batch.x[MASK].ndim == 2 and len(set(Batch(batch.x).row_shapes)) == 1


def lengths(batch: Batch) -> np.ndarray:
    """Up to the last position of each row that is not padding."""
    is_real = batch.x[MASK] != 0
    return is_real.shape[1] - is_real[:, ::-1].argmax(axis=1)


def trimmed(batch: Batch) -> Batch:
    return _cut(Batch(batch.x), math.ceil(lengths(batch).max() / _LENGTH_STEP) * _LENGTH_STEP)


def _cut(batch: Batch, length: int) -> Batch:
    return batch._replace(x=map_arrays(lambda array: array[:, :length], batch.x))


def can_be_trimmed(batch: Batch) -> bool:
    """Whether it has a mask, and no labels or weights that may belong to the positions."""
    others = Batch(None, batch.y, batch.sample_weight).arrays
    return has_mask(batch) and all(own.shape[:2] != batch.x[MASK].shape for own in others)


def in_few_lengths(parts: Iterable[Batch], longest: int) -> list[Batch]:
    """The rows with their labels, in one trimmed batch for each of a few lengths."""
    step, found = math.ceil(longest / _FEW_LENGTHS), []
    for part in parts:
        rounded = np.ceil(lengths(part) / step).astype(int) * step
        found += [_cut(part.take(rounded == length), length) for length in np.unique(rounded)]
    return by_shape(found)


def by_length(parts: Iterable[Batch], size: int, rng: np.random.Generator) -> list[Batch]:
    """Trimmed batches of rows of like length. They come in random order, so a few are a sample."""
    batches = []
    for rows in by_shape(Batch(part.x) for part in parts):
        if rows.size:
            even = math.ceil(rows.size / math.ceil(rows.size / size))
            batches += rebatch([rows.take(lengths(rows).argsort())], even)
    return [trimmed(batches[index]) for index in rng.permutation(len(batches))]
