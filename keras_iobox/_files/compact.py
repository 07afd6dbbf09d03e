"""Saving and loading a model in the format that its path names."""

import os
import tempfile
import warnings
from pathlib import Path
from typing import Any

import keras

from keras_iobox._arguments import check_integer
from keras_iobox._files import iobox_format, keras_format
from keras_iobox._graph.surgery import check_built
from keras_iobox._keras_internals import before_each_variable

_WRITERS = {".keras": keras_format.write, ".iobox": iobox_format.write}


def save_compact(model: keras.Model, path: str | os.PathLike[str]) -> None:
    """Save `model` losslessly, in as few bytes as the format allows.

    The file has no optimizer and no compile settings. It appears whole or not at all: if saving
    fails, a file that was already at `path` stays as it was.

    Args:
        model: Any built model.
        path: Ends in `.keras`, for a file that `keras.models.load_model` opens without this
            package, or in `.iobox`, for a much smaller one that `load_compact` opens.

    Example:

    ```python
    iobox.save_compact(model, "model.keras")
    ```
    """
    check_built(model)
    write, target = _WRITERS[_suffix(path)], Path(path).resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"The folder {target.parent} does not exist. Create it first.")
    with tempfile.TemporaryDirectory(prefix=".saving-", dir=target.parent) as scratch:
        finished = Path(scratch, "finished")
        write(model, finished, Path(scratch))
        with finished.open("rb+") as file:
            os.fsync(file.fileno())
        if target.exists():
            finished.chmod(target.stat().st_mode)
        finished.replace(target)


def load_compact(
    path: str | os.PathLike[str],
    custom_objects: dict[str, Any] | None = None,
    *,
    safe_mode: bool = True,
    size_limit: int = 2**33,
) -> keras.Model:
    """Load a file that `save_compact` wrote, on any backend. The model is not compiled.

    Args:
        path: Ends in `.iobox` or `.keras`.
        custom_objects: The classes and functions that Keras does not know, by name.
        safe_mode: Refuse the code of `Lambda` layers, as `keras.models.load_model` does.
        size_limit: Refuse an `.iobox` file that declares more bytes of weights than this, 8 GiB
            by default, before they are allocated.

    Raises:
        ValueError: If an `.iobox` file is truncated, altered, too large or from a newer release.

    Example:

    ```python
    model = iobox.load_compact("model.iobox")
    ```
    """
    check_integer("size_limit", size_limit, 1)
    options = {"custom_objects": custom_objects, "compile": False, "safe_mode": safe_mode}

    def load(source: str | os.PathLike[str]) -> keras.Model:
        with warnings.catch_warnings():
            # A KerasHub task compiles itself, and would miss the state that is left out on purpose.
            warnings.filterwarnings("ignore", "Skipping variable loading for optimizer")
            return keras.saving.load_model(source, **options)

    if _suffix(path) == ".keras":
        return load(path)
    declared = 0

    def count(size: int) -> None:
        nonlocal declared
        if (declared := declared + size) > size_limit:
            raise iobox_format.TooLarge(Path(path), f"layers of {declared:,} bytes", size_limit)

    with tempfile.TemporaryDirectory() as folder:
        iobox_format.unpack(Path(path), Path(folder), size_limit)
        with before_each_variable(count):
            return load(folder)


def file_size(model: keras.Model, suffix: str) -> int:
    with tempfile.TemporaryDirectory() as folder:
        _WRITERS[suffix](model, path := Path(folder, "finished"), Path(folder))
        return path.stat().st_size


def _suffix(path: str | os.PathLike[str]) -> str:
    if (suffix := Path(path).suffix) not in _WRITERS:
        raise ValueError(f"`path` must end in one of {list(_WRITERS)}. Received: path={path!r}")
    return suffix
