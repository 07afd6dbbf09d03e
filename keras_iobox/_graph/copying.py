"""Making fresh Keras objects like the user's, whether or not their classes are registered."""

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import keras
import numpy as np

from keras_iobox._data import to_numpy
from keras_iobox._graph.layers import is_stateful, own_weights, parts
from keras_iobox._graph.probes import together
from keras_iobox._keras_internals.copies import (
    Config,
    copy_adapted_state,
    copy_compile_attributes,
    copy_seeds,
    custom_objects,
    edited_config,
    fresh_metric,
    serialized_uncompiled,
    unbuilt_config,
    zeros_for_random_weights,
)
from keras_iobox._keras_internals.layers import (
    comes_with_keras,
    compile_arguments,
    lora_settings,
    original_class,
)
from keras_iobox._keras_internals.optimizers import leaf_optimizers
from keras_iobox._keras_internals.rebuilding import build_all
from keras_iobox._keras_internals.saving import known_copy, one_copy_each, remember_copy
from keras_iobox._projections import plan
from keras_iobox._projections.projection import Narrow

# What Keras adds to every layer's config, whether or not the layer's constructor takes it.
_BASE_KEYS = ("name", "trainable", "dtype")


def loadable_configs(model: keras.Model) -> AbstractContextManager:
    """Leave out of each config the base keys that its layer's constructor would reject."""

    def without(keys: set[str], config: Config) -> Config:
        return {key: value for key, value in config.items() if key not in keys}

    edits = []
    for layer in parts(model):
        kind = original_class(layer)
        parameters = inspect.signature(kind.__init__).parameters
        takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
        own_loader = not comes_with_keras(kind.from_config)
        if not (takes_any or own_loader or comes_with_keras(kind)):
            rejected = set(_BASE_KEYS) - set(parameters)
            edits.append(edited_config(layer, functools.partial(without, rejected)))
    return together(edits)


def _before_quantizing(model: keras.Model) -> AbstractContextManager:
    """Have a KerasHub backbone's config name its plain dtype, so that `copy_state` quantizes it.

    Built from its map of quantized layers instead, it cannot be saved again before Keras 3.16.
    """
    dtype = keras.dtype_policies.serialize(model.dtype_policy)
    modes = {part.quantization_mode for part in parts(model)} - {None}
    if not hasattr(model, "token_embedding") or not modes or not modes <= {"int8", "int4"}:
        return nullcontext()
    return edited_config(model, lambda config: config | {"dtype": dtype})


@contextmanager
def copying(model: keras.Model) -> Iterator[None]:
    """The scope for `fresh_layer` and `built_layer`. Layers that are shared stay shared.

    Weights that would be random start as zeros.
    """
    layers = parts(model)
    models = [layer for layer in layers if isinstance(layer, keras.Model)]
    # A KerasHub task's preprocessor has no weights, and its config has no vocabulary: it is shared.
    preprocessors = [m.preprocessor for m in models if getattr(m, "preprocessor", None)]
    try:
        with (
            keras.saving.custom_object_scope(custom_objects(layers)),
            together(map(serialized_uncompiled, models)),
            together(map(_before_quantizing, models)),
            loadable_configs(model),
            one_copy_each([*layers, *preprocessors]),
            zeros_for_random_weights(),
        ):
            for preprocessor in preprocessors:
                remember_copy(preprocessor, preprocessor)
            yield
    except Exception as error:  # From the user's own `get_config`, `__init__` or `build`.
        raise ValueError(
            f"The model {model.name!r} cannot be copied, because one of its layers cannot be made "
            "again from its config; a saved file would not load either. Give that layer a "
            f"`get_config` that returns its constructor's arguments. Keras said: {error}"
        ) from error


def fresh_layer(layer: Any, changes: dict[str, Any] | None = None) -> Any:
    """The one copy of a layer or operation, from its config with `changes`, and not built."""
    if (twin := known_copy(layer)) is not None:
        return twin
    config = unbuilt_config(layer, changes)
    twin = type(layer).from_config({key: _with_fresh_layers(item) for key, item in config.items()})
    twin.name = layer.name
    if getattr(layer, "activity_regularizer", None) is not None:
        twin.activity_regularizer = layer.activity_regularizer
    remember_copy(layer, twin)
    return twin


def _with_fresh_layers(value: Any) -> Any:
    """A config may hold layers as they are, and their copy must not hold the user's."""
    if isinstance(value, keras.Layer):
        return built_layer(value)
    if not any(isinstance(leaf, keras.Layer) for leaf in keras.tree.flatten(value)):
        return value
    if isinstance(value, dict):
        return {key: _with_fresh_layers(item) for key, item in value.items()}
    return [_with_fresh_layers(item) for item in value]


def built_layer(layer: keras.Layer) -> keras.Layer:
    """The one copy of `layer`, built for the same inputs."""
    twin = fresh_layer(layer)
    build_all(twin, layer.get_build_config())
    return twin


