"""Reading anything that `fit` takes into a bounded sample of NumPy batches."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import keras
import numpy as np

from keras_iobox._keras_internals import numpy_batches

# A stream of unknown length may never end, so only this many samples' worth of it is read.
_STREAM_SAMPLES = 8


class Batch(NamedTuple):
    x: Any
    y: Any = None
    sample_weight: Any = None

    @property
    def arrays(self) -> list[np.ndarray]:
        return [array for array in keras.tree.flatten(self) if array is not None]

    @property
    def size(self) -> int:
        return len(self.arrays[0])

    def take(self, rows: np.ndarray | slice) -> "Batch":
        return map_arrays(lambda array: array[rows], self)

    def as_tuple(self) -> tuple:
        return tuple(self[: 3 if self.sample_weight is not None else 1 + (self.y is not None)])


class Replayed(keras.utils.PyDataset):
    """A generator's batches, to be read more than once."""

    def __init__(self, batches: list[Any]) -> None:
        super().__init__()
        self._batches = batches

    def __len__(self) -> int:
        return len(self._batches)

    def __getitem__(self, index: int) -> Any:
        return self._batches[index]


def map_arrays(function: Callable[..., Any], *nests: Any) -> Any:
    return keras.tree.map_structure(
        lambda *leaves: None if leaves[0] is None else function(*leaves), *nests
    )


def _dense(array: Any) -> np.ndarray:
    return array.toarray() if hasattr(array, "toarray") else np.asarray(array)


def to_numpy(tensor: Any) -> np.ndarray:
    """A NumPy copy in which 16-bit floats are widened, exactly, to float32."""
    array = keras.ops.convert_to_numpy(tensor)
    return array.astype(np.float32) if array.dtype.name in ("float16", "bfloat16") else array


def to_tensors(nest: Any) -> Any:
    return map_arrays(lambda array: keras.ops.convert_to_tensor(_dense(array)), nest)


def unpack(data: Any) -> Batch:
    """`(x, y)` and `(x, y, sample_weight)` come apart; anything else is `x`."""
    return (
        Batch(*keras.utils.unpack_x_y_sample_weight(data)) if type(data) is tuple else Batch(data)
    )


def is_in_memory(data: Any) -> bool:
    """Whether `data` is arrays, tensors or DataFrames, rather than a source of batches."""
    return all(hasattr(array, "shape") for array in unpack(data).arrays)


def batch_count(data: Any) -> int | None:
    return numpy_batches(*unpack(data), batch_size=256)[1]


def evaluate(model: keras.Model, data: Any, batch_size: int | None = None) -> dict[str, float]:
    x, y, sample_weight = unpack(data)
    found = model.evaluate(x, y, batch_size, 0, sample_weight, return_dict=True)
    return {name: float(np.mean(value)) for name, value in found.items()}


def stream(data: Any) -> tuple[Iterator[Batch], bool]:
    """The batches of `data`, and whether they are known to end."""
    batches, count = numpy_batches(*unpack(data), batch_size=256)
    parts = (Batch(*keras.utils.unpack_x_y_sample_weight(batch)) for batch in batches)
    return (map_arrays(_dense, batch) for batch in parts), count is not None


def sample(
    batches: Iterable[Batch], finite: bool, rows: int, rng: np.random.Generator
) -> list[Batch]:
    """At most `rows` rows, drawn evenly and shuffled, in one batch for each shape met."""
    kept: list[tuple[Batch, np.ndarray]] = []
    cutoff, seen, held = 1.0, 0, 0
    for batch in batches:
        draws = rng.random(batch.size)
        kept.append((batch.take(draws <= cutoff), draws[draws <= cutoff]))
        seen, held = seen + batch.size, held + len(kept[-1][1])
        if held > 2 * rows:
            (kept, cutoff), held = _lowest_draws(kept, rows), rows
        if not finite and seen >= _STREAM_SAMPLES * rows:
            break
    by_shape = defaultdict(list)
    for batch, _ in _lowest_draws(kept, rows)[0]:
        by_shape[tuple(array.shape[1:] for array in batch.arrays)].append(batch)
    joined = [map_arrays(lambda *parts: np.concatenate(parts), *same) for same in by_shape.values()]
    return [batch.take(rng.permutation(batch.size)) for batch in joined]


def _lowest_draws(
    kept: list[tuple[Batch, np.ndarray]], rows: int
) -> tuple[list[tuple[Batch, np.ndarray]], float]:
    cutoff = np.sort(np.concatenate([draws for _, draws in kept]))[:rows][-1]
    return [
        (batch.take(draws <= cutoff), draws[draws <= cutoff])
        for batch, draws in kept
        if (draws <= cutoff).any()
    ], cutoff


def rebatch(batches: Iterable[Batch], size: int) -> list[Batch]:
    return list(
        itertools.chain.from_iterable(
            (batch.take(slice(start, start + size)) for start in range(0, batch.size, size))
            for batch in batches
        )
    )
