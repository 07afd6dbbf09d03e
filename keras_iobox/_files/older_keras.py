"""Lets an older Keras build a model that a newer one saved, if it uses none of the new features."""

from typing import Any

# What Keras's own classes have gained since the lowest release allowed, each with its default.
_NEWER_SETTINGS = {
    "input_axes": None,
    "oov_method": "floormod",
    "output_axes": None,
    "quantization_config": None,
    "renorm": False,
    "renorm_clipping": None,
    "renorm_momentum": 0.99,
    "salt": None,
    "sliding_window": None,
    "use_gate": False,
}


def drop_newer_defaults(saved: dict[str, Any]) -> dict[str, Any]:
    """An `object_hook` for JSON. An older Keras refuses these settings, and a newer needs none."""
    config = saved.get("config")
    if saved.get("module") in ("keras.layers", "keras.initializers") and isinstance(config, dict):
        for setting, default in _NEWER_SETTINGS.items():
            if setting in config and config[setting] == default:
                del config[setting]
    return saved
