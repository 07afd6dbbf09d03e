"""Reading and writing whole files, on a local disk or wherever `model.save` reaches."""

import errno
import os
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from keras_iobox._keras_internals.saving import files

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def write(path: str, content: bytes) -> None:
    """The file appears whole or not at all, and an old one stays until then."""
    if files.is_remote_path(path):
        _write_remote(path, content)
    else:
        with _explaining_no_room(path, "Free some space, or save to another disk"):
            _write_local(Path(path).resolve(), content)


@contextmanager
def local_copy(path: str) -> Iterator[Path]:
    """`path` itself if it is local, or else a copy that lasts until the block ends."""
    if not files.is_remote_path(path):
        yield Path(path)
        return
    with _remote_files(path) as gfile, gfile.GFile(path, "rb") as file:
        content = file.read()
    with scratch_folder() as folder:
        copy = folder / "copy.keras"  # Keras goes by the suffix; our own readers do not.
        copy.write_bytes(content)
        del content
        yield copy


@contextmanager
def scratch_folder() -> Iterator[Path]:
    advice = "Scratch files go there: free some space, or set TMPDIR to a folder on another disk"
    with _explaining_no_room(tempfile.gettempdir(), advice), tempfile.TemporaryDirectory() as name:
        yield Path(name)


def damaged(path: str, cause: str) -> ValueError:
    return ValueError(f"{path} is damaged: {cause}. Copy it again, or save the model again.")


def _write_local(target: Path, content: bytes) -> None:
    if not target.parent.is_dir():
        raise FileNotFoundError(f"The folder {target.parent} does not exist. Create it first.")
    if target.exists() and not target.is_file():
        target.write_bytes(content)  # A pipe or a device is written to, never replaced.
        return
    with tempfile.TemporaryDirectory(prefix=".saving-", dir=target.parent) as folder:
        finished = Path(folder, "finished")
        with finished.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            finished.chmod(target.stat().st_mode)
        finished.replace(target)


def _write_remote(path: str, content: bytes) -> None:
    unfinished = f"{path}.saving-{uuid.uuid4().hex}"
    try:
        with _remote_files(path) as gfile:
            with gfile.GFile(unfinished, "wb") as file:
                file.write(content)
            gfile.rename(unfinished, path, overwrite=True)
    except BaseException:
        with suppress(OSError), _remote_files(path) as gfile:
            gfile.remove(unfinished)
        raise


@contextmanager
def _remote_files(path: str) -> Iterator[Any]:
    """TensorFlow's file systems, which Keras uses too, with their errors as Python's."""
    import tensorflow as tf

    try:
        yield tf.io.gfile
    except tf.errors.NotFoundError as error:
        raise FileNotFoundError(errno.ENOENT, "No such file or folder", path) from error
    except tf.errors.OpError as error:
        raise OSError(f"{path} cannot be read or written: {error.message}") from error


@contextmanager
def _explaining_no_room(place: str, advice: str) -> Iterator[None]:
    """Python's own error does not say which disk is full."""
    try:
        yield
    except OSError as error:
        if error.errno not in _NO_ROOM:
            raise
        cause = os.strerror(error.errno)
        raise OSError(error.errno, f"{cause}, at {place}. {advice}.") from error
