"""What both formats hold: Keras's own save, less the optimizers and the compile settings.

HDF5 files are only ever written in memory, because HDF5 kills the process when a disk fills.
"""

import errno
import io
import json
import math
import os
import shutil
import threading
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import PurePosixPath
from typing import Any, NamedTuple

import h5py
import keras
import numpy as np

from keras_iobox._files import storage
from keras_iobox._graph.copying import loadable_configs
from keras_iobox._keras_internals.saving import (
    ASSETS,
    CONFIG,
    METADATA,
    WEIGHTS,
    optimizers_left_out,
)

# Two threads that save one model must not restore each other's changes to its optimizers.
_saving = threading.RLock()


class Contents(NamedTuple):
    config: dict[str, Any]
    metadata: bytes
    tensors: list[h5py.Dataset]
    assets: dict[str, bytes]


@contextmanager
def contents_of(model: keras.Model) -> Iterator[Contents]:
    """The tensors can be read until the block ends."""
    members = _stock_members(model)
    assets = {
        name.removeprefix(f"{ASSETS}/"): members[name]
        for name in sorted(members, key=PurePosixPath)
        if name.startswith(f"{ASSETS}/")
    }
    config = _architecture(members[CONFIG])
    with h5py.File(io.BytesIO(members[WEIGHTS])) as weights:
        yield Contents(config, members[METADATA], list(_datasets(weights)), assets)


def as_json(content: Any) -> bytes:
    return json.dumps(content, separators=(",", ":")).encode()


def _stock_members(model: keras.Model) -> dict[str, bytes]:
    """The members of the zip file that Keras saves, with no optimizer's variables in it."""
    with storage.scratch_folder() as folder:
        # Keras keeps HDF5 in memory too, unless the model is very large: so check for room first.
        if shutil.disk_usage(folder).free < _weight_bytes(model):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        with _saving, loadable_configs(model), optimizers_left_out(model):
            keras.saving.save_model(model, folder / "stock.keras")
        with zipfile.ZipFile(folder / "stock.keras") as archive:
            return {name: archive.read(name) for name in archive.namelist()}


def _weight_bytes(model: keras.Model) -> int:
    return sum(math.prod(w.shape) * np.dtype(w.dtype).itemsize for w in model.weights)


def _architecture(stock_config: bytes) -> dict[str, Any]:
    numbers: dict[int, int] = {}

    def tidy(config: dict[str, Any]) -> dict[str, Any]:
        if "class_name" in config:
            config.pop("compile_config", None)
            if "shared_object_id" in config:  # An address, which would make sizes vary by run.
                address = config["shared_object_id"]
                config["shared_object_id"] = numbers.setdefault(address, len(numbers) + 1)
        return config

    return json.loads(stock_config, object_hook=tidy)


def _datasets(group: h5py.Group) -> Iterator[h5py.Dataset]:
    for item in group.values():
        if isinstance(item, h5py.Dataset):
            yield item
        else:
            yield from _datasets(item)
