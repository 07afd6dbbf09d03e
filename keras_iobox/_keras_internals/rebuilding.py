"""Giving a layer other widths while it stays in the block or the model that holds it."""

import re
import warnings
from collections.abc import Iterable
from contextlib import AbstractContextManager, suppress
from typing import Any

import keras
from keras.src.saving import object_registration

from keras_iobox._keras_internals.copies import Config
from keras_iobox._keras_internals.layers import as_function, graph_calls

# What belongs to the object and its place in a graph, and not to its widths.
_OWN = ("build", "quantize", "_inbound_nodes", "_outbound_nodes")
# Keras's and the backends' own lists of a layer's sublayers.
_BOOKKEEPING = re.compile(r"_layers|_modules|_(in|out)bound_nodes|_self_(unconditional|tracked)_.*")


def members(holder: Any) -> dict[str, Any]:
    """What a layer, a list or a dict holds, by attribute name, position or key."""
    if isinstance(holder, keras.Sequential | keras.Function):
        return {"layers": holder.layers}
    if isinstance(holder, keras.Layer):
        attributes = vars(holder) | vars(holder).get("_modules", {})  # PyTorch keeps layers there.
        return {name: item for name, item in attributes.items() if not _BOOKKEEPING.fullmatch(name)}
    if isinstance(holder, dict):
        return {str(key): item for key, item in holder.items()}
    if isinstance(holder, list | tuple):
        return {str(index): item for index, item in enumerate(holder)}
    return {}


def save_as(kind: type, registered_name: str) -> None:
    """Have files name `kind` by a name that is registered for another class, which loads it."""
    object_registration.GLOBAL_CUSTOM_NAMES[kind] = registered_name


def pickled_as_saved(layer: Any) -> tuple[Any, ...]:
    """What `__reduce__` gives for a layer, without naming its class."""
    return keras.Layer._unpickle_model, keras.Layer.__reduce__(layer)[1]


def build_all(layer: keras.Layer, config: Config | None) -> None:
    """Build `layer` from its build config, and the sublayers that only a call would build."""
    if layer.built or not config:
        return
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", r"`build\(\)` was called on layer")
        layer.build_from_config(config)
        if all(part.built for part in layer._flatten_layers()):
            return
        with suppress(ValueError):  # For an input with no shape. Keras hides any other failure.
            if "input_shape" in config:
                layer._build_by_run_for_single_pos_arg(config["input_shape"])
            else:
                layer._build_by_run_for_kwargs(config.get("shapes_dict", {}))


def in_place_of(layer: keras.Layer, other: keras.Layer) -> AbstractContextManager:
    """The scope in which to build `other`, so that its weights get the same paths."""
    parent = layer.path.rpartition("/")[0] if layer.path else None
    return keras.name_scope(other.name, caller=other, override_parent=parent)


def become(layer: keras.Layer, other: keras.Layer) -> None:
    """Make `layer` the same as `other`, so that whatever refers to `layer` still can."""
    own = {name: item for name, item in vars(layer).items() if name in _OWN}
    vars(layer).clear()
    vars(layer).update(vars(other) | own)


def shallow_copy(operation: Any) -> Any:
    """A weightless layer or an operation, with the same attributes and no place in any graph.

    An operation records each symbolic call, so graphs that shared one would keep each other alive.
    """
    kind: Any = type(operation)
    twin = kind.__new__(kind)  # It gives a layer its own wrapper of `build`.
    become(twin, operation)
    vars(twin).update(_inbound_nodes=[], _outbound_nodes=[])
    if isinstance(twin, keras.Layer):
        vars(twin).update(_losses=[], _loss_ids=set())
        vars(twin).pop("get_config", None)  # One from `edited_config` is bound to `operation`.
    return twin


def become_another_kind(layer: keras.Layer, other: keras.Layer) -> None:
    """Like `become`, for an `other` of a different class."""
    become(layer, other)
    object.__setattr__(layer, "__class__", type(other))
    for wrapped_method in ("build", "quantize"):
        vars(layer).pop(wrapped_method, None)


def set_input_shapes(model: keras.Model, shapes: list[Any]) -> None:
    """Nothing is set if it is a Sequential model that its first call has yet to build."""
    if (function := as_function(model)) is None:
        return
    for tensor, shape in zip(function.inputs, shapes, strict=True):
        tensor._shape = tensor._keras_history.operation._batch_shape = tuple(shape)
    if isinstance(model, keras.Sequential):
        model._build_shapes_dict = {"input_shape": tuple(shapes[0])}


def refresh(layers: Iterable[keras.Layer]) -> None:
    """Bring layers up to date after some inside them have changed. Inner ones must come first."""
    for layer in layers:
        if (function := as_function(layer)) is not None:
            for operation, args, kwargs, outputs in graph_calls(function):
                if isinstance(operation, keras.Layer) and args:
                    operation._assert_input_compatibility(args[0])
                specs = keras.tree.flatten(operation.compute_output_spec(*args, **kwargs))
                for tensor, spec in zip(outputs, specs, strict=True):
                    tensor._shape = spec.shape
            function._post_build()
        layer._post_build()  # PyTorch's list of the parameters.
