"""Blocks and models that are narrower inside than their constructors make them.

Such a block is built as usual, and then some layers in it are built again. Its class becomes a
subclass of itself, whose config has one more key. Saved files hold it, so it must never change:

    "narrowed": {
        "class": {"module": ..., "class_name": ..., "registered_name": ...},
        "build_config": the block's own, at its full width,
        "layers": {address: {"config": changes to its config, "build_config": its new one}},
    }

An address is the attribute names, list positions and dict keys that lead to a layer, joined by
slashes. In place of the two configs, there may be:

    {"input_shapes": [...]}, for a nested Sequential or Functional model;
    {"skipped": the config of a Skipped layer}, for a layer that is gone;
    {"heads": their number, "attributes": {name: value}}, for a block that computes attention.
"""

import functools
import inspect
import itertools
import weakref
from collections import deque
from contextlib import nullcontext
from typing import Any

import keras

from keras_iobox._graph.layers import parts
from keras_iobox._graph.probes import together
from keras_iobox._graph.skipped import Skipped
from keras_iobox._keras_internals.copies import (
    Config,
    custom_objects,
    unbuilt_config,
    zeros_for_random_weights,
)
from keras_iobox._keras_internals.layers import (
    as_function,
    comes_with_keras,
    is_cached_attention,
    original_class,
    replaced,
)
from keras_iobox._keras_internals.rebuilding import (
    become,
    become_another_kind,
    build_all,
    in_place_of,
    members,
    pickled_as_saved,
    refresh,
    save_as,
    set_input_shapes,
)

_KEY = "narrowed"
# How each layer that was built again differs from what its block makes.
_CHANGES: weakref.WeakKeyDictionary[keras.Layer, Config] = weakref.WeakKeyDictionary()
# The attributes of a block that shrank with its heads, as its constructor set them.
_FULL_SIZES: weakref.WeakKeyDictionary[keras.Layer, dict[str, int]] = weakref.WeakKeyDictionary()


@keras.saving.register_keras_serializable("keras_iobox")
class Narrowed:
    """The first base of a narrowed block's class, and the class that its files name."""

    def get_config(self: Any) -> Config:
        original, found = original_class(self), addresses(self)
        changed = [layer for layer in parts(self)[1:] if layer in _CHANGES]
        changed += [self] if self in _FULL_SIZES else []
        record = {
            "class": {
                "module": original.__module__,
                "class_name": original.__name__,
                "registered_name": keras.saving.get_registered_name(original),
            },
            "build_config": self.get_build_config(),
            "layers": {found[id(layer)]: _CHANGES[layer] for layer in changed},
        }
        sizes = ((own, *size) for own in changed for size in _FULL_SIZES.get(own, {}).items())
        with together(itertools.starmap(replaced, sizes)):
            return original.get_config(self) | {_KEY: record}

    @classmethod
    def from_config(cls, config: Config) -> keras.Layer:
        config = dict(config)
        record = config.pop(_KEY)
        original = getattr(cls, "narrowed_from", None)
        if original is None:
            block = keras.layers.deserialize(record["class"] | {"config": config})
        else:
            block = original.from_config(config)
        build_all(block, record["build_config"])
        narrow(block, record["layers"])
        _mark(block)
        return block

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle finds a class by its name, and the subclass has none of its own."""
        return pickled_as_saved(self)


def addresses(block: keras.Layer) -> dict[int, str]:
    """The shortest address of each layer in `block`, by the layer's id. Its own is empty."""
    inside = {id(layer) for layer in parts(block)}
    found = {id(block): ""}
    seen = {id(block): block}  # Held, so that no id is used again.
    waiting: deque[tuple[Any, tuple[str, ...]]] = deque([(block, ())])
    while waiting:
        holder, keys = waiting.popleft()
        for key, member in sorted(members(holder).items()):
            if id(member) in seen or (isinstance(member, keras.Layer) and id(member) not in inside):
                continue
            if id(member) in inside:
                found[id(member)] = "/".join((*keys, key))
            seen[id(member)] = member
            waiting.append((member, (*keys, key)))
    return found


def narrow(block: keras.Layer, changes: dict[str, Config]) -> None:
    """Build the layers at these addresses in `block` again, with weights yet to be filled in."""
    changed = set()
    for address, change in changes.items():
        layer = _layer_at(block, address)
        earlier = _CHANGES.get(layer, {})
        if change == earlier:
            continue
        if "input_shapes" in change:
            set_input_shapes(layer, change["input_shapes"])
        elif "heads" in change:
            change = change | {"attributes": earlier.get("attributes", {}) | change["attributes"]}
            _set_sizes(layer, change["attributes"])
        elif "skipped" in change:
            _skip(layer, change["skipped"])
        else:
            change = change | {"config": earlier.get("config", {}) | change["config"]}
            _build_again(layer, change)
        _CHANGES[layer] = change
        changed.add(id(layer))
    holders = [layer for layer in parts(block) if changed.intersection(map(id, parts(layer)))]
    refresh(sorted(holders, key=lambda layer: len(parts(layer))))
    for layer in holders:
        if is_cached_attention(type(layer)) or _fixes_widths(layer):
            _mark(layer)


