"""Anything that `fit` takes, as batches that can be read again and again."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

from keras_iobox._compress.rows import has_state
from keras_iobox._data import (
    Batch,
    Replayed,
    batch_count,
    fixed_batch_size,
    for_keras,
    has_preprocessor,
    is_in_memory,
    map_arrays,
    preprocess,
    rebatch,
    sample,
    stream,
    unpack,
)
from keras_iobox._keras_internals.data import BATCHES_THAT_SET_SHAPES

# A source of unknown length that goes beyond either of these is taken to be endless.
_MOST_BATCHES, _MOST_BYTES = 20_000, 2**31
USUAL_BATCH_SIZE = 32  # As in `fit`.
# How many batches to try, when looking for one of another shape.
_SHAPE_TRIES = 16


class Source:
    """One argument of data, of `steps` batches an epoch.

    Args:
        name: The argument's name, for messages.
        steps: The user's number of batches, if any, which was passed as `steps_name`.
    """

    def __init__(
        self,
        model: keras.Model,
        data: Any,
        name: str,
        batch_size: int | None,
        steps: int | None,
        steps_name: str,
    ) -> None:
        self._model, self._name, self._most_steps = model, name, steps
        self._batch_size = batch_size or USUAL_BATCH_SIZE
        self._withheld: list[Batch] = []
        self._rng = np.random.default_rng(0)
        if not _is_repeatable(data, steps):
            data = _read_whole(data, name, steps, steps_name)
        self._data = data

    @property
    def steps(self) -> int:
        if is_in_memory(self._data):
            count = math.ceil(row_count(self._data, self._name) / self._batch_size)
        else:
            count = batch_count(self._data) or self._most_steps or 0
        return min(count, self._most_steps or count)

    def batches(self, shuffle: bool = False) -> Iterator[Batch]:
        """One pass, preprocessed. A dataset does its own shuffling."""
        data = self._data
        rng = self._rng if shuffle else None
        if not has_preprocessor(self._model):
            return stream(data, rng)[0]
        if is_in_memory(data):  # Keras itself does not batch text.
            count = row_count(data, self._name)
            order = rng.permutation(count) if rng else np.arange(count)
            parts = np.split(order, range(self._batch_size, count, self._batch_size))
            return (preprocess(self._model, unpack(take(data, rows))) for rows in parts)
        return (preprocess(self._model, batch) for batch in stream(data, rng)[0])

    def epoch(self) -> Iterator[Batch]:
        """One pass, or as much of it as the user's number of steps covers."""
        if self._most_steps and is_in_memory(self._data) and not has_preprocessor(self._model):
            return iter(rebatch(self.batches(), self._batch_size)[: self._most_steps])
        return itertools.islice(self.batches(), self._most_steps)

    def withhold(self, most: int, share: float) -> list[Batch]:
        """Take up to `most` rows, and up to that `share` of all, out of the training data."""
        if is_in_memory(self._data):
            order = self._rng.permutation(row_count(self._data, self._name))
            multiple = fixed_batch_size(self._model) or 1
            count = int(min(most, share * len(order))) // multiple * multiple
            whole = self._data
            self._data = take(whole, order[:count])  # For a moment, so that `batches` reads them.
            rows = sample(self.batches(), True, count, self._rng) if count else []
            self._data = take(whole, np.sort(order[count:]))
            return rows
        # Copies of a row go together, so the share is one of the distinct rows.
        for part in sample(self.epoch(), True, int(most / share), self._rng):
            distinct = np.sort(np.unique(_row_keys(part), return_index=True)[1])
            count = int(share * len(distinct))
            if count:
                self._withheld.append(part.take(distinct[:count]))
        return self._withheld

    def for_fit(self) -> tuple[Any, dict[str, Any]]:
        """The data, and the arguments that `fit` needs for it."""
        shuffle = not has_state(self._model)
        if self._withheld or has_preprocessor(self._model):
            varied = len(self._withheld) != 1
            return _Endless(self._remaining(), self.steps, varied), {"shuffle": False}
        steps = {"steps_per_epoch": self.steps} if self._most_steps else {}
        if is_in_memory(self._data):
            return self._data, {"batch_size": self._batch_size, "shuffle": shuffle, **steps}
        can_shuffle = isinstance(self._data, keras.utils.PyDataset)
        return self._data, {"shuffle": shuffle and can_shuffle, **steps}

    def _remaining(self) -> Iterator[Batch]:
        """Pass after pass. A dataset may shuffle its rows, so withheld ones are known by value."""
        withheld = {key for part in self._withheld for key in _row_keys(part)}
        while True:
            for batch in self.batches(shuffle=True):
                kept = np.flatnonzero([key not in withheld for key in _row_keys(batch)])
                if len(kept):
                    yield batch.take(np.resize(kept, batch.size))  # One size, one compilation.
            if isinstance(self._data, keras.utils.PyDataset):
                self._data.on_epoch_end()


