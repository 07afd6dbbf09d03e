"""Batches of tokens without their padding, which is half of the work or more."""

import math
from collections.abc import Iterable

import numpy as np

from keras_iobox._data import Batch, by_shape, map_arrays, rebatch

MASK = "padding_mask"  # As KerasHub's models name it.
_LENGTH_STEP = 4  # Few lengths, since JAX compiles each operation for each.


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
    length = math.ceil(lengths(batch).max() / _LENGTH_STEP) * _LENGTH_STEP
    return map_arrays(lambda array: array[:, :length], Batch(batch.x))


def by_length(parts: Iterable[Batch], size: int, rng: np.random.Generator) -> list[Batch]:
    """Trimmed batches of rows of like length. They come in random order, so a few are a sample."""
    batches = []
    for rows in by_shape(Batch(part.x) for part in parts):
        if rows.size:
            even = math.ceil(rows.size / math.ceil(rows.size / size))
            batches += rebatch([rows.take(lengths(rows).argsort())], even)
    return [trimmed(batches[index]) for index in rng.permutation(len(batches))]
