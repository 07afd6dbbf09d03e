"""Keras's own unzipped save, which both formats start from."""

import json
from pathlib import Path
from typing import Any

import keras

CONFIG, WEIGHTS, ASSETS = "config.json", "model.weights.h5", "assets"


def save(model: keras.Model, folder: Path) -> dict[str, Any]:
    """Save into `folder`, and return the architecture, which has no compile settings."""
    keras.saving.save_model(model, folder, zipped=False)
    numbers: dict[int, int] = {}

    def tidy(config: dict[str, Any]) -> dict[str, Any]:
        if "class_name" in config:
            config.pop("compile_config", None)
            if "shared_object_id" in config:  # An address, which would make sizes vary by run.
                address = config["shared_object_id"]
                config["shared_object_id"] = numbers.setdefault(address, len(numbers) + 1)
        return config

    return json.loads((folder / CONFIG).read_text(), object_hook=tidy)


def as_json(content: Any) -> str:
    return json.dumps(content, separators=(",", ":"))
