"""The stages' progress, kept for a fit that resumes from a backup or carries on from the last."""

import dataclasses
import json
import weakref
from typing import Any

import keras

from keras_iobox._keras_internals.saving import files
from keras_iobox._training import results

_FILE = "keras_iobox.json"

# The entries of each model's last fit. They are kept here so that the model holds nothing of ours.
last_fit: weakref.WeakKeyDictionary[keras.Model, dict[str, Any]] = weakref.WeakKeyDictionary()


def write(backup: keras.callbacks.BackupAndRestore, entries: dict[str, Any]) -> None:
    if not files.exists(backup.backup_dir):
        files.makedirs(backup.backup_dir)
    with files.File(files.join(backup.backup_dir, _FILE), "w") as file:
        file.write(json.dumps(entries, default=_encode))


def read(backup: keras.callbacks.BackupAndRestore) -> dict[str, Any] | None:
    path = files.join(backup.backup_dir, _FILE)
    if not files.exists(path):
        return None
    with files.File(path, "r") as file:
        return json.loads(file.read(), object_hook=_decode)


def _encode(record: Any) -> dict[str, Any]:
    fields = {field.name: getattr(record, field.name) for field in dataclasses.fields(record)}
    return {"/record": type(record).__name__, **fields}  # No layer's name starts with a slash.


def _decode(fields: dict[str, Any]) -> Any:
    fields = {key: tuple(item) if isinstance(item, list) else item for key, item in fields.items()}
    name = fields.pop("/record", None)
    records = {key: kind for key, kind in vars(results).items() if dataclasses.is_dataclass(kind)}
    return fields if name is None else records[name](**fields)  # type: ignore[operator]
