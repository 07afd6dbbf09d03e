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
    "SpatialDropout1D": ("noise_shape", "trainable"),
    "SpatialDropout2D": ("noise_shape", "trainable"),
    "SpatialDropout3D": ("noise_shape", "trainable"),
}
_REBUILD = "Build the model in Keras 3, and pass the file to its `load_weights`."
# What to do about the layers that Keras 3 cannot take over.
_REFUSED_LAYERS = {
    "PruneLowMagnitude": "Call TFMOT's `strip_pruning` before you save the model.",
    "ClusterWeights": "Call TFMOT's `strip_clustering` before you save the model.",
    "MultiHeadAttention": _REBUILD,
    "SlicingOpLambda": _REBUILD,
    "TFOpLambda": _REBUILD,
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
    """An `object_hook` for JSON, so the layers of a model are mended before the model."""
    class_name, config = layer.get("class_name"), layer.get("config")
    if not isinstance(class_name, str) or not isinstance(config, dict):
        return layer
    _check_portable(class_name, config)
    for setting in _UNUSED_SETTINGS.get(class_name, ()):
        config.pop(setting, None)
    if config.get("time_major") is False:  # Keras 3's recurrent layers are always batch-major.
        del config["time_major"]
    if class_name == "BatchNormalization":
        config["axis"] = _unwrapped(config["axis"])
    if class_name in ("Functional", "Sequential"):
        for inner in config["layers"]:
            # Without these, Keras 3 knows the layer for an old one, and converts its settings.
            inner.pop("module", None)
            inner["class_name"] = inner.pop("registered_name", None) or inner["class_name"]
    if class_name == "Functional":
        _renumber_calls(config)
        # Keras 2 hands on a lone tensor, where Keras 3 would hand on a list of one.
        config["input_layers"] = _unwrapped(config["input_layers"])
        config["output_layers"] = _unwrapped(config["output_layers"])
    if class_name == "SeparableConv1D" and config["padding"] == "causal":
        return layer | _padded_on_the_left(config)
    return layer


def _unwrapped(value: Any) -> Any:
    return value[0] if isinstance(value, list) and len(value) == 1 else value


def _check_portable(class_name: str, config: dict[str, Any]) -> None:
    if class_name in _REFUSED_LAYERS:
        raise ValueError(
            f"The layer {config['name']!r} is a {class_name} of Keras 2, which Keras 3 cannot "
            f"read. {_REFUSED_LAYERS[class_name]}"
        )
    if "hard_sigmoid" in (config.get("activation"), config.get("recurrent_activation")):
        raise ValueError(
            f"The layer {config['name']!r} uses `hard_sigmoid`, whose slope is 1/5 in Keras 2 and "
            f"1/6 in Keras 3, so its outputs would change. {_REBUILD} There, use "
            "`keras.ops.clip(x / 5 + 0.5, 0, 1)` as the activation."
        )


def _padded_on_the_left(config: dict[str, Any]) -> dict[str, Any]:
    """A causal separable convolution, which Keras 3 lacks, as a Sequential of two layers."""
    reach = config["dilation_rate"][0] * (config["kernel_size"][0] - 1)
    padding = {"padding": [reach, 0], "data_format": config["data_format"]}
    convolution = config | {"name": f"{config['name']}_valid", "padding": "valid"}
    layers = [
        {"class_name": "ZeroPadding1D", "config": padding},
        {"class_name": "SeparableConv1D", "config": convolution},
    ]
    return {"class_name": "Sequential", "config": {"name": config["name"], "layers": layers}}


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