class _Endless(keras.utils.PyDataset):
    """Endless batches, in epochs of `steps`. If `varied`, their shapes may differ."""

    def __init__(self, batches: Iterator[Batch], steps: int, varied: bool) -> None:
        super().__init__()
        self._batches, self._steps, self._varied = batches, steps, varied
        self._last_shapes: tuple = ()

    def __len__(self) -> int:
        return self._steps

    def __getitem__(self, index: int) -> tuple:
        batch = next(self._batches)
        if self._varied and index == BATCHES_THAT_SET_SHAPES - 1:
            for _ in range(_SHAPE_TRIES):
                if batch.row_shapes != self._last_shapes:
                    break
                batch = next(self._batches)
        self._last_shapes = batch.row_shapes
        return for_keras(batch).as_tuple()


def _row_keys(batch: Batch) -> list[int]:
    def key(row: np.ndarray) -> Any:
        return row.tobytes() if row.dtype.kind != "O" else tuple(row.ravel())

    inputs = Batch(batch.x).arrays
    return [hash(tuple(key(a[row : row + 1]) for a in inputs)) for row in range(batch.size)]


def _is_repeatable(data: Any, steps: int | None) -> bool:
    """Whether `data` can be read many times over, in epochs of a known length."""
    if is_in_memory(data):
        return True
    return not isinstance(data, Iterator) and bool(steps or batch_count(data))


def _read_whole(data: Any, name: str, steps: int | None, steps_name: str) -> Replayed:
    kept, size = [], 0
    for batch in itertools.islice(stream(data)[0], steps):
        kept.append(for_keras(batch).as_tuple())
        size += sum(array.nbytes for array in batch.arrays)
        if not steps and (len(kept) > _MOST_BATCHES or size > _MOST_BYTES):
            raise ValueError(
                f"`{name}` has no known length, and had not ended after {len(kept):,} batches. "
                f"Pass `{steps_name}=`."
            )
    if not kept:
        raise ValueError(f"`{name}` gave no batches. Pass data that has not been used up.")
    return Replayed(kept)


def row_count(data: Any, name: str) -> int:
    sizes = {array.shape[0] for array in unpack(data).arrays}
    if len(sizes) != 1 or 0 in sizes:
        raise ValueError(
            f"The arrays of `{name}` must all have the same number of rows, and at least one. "
            f"Received: arrays of {sorted(sizes)} rows"
        )
    return sizes.pop()


def take(data: Any, rows: np.ndarray) -> Any:
    """Some rows of arrays, tensors, sparse matrices or DataFrames."""

    def of(array: Any) -> Any:
        if hasattr(array, "iloc"):
            return array.iloc[rows]
        if hasattr(array, "tocsr"):
            return array.tocsr()[rows]
        if isinstance(array, np.ndarray):
            return array[rows]
        return for_keras(Batch(keras.ops.convert_to_numpy(array)[rows])).x

    return map_arrays(of, unpack(data)).as_tuple()
