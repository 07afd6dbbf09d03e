"""Saving and loading a model in the format that its path names."""

import functools
import os
from collections.abc import Collection
from typing import Any

import keras

from keras_iobox._arguments import check_integer
from keras_iobox._files import h5_format, iobox_format, keras_format, storage
from keras_iobox._graph.surgery import check_built
from keras_iobox._keras_internals.saving import limited_variables, load_without_optimizers

_ENCODERS = {".keras": keras_format.encode, ".iobox": iobox_format.encode}
_READABLE = (*_ENCODERS, ".h5", ".hdf5")


def save_compact(model: keras.Model, path: str | os.PathLike[str]) -> None:
    """Save `model` losslessly, in as few bytes as the format allows.

    The file has no optimizer and no compile settings. It appears whole or not at all: if saving
    fails, a file that was already at `path` stays as it was.

    Args:
        model: Any built model.
        path: Ends in `.keras`, for a file that `keras.models.load_model` opens, or in `.iobox`,
            for a much smaller one that `load_compact` opens. The former needs this package only
            if a block has lost units. It may be remote, such as `gs://bucket/model.iobox`.

    Raises:
        OSError: If the file cannot be written, or there is no room for a scratch copy of the
            weights in the temporary folder.

    Example:

    ```python
    iobox.save_compact(model, "model.keras")
    ```
    """
    check_built(model)
    encode = _ENCODERS[_suffix(path, _ENCODERS)]
    storage.write(os.fspath(path), encode(model))


def load_compact(
    path: str | os.PathLike[str],
    custom_objects: dict[str, Any] | None = None,
    *,
    safe_mode: bool = True,
    size_limit: int = 2**33,
) -> keras.Model:
    """Load a file that `save_compact` wrote, on any backend. The model is not compiled.

    Args:
        path: Ends in `.iobox` or `.keras`, or in `.h5` for a model that Keras 2 saved, as under
            TFMOT. It may be remote.
        custom_objects: The classes and functions that Keras does not know, by name.
        safe_mode: Refuse the code of `Lambda` layers, as `keras.models.load_model` does.
        size_limit: Refuse an `.iobox` file that declares more bytes of weights than this, 8 GiB
            by default, before they are allocated.

    Raises:
        ValueError: If the file is truncated or altered, or is an `.iobox` file that is too large
            or from a newer release.

    Example:

    ```python
    model = iobox.load_compact("model.iobox")
    ```
    """
    check_integer("size_limit", size_limit, 1)
    suffix, path = _suffix(path, _READABLE), os.fspath(path)
    load = functools.partial(
        load_without_optimizers, custom_objects=custom_objects, safe_mode=safe_mode
    )

    def too_large(declared: int) -> Exception:
        return iobox_format.TooLarge(path, f"layers of {declared:,} bytes", size_limit)

    with storage.local_copy(path) as source:
        if suffix == ".keras":
            keras_format.check(source, path)
            return load(source)
        with storage.scratch_folder() as folder:
            if suffix == ".iobox":
                iobox_format.unpack(source, path, folder, size_limit)
                with limited_variables(size_limit, too_large):
                    return load(folder)
            mended = folder / "mended.h5"
            mended.write_bytes(h5_format.mended(source, path))
            return load(mended)


def file_size(model: keras.Model, suffix: str) -> int:
    """The bytes of the file that `save_compact` would write."""
    return len(_ENCODERS[suffix](model))


def _suffix(path: str | os.PathLike[str], allowed: Collection[str]) -> str:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"`path` must be a string or a `pathlib.Path`. Received: path={path!r}")
    for suffix in allowed:
        if os.fspath(path).endswith(suffix):
            return suffix
    raise ValueError(f"`path` must end in one of {list(allowed)}. Received: path={path!r}")
