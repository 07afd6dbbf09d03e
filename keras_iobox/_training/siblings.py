"""Keeping Keras's own callbacks from bringing back the model of an earlier stage."""

from pathlib import Path
from typing import Any

import keras

from keras_iobox._keras_internals import (
    files,
    replaced,
    save_checkpoint,
    save_orbax_step,
    saves_after_batch,
)


class Siblings:
    def __init__(self, callbacks: list[keras.callbacks.Callback]) -> None:
        def of(kind: Any) -> list[Any]:
            return [callback for callback in callbacks if isinstance(callback, kind)]

        self._stoppers = of(keras.callbacks.EarlyStopping)
        self._checkpoints = of(keras.callbacks.ModelCheckpoint)
        self._orbax = of(getattr(keras.callbacks, "OrbaxCheckpoint", ()))
        self._reducers = of(keras.callbacks.ReduceLROnPlateau)
        self.backups = of(keras.callbacks.BackupAndRestore)

    def saving_after(self, batch: int) -> list[keras.callbacks.Callback]:
        savers = [*self._checkpoints, *self._orbax, *self.backups]
        return [saver for saver in savers if saves_after_batch(saver, batch)]

    def overrule_plateau(self, model: keras.Model, epoch: int) -> bool:
        """If `EarlyStopping` has just stopped the fit, go on from its best weights instead."""
        stoppers = [stopper for stopper in self._stoppers if 0 < stopper.stopped_epoch == epoch]
        for stopper in stoppers:
            stopper.stopped_epoch = 0
            model.stop_training = False
            if stopper.restore_best_weights and stopper.best_weights is not None:
                model.set_weights(stopper.best_weights)
        return bool(stoppers)

    def keep_uncompressed(self, overwrite: bool) -> None:
        """Copy each best-only checkpoint to `<name>.uncompressed`, before it is replaced."""
        for checkpoint in self._checkpoints:
            path = checkpoint.filepath
            if not checkpoint.save_best_only or "{" in path:
                continue
            suffix = ".weights.h5" if path.endswith(".weights.h5") else Path(path).suffix
            beside = f"{path.removesuffix(suffix)}.uncompressed{suffix}"
            if files.exists(beside) and not overwrite:
                continue
            if files.exists(path):
                files.copy(path, beside)
            else:
                with replaced(checkpoint, "filepath", beside):
                    save_checkpoint(checkpoint, 0, 0, {})
        for checkpoint in self._orbax:
            if not checkpoint.save_best_only:
                continue
            checkpoint.wait_until_finished()
            folder = str(checkpoint.directory).rstrip("/")
            beside = f"{folder}.uncompressed"
            if checkpoint.is_primary_host() and (overwrite or not files.exists(beside)):
                _copy_folder(folder, beside)

    def forget_best(self) -> None:
        for callback in (*self._stoppers, *self._checkpoints, *self._orbax, *self._reducers):
            callback.best = None
        for callback in (*self._stoppers, *self._reducers):
            callback.wait = 0
        for stopper in self._stoppers:
            stopper.best_weights = None

    def save_if_stale(self, unseen: bool, epoch: int, batch: int, logs: dict[str, Any]) -> None:
        """Write each checkpoint that has not seen the last stage."""

        def is_stale(checkpoint: Any) -> bool:
            return checkpoint.best is None if checkpoint.save_best_only else unseen

        for checkpoint in filter(is_stale, self._checkpoints):
            save_checkpoint(checkpoint, epoch, batch, logs)
        for checkpoint in filter(is_stale, self._orbax):
            save_orbax_step(checkpoint)


def _copy_folder(source: str, target: str) -> None:
    """Replace `target`, unless `source` is empty. Either may be remote."""
    if not (names := files.listdir(source)):
        return
    if files.exists(target):
        files.rmtree(target)
    files.makedirs(target)
    for name in names:
        copy = _copy_folder if files.isdir(files.join(source, name)) else files.copy
        copy(files.join(source, name), files.join(target, name))
