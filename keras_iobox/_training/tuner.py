"""Having KerasTuner choose among compressed models only."""

import math
from collections import Counter
from typing import Any

import keras

from keras_iobox._keras_internals.callbacks import tuner_objectives
from keras_iobox._keras_internals.saving import files
from keras_iobox._training.checkpoints import UNCOMPRESSED, Level

type Logs = dict[str, Any] | None


class TunerCheckpoint:
    """Stands in the callback list for the one with which KerasTuner keeps a trial's best epoch."""

    def __init__(self, callback: keras.callbacks.Callback) -> None:
        self._callback, self._level = callback, UNCOMPRESSED
        # How often each metric was logged before the last stage.
        self._too_early: Counter[str] = Counter()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._callback, name)

    def enter(self, level: Level) -> None:
        self._level = level

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        if self._level.is_final:
            self._callback.on_epoch_end(epoch, logs)
        else:
            self._too_early.update(list(logs or {}))

    def on_train_end(self, logs: Logs = None) -> None:
        """The tuner ranks a trial by the best epoch of its history, so rule the early ones out."""
        history = self._callback.model.history.history
        for objective in tuner_objectives(self._callback):
            worst = math.inf if objective.direction == "min" else -math.inf
            for index in range(self._too_early[objective.name]):
                history[objective.name][index] = worst
        self._callback.on_train_end(logs)

    def save_if_stale(self, epoch: int, batch: int) -> None:
        if not files.exists(self._callback.filepath):
            self._callback.model.save_weights(self._callback.filepath)
