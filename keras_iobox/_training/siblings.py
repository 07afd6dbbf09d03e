"""Keeping Keras's own callbacks from bringing back the model of an earlier stage."""

from typing import Any

import keras

from keras_iobox._keras_internals.callbacks import (
    forget_best,
    has_stopped_at,
    saves_after_batch,
    take_back_stop,
    tuner_objectives,
)
from keras_iobox._training.checkpoints import BestOnly, Level
from keras_iobox._training.stores import store_of
from keras_iobox._training.tuner import TunerCheckpoint


class Siblings:
    """The other callbacks of a fit.

    Attributes:
        callbacks: What the fit is to call. Each callback that keeps a best model is wrapped.
    """

    def __init__(self, callbacks: list[keras.callbacks.Callback]) -> None:
        self.callbacks = [_wrapped(callback) for callback in callbacks]

        def of(kind: type) -> list[Any]:
            return [callback for callback in self.callbacks if isinstance(callback, kind)]

        self._stoppers = of(keras.callbacks.EarlyStopping)
        self._reducers = of(keras.callbacks.ReduceLROnPlateau)
        self._best_only = of(BestOnly)
        self._tuners = of(TunerCheckpoint)
        self._stores = list(filter(None, map(store_of, callbacks)))
        self.backups = of(keras.callbacks.BackupAndRestore)

    @property
    def keeps_best(self) -> bool:
        return bool(self._best_only or self._tuners)

    @property
    def shortest_plateau(self) -> int | None:
        """The fewest epochs after which `EarlyStopping` can stop a fit, if there is one."""
        return min((stopper.patience + 1 for stopper in self._stoppers), default=None)

    def check_tuner(self, fixed_epochs: list[float], epochs: int) -> None:
        if self._tuners and (latest := max(fixed_epochs, default=0)) >= epochs:
            raise ValueError(
                f"KerasTuner scores a trial by its compressed epochs, but a stage ends at epoch "
                f"{latest:g} and this trial has epochs={epochs}. Leave `start_from_epoch` and "
                "`end_epoch` out, so that the stages fit into each trial, or raise `epochs`."
            )

    def begin(self, came_compressed: bool) -> None:
        for checkpoint in self._best_only:
            checkpoint.begin(came_compressed)

    def enter(self, level: Level) -> None:
        for checkpoint in (*self._best_only, *self._tuners):
            checkpoint.enter(level)

    def saving_after(self, batch: int) -> list[keras.callbacks.Callback]:
        savers = [*(store.checkpoint for store in self._stores), *self.backups]
        return [saver for saver in savers if saves_after_batch(saver, batch)]

    def overrule_plateau(self, model: keras.Model, epoch: int) -> bool:
        """If `EarlyStopping` has just stopped the fit, go on from its best weights instead."""
        stoppers = [stopper for stopper in self._stoppers if has_stopped_at(stopper, epoch)]
        for stopper in stoppers:
            model.stop_training = False
            best_weights = take_back_stop(stopper)
            if best_weights is not None:
                model.set_weights(best_weights)
        return bool(stoppers)

    def before_change(self, starts_anew: bool) -> None:
        """Forget the scores of the model so far. `starts_anew` is False inside a ramp.

        No plateau may end a ramp, but one may lower its learning rate.
        """
        for checkpoint in self._best_only:
            checkpoint.keep_uncompressed()
        for stopper in self._stoppers:
            forget_best(stopper)
        if starts_anew:
            for reducer in self._reducers:
                forget_best(reducer)

    def save_if_stale(self, changed_at_the_end: bool, epoch: int, batch: int) -> None:
        """Write each checkpoint that has not seen the last stage."""
        for checkpoint in (*self._best_only, *self._tuners):
            checkpoint.save_if_stale(epoch, batch)
        for store in self._stores:
            if changed_at_the_end and not store.checkpoint.save_best_only:
                store.save_unscored(epoch, batch)


def _wrapped(callback: keras.callbacks.Callback) -> Any:
    if tuner_objectives(callback):
        return TunerCheckpoint(callback)
    store = store_of(callback)
    return BestOnly(store) if store and callback.save_best_only else callback
