"""Running a file on examples, and comparing it with a Keras model."""

import functools
import time
from typing import Any, NamedTuple

import keras
import numpy as np

from keras_iobox._data import Batch, to_numpy, to_tensors
from keras_iobox._device import flatbuffer
from keras_iobox._device.layers import step_of
from keras_iobox._device.ranges import infer, rounders
from keras_iobox._device.runtimes import Example, LiteRT, Runtime
from keras_iobox._graph.graph import Graph
from keras_iobox._graph.probes import inference, together
from keras_iobox._keras_internals.layers import on_call
from keras_iobox._methods.grids import rms
from keras_iobox._pruning.calibration import as_table, distance

# A latency is the median over this long, and over at least this many runs.
_TIMING_SECONDS, _FEWEST_RUNS = 0.1, 9
_TRACED_ROWS = 16  # Enough for an rms, even of a tensor with a few numbers a row.
# A tensor departs at this share of the largest error that any tensor has.
_DEPARTURE = 0.25
_MOST_QUANTITIES = 16  # More columns are taken for features, of which the narrow matter little.
_CONSTANT = 1e-4  # A standard deviation over the mean, below which it may be float32's own error.


class Agreement(NamedTuple):
    """How a file's outputs compare with a model's.

    Attributes:
        error: The largest rms difference of any output, over its standard deviation across rows.
            A regression's columns each count against their own.
        same_top_class: The share of rows and positions whose largest output is the same one, for
            the output where that is lowest. None if no output has several columns.
    """

    error: float
    same_top_class: float | None


def flat_inputs(model: keras.Model, batch: Batch) -> Example:
    """The batch's inputs in the order, dtypes and ranks of the model's."""
    graph = Graph(model)
    if graph.inputs:
        arrays = [to_numpy(tensor) for tensor in graph.feed(to_tensors(batch.x)).values()]
    else:
        arrays = [to_numpy(tensor) for tensor in keras.tree.flatten(to_tensors(batch.x))]
    return [array.astype("float32") if array.dtype.kind == "f" else array for array in arrays]


def as_examples(model: keras.Model, batches: list[Batch]) -> list[Example]:
    """The batches one row at a time, which is how a device takes them."""
    flat = [flat_inputs(model, batch) for batch in batches]
    return [[array[[row]] for array in own] for own in flat for row in range(len(own[0]))]


def model_outputs(model: keras.Model, batches: list[Batch]) -> list[np.ndarray]:
    with inference():
        results = [keras.tree.flatten(infer(model, batch)) for batch in batches]
    return [np.concatenate(list(map(to_numpy, parts))) for parts in zip(*results, strict=True)]


def file_outputs(runtime: Runtime, examples: list[Example]) -> list[np.ndarray]:
    return [np.concatenate(parts) for parts in zip(*map(runtime, examples), strict=True)]


def agreement(expected: list[np.ndarray], found: list[np.ndarray]) -> Agreement:
    before, after = ([as_table(a.astype("float32")) for a in own] for own in (expected, found))
    shares = [
        float(np.mean(old[np.arange(len(old)), new.argmax(axis=1)] == old.max(axis=1)))
        for old, new in zip(before, after, strict=True)
        if old.shape[1] > 1
    ]
    finite = all(np.isfinite(table).all() for table in (*before, *after))
    pairs = zip(before, after, strict=True)
    by_column = [_channel_error(old, new) for old, new in pairs if _may_differ_in_scale(old)]
    error = max([distance(before, after), *by_column]) if finite else np.inf
    return Agreement(error, min(shares, default=None))


def _may_differ_in_scale(table: np.ndarray) -> bool:
    """Whether the columns may be separate quantities, of which one step wipes out the small."""
    are_probabilities = table.min() >= 0 and table.max() <= 1
    return table.shape[1] <= _MOST_QUANTITIES and not are_probabilities


def latency(runtime: Runtime, example: Example) -> float:
    """The median seconds for one example."""
    runtime(example)
    times: list[float] = []
    end = time.perf_counter() + _TIMING_SECONDS
    while len(times) < _FEWEST_RUNS or time.perf_counter() < end:
        start = time.perf_counter()
        runtime.repeat()
        times.append(time.perf_counter() - start)
    return float(np.median(times))


def first_departure(aware: keras.Model, converted: bytes, batch: Batch) -> tuple[str, float] | None:
    """The first layer whose tensor in the file is far from the model's, and its relative error.

    The file's tensors have lost their names, so they are known by their step and their size.
    """
    seen: list[tuple[str, float, np.ndarray]] = []

    def watch(name: str, call: Any, *args: Any, **kwargs: Any) -> tuple:
        tensor, limits = call(*args, **kwargs)
        seen.append((name, float(step_of(to_numpy(limits))), to_numpy(tensor)[:_TRACED_ROWS]))
        return tensor, limits

    taps = (on_call(layer, functools.partial(watch, layer.name)) for layer in rounders(aware))
    with inference(), together(taps):
        infer(aware, batch)
    runtime = LiteRT(flatbuffer.with_activations_as_outputs(converted))
    rows = [runtime(example) for example in as_examples(aware, [batch])[:_TRACED_ROWS]]
    tables = [np.stack([row.ravel() for row in own]) for own in zip(*rows, strict=True)]
    in_file = list(zip(runtime.output_steps, tables, strict=True))
    errors: dict[str, float] = {}
    for name, step, tensor in seen:
        expected = tensor.reshape(len(tensor), -1)
        alike = (a for s, a in in_file if a.shape == expected.shape and np.isclose(s, step, atol=0))
        if found := [_channel_error(tensor, values.reshape(tensor.shape)) for values in alike]:
            errors[name.removesuffix("_rounded")] = min(found)
    bar = _DEPARTURE * max(errors.values(), default=0)
    return next(((name, error) for name, error in errors.items() if error > bar), None)


def _channel_error(expected: np.ndarray, found: np.ndarray) -> float:
    """The rms over channels of min(1, rms error / standard deviation).

    An error over the whole tensor would hide the narrow channels that rounding wipes out.
    """
    variances = as_table(expected).var(axis=0, dtype=np.float64)
    errors = np.square(as_table(found - expected)).mean(axis=0)
    varies = variances > np.square(_CONSTANT * as_table(expected).mean(axis=0))
    return rms(np.sqrt(np.minimum(errors[varies] / variances[varies], 1))) if varies.any() else 0