def _layer_at(block: keras.Layer, address: str) -> keras.Layer:
    found: Any = block
    for key in address.split("/") if address else ():
        found = members(found).get(key)
    if not isinstance(found, keras.Layer):
        raise ValueError(
            f"{type(block).__name__} {block.name!r} lost units in its layer {address!r}, but has "
            "no layer there once it is built. Load it with the class as it was when it was pruned."
        )
    return found


def _build_again(layer: keras.Layer, change: Config) -> None:
    # In a block, a layer's activation never had to survive a config.
    activation = vars(layer).get("activation")
    plain = replaced(layer, "activation", keras.activations.linear) if activation else nullcontext()
    with keras.saving.custom_object_scope(custom_objects(parts(layer))):
        with plain:
            config = unbuilt_config(layer, change["config"])
        if activation and "activation" in config:
            config["activation"] = activation
        config.pop(_KEY, None)
        other = original_class(layer).from_config(config)
    other.name = layer.name
    with zeros_for_random_weights(), in_place_of(layer, other):
        other.build_from_config(change["build_config"])
    become(layer, other)


def _set_sizes(block: keras.Layer, sizes: dict[str, int]) -> None:
    full = _FULL_SIZES.setdefault(block, {})
    for name, size in sizes.items():
        full.setdefault(name, getattr(block, name))
        setattr(block, name, size)


def _skip(layer: keras.Layer, config: Config) -> None:
    other = Skipped(**config, name=layer.name, trainable=layer.trainable, dtype=layer.dtype_policy)
    for name, setting in vars(layer).items():  # A block's `get_config` may ask for its width.
        if type(setting) in (int, float) and not hasattr(other, name.lstrip("_")):
            setattr(other, name.lstrip("_"), setting)
    become_another_kind(layer, other)


def _fixes_widths(layer: keras.Layer) -> bool:
    """Whether its own code makes the layers that were built again, so its config hides them."""
    if comes_with_keras(type(layer)) or not any(part in _CHANGES for part in parts(layer)[1:]):
        return False
    has_stock_config = as_function(layer) is not None and comes_with_keras(type(layer).get_config)
    return not (has_stock_config and "layers" in layer.get_config())


def _mark(layer: keras.Layer) -> None:
    if not isinstance(layer, Narrowed):
        object.__setattr__(layer, "__class__", _subclass(original_class(layer)))


@functools.cache
def _subclass(original: Any) -> type:
    """It has the name of `original`, since Keras files a layer's weights under its class's name."""

    # Keras adds the constructor's arguments only while `get_config` looks like its own.
    @functools.wraps(original.get_config)
    def get_config(self: Any) -> Config:
        return Narrowed.get_config(self)

    body = {"narrowed_from": original, "get_config": get_config, "__module__": "keras_iobox"}
    if "cache" in inspect.signature(original.call).parameters:
        body["call"] = _with_wide_cache(original.call)
    if hasattr(original, "save_to_preset"):
        body["save_to_preset"] = _refuse_preset
    subclass = type(original.__name__, (Narrowed, original), body)
    save_as(subclass, keras.saving.get_registered_name(Narrowed))
    return subclass


def _refuse_preset(model: keras.Model, *args: Any, **kwargs: Any) -> None:
    raise ValueError(
        f"The model {model.name!r} has lost units, and `from_preset` could not load it again. "
        "Save it with `save_compact` or `model.save` instead."
    )


def _with_wide_cache(attend: Any) -> Any:
    """`generate` makes one cache for all blocks, with the backbone's number of heads.

    Its shape is (rows, 2, positions, heads, head width). Narrow attention uses the first heads.
    """

    signature = inspect.signature(attend)

    @functools.wraps(attend)
    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        given = signature.bind(self, *args, **kwargs)
        cache, heads = given.arguments.get("cache"), _CHANGES.get(self, {}).get("heads")
        heads = self.num_heads if is_cached_attention(original_class(self)) else heads
        if cache is None or heads is None:
            return attend(self, *args, **kwargs)
        given.arguments["cache"] = cache[:, :, :, :heads]
        *outputs, used = attend(*given.args, **given.kwargs)
        return *outputs, keras.ops.concatenate([used, cache[:, :, :, heads:]], axis=3)

    return call
