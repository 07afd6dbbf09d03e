"""Running a model on fixed rows, through the `evaluate` and `predict` that its user calls."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import keras
import numpy as np

from keras_iobox._data import Batch, Replayed, concatenate, for_keras, has_preprocessor, to_tensors
from keras_iobox._graph.layers import is_stateful, parts
from keras_iobox._keras_internals.data import reporting_each_batch
from keras_iobox._keras_internals.layers import with_mask_of


def method(model: keras.Model, name: str) -> Callable[..., Any]:
    """The model's `fit`, `evaluate` or `predict`, for data that is already preprocessed."""
    owner = keras.Model if has_preprocessor(model) else type(model)
    return functools.partial(getattr(owner, name), model)


def has_state(model: keras.Model) -> bool:
    return any(map(is_stateful, parts(model)))


def reset_states(model: keras.Model) -> None:
    for layer in filter(is_stateful, parts(model)):
        layer.reset_state()


class Predictor:
    """Predicts in place of the `original`, as a file does, and is scored as that one is."""

    def __init__(self, original: keras.Model) -> None:
        self.original = original

    def outputs(self, rows: Batch) -> list[np.ndarray]:
        """Flat, in the order of the original's."""
        raise NotImplementedError

    def with_outputs(self, batches: list[Batch]) -> Iterator[tuple[Batch, Any]]:
        for batch in batches:
            # For its masks and its `add_loss` terms.
            own = self.original(to_tensors(batch.x), training=False)
            yield batch, in_place_of(own, self.outputs(batch))


def _running_logs(model: keras.Model, pairs: Iterable[tuple[Batch, Any]]) -> list[dict[str, Any]]:
    """What `evaluate` would log after each batch, if the model gave the outputs beside it."""
    logs, total, count = [], 0.0, 0
    model.reset_metrics()
    for batch, outputs in pairs:
        x, y, sample_weight = to_tensors(batch)
        loss = model.compute_loss(x, y, outputs, sample_weight)
        total, count = total + batch.size * as_number(loss), count + batch.size
        metrics = model.compute_metrics(x, y, outputs, sample_weight)
        logs.append({**metrics, "loss": total / count})
    return logs


def in_place_of(nest: Any, values: list[Any]) -> Any:
    """`values`, with the structure, shapes, dtypes and masks of a model's outputs."""
    tensors = [
        with_mask_of(old, keras.ops.broadcast_to(keras.ops.cast(new, old.dtype), old.shape))
        for old, new in zip(keras.tree.flatten(nest), values, strict=True)
    ]
    return keras.tree.pack_sequence_as(nest, tensors)


def predict(model: keras.Model | Predictor, rows: Batch, batch_size: int) -> Any:
    if isinstance(model, Predictor):
        return model.outputs(rows)
    outputs = method(model, "predict")(for_keras(rows).x, batch_size=batch_size, verbose=0)
    reset_states(model)
    return outputs


class Reading(NamedTuple):
    """A metric's value on all rows, and the part that each batch had in it, as its own value."""

    value: float
    batches: np.ndarray


class _RunningLogs(keras.callbacks.Callback):
    def __init__(self) -> None:
        super().__init__()
        self.logs: list[dict[str, Any]] = []

    def on_test_batch_end(self, batch: int, logs: dict[str, Any] | None = None) -> None:
        self.logs.append(dict(logs or {}))


class Rows:
    """Labelled batches, always in the same order, so that two models can be compared by batch."""

    def __init__(self, batches: list[Batch]) -> None:
        self._batches = batches
        self.sizes = np.array([batch.size for batch in batches])
        self._arguments: dict[str, Any]
        same_shape = len({batch.row_shapes for batch in batches}) == 1
        if same_shape and (self.sizes[:-1] == self.sizes.max()).all():
            arrays = for_keras(concatenate(batches))
            self._arguments = {**arrays._asdict(), "batch_size": int(self.sizes.max())}
        else:
            self._arguments = {"x": Replayed([for_keras(batch).as_tuple() for batch in batches])}

    def evaluate(self, model: keras.Model | Predictor) -> dict[str, Reading]:
        if isinstance(model, Predictor):
            logs = _running_logs(model.original, model.with_outputs(self._batches))
            final = logs[-1]
        else:
            record = _RunningLogs()
            with reporting_each_batch(model):
                final = method(model, "evaluate")(
                    **self._arguments, callbacks=[record], verbose=0, return_dict=True
                )
            reset_states(model)
            logs = record.logs
        return _readings(logs, final, self.sizes)


class RelabelledRows:
    """`Rows` with many draws of labels, for which the model runs only once.

    It must have no masks on its outputs and no `add_loss` terms, as `predict` gives neither.
    """

    def __init__(self, by_batch: list[list[Batch]], structure: Any) -> None:
        self._by_batch, self._structure = by_batch, structure
        self._sizes = np.array([[batch.size for batch in draws] for draws in by_batch])
        self.sizes = self._sizes.T.ravel()

    def evaluate(self, model: keras.Model | Predictor) -> dict[str, Reading]:
        outputs = (predict(model, draws[0], draws[0].size) for draws in self._by_batch)
        return self.score(model.original if isinstance(model, Predictor) else model, outputs)

    def score(self, model: keras.Model, outputs: Iterable[Any]) -> dict[str, Reading]:
        """From the `outputs` for each batch. In the readings, the batches come draw by draw."""

        def pairs() -> Iterator[tuple[Batch, Any]]:
            for draws, own in zip(self._by_batch, outputs, strict=True):
                nest = keras.tree.pack_sequence_as(self._structure, keras.tree.flatten(own))
                yield from zip(draws, itertools.repeat(to_tensors(nest)))

        logs = _running_logs(model, pairs())
        return {
            name: Reading(value, batches.reshape(self._sizes.shape).T.ravel())
            for name, (value, batches) in _readings(logs, logs[-1], self._sizes.ravel()).items()
        }


def _readings(
    logs: list[dict[str, Any]], final: dict[str, Any], sizes: np.ndarray
) -> dict[str, Reading]:
    """Keras gives the running value r_i after n_i rows, so batch i has the value

        (n_i r_i - n_(i-1) r_(i-1)) / (n_i - n_(i-1))

    That is exact for a mean, and right to first order for a metric such as AUC.
    """
    readings = {}
    for name, value in final.items():
        running = np.array([as_number(found.get(name, value)) for found in logs])
        totals = np.diff(running * np.cumsum(sizes), prepend=0)
        readings[name] = Reading(as_number(value), totals / sizes)
    return readings


def as_number(value: Any) -> float:
    """A metric with a value for each class counts by their mean."""
    return value if isinstance(value, float) else float(np.mean(keras.ops.convert_to_numpy(value)))


def interleaved(batches: list[Batch]) -> list[Batch]:
    """One batch of each shape comes first: see `BATCHES_THAT_SET_SHAPES`."""
    first = {batch.row_shapes: batch for batch in reversed(batches)}
    leading = {id(batch) for batch in first.values()}
    return sorted(batches, key=lambda batch: id(batch) not in leading)
