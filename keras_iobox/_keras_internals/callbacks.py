"""The inside of Keras's and KerasTuner's callbacks."""

import copy
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import keras

from keras_iobox._keras_internals.layers import replaced


def saves_after_batch(saver: keras.callbacks.Callback, batch: int) -> bool:
    """Whether a checkpoint or backup callback is about to write."""
    return copy.copy(saver)._should_save_on_batch(batch)


def skip_save(checkpoint: Any, batch: int) -> None:
    """Count a batch as the checkpoint's own hook would, and write nothing."""
    checkpoint._should_save_on_batch(batch)


def has_seen_an_epoch(checkpoint: Any) -> bool:
    """Until it has, a checkpoint's `best` is its `initial_value_threshold`."""
    return checkpoint.monitor_op is not None


def save_checkpoint(checkpoint: keras.callbacks.ModelCheckpoint, path: str) -> None:
    """Write the model to `path` now, as the checkpoint would."""
    literal = path.replace("{", "{{").replace("}", "}}")
    with replaced(checkpoint, "save_best_only", False), saving_to(checkpoint, literal):
        checkpoint._save_model(0, None, {})


def save_orbax_step(checkpoint: Any) -> None:
    with orbax_steps_rising(checkpoint):
        checkpoint._save_checkpoint(0)
    checkpoint.wait_until_finished()


def orbax_steps_rising(checkpoint: Any) -> AbstractContextManager:
    """Orbax drops a step that is not past its latest, and each fit counts its epochs anew."""
    own_save = checkpoint._save_checkpoint

    def save(step: int, logs: Any = None) -> None:
        latest = checkpoint.checkpointer.latest
        own_save(max(step, latest.step + 1) if latest else step, logs)

    return replaced(checkpoint, "_save_checkpoint", save)


def tuner_objectives(callback: keras.callbacks.Callback) -> list[Any]:
    """What KerasTuner ranks epochs by, if this is the callback with which it keeps the best."""
    kind = type(callback)
    if not (kind.__name__ == "SaveBestEpoch" and kind.__module__.startswith("keras_tuner")):
        return []
    return getattr(callback.objective, "objectives", [callback.objective])


def higher_is_better(model: keras.Model, metric: str) -> bool | None:
    """Which way a compiled metric points, if Keras knows."""
    stopper = keras.callbacks.EarlyStopping(metric)
    stopper.set_model(model)
    try:
        stopper._set_monitor_op()
    except ValueError:
        return None
    return stopper.monitor_op is keras.ops.greater


def has_stopped_at(stopper: keras.callbacks.EarlyStopping, epoch: int) -> bool:
    return 0 < stopper.stopped_epoch == epoch


def take_back_stop(stopper: keras.callbacks.EarlyStopping) -> list[Any] | None:
    """Have it forget that it stopped the fit. Gives the weights that it would have restored."""
    stopper.stopped_epoch = 0
    return stopper.best_weights if stopper.restore_best_weights else None


def forget_best(watcher: keras.callbacks.EarlyStopping | keras.callbacks.ReduceLROnPlateau) -> None:
    """Have it wait for a plateau anew, with no score to beat."""
    watcher.best, watcher.wait = None, 0
    if isinstance(watcher, keras.callbacks.EarlyStopping):
        watcher.best_weights = None


def best_score(checkpoint: Any) -> float | None:
    """The score that a model must beat to be saved."""
    return checkpoint.best


def set_best_score(checkpoint: Any, score: float | None) -> None:
    checkpoint.best = score


def saving_to(checkpoint: keras.callbacks.ModelCheckpoint, path: str) -> AbstractContextManager:
    return replaced(checkpoint, "filepath", path)


@contextmanager
def orbax_saving_to(checkpoint: Any, folder: str) -> Iterator[None]:
    other = keras.callbacks.OrbaxCheckpoint(folder, max_to_keep=checkpoint.max_to_keep)
    with other.checkpointer, replaced(checkpoint, "checkpointer", other.checkpointer):
        yield
        checkpoint.wait_until_finished()


def reload_orbax_steps(checkpoint: Any) -> None:
    """Have it look again at which steps its folder holds."""
    checkpoint.checkpointer.reload()
