"""A checked sample of the user's data, sized so that the model's activations fit in memory."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from keras_iobox._data import Batch, rebatch, sample, stream, to_numpy, to_tensors
from keras_iobox._graph.probes import inference, largest_activation

_MOST_ROWS = 4096
_FEWEST_ROWS = 16
_REFERENCE_BATCHES = 8
# Numbers in the model's largest activation, over the whole sample and over one batch.
_SAMPLE_NUMBERS = 10**8
_BATCH_NUMBERS = 2**23


class Calibration:
    """`batches` to choose and refit on, and with `withhold` a quarter of the rows `withheld`."""

    def __init__(
        self,
        model: keras.Model,
        data: Any,
        withhold: bool,
        rng: np.random.Generator,
        name: str = "data",
    ) -> None:
        self._model = model
        try:
            batches, finite = stream(data)
            first = next(batches)
            largest = largest_activation(model, to_tensors(first.take(slice(1)).x))
        except Exception as error:  # Each backend and data type has its own exceptions.
            expected = [tensor.shape for tensor in getattr(model, "inputs", None) or ()]
            raise ValueError(
                f"`{name}` does not fit the model {model.name!r}. Pass what `fit` takes: `x`, a "
                f"tuple `(x, y)` or a dataset, whose inputs are numbers with shapes {expected}. "
                f"Reading it gave: {str(error) or 'no rows'}"
            ) from error
        rows = int(np.clip(_SAMPLE_NUMBERS // largest, 2 * _FEWEST_ROWS, _MOST_ROWS))
        parts = sample(
            (_finite(b, name) for b in itertools.chain([first], batches)), finite, rows, rng
        )
        if (count := sum(part.size for part in parts)) < _FEWEST_ROWS:
            raise ValueError(
                f"`{name}` has {count} rows, and calibration needs at least {_FEWEST_ROWS}. "
                "Pass more; about 1,000 serve well."
            )
        size = int(np.clip(_BATCH_NUMBERS // largest, 1, 1024))
        # Alternate rows are withheld, since streams of uneven shapes give many small parts.
        places = np.split(np.arange(count), np.cumsum([part.size for part in parts]))
        held = [(place % 4 == 0) & withhold for place in places]
        self.batches = rebatch((p.take(~rows) for p, rows in zip(parts, held, strict=False)), size)
        self.withheld = rebatch((p.take(rows) for p, rows in zip(parts, held, strict=False)), size)

    @functools.cached_property
    def reference(self) -> list[np.ndarray]:
        """Some outputs of the model, as it is at the first use, which give their usual range."""
        return self.outputs(self.batches[:_REFERENCE_BATCHES])

    def outputs(
        self, batches: list[Batch], weights: Sequence[Any] = (), model: keras.Model | None = None
    ) -> list[np.ndarray]:
        """Each floating-point output, with one row for each example and position."""
        run = self._model if model is None else model
        with inference(weights):
            results = [
                [to_numpy(tensor) for tensor in _floats(run(to_tensors(batch.x)))]
                for batch in batches
            ]
        return [np.concatenate(list(map(_as_table, parts))) for parts in zip(*results, strict=True)]


def _floats(outputs: Any) -> list[Any]:
    tensors = (tensor for tensor in keras.tree.flatten(outputs) if tensor is not None)
    return [tensor for tensor in tensors if keras.backend.is_float_dtype(tensor.dtype)]


def _as_table(output: np.ndarray) -> np.ndarray:
    return output.reshape(-1, output.shape[-1] if output.ndim > 1 else 1)


def _finite(batch: Batch, name: str) -> Batch:
    if any(array.dtype.kind == "f" and not np.isfinite(array).all() for array in batch.arrays):
        raise ValueError(
            f"`{name}` has gaps (NaN) or infinite values, and calibration needs finite numbers. "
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


def random_projection(run: Any, reference: list[np.ndarray], rng: np.random.Generator) -> Any:
    """A random sum of the outputs, whose squared gradient is their Gauss-Newton curvature."""
    total = 0.0
    for output, usual in zip(_floats(run()), reference, strict=True):
        output = keras.ops.cast(output, "float32")
        if usual.min() >= 0 and usual.max() <= 1:
            # Distance between square roots of probabilities is KL divergence, to second order.
            output, usual = keras.ops.sqrt(keras.ops.relu(output) + 1e-8), np.sqrt(usual)
        signs = rng.choice(np.array([-1, 1], np.float32), tuple(output.shape))
        scale = spread(usual) * np.sqrt(signs[0].size)
        total += keras.ops.sum(keras.ops.multiply(output, signs)) / float(scale)
    return total
