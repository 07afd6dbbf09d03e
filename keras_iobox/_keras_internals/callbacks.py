"""The inside of Keras's and KerasTuner's callbacks."""

import copy
from contextlib import AbstractContextManager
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
    with replaced(checkpoint, "save_best_only", False), replaced(checkpoint, "filepath", literal):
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