def copy_state(
    layer: keras.Layer,
    twin: keras.Layer,
    read: Callable[[keras.Variable], np.ndarray | None] = lambda variable: None,
    narrow: Callable[[keras.Variable, np.ndarray], np.ndarray] = lambda variable, values: values,
) -> None:
    """Give `twin` what a config does not hold: weights, plan, flags, adapters, seeds and assets.

    `read` gives a variable's values, or None if they are copied as they are.
    `narrow` takes the removed units out of an array that has the shape of a variable of `layer`.
    """
    for old, new in _pairs(parts(layer), parts(twin), layer):
        if old is new:
            continue
        if old is not layer and not isinstance(old, keras.layers.InputLayer):
            new.name = old.name  # A block's constructor leaves its layers to be numbered anew.
        if old.quantization_mode and not new.quantization_mode:
            config = getattr(old, "quantization_config", None)
            new.quantize(old.quantization_mode, **({"config": config} if config else {}))
        lora = lora_settings(old)
        if lora and not lora_settings(new):
            new.enable_lora(*lora)
        if new.trainable != old.trainable:
            new.trainable = old.trainable
        sources, targets = own_weights(old), own_weights(new)
        if sorted(w.name for w in sources) == sorted(w.name for w in targets):
            # Quantizing a built layer leaves its weights in another order.
            sources, targets = (sorted(own, key=lambda w: w.name) for own in (sources, targets))
        for source, target in _pairs(sources, targets, old):
            if target is not source:
                copy_variable(source, target, read(source), functools.partial(narrow, source))
        if is_stateful(old):
            keras.tree.map_structure(lambda a, b: b.assign(to_numpy(a)), old.states, new.states)
        copy_seeds(old, new)
        copy_adapted_state(old, new)


def copy_variable(
    source: keras.Variable,
    target: keras.Variable,
    values: Any = None,
    narrow: Narrow = lambda values: values,
) -> None:
    """Give `target` the `values`, by default those of `source`, and the settings of `source`."""
    values = keras.ops.copy(source.value) if values is None else narrow(values)
    if (shape := tuple(values.shape)) != tuple(target.shape):
        raise ValueError(
            f"The weight {source.path} cannot be copied: its values have the shape {shape}, "
            f"and the layer made again from its config needs {tuple(target.shape)}. Have "
            "`get_config` return every setting. If the layer has a rule, it must `carry` each "
            "weight that shrinks, and `resize` a config that holds the width."
        )
    target.assign(values)
    target.trainable = source.trainable
    target.constraint, target.regularizer = source.constraint, source.regularizer
    plan.copy(source, target, narrow)


def _pairs(old: list[Any], new: list[Any], layer: keras.Layer) -> Iterator[tuple[Any, Any]]:
    if len(old) != len(new):
        raise ValueError(
            f"The layer {layer.name!r} cannot be copied: made again from its config, it has other "
            f"parts ({[part.name for part in new]}, not {[part.name for part in old]}). Create "
            "all of its sublayers and weights in `__init__` or `build`, and build them there."
        )
    return zip(old, new, strict=True)


def check_independent(model: keras.Model, twin: keras.Model) -> None:
    """Frozen weights may be shared, since nothing here changes them."""
    own = {id(weight) for weight in twin.weights}
    shared = [weight.path for weight in model.trainable_weights if id(weight) in own]
    if shared:
        raise ValueError(
            f"The model {model.name!r} cannot be copied: its copy would train the very same "
            f"{shared[0]}, which a layer takes from a global or a closure. Create that part in "
            "the layer's `__init__`, or pass it as an argument that `get_config` returns."
        )
    if len(twin.weights) != len(model.weights):
        raise ValueError(
            f"The model {model.name!r} cannot be copied: it has {len(model.weights)} weights, and "
            f"{len(twin.weights)} once it is made again from its config. Layers that share a "
            "weight must get it from a layer that their `get_config` returns."
        )


def _fresh_optimizer(optimizer: keras.optimizers.Optimizer) -> keras.optimizers.Optimizer:
    with keras.saving.custom_object_scope(custom_objects(leaf_optimizers(optimizer))):
        return keras.saving.deserialize_keras_object(keras.saving.serialize_keras_object(optimizer))


def compile_like(model: keras.Model, source: keras.Model, **changes: Any) -> None:
    """Compile `model` with the loss of `source`, and fresh metrics and an optimizer like its."""
    arguments = {**compile_arguments(source), **changes}
    for name in ("metrics", "weighted_metrics"):
        arguments[name] = keras.tree.map_structure(fresh_metric, arguments[name])
    if "optimizer" not in changes and isinstance(source.optimizer, keras.optimizers.Optimizer):
        arguments["optimizer"] = _fresh_optimizer(source.optimizer)
    keras.Model.compile(model, **arguments)
    same_class = original_class(model) is original_class(source)
    if same_class and type(source).compile is not keras.Model.compile:
        copy_compile_attributes(source, model, _fresh_optimizer)
