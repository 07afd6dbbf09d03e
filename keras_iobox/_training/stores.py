"""Where a checkpoint writes: `ModelCheckpoint`'s file, or `OrbaxCheckpoint`'s folder."""

import math
from collections import defaultdict
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import keras

from keras_iobox._keras_internals.callbacks import (
    orbax_saving_to,
    orbax_steps_rising,
    reload_orbax_steps,
    save_checkpoint,
    save_orbax_step,
    saving_to,
)
from keras_iobox._keras_internals.saving import files


class FileStore:
    def __init__(self, checkpoint: keras.callbacks.ModelCheckpoint) -> None:
        self.checkpoint = checkpoint

    @property
    def path(self) -> str:
        return self.checkpoint.filepath

    @property
    def is_pattern(self) -> bool:
        """Whether each save gets a name of its own, from fields such as `{epoch}`."""
        return "{" in self.path

    def beside(self, label: str) -> str:
        suffix = ".weights.h5" if self.path.endswith(".weights.h5") else Path(self.path).suffix
        return f"{self.path.removesuffix(suffix)}.{label}{suffix}"

    def is_written(self, path: str) -> bool:
        return files.exists(path)

    def copy(self, source: str, target: str) -> None:
        if files.exists(source):
            files.copy(source, target)

    def writing_to(self, path: str) -> AbstractContextManager:
        return saving_to(self.checkpoint, path)

    def save_unscored(self, epoch: int, batch: int) -> None:
        """Save a model that was never evaluated: a metric in the file's name reads `nan`."""
        fields: dict[str, float] = defaultdict(lambda: math.nan, epoch=epoch + 1, batch=batch + 1)
        if self.checkpoint.save_best_only and "{epoch" in self.path:
            while files.exists(self.path.format_map(fields)):  # It holds a best model.
                fields["epoch"] += 1
        save_checkpoint(self.checkpoint, self.path.format_map(fields))


class OrbaxStore:
    is_pattern = False

    def __init__(self, checkpoint: Any) -> None:
        self.checkpoint = checkpoint
        self.path = str(checkpoint.directory).rstrip("/")

    def beside(self, label: str) -> str:
        return f"{self.path}.{label}"

    def is_written(self, path: str) -> bool:
        return files.exists(path) and bool(files.listdir(path))

    def copy(self, source: str, target: str) -> None:
        self.checkpoint.wait_until_finished()
        if self.checkpoint.is_primary_host() and self.is_written(source):
            _copy_folder(source, target)
        self.checkpoint.wait_until_finished()  # The other hosts wait here for the copy.
        if target == self.path:
            reload_orbax_steps(self.checkpoint)

    @contextmanager
    def writing_to(self, path: str) -> Iterator[None]:
        elsewhere = nullcontext() if path == self.path else orbax_saving_to(self.checkpoint, path)
        with orbax_steps_rising(self.checkpoint), elsewhere:
            yield

    def save_unscored(self, epoch: int, batch: int) -> None:
        save_orbax_step(self.checkpoint)


type Store = FileStore | OrbaxStore


def store_of(callback: keras.callbacks.Callback) -> Store | None:
    if isinstance(callback, keras.callbacks.ModelCheckpoint):
        return FileStore(callback)
    if isinstance(callback, keras.callbacks.OrbaxCheckpoint):
        return OrbaxStore(callback)
    return None


def _copy_folder(source: str, target: str) -> None:
    """Replace `target`. Either may be remote."""
    if files.exists(target):
        files.rmtree(target)
    files.makedirs(target)
    for name in files.listdir(source):
        copy = _copy_folder if files.isdir(files.join(source, name)) else files.copy
        copy(files.join(source, name), files.join(target, name))
