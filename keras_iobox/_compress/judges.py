"""Scoring a model on validation data, against the original."""

import math
from typing import Any, Protocol

import keras

from keras_iobox._compress.data import Data
from keras_iobox._data import evaluate, stream, to_numpy
from keras_iobox._keras_internals import higher_is_better
from keras_iobox._pruning.calibration import Calibration, distance

_ACCURACY_DROP, _SHARE_DROP, _DISTANCE_DROP = 0.01, 0.05, 0.1


class Judge(Protocol):
    """`sign` is 1 if a higher score is better, and -1 if a lower one is."""

    monitor: str
    baseline: float
    default_drop: float
    sign: int

    def score(self, model: keras.Model) -> float: ...


def has_metrics(model: keras.Model, data: Any) -> bool:
    """Whether `evaluate` can score the model: it is compiled, and has labels if it needs any."""
    return model.compiled and (model.loss is None or next(stream(data)[0]).y is not None)


def checked_metrics(
    model: keras.Model, data: Any, name: str, batch_size: int | None = None
) -> dict[str, float]:
    try:
        found = evaluate(model, data, batch_size)
    except Exception as error:  # Each backend has its own exceptions.
        raise ValueError(
            f"`{name}` does not fit the model {model.name!r}. Pass what `fit` takes, such as "
            f"`(x, y)`. Evaluating it gave: {error}"
        ) from error
    if not math.isfinite(found.get("loss", 0)):
        raise ValueError(
            f"The model's loss on `{name}` is {found['loss']}, and must be finite. "
            "Look for gaps (NaN) in the data, and for labels out of range."
        )
    return found


class MetricJudge:
    def __init__(self, model: keras.Model, data: Data, monitor: str | None, mode: str) -> None:
        self._data = data
        found = checked_metrics(model, data.validation, "validation_data", data.batch_size)
        accuracies = [name for name in found if "accuracy" in name or name == "acc"]
        # One output's accuracy would leave the other outputs unguarded.
        several = any(name.endswith("_loss") for name in found) or _outputs(model) > 1
        default = accuracies[0] if accuracies and not several else "loss"
        self.monitor = monitor if monitor in found else (monitor or default).removeprefix("val_")
        if self.monitor not in found:
            raise ValueError(
                f"`monitor` must be one of the model's compiled metrics, {list(found)}. "
                f"Received: monitor={monitor!r}"
            )
        self.baseline, self._penalty = found[self.monitor], _penalty(model)
        if not math.isfinite(self.baseline):
            raise ValueError(
                f"The model's {self.monitor} on the validation data is {self.baseline}, and a "
                "budget needs a finite number. Choose another `monitor`."
            )
        self.sign = self._direction(model, mode)
        size = abs(self.baseline - self._penalty * (self.monitor == "loss"))
        self.default_drop = _ACCURACY_DROP if self.monitor in accuracies else _SHARE_DROP * size

    def _direction(self, model: keras.Model, mode: str) -> int:
        if mode != "auto":
            return 1 if mode == "max" else -1
        higher = False if self.monitor.endswith("loss") else higher_is_better(model, self.monitor)
        if higher is None:
            raise ValueError(
                f"Keras cannot tell whether a higher or a lower {self.monitor!r} is better. "
                'Pass `mode="max"` or `mode="min"`.'
            )
        return 1 if higher else -1

    def score(self, model: keras.Model) -> float:
        found = evaluate(model, self._data.validation, self._data.batch_size)
        if self.monitor != "loss":
            return found[self.monitor]
        # Fewer weights pay a smaller penalty, which must not hide worse predictions.
        return found["loss"] + max(self._penalty - _penalty(model), 0)


def _outputs(model: keras.Model) -> int:
    return len(getattr(model, "outputs", None) or [None])


def _penalty(model: keras.Model) -> float:
    penalised = (weight for weight in model.trainable_weights if weight.regularizer is not None)
    return sum(float(to_numpy(weight.regularizer(weight))) for weight in penalised)


class DistanceJudge:
    """With no labels: the outputs' rms change, over their standard deviation across examples."""

    monitor, baseline, default_drop, sign = "distance", 0.0, _DISTANCE_DROP, -1

    def __init__(self, model: keras.Model, rows: Calibration) -> None:
        self._rows = rows
        self._outputs = rows.outputs(rows.batches, model=model)

    def score(self, model: keras.Model) -> float:
        return distance(self._outputs, self._rows.outputs(self._rows.batches, model=model))
