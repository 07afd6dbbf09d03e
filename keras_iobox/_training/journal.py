"""The plan and the stages' progress, for a fit that resumes a backup or follows another."""

import base64
import dataclasses
import io
import json
import sys
import weakref
from typing import Any

import keras
import numpy as np

from keras_iobox._keras_internals.saving import files

_FILE = "keras_iobox_stages.json"

# The entries of each model's last fit. They are kept here so that the model holds nothing of ours.
last_fit: weakref.WeakKeyDictionary[keras.Model, dict[str, Any]] = weakref.WeakKeyDictionary()


def write(backup: keras.callbacks.BackupAndRestore, entries: dict[str, Any]) -> None:
    if not files.exists(backup.backup_dir):
        files.makedirs(backup.backup_dir)
    text = json.dumps(entries, default=_encode)
    with files.File(files.join(backup.backup_dir, _FILE), "w") as file:
        file.write(text)


def read(backup: keras.callbacks.BackupAndRestore) -> dict[str, Any] | None:
    path = files.join(backup.backup_dir, _FILE)
    if not files.exists(path):
        return None
    with files.File(path, "r") as file:
        return json.loads(file.read(), object_hook=_decode)


def _encode(item: Any) -> dict[str, Any]:
    """An array or a dataclass. No layer's name starts with a slash, so these keys are free."""
    if isinstance(item, np.ndarray):
        buffer = io.BytesIO()
        np.savez_compressed(buffer, array=item)
        return {"/array": base64.b64encode(buffer.getvalue()).decode()}
    fields = {field.name: getattr(item, field.name) for field in dataclasses.fields(item)}
    return {"/record": (type(item).__module__, type(item).__name__), **fields}


def _decode(fields: dict[str, Any]) -> Any:
    if "/array" in fields:
        return np.load(io.BytesIO(base64.b64decode(fields["/array"])))["array"]
    fields = {key: tuple(item) if isinstance(item, list) else item for key, item in fields.items()}
    if "/record" not in fields:
        return fields
    module, name = fields.pop("/record")
    record = getattr(sys.modules.get(module), name, None)
    if not (isinstance(record, type) and dataclasses.is_dataclass(record)):
        raise ValueError(f"The backup names {name}, which is no record of a stage. Delete it.")
    return record(**fields)
