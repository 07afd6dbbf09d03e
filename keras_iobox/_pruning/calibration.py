"""A checked sample of the user's data, sized so that the model's activations fit in memory."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from keras_iobox._data import Batch, rebatch, sample, stream, to_numpy, to_tensors
from keras_iobox._graph.graph import Graph
from keras_iobox._graph.probes import inference

_MOST_ROWS = 4096
_FEWEST_ROWS = 16
# Numbers in the model's largest activation, over the whole sample and over one batch.
_SAMPLE_NUMBERS = 10**8
_BATCH_NUMBERS = 2**23


class Calibration:
    """`batches` to choose and refit on, and with `withhold` a quarter of the rows `withheld`."""

    def __init__(
        self, model: keras.Model, graph: Graph, data: Any, withhold: bool, rng: np.random.Generator
    ) -> None:
        self._graph = graph
        try:
            batches, finite = stream(data)
            first = next(batches)
            largest = self._largest_activation(model, first.take(slice(1)))
        except Exception as error:  # Each backend and data type has its own exceptions.
            expected = [value.shape for value in graph.inputs]
            raise ValueError(
                f"`data` does not fit the model {model.name!r}. Pass what `fit` takes: `x`, a "
                f"tuple `(x, y)` or a dataset, whose inputs are numbers with shapes {expected}. "
                f"Reading it gave: {str(error) or 'no rows'}"
            ) from error
        rows = int(np.clip(_SAMPLE_NUMBERS // largest, 2 * _FEWEST_ROWS, _MOST_ROWS))
        parts = sample(map(_finite, itertools.chain([first], batches)), finite, rows, rng)
        if (count := sum(part.size for part in parts)) < _FEWEST_ROWS:
            raise ValueError(
                f"`data` has {count} rows, and choosing units needs at least {_FEWEST_ROWS}. "
                "Pass more; about 1,000 serve well."
            )
        size = int(np.clip(_BATCH_NUMBERS // largest, 1, 1024))
        # Alternate rows are withheld, since streams of uneven shapes give many small parts.
        places = np.split(np.arange(count), np.cumsum([part.size for part in parts]))
        held = [(place % 4 == 0) & withhold for place in places]
        self.batches = rebatch((p.take(~rows) for p, rows in zip(parts, held, strict=False)), size)
        self.withheld = rebatch((p.take(rows) for p, rows in zip(parts, held, strict=False)), size)

    def _largest_activation(self, model: keras.Model, row: Batch) -> int:
        with inference():
            model(to_tensors(row.x))  # For Keras's own checks of the inputs.
            tensors, largest = self._graph.feed(to_tensors(row.x)), 1
            for step in self._graph.steps:
                self._graph.advance(step, tensors)
                sizes = (math.prod(t.shape) for t in tensors.values() if t is not None)
                largest = max(largest, *sizes)
        return largest

    def outputs(self, batches: list[Batch], weights: Sequence[Any] = ()) -> list[np.ndarray]:
        """Each floating-point output, with one row for each example and position."""
        with inference(weights):
            results = [
                [to_numpy(t) for t in self._graph.finish(self._graph.feed(to_tensors(batch.x)))]
                for batch in batches
            ]
        return [
            np.concatenate([_as_table(part) for part in parts])
            for parts in zip(*results, strict=True)
            if parts[0].dtype.kind == "f"
        ]


def _as_table(output: np.ndarray) -> np.ndarray:
    return output.reshape(-1, output.shape[-1] if output.ndim > 1 else 1)


def _finite(batch: Batch) -> Batch:
    if any(array.dtype.kind == "f" and not np.isfinite(array).all() for array in batch.arrays):
        raise ValueError(
            "`data` has gaps (NaN) or infinite values, and choosing units needs finite numbers. "
            "Fill them in, or drop those rows."
        )
    return batch


def spread(output: np.ndarray) -> float:
    """The standard deviation across examples, as a root mean square over the columns."""
    return float(np.sqrt(output.var(axis=0, dtype=np.float64).mean())) or 1.0


def distance(before: list[np.ndarray], after: list[np.ndarray]) -> float:
    """The largest root mean square change of any output, relative to its spread."""
    return max(
        float(np.sqrt(np.mean(np.square(new - old)))) / spread(old)
        for old, new in zip(before, after, strict=True)
    )
