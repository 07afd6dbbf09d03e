"""Reading anything that `fit` takes into a bounded sample of NumPy batches."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import keras
import numpy as np

from keras_iobox._keras_internals.data import numpy_batches

# A stream of unknown length may never end, so only this many samples' worth of it is read.
_STREAM_SAMPLES = 8
# Arrays are read this many rows at a time: few steps, and little memory even for images.
_ROWS_A_READ = 256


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

    @property
    def row_shapes(self) -> tuple[tuple[int, ...], ...]:
        return tuple(array.shape[1:] for array in self.arrays)

    def take(self, rows: np.ndarray | slice) -> Batch:
        return map_arrays(lambda array: array[rows], self)

    def as_tuple(self) -> tuple:
        """Without the trailing parts that are None, as `fit` takes a batch."""
        if self.sample_weight is not None:
            return self.x, self.y, self.sample_weight
        return (self.x,) if self.y is None else (self.x, self.y)


class Replayed(keras.utils.PyDataset):
    """A list's or another PyDataset's batches, to be read more than once and by one thread."""

    def __init__(self, batches: Any, order: np.ndarray | None = None) -> None:
        super().__init__()
        self._batches, self._order = batches, order

    @property
    def num_batches(self) -> int | None:
        return len(self._batches) if isinstance(self._batches, list) else self._batches.num_batches

    def __getitem__(self, index: int) -> Any:
        return self._batches[index if self._order is None else int(self._order[index])]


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


def is_text(array: Any) -> bool:
    """Whether this is a NumPy array of strings, bytes or objects. A tensor never counts."""
    return getattr(array.dtype, "kind", None) in ("O", "S", "U")


def _text_as_tensor(array: np.ndarray) -> Any:
    """Keras takes text only as TensorFlow's tensors, on any backend."""
    if not is_text(array):
        return array
    import tensorflow as tf

    return tf.constant(array, tf.string)


def to_tensors(nest: Any) -> Any:
    return map_arrays(lambda a: keras.ops.convert_to_tensor(_text_as_tensor(_dense(a))), nest)


def for_keras(batch: Batch) -> Batch:
    """The batch in a form that `fit`, `evaluate` and `predict` take."""
    return map_arrays(_text_as_tensor, batch)


def concatenate(batches: Iterable[Batch]) -> Batch:
    return map_arrays(lambda *parts: np.concatenate(parts), *batches)


def fixed_batch_size(model: keras.Model) -> int | None:
    """The number of rows that the model's inputs declare, as a stateful RNN's do."""
    inputs = getattr(model, "inputs", None)
    return inputs[0].shape[0] if inputs else None


def has_call(model: keras.Model) -> bool:
    """A model with its own `train_step` needs none."""
    return type(model).call is not keras.Model.call


def has_preprocessor(model: keras.Model) -> bool:
    """Whether this is a KerasHub task, whose `fit` preprocesses data and whose call does not."""
    return hasattr(model, "preprocess_samples")


def preprocess(model: keras.Model, batch: Batch) -> Batch:
    """What a KerasHub task's `fit` would make of the batch. It may make the labels too."""
    prepared = model.preprocess_samples(*for_keras(batch))
    return map_arrays(to_numpy, unpack(prepared))


def as_arrays(data: Any) -> Any:
    """Lists and columns as arrays. To a KerasHub task, a list holds rows and not inputs."""
    if isinstance(data, tuple):
        return tuple(map(as_arrays, data))
    if isinstance(data, dict):
        return {key: as_arrays(value) for key, value in data.items()}
    if isinstance(data, list) or hasattr(data, "iloc"):
        return np.asarray(data)
    return to_numpy(data) if keras.ops.is_tensor(data) else data


def unpack(data: Any) -> Batch:
    """`(x, y)` and `(x, y, sample_weight)` come apart; anything else is `x`."""
    if type(data) is tuple:
        return Batch(*keras.utils.unpack_x_y_sample_weight(data))
    return Batch(data)


