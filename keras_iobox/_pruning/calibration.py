"""A checked sample of the user's data, sized so that the model's activations fit in memory."""

import copy
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import keras
import numpy as np

from keras_iobox._data import (
    Batch,
    as_arrays,
    fixed_batch_size,
    has_preprocessor,
    is_in_memory,
    preprocess,
    rebatch,
    sample,
    stream,
    to_numpy,
    to_tensors,
    unpack,
)
from keras_iobox._graph.layers import kernels
from keras_iobox._graph.probes import inference, largest_activation, together
from keras_iobox._graph.running import sparing_memory
from keras_iobox._keras_internals.layers import on_call
from keras_iobox._methods.grids import rms
from keras_iobox._pruning import padding

_MOST_ROWS = 4096  # Several times the inputs of a wide layer, which is what a refit needs.
_FEWEST_ROWS = 16  # Below this, a variance says next to nothing.
_LARGEST_BATCH = 1024  # Beyond this, a call's overhead no longer shows.
_PREPROCESSED_ROWS = 256  # At a time: few calls, and little memory even for images.
_WITHHELD_EVERY = 4
_REFERENCE_BATCHES = 8  # Enough for the outputs' range and spread.
# Numbers in the model's largest activation: 400 MB over the whole sample, 32 MB over one batch.
_SAMPLE_NUMBERS = 10**8
_BATCH_NUMBERS = 2**23
# Of that, for real tokens. Each is a row of its own to every kernel, so fewer do.
_TEXT_SHARE = 1 / 4
_ROUNDING_ERROR = 1e-3


class Limits(NamedTuple):
    """How many rows the model can take.

    Attributes:
        rows: In a sample whose activations are kept.
        output_rows: In a sample of which only the outputs are kept.
        batch_size: In a batch; with `exact`, no fewer either.
    """

    rows: int
    output_rows: int
    batch_size: int
    exact: bool

    def batches(self, parts: Iterable[Batch], size: int | None = None) -> list[Batch]:
        """`parts` in batches of `size` rows, or as near to that as the model allows."""
        size = self.batch_size if self.exact or not size else min(size, self.batch_size)
        return [batch for batch in rebatch(parts, size) if batch.size == size or not self.exact]


