"""Running a model on fixed rows, through the `evaluate` and `predict` that its user calls."""

import functools
from collections.abc import Callable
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

    def running_logs(self, batches: list[Batch]) -> list[dict[str, Any]]:
        """What `evaluate` would log after each batch."""
        model, logs, total, count = self.original, [], 0.0, 0
        model.reset_metrics()
        for batch in batches:
            x, y, sample_weight = to_tensors(batch)
            own = model(x, training=False)  # For its masks and its `add_loss` terms.
            outputs = in_place_of(own, self.outputs(batch))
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
        """Keras gives the running value r_i after n_i rows, so batch i has the value

            (n_i r_i - n_(i-1) r_(i-1)) / (n_i - n_(i-1))

        That is exact for a mean, and right to first order for a metric such as AUC.
        """
        if isinstance(model, Predictor):
            logs = model.running_logs(self._batches)
            final = logs[-1]
        else:
            record = _RunningLogs()
            with reporting_each_batch(model):
                final = method(model, "evaluate")(
                    **self._arguments, callbacks=[record], verbose=0, return_dict=True
                )
            reset_states(model)
            logs = record.logs
        readings = {}
        for name, value in final.items():
            running = np.array([as_number(found.get(name, value)) for found in logs])
            totals = np.diff(running * np.cumsum(self.sizes), prepend=0)
            readings[name] = Reading(as_number(value), totals / self.sizes)
        return readings


def as_number(value: Any) -> float:
    """A metric with a value for each class counts by their mean."""
    return value if isinstance(value, float) else float(np.mean(keras.ops.convert_to_numpy(value)))


def interleaved(batches: list[Batch]) -> list[Batch]:
    """One batch of each shape comes first: see `BATCHES_THAT_SET_SHAPES`."""
    first = {batch.row_shapes: batch for batch in reversed(batches)}
    leading = {id(batch) for batch in first.values()}
    return sorted(batches, key=lambda batch: id(batch) not in leading)