def is_in_memory(data: Any) -> bool:
    """Whether `data` is arrays, tensors or DataFrames, rather than a source of batches."""
    return all(hasattr(array, "shape") for array in unpack(data).arrays)


def batch_count(data: Any) -> int | None:
    return _numpy_batches(data)[1]


def _numpy_batches(data: Any, rng: np.random.Generator | None = None) -> tuple[Any, int | None]:
    if isinstance(data, keras.utils.PyDataset):
        order = rng.permutation(data.num_batches) if rng and data.num_batches else None
        # Its own workers would never stop, if it is not read to the end.
        data = Replayed(data, order)
    return numpy_batches(*unpack(data), batch_size=_ROWS_A_READ)


def evaluate(model: keras.Model, data: Any) -> dict[str, float]:
    x, y, sample_weight = unpack(data)
    found = model.evaluate(x, y, sample_weight=sample_weight, verbose=0, return_dict=True)
    return {name: float(np.mean(value)) for name, value in found.items()}


def stream(data: Any, rng: np.random.Generator | None = None) -> tuple[Iterator[Batch], bool]:
    """The batches of `data`, and whether they are known to end. `rng` shuffles a PyDataset's."""
    batches, count = _numpy_batches(data, rng)
    parts = (Batch(*keras.utils.unpack_x_y_sample_weight(batch)) for batch in batches)
    return (map_arrays(_dense, batch) for batch in parts), count is not None


def first_inputs(model: keras.Model, data: Any) -> Any:
    """The inputs of the first rows of `data`, as the model's call takes them."""
    if not has_preprocessor(model):
        return next(stream(data)[0]).x
    data = as_arrays(data)
    first = unpack(data) if is_in_memory(data) else next(stream(data)[0])
    return preprocess(model, first.take(slice(2))).x


class _Drawn(NamedTuple):
    """Rows, each with a key that was drawn evenly from [0, 1)."""

    batch: Batch
    keys: np.ndarray

    def up_to(self, cutoff: float) -> _Drawn:
        chosen = self.keys <= cutoff
        return _Drawn(self.batch.take(chosen), self.keys[chosen])


def sample(
    batches: Iterable[Batch], finite: bool, rows: int, rng: np.random.Generator
) -> list[Batch]:
    """At most `rows` rows, drawn evenly and shuffled, in one batch for each shape met.

    It is a reservoir sample: the rows with the lowest keys stay, and about twice as many are held.
    """
    kept: list[_Drawn] = []
    cutoff, seen, held = 1.0, 0, 0
    for batch in batches:
        drawn = _Drawn(batch, rng.random(batch.size)).up_to(cutoff)
        kept.append(drawn)
        seen += batch.size
        held += len(drawn.keys)
        if held > 2 * rows:
            kept, cutoff = _lowest_keys(kept, rows)
            held = rows
        if not finite and seen >= _STREAM_SAMPLES * rows:
            break
    kept, _ = _lowest_keys(kept, rows)
    joined = by_shape(drawn.batch for drawn in kept)
    return [batch.take(rng.permutation(batch.size)) for batch in joined]


def _lowest_keys(kept: list[_Drawn], rows: int) -> tuple[list[_Drawn], float]:
    """The `rows` rows with the lowest keys, and the highest key among them."""
    cutoff = np.sort(np.concatenate([drawn.keys for drawn in kept]))[:rows][-1]
    parts = (drawn.up_to(cutoff) for drawn in kept)
    return [part for part in parts if len(part.keys)], cutoff


def by_shape(batches: Iterable[Batch]) -> list[Batch]:
    """The same rows, in one batch for each shape met."""
    alike = defaultdict(list)
    for batch in batches:
        alike[batch.row_shapes].append(batch)
    return [concatenate(same) for same in alike.values()]


def rebatch(batches: Iterable[Batch], size: int) -> list[Batch]:
    return [
        batch.take(slice(start, start + size))
        for batch in batches
        for start in range(0, batch.size, size)
    ]
