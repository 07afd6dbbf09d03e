"""One coordinator a fit: it owns the schedule, the projections and the clean-up."""

import math
import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import keras

from keras_iobox._graph.layers import non_finite
from keras_iobox._keras_internals import new_train_function, run_next_step_with
from keras_iobox._training import journal
from keras_iobox._training.schedule import Schedule
from keras_iobox._training.siblings import Siblings
from keras_iobox._training.state import FitState

if TYPE_CHECKING:
    from keras_iobox._training.stage import Stage

# Steps between the work done outside the train function, such as tying clusters again.
_INTERVAL = 32
# A fit with a gradual stage does that work about this many times, if its steps allow.
_GRADUAL_ROUNDS, _SHORTEST_INTERVAL = 500, 4
# In the fit's last steps the groups are fixed and tied more often, so that the centroids and the
# biases adapt to the final weights. At 4 clusters this is worth over half a point.
_FINALE_STEPS, _FINALE_INTERVAL = 100, 2

Logs = dict[str, Any] | None


class Coordinator(keras.callbacks.Callback):
    """Runs first in the list, so that other callbacks only ever see settled weights.

    What must come after them, such as overruling `EarlyStopping`, runs from a second callback
    at the list's end.
    """

    @classmethod
    def enlist(cls, stage: "Stage", callbacks: keras.callbacks.CallbackList) -> None:
        if not isinstance(callbacks.callbacks[0], cls):
            first = cls(Siblings(callbacks.callbacks))
            first.set_model(stage.model)
            last = keras.callbacks.LambdaCallback(
                on_train_begin=first.after_train_begin,
                on_epoch_begin=first.after_epoch_begin,
                on_train_batch_begin=first.after_train_batch_begin,
                on_epoch_end=first.after_epoch_end,
                on_train_end=first.after_train_end,
            )
            callbacks.callbacks = [first, *callbacks.callbacks, last]
        stages = callbacks.callbacks[0].stages
        if stage not in stages:
            stages.append(stage)
            stages.sort(key=lambda stage: stage.order)

    def __init__(self, siblings: Siblings) -> None:
        super().__init__()
        self.stages: list[Stage] = []
        self._siblings = siblings

    def on_train_begin(self, logs: Logs = None) -> None:
        params = self.stages[0].params or {}
        if params.get("epochs") is None:
            raise ValueError(
                "The keras_iobox callbacks need to know the number of epochs. Pass `fit` a plain "
                "list of callbacks, or give your `CallbackList` `epochs=` and `steps=`."
            )
        self._epochs: int = params["epochs"]
        self._steps: int | None = params.get("steps")
        self._fit = FitState(self.model)
        for stage in self.stages:
            stage.prepare(self._fit)
        for stage in self.stages:
            stage.result = None
        self._schedule = self._plan(0)
        self._is_planned = self._has_changed = False
        self._now = self._settled_at = self._changed_at = 0.0
        self._epoch = self._batch = self._free_steps = 0
        self._training: tuple[Callable[..., Any], list[Any]] | None = None
        self._traced_rules: list[Any] = []
        self._loss_is_finite = True

    def after_train_begin(self, logs: Logs = None) -> None:
        fit = self._fit
        fit.adopt_weights()  # Only now has BackupAndRestore put its weights back.
        holds = fit.holds.values()
        self._came_compressed = any(hold.ties or hold.zeros is not None for hold in holds)
        for entries in filter(None, map(journal.read, self._siblings.backups[:1])):
            if entries["stages"] == self._names() and entries["epochs"] == self._epochs:
                self._schedule, self._is_planned = self._plan(entries["start"]), True
                self._schedule.times = list(entries["times"])
                for stage, result in zip(self.stages, entries["results"], strict=True):
                    if result is not None:
                        stage.result = result
                        stage.resume(fit, result)
                        self._has_changed = True
                        self._changed_at = max(self._changed_at, result.epoch)
        self._retrace()

    def after_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        self._epoch = epoch
        self._now = self._settled_at = float(epoch)
        if not self._is_planned:
            self._schedule, self._is_planned = self._plan(self._now), True
            self._changed_at = self._now
        self._apply_due()

    def after_train_batch_begin(self, batch: int, logs: Logs = None) -> None:
        self._batch = batch
        self._now = self._epoch + (batch / self._steps if self._steps else 0)
        if self._free_steps >= self._interval():
            self._settle()
        self._apply_due()
        self._free_steps += self._fit.model.steps_per_execution
        if self._training is not None:
            run_next_step_with(self._fit.model, *self._training)

    def on_train_batch_end(self, batch: int, logs: Logs = None) -> None:
        if savers := self._siblings.saving_after(batch):
            self._settle_exactly()
            self._write_journal(savers)

    def on_test_begin(self, logs: Logs = None) -> None:
        if hasattr(self, "_fit"):  # Not in a plain `evaluate`.
            self._end_epoch()

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        self._loss_is_finite = math.isfinite((logs or {}).get("loss", 0))
        self._end_epoch()
        self._write_journal([b for b in self._siblings.backups if b.save_freq == "epoch"])

    def after_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        self._steps = self._steps or self._batch + 1
        pending = self._pending()
        can_go_on = pending and self._loss_is_finite and epoch + 1 < self._epochs
        if can_go_on and self._siblings.overrule_plateau(self.model, epoch):
            for hold in self._fit.holds.values():
                hold.write(hold.read())  # The restored weights may be grouped differently.
            self._schedule.hasten(pending, epoch + 1)

    def after_train_end(self, logs: Logs = None) -> None:
        self._fit.project()  # EMA and restored best weights have had their say by now.
        pending = [self.stages[index] for index in self._pending()]
        if self._loss_is_finite:
            for stage in pending:
                self._apply(stage, recovered=False)
            self._siblings.save_if_stale(bool(pending), self._epoch, self._batch, logs or {})
        elif pending:
            names = ", ".join(type(stage).__name__ for stage in pending)
            warnings.warn(f"The loss is not finite, so {names} was not applied.", stacklevel=2)
        del self._fit, self._training, self._traced_rules

    def _sync(self) -> None:
        """On JAX, reading `self.model` brings the weights back from the train function."""
        _ = self.model

    def _plan(self, start: float) -> Schedule:
        return Schedule([stage.moments for stage in self.stages], start, self._epochs)

    def _before_change(self) -> None:
        if not self._has_changed:
            self._siblings.keep_uncompressed(overwrite=not self._came_compressed)
        self._has_changed = True
        self._siblings.forget_best()

    def _names(self) -> tuple[str, ...]:
        return tuple(type(stage).__name__ for stage in self.stages)

    def _pending(self) -> list[int]:
        pending = [index for index, stage in enumerate(self.stages) if stage.result is None]
        return sorted(pending, key=self._schedule.due) if self._is_planned else pending

    def _apply_due(self) -> None:
        due = [index for index in self._pending() if self._schedule.due(index) <= self._now]
        for index in due:
            self._settle()
            self._apply(self.stages[index], recovered=True)
        if due:
            self._retrace()

    def _apply(self, stage: "Stage", recovered: bool) -> None:
        self._sync()
        if broken := non_finite(self._fit.model):
            raise ValueError(
                f"{type(stage).__name__} needs finite weights, but {broken[0]} holds NaN or "
                f"infinite values after {self._now:g} epochs. Lower the learning rate, clip the "
                "gradients, or look for gaps in the data."
            )
        self._before_change()
        stage.result = replace(stage.apply(self._fit), epoch=self._now, recovered=recovered)
        self._changed_at = self._now
        self._fit.restart_averages()
        if stage.verbosity:
            when = f"after {self._now:.3g} epochs" if recovered else "at the end, with no recovery"
            skipped = f" ({len(stage.result.skipped)} skipped)" if stage.result.skipped else ""
            new_line = "\n" if self._now % 1 else ""  # Keras's progress bar may be mid-line.
            print(f"{new_line}{type(stage).__name__} {when}: {stage.result.summary()}{skipped}")

    def _retrace(self) -> None:
        """Make a new train function, if a box or a mask has changed since the last one."""
        holds = self._fit.holds.values()
        rules = [rule for hold in holds for rule in (hold.box, hold.zeros) if rule is not None]
        if list(map(id, rules)) != list(map(id, self._traced_rules)):
            constraints = [(hold.variable, c) for hold in holds if (c := hold.constraint())]
            self._training = new_train_function(self.model), constraints
            self._traced_rules = rules

    def _interval(self) -> int:
        if self._in_finale():
            return _FINALE_INTERVAL
        if not self._steps or not any(map(self._schedule.is_gradual, range(len(self.stages)))):
            return _INTERVAL
        steps = int(self._steps * (self._epochs - self._schedule.start))
        return min(max(steps // _GRADUAL_ROUNDS, _SHORTEST_INTERVAL), _INTERVAL)

    def _in_finale(self) -> bool:
        left = self._epochs - self._now
        near_end = self._steps is not None and left * self._steps <= _FINALE_STEPS
        return near_end and left <= (self._epochs - self._changed_at) / 4

    def _end_epoch(self) -> None:
        stopped_inside = self._fit.model.stop_training and self._steps
        self._now = self._now if stopped_inside else self._epoch + 1.0
        self._settle_exactly()

    def _settle_exactly(self) -> None:
        if self._free_steps:
            self._settle()
            self._fit.project()

    def _settle(self) -> None:
        """Do the work that the free steps since the last call have made necessary."""
        if not self._free_steps:
            return
        self._sync()
        finale = self._in_finale()
        for hold in self._fit.holds.values():
            hold.follow_training(regroup=not finale)
        for stage in self.stages:
            if stage.result is not None:
                stage.follow(self._fit, finale)
        for index in self._pending():
            if done := self._schedule.progress(index, self._now):
                if self._schedule.is_gradual(index):
                    self._before_change()
                share = done - self._schedule.progress(index, self._settled_at)
                self.stages[index].lead_up(self._fit, done, share)
        self._free_steps, self._settled_at = 0, self._now

    def _write_journal(self, savers: list[keras.callbacks.Callback]) -> None:
        entries = {
            "stages": self._names(),
            "epochs": self._epochs,
            "start": self._schedule.start,
            "times": self._schedule.times,
            "results": [stage.result for stage in self.stages],
        }
        for backup in savers:
            if backup in self._siblings.backups:
                journal.write(backup, entries)
