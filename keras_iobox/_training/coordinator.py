"""One coordinator a fit: it owns the schedule, the projections and the clean-up."""

import math
import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import keras

from keras_iobox._graph.layers import non_finite
from keras_iobox._keras_internals.fit import new_train_function, run_next_step_with
from keras_iobox._training import journal
from keras_iobox._training.checkpoints import Level
from keras_iobox._training.recovery import Recovery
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
            siblings = Siblings(callbacks.callbacks)
            first = cls(siblings)
            first.set_model(stage.model)
            last = keras.callbacks.LambdaCallback(
                on_train_begin=first.after_train_begin,
                on_epoch_begin=first.after_epoch_begin,
                on_train_batch_begin=first.after_train_batch_begin,
                on_epoch_end=first.after_epoch_end,
                on_train_end=first.after_train_end,
            )
            callbacks.callbacks = [first, *siblings.callbacks, last]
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
        self._siblings.check_tuner(self._fixed_moments(), self._epochs)
        self._fit = FitState(self.model)
        for stage in self.stages:
            stage.prepare(self._fit)
        for stage in self.stages:
            stage.result, stage.progress = None, {}
        self._signatures = tuple(stage.signature(self.model) for stage in self.stages)
        self._recovery = Recovery(self.stages)
        self._schedule = self._plan(0)
        self._is_planned = self._carries_on = False
        self._now = self._settled_at = self._changed_at = 0.0
        self._epoch = self._batch = self._free_steps = 0
        self._training: tuple[Callable[..., Any], list[Any]] | None = None
        self._traced_rules: list[Any] = []
        self._loss_is_finite = True

    def after_train_begin(self, logs: Logs = None) -> None:
        fit = self._fit
        fit.adopt_weights()  # Only now has BackupAndRestore put its weights back.
        came_compressed = any(hold.ties or hold.zeros is not None for hold in fit.holds.values())
        self._came_finished = self._siblings.keeps_best and all(s.is_met(fit) for s in self.stages)
        self._siblings.begin(came_compressed)
        self._last_fit = journal.last_fit.pop(fit.model, None)
        for entries in filter(None, map(journal.read, self._siblings.backups[:1])):
            if entries["stages"] == self._signatures and entries["epochs"] == self._epochs:
                self._resume(entries)
                self._schedule.times = list(entries["times"])
        self._announce_level()
        self._retrace()

    def after_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        self._epoch = epoch
        self._now = self._settled_at = float(epoch)
        if not self._is_planned:
            self._changed_at = self._now
            last = self._last_fit
            if last and last["stages"] == self._signatures and last["stopped_at"] == epoch:
                self._fit.release(last["loose_zeros"])
                self._resume(last)
                self._carries_on = True
            else:
                self._schedule, self._is_planned = self._plan(self._now), True
            self._retrace()
        self._announce_level()
        self._recovery.before_epoch(self.model)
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
        pending = self._pending_in_this_fit()
        can_go_on = pending and self._loss_is_finite and epoch + 1 < self._epochs
        if can_go_on and self._siblings.overrule_plateau(self.model, epoch):
            for hold in self._fit.holds.values():
                hold.write(hold.read())  # The restored weights may be grouped differently.
            self._schedule.hasten(pending, epoch + 1)

    def after_train_end(self, logs: Logs = None) -> None:
        self._fit.project()  # EMA and restored best weights have had their say by now.
        pending = [self.stages[index] for index in self._pending_in_this_fit()]
        if self._loss_is_finite:
            self._recovery.warn_if_missing()
            for stage in pending:
                self._apply(stage, recovered=False)
            self._siblings.save_if_stale(bool(pending), self._epoch, self._batch)
            self._hand_over()
        elif pending:
            names = ", ".join(type(stage).__name__ for stage in pending)
            warnings.warn(f"The loss is not finite, so {names} was not applied.", stacklevel=2)
        del self._fit, self._training, self._traced_rules, self._last_fit

    def _resume(self, entries: dict[str, Any]) -> None:
        self._schedule, self._is_planned = self._plan(entries["start"]), True
        saved = zip(self.stages, entries["results"], entries["progress"], strict=True)
        for stage, result, progress in saved:
            stage.result, stage.progress = result, dict(progress)
            if result is not None:
                stage.resume(self._fit, result)
                self._changed_at = max(self._changed_at, result.epoch)

    def _hand_over(self) -> None:
        """Fixed epochs count across fits, so leave what the next needs to carry on from here."""
        if not (self._is_planned and self._fixed_moments()):
            return
        journal.last_fit[self._fit.model] = {
            **self._entries(),
            "stopped_at": self._epoch + 1,
            "loose_zeros": self._fit.loose_zeros(),
        }
        if self._pending() and not self._carries_on:  # In a loop of fits, only the first warns.
            names = ", ".join(type(self.stages[index]).__name__ for index in self._pending())
            warnings.warn(
                f"This fit ended after {self._epoch + 1} epochs, before {names} was due. A next "
                f"fit with `initial_epoch={self._epoch + 1}` carries on. If none follows, raise "
                "`epochs`, or lower `start_from_epoch` and `end_epoch`.",
                stacklevel=2,
            )

    def _sync(self) -> None:
        """On JAX, reading `self.model` brings the weights back from the train function."""
        _ = self.model

    def _fixed_moments(self) -> list[float]:
        return [moment for stage in self.stages for moment in stage.moments if moment is not None]

    def _plan(self, start: float) -> Schedule:
        moments = [stage.moments for stage in self.stages]
        return Schedule(moments, start, self._epochs, self._siblings.shortest_plateau)

    def _announce_level(self) -> None:
        """Tell the checkpoints how far the model is compressed."""
        missing = [] if self._came_finished else self._pending()
        reached = tuple(name for index, name in enumerate(self._signatures) if index not in missing)
        ramps = (index for index in missing if self._schedule.is_gradual(index))
        progress = sum(self._schedule.progress(index, self._now) for index in ramps)
        self._siblings.enter(Level(reached, progress, is_final=not missing))

    def _pending(self) -> list[int]:
        pending = [index for index, stage in enumerate(self.stages) if stage.result is None]
        return sorted(pending, key=self._schedule.due) if self._is_planned else pending

    def _pending_in_this_fit(self) -> list[int]:
        """A fit of no epochs is never planned, and applies every stage."""
        return [i for i in self._pending() if not (self._is_planned and self._schedule.waits(i))]

    def _apply_due(self) -> None:
        due = [index for index in self._pending() if self._schedule.due(index) <= self._now]
        for index in due:
            self._settle()
            self._apply(self.stages[index], recovered=self._recovery.is_learning(self.model))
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
        self._siblings.before_change(starts_anew=True)
        stage.result = replace(stage.apply(self._fit), epoch=self._now, recovered=recovered)
        self._changed_at = self._now
        self._announce_level()
        self._fit.restart_averages()
        if stage.verbosity:
            when = f"after {self._now:.3g} epochs" + ("" if recovered else ", with no recovery")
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
        steps = int(self._steps * self._schedule.likely_epochs())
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
        self._recovery.after_steps(self.model)
        finale = self._in_finale()
        for hold in self._fit.holds.values():
            hold.follow_training(regroup=not finale)
        for stage in self.stages:
            if stage.result is not None:
                stage.follow(self._fit, finale)
        for index in self._pending():
            if done := self._schedule.progress(index, self._now):
                before = self._schedule.progress(index, self._settled_at)
                if self._schedule.is_gradual(index):
                    self._siblings.before_change(starts_anew=before == 0)
                self.stages[index].lead_up(self._fit, done, done - before)
        self._announce_level()
        self._free_steps, self._settled_at = 0, self._now

    def _entries(self) -> dict[str, Any]:
        return {
            "stages": self._signatures,
            "epochs": self._epochs,
            "start": self._schedule.start,
            "times": self._schedule.times,
            "results": [stage.result for stage in self.stages],
            "progress": [stage.progress for stage in self.stages],
        }

    def _write_journal(self, savers: list[keras.callbacks.Callback]) -> None:
        for backup in savers:
            if backup in self._siblings.backups:
                journal.write(backup, self._entries())
