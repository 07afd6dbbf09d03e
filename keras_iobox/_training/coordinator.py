"""One coordinator a fit: it turns Keras's hooks into the runner's calls."""

import math
import warnings
from collections.abc import Iterable
from typing import Any

import keras

from keras_iobox._data import Batch
from keras_iobox._keras_internals.fit import training_batch
from keras_iobox._training import journal
from keras_iobox._training.recovery import Recovery
from keras_iobox._training.runner import Runner
from keras_iobox._training.siblings import Siblings
from keras_iobox._training.state import FitState
from keras_iobox._training.train_function import TrainFunction

# Free steps between two updates of the projections that are outside the train function.
_INTERVAL = 32
# A fit with a gradual stage has about this many updates, if its steps allow.
_GRADUAL_UPDATES, _SHORTEST_INTERVAL = 500, 4
# In the fit's last steps the assignments are frozen and updates come more often, so that the
# centroids and the biases adapt to the final weights. At 4 clusters this is worth over half a
# point. That ending takes at most a quarter of the time since the last stage.
_ENDING_STEPS, _ENDING_INTERVAL, _ENDING_SHARE = 100, 2, 0.25

type Logs = dict[str, Any] | None


class Coordinator(keras.callbacks.Callback):
    """Runs first in the list, so that other callbacks only ever see projected weights.

    What must come after them, such as overruling `EarlyStopping`, runs from a second callback
    at the list's end.
    """

    @classmethod
    def enlist(cls, stage: Any, callbacks: keras.callbacks.CallbackList) -> None:
        """`stage` is both a `Stage` and a callback."""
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
        self.stages: list[Any] = []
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
        self._fit = FitState(self.model, lambda: Batch(*training_batch()))
        self._runner = Runner(self.stages, self._fit, self._siblings, self._epochs)
        self._train_function = TrainFunction(self._fit)
        self._recovery = Recovery(self.stages)
        self._epoch = self._batch = self._free_steps = 0
        self._carries_on, self._loss_is_finite = False, True

    def after_train_begin(self, logs: Logs = None) -> None:
        self._runner.begin()  # Only now has BackupAndRestore put its weights back.
        self._last_fit = journal.last_fit.pop(self._fit.model, None)
        backup = journal.read(self._siblings.backups[0]) if self._siblings.backups else None
        if backup and self._runner.can_resume(backup) and backup["epochs"] == self._epochs:
            self._runner.resume(backup, same_times=True)

    def after_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        runner, last = self._runner, self._last_fit
        is_first = runner.schedule is None
        if is_first and last and runner.can_resume(last) and last["stopped_at"] == epoch:
            runner.changed_at, self._carries_on = epoch, True
            runner.resume(last, same_times=False)
        self._epoch = epoch
        runner.begin_epoch(epoch)
        self._recovery.before_epoch(self.model)
        self._apply_due()
        self._train_function.refresh()

    def after_train_batch_begin(self, batch: int, logs: Logs = None) -> None:
        self._batch = batch
        self._runner.now = self._epoch + (batch / self._steps if self._steps else 0)
        if self._free_steps >= self._interval():
            self._update()
        self._apply_due()
        self._free_steps += self._fit.model.steps_per_execution
        self._train_function.lend()

    def on_train_batch_end(self, batch: int, logs: Logs = None) -> None:
        if savers := self._siblings.saving_after(batch):
            self._update_and_project()
            self._write_journal(saver for saver in savers if saver in self._siblings.backups)

    def on_test_begin(self, logs: Logs = None) -> None:
        if hasattr(self, "_fit"):  # Not in a plain `evaluate`.
            self._end_epoch()

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        self._loss_is_finite = math.isfinite((logs or {}).get("loss", 0))
        self._end_epoch()
        self._write_journal(b for b in self._siblings.backups if b.save_freq == "epoch")

    def after_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        self._steps = self._steps or self._batch + 1
        pending, schedule = self._runner.pending_in_this_fit(), self._runner.schedule
        can_go_on = pending and self._loss_is_finite and epoch + 1 < self._epochs
        if schedule and can_go_on and self._siblings.overrule_plateau(self.model, epoch):
            for state in self._fit.states:
                state.restart()
            schedule.hasten(pending, epoch + 1)

    def after_train_end(self, logs: Logs = None) -> None:
        for state in self._fit.states:
            state.finish()  # EMA and restored best weights have had their say by now.
        pending = self._runner.pending_in_this_fit()
        if self._loss_is_finite:
            self._recovery.warn_if_missing()
            for index in pending:
                self._apply(index, recovered=False)
            self._siblings.save_if_stale(bool(pending), self._epoch, self._batch)
            self._hand_over()
        elif pending:
            message = f"The loss is not finite, so {self._names(pending)} was not applied."
            warnings.warn(message, stacklevel=2)
        del self._fit, self._runner, self._train_function, self._last_fit

    def _hand_over(self) -> None:
        """Fixed epochs count across fits, so leave what the next needs to carry on from here."""
        if self._runner.schedule is None or not self._fixed_moments():
            return
        stopped_at, pending = self._epoch + 1, self._runner.pending()
        journal.last_fit[self._fit.model] = {**self._runner.entries(), "stopped_at": stopped_at}
        if pending and not self._carries_on:  # In a loop of fits, only the first warns.
            warnings.warn(
                f"This fit ended after {stopped_at} epochs, before {self._names(pending)} was due. "
                f"A next fit with `initial_epoch={stopped_at}` carries on. If none follows, raise "
                "`epochs`, or lower `start_from_epoch` and `end_epoch`.",
                stacklevel=2,
            )

    def _apply_due(self) -> None:
        for index in self._runner.due():
            self._update()
            self._apply(index, recovered=self._recovery.is_learning(self.model))
            self._train_function.refresh()

    def _apply(self, index: int, recovered: bool) -> None:
        self._runner.apply(index, recovered)
        stage, now = self.stages[index], self._runner.now
        if stage.verbosity:
            when = f"after {now:.3g} epochs" + ("" if recovered else ", with no recovery")
            new_line = "\n" if now % 1 else ""  # Keras's progress bar may be mid-line.
            print(f"{new_line}{type(stage).__name__} {when}: {stage.result.line()}")

    def _interval(self) -> int:
        if self._is_ending():
            return _ENDING_INTERVAL
        schedule = self._runner.schedule
        if not (schedule and self._steps and any(stage.is_gradual for stage in self.stages)):
            return _INTERVAL
        steps = int(self._steps * schedule.likely_epochs())
        return min(max(steps // _GRADUAL_UPDATES, _SHORTEST_INTERVAL), _INTERVAL)

    def _is_ending(self) -> bool:
        left = self._epochs - self._runner.now
        is_near = self._steps is not None and left * self._steps <= _ENDING_STEPS
        return is_near and left <= _ENDING_SHARE * (self._epochs - self._runner.changed_at)

    def _end_epoch(self) -> None:
        stopped_inside = self._fit.model.stop_training and self._steps
        if not stopped_inside:
            self._runner.now = self._epoch + 1.0
        self._update_and_project()

    def _update_and_project(self) -> None:
        if self._free_steps:
            self._update()
            self._fit.project()

    def _update(self) -> None:
        if self._free_steps:
            # On JAX, reading `self.model` also brings the weights back from the train function.
            self._recovery.after_steps(self.model)
            self._runner.update(self._is_ending())
            self._free_steps = 0

    def _write_journal(self, backups: Iterable[keras.callbacks.BackupAndRestore]) -> None:
        for backup in backups:
            journal.write(backup, self._runner.entries())

    def _fixed_moments(self) -> list[float]:
        return [moment for stage in self.stages for moment in stage.moments if moment is not None]

    def _names(self, indices: list[int]) -> str:
        return ", ".join(type(self.stages[index]).__name__ for index in indices)
