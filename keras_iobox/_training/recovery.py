"""Whether the model could still learn after a stage had changed it."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import keras

from keras_iobox._data import to_numpy
from keras_iobox._keras_internals.optimizers import leaf_optimizers

# Below this share of its peak, a learning rate is as good as zero. Step decays stop above it.
_LEAST_LEARNING_RATE = 1e-4


class Recovery:
    """Watches the learning rate, and keeps `recovered` true to it in the results of `stages`."""

    def __init__(self, stages: Sequence[Any]) -> None:
        self._stages, self._peak = stages, 0.0

    def before_epoch(self, model: keras.Model) -> None:
        self._peak = max(self._peak, _learning_rate(model))

    def is_learning(self, model: keras.Model) -> bool:
        return _learning_rate(model) > _LEAST_LEARNING_RATE * self._peak

    def after_steps(self, model: keras.Model) -> None:
        """A learning rate can rise again, after a warm-up or a restart."""
        if self._unrecovered() and self.is_learning(model):
            for stage in self._unrecovered():
                stage.result = replace(stage.result, recovered=True)

    def warn_if_missing(self) -> None:
        if names := ", ".join(type(stage).__name__ for stage in self._unrecovered()):
            warnings.warn(
                "The learning rate had fallen to zero, so the model could not recover from "
                f"{names}. Lower `start_from_epoch` and `end_epoch`, or let the rate decay later.",
                stacklevel=2,
            )

    def _unrecovered(self) -> list[Any]:
        return [stage for stage in self._stages if stage.result and not stage.result.recovered]


def _learning_rate(model: keras.Model) -> float:
    rates = (float(to_numpy(leaf.learning_rate)) for leaf in leaf_optimizers(model.optimizer))
    return max(rates, default=1.0)
