"""A Keras 2 `.h5` file, as TFMOT's users have them, mended so that Keras 3 opens it."""

import io
import json
from pathlib import Path
from typing import Any

import h5py

from keras_iobox._files.storage import damaged

_KERNEL_SETTINGS = ("kernel_initializer", "kernel_regularizer", "kernel_constraint")
# Keras 2 saves these settings, which its layers inherit and never use. Keras 3 refuses them.
_UNUSED_SETTINGS = {
    "DepthwiseConv1D": ("groups", *_KERNEL_SETTINGS),
    "DepthwiseConv2D": ("groups", *_KERNEL_SETTINGS),
    "SeparableConv1D": ("groups", *_KERNEL_SETTINGS),
    "SeparableConv2D": ("groups", *_KERNEL_SETTINGS),
    "Conv1DTranspose": ("groups",),
    "Conv2DTranspose": ("groups",),
    "Conv3DTranspose": ("groups",),
}


def mended(source: Path, path: str) -> bytes:
    """The file with an architecture that Keras 3 reads. `source` is a local copy of `path`."""
    content = io.BytesIO(source.read_bytes())
    try:
        file = h5py.File(content, "r+")
    except OSError as error:
        raise damaged(path, f"it is truncated, or is no HDF5 file ({error})") from error
    with file:
        if "model_config" not in file.attrs:
            raise ValueError(
                f"{path} holds no architecture, only weights. Pass a file that `model.save` wrote, "
                "or build the model and call its `load_weights`."
            )
        if str(file.attrs.get("keras_version")).startswith("2."):
            config = json.loads(file.attrs["model_config"], object_hook=_mend_layer)
            file.attrs["model_config"] = json.dumps(config)
    return content.getvalue()


def _mend_layer(layer: dict[str, Any]) -> dict[str, Any]:
    config = layer.get("config")
    if "class_name" not in layer or not isinstance(config, dict):
        return layer
    for setting in _UNUSED_SETTINGS.get(layer["class_name"], ()):
        config.pop(setting, None)
    if config.get("time_major") is False:  # Keras 3's recurrent layers are always batch-major.
        del config["time_major"]
    if "output_layers" in config:
        _renumber_calls(config)
    return layer


def _renumber_calls(graph: dict[str, Any]) -> None:
    """Keras 2 numbers the calls of a nested model from 1, and Keras 3 from 0.

    Keras 3 makes up for that itself in one place: where a Functional model gives an output.
    """
    nested = {layer["name"]: layer for layer in graph["layers"] if _has_own_input(layer)}
    for layer in graph["layers"]:
        _count_from_zero(layer["inbound_nodes"], set(nested))
    sequential = {name for name, layer in nested.items() if layer["class_name"] == "Sequential"}
    _count_from_zero(graph["output_layers"], sequential)


def _has_own_input(layer: dict[str, Any]) -> bool:
    return any(inner["class_name"] == "InputLayer" for inner in layer["config"].get("layers", []))


def _count_from_zero(references: Any, names: set[str]) -> None:
    """Lower `call` in each `[layer name, call, output]` that names one of `names`."""
    match references:
        case [str(name), int(call), int(), *_] if name in names:
            references[1] = call - 1
    if isinstance(references, list | dict):
        for inner in references.values() if isinstance(references, dict) else references:
            _count_from_zero(inner, names)