def measure_limits(model: keras.Model, batch: Batch) -> Limits:
    fixed = fixed_batch_size(model)
    rows = batch.take(np.zeros(fixed or 1, int))
    largest = largest_activation(model, to_tensors(rows.x)) / rows.size
    batch_size = fixed or int(np.clip(_BATCH_NUMBERS // largest, 1, _LARGEST_BATCH))
    fewest = max(2 * _FEWEST_ROWS, _WITHHELD_EVERY * (fixed or 0))
    sample_size = max(min(int(_SAMPLE_NUMBERS // largest), _MOST_ROWS), fewest)
    with inference():
        outputs = float_outputs(model(to_tensors(rows.x)))
    output_numbers = sum(math.prod(output.shape) for output in outputs) / rows.size
    output_rows = max(int(_SAMPLE_NUMBERS // max(output_numbers, 1)), sample_size)
    return Limits(sample_size, output_rows, batch_size, exact=fixed is not None)


@contextmanager
def blaming(name: str, model: keras.Model) -> Iterator[None]:
    """Turn a failure to read the argument `name`, or to run the model on it, into one message."""
    try:
        yield
    except Exception as error:  # Each backend and data type has its own exceptions.
        expected = [tensor.shape for tensor in getattr(model, "inputs", None) or ()]
        shapes = f", for inputs of the shapes {expected}" if expected else ""
        raise ValueError(
            f"`{name}` does not fit the model {model.name!r}. Pass what `fit` takes: `x`, a tuple "
            f"`(x, y)` or a dataset{shapes}. Trying it gave: {str(error) or 'no rows'}"
        ) from error


class Calibration:
    """`batches` to choose and refit on, and with `withhold` a quarter of the rows `withheld`.

    With `raw`, a KerasHub task's preprocessor is applied to the data first. With `trim`, its
    batches lose their labels, and the padding that the model proves to ignore.

    Attributes:
        gaps: A row for each column of the data, labels too, that holds NaN or infinite values.
    """

    def __init__(
        self,
        model: keras.Model,
        data: Any,
        withhold: bool,
        rng: np.random.Generator,
        name: str = "data",
        raw: bool = False,
        trim: bool = False,
    ) -> None:
        self._model = model
        self._read = lambda: _preprocessed(model, data) if raw else stream(data)
        with blaming(name, model):
            batches, finite = self._read()
            first = next(batches)
            self.limits = measure_limits(model, first)
        trim = trim and not self.limits.exact and self._ignores_padding(first)
        if trim:
            real_share = padding.lengths(first).mean() / first.x[padding.MASK].shape[1]
            rows = int(self.limits.rows * _TEXT_SHARE / real_share)
            self.limits = self.limits._replace(rows=np.clip(rows, 2 * _FEWEST_ROWS, _MOST_ROWS))
        self.gaps: list[Batch] = []
        parts = sample(self._noting_gaps(first, batches), finite, self.limits.rows, rng)
        if any(_gaps_reach_a_kernel(model, rows.x) for rows in self.gaps):
            raise ValueError(
                f"`{name}` has gaps (NaN) or infinite values that reach the model's weights. "
                "Fill them in, or drop those rows."
            )
        count, fewest = sum(part.size for part in parts), _FEWEST_ROWS
        if self.limits.exact:
            whole_batches = _WITHHELD_EVERY if withhold else 1
            fewest = max(fewest, whole_batches * self.limits.batch_size)
        if count < fewest:
            raise ValueError(
                f"`{name}` has {count} rows, and calibration needs at least {fewest}. "
                "Pass more; about 1,000 serve well."
            )
        # Rows are withheld from every part, since streams of uneven shapes give many small parts.
        held = (np.arange(count) % _WITHHELD_EVERY == 0) & withhold
        ends = np.cumsum([part.size for part in parts])
        pairs = list(zip(parts, np.split(held, ends[:-1]), strict=True))
        batched = self.limits.batches
        if trim:
            batched = functools.partial(padding.by_length, size=self.limits.batch_size, rng=rng)
        self.batches = batched(part.take(~rows) for part, rows in pairs)
        self.withheld = batched(part.take(rows) for part, rows in pairs)

    def reread(self) -> Iterator[Batch]:
        """All of the data, which may have no end."""
        for part in self._read()[0]:
            yield from self.limits.batches([part])

    def _noting_gaps(self, first: Batch, rest: Iterator[Batch]) -> Iterator[Batch]:
        known: set[tuple[int, int]] = set()
        for batch in itertools.chain([first], rest):
            new = {column: row for column, row in _gaps(batch).items() if column not in known}
            known.update(new)
            if new:
                rows = np.unique(list(new.values()))
                if self.limits.exact:
                    rows = np.resize(rows, self.limits.batch_size)
                self.gaps += self.limits.batches([batch.take(rows)])
            yield batch

    def _ignores_padding(self, batch: Batch) -> bool:
        if not padding.has_mask(batch):
            return False
        whole = Batch(batch.x).take(padding.lengths(batch).argsort()[:1])
        short = padding.trimmed(whole)
        if short.row_shapes == whole.row_shapes:
            return False
        try:
            pairs = zip(self.outputs([short]), self.outputs([whole]), strict=True)
            return all(rms(a - b[: len(a)]) <= _ROUNDING_ERROR * rms(a) for a, b in pairs)
        except Exception:  # It needs the whole length.
            return False

    @functools.cached_property
    def trimmed(self) -> Calibration:
        """The same rows, less their labels and the padding that the model proves to ignore."""
        if self.limits.exact or not self._ignores_padding(self.batches[0]):
            return self
        twin, rng = copy.copy(self), np.random.default_rng(0)
        twin.batches = padding.by_length(self.batches, self.limits.batch_size, rng)
        return twin

    @functools.cached_property
    def reference(self) -> list[np.ndarray]:
        """Some outputs of the model, as it is at the first use, which give their usual range."""
        first = self.outputs(self.batches[:1])
        count = min(_BATCH_NUMBERS // max(sum(own.size for own in first), 1), _REFERENCE_BATCHES)
        if not (others := self.outputs(self.batches[1:count])):
            return first
        return [np.concatenate(pair) for pair in zip(first, others, strict=True)]

    def outputs(self, batches: list[Batch], weights: Sequence[Any] = ()) -> list[np.ndarray]:
        """Each floating-point output, with one row for each example and position."""
        with inference(weights), sparing_memory(self._model):
            results = [
                [to_numpy(tensor) for tensor in float_outputs(self._model(to_tensors(batch.x)))]
                for batch in batches
            ]
        return [np.concatenate(list(map(as_table, parts))) for parts in zip(*results, strict=True)]


def _preprocessed(model: keras.Model, data: Any) -> tuple[Iterator[Batch], bool]:
    if not has_preprocessor(model):
        return stream(data)
    data = as_arrays(data)
    if is_in_memory(data):  # Keras's own reader would refuse text.
        batches, finite = iter(rebatch([unpack(data)], _PREPROCESSED_ROWS)), True
    else:
        batches, finite = stream(data)
    return (preprocess(model, batch) for batch in batches), finite


def float_outputs(outputs: Any) -> list[Any]:
    tensors = (tensor for tensor in keras.tree.flatten(outputs) if tensor is not None)
    return [tensor for tensor in tensors if keras.backend.is_float_dtype(tensor.dtype)]


def as_table(output: np.ndarray) -> np.ndarray:
    return output.reshape(-1, output.shape[-1] if output.ndim > 1 else 1)


def _gaps(batch: Batch) -> dict[tuple[int, int], int]:
    """A row with a gap, for each array and column that has one."""
    found = {}
    for index, array in enumerate(batch.arrays):
        if array.dtype.kind == "f" and not np.isfinite(array).all():
            columns = array.shape[-1] if array.ndim > 1 else 1
            missing = ~np.isfinite(array).reshape(len(array), -1, columns).all(axis=1)
            for column in np.flatnonzero(missing.any(axis=0)):
                found[index, int(column)] = int(missing[:, column].argmax())
    return found


def _gaps_reach_a_kernel(model: keras.Model, inputs: Any) -> bool:
    """A model may fill in or drop gaps itself. Its outputs cannot tell, as ReLU may hide NaN."""
    received = []

    def keep(call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        received.append(keras.tree.flatten([*args, *kwargs.values()])[0])
        return call(*args, **kwargs)

    owners = {
        id(k.layer_path.owner): k.layer_path.owner
        for k in kernels(model)
        if k.layer_path.owner is not model
    }
    with inference(), together(on_call(layer, keep) for layer in owners.values()):
        outputs = model(to_tensors(inputs))
    return not all(
        np.isfinite(to_numpy(tensor)).all() for tensor in float_outputs([received, outputs])
    )


def spread(output: np.ndarray) -> float:
    """The standard deviation across examples, as a root mean square over the columns."""
    return float(np.sqrt(output.var(axis=0, dtype=np.float64).mean())) or 1.0


def distance(before: list[np.ndarray], after: list[np.ndarray]) -> float:
    """The largest root mean square change of any output, relative to its spread."""
    return max(rms(new - old) / spread(old) for old, new in zip(before, after, strict=True))
