"""Saving a model in the format that its path names."""

import os
import tempfile
from pathlib import Path

import keras

from keras_iobox._files import keras_format
from keras_iobox._graph.surgery import check_built

_WRITERS = {".keras": keras_format.write}


def save_compact(model: keras.Model, path: str | os.PathLike[str]) -> None:
    """Save `model` losslessly, in as few bytes as the format allows.

    The file has no optimizer and no compile settings. It appears whole or not at all: if saving
    fails, a file that was already at `path` stays as it was.

    Args:
        model: Any built model.
        path: Ends in `.keras`, for a file that `keras.models.load_model` opens without this
            package.

    Example:

    ```python
    iobox.save_compact(model, "model.keras")
    ```
    """
    check_built(model)
    target = Path(path)
    if target.suffix not in _WRITERS:
        raise ValueError(f"`path` must end in one of {list(_WRITERS)}. Received: path={path!r}")
    write, target = _WRITERS[target.suffix], target.resolve()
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
