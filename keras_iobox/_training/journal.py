"""The stages' progress, stored with `BackupAndRestore`'s files so that a resumed fit knows it."""

import dataclasses
import json
from typing import Any

import keras

from keras_iobox._keras_internals import files
from keras_iobox._training import results

_FILE = "keras_iobox.json"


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
