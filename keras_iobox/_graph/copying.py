"""Making fresh Keras objects like the user's, whether or not their classes are registered."""

import copy
import functools
import inspect
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import keras
import numpy as np

from keras_iobox._data import to_numpy
from keras_iobox._graph.layers import own_weights, parts
from keras_iobox._graph.probes import together
from keras_iobox._keras_internals.layers import compile_arguments, replaced
from keras_iobox._keras_internals.optimizers import leaf_optimizers
from keras_iobox._keras_internals.saving import known_copy, one_copy_each, remember_copy
from keras_iobox._projections import plan
from keras_iobox._projections.projection import Narrow

# What Keras adds to every layer's config, whether or not the layer's constructor takes it.
_BASE_KEYS = ("name", "trainable", "dtype")


def _named(owners: Iterable[Any]) -> dict[str, Any]:
    """The user's own classes, and the functions and objects that their instances were given."""
    found = {}
    for owner in owners:
        for item in (owner, *filter(callable, vars(owner).values())):
            named = item if hasattr(item, "__name__") else type(item)
            if not str(getattr(named, "__module__", "keras.")).startswith(("keras.", "builtins")):
                found[keras.saving.get_registered_name(named)] = named
    return found


def loadable_configs(model: keras.Model) -> AbstractContextManager:
    """Leave out of each config the base keys that its layer's constructor would reject."""

    def without(keys: set[str], get_config: Callable[[], dict]) -> dict[str, Any]:
        return {key: value for key, value in get_config().items() if key not in keys}

    patches = []
    for layer in parts(model):
        parameters = inspect.signature(type(layer).__init__).parameters
        takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
        own_loader = not type(layer).from_config.__module__.startswith("keras.")
        if not takes_any and not own_loader and not type(layer).__module__.startswith("keras."):
            config = functools.partial(without, set(_BASE_KEYS) - set(parameters), layer.get_config)
            # Keras adds the constructor's arguments only while `get_config` looks like its own.
            functools.update_wrapper(config, layer.get_config)
            patches.append(replaced(layer, "get_config", config))
    return together(patches)


def _before_quantizing(model: keras.Model) -> AbstractContextManager:
    """Have a KerasHub backbone's config name its plain dtype, so that `copy_state` quantizes it.

    Built from its map of quantized layers instead, it cannot be saved again before Keras 3.16.
    """
    config = model.get_config
    dtype = keras.dtype_policies.serialize(model.dtype_policy)
    modes = {part.quantization_mode for part in parts(model)} - {None}
    if not hasattr(model, "token_embedding") or not modes or not modes <= {"int8", "int4"}:
        return nullcontext()
    return replaced(model, "get_config", lambda: config() | {"dtype": dtype})


@contextmanager
def copying(model: keras.Model) -> Iterator[None]:
    """The scope for `fresh_layer` and `built_layer`. Layers that are shared stay shared."""
    layers = parts(model)
    # Left to itself, Keras would compile from a config and allocate optimizer state.
    models = [layer for layer in layers if isinstance(layer, keras.Model)]
    unquantized = together(map(_before_quantizing, models))
    uncompiled = together(replaced(part, "compiled", False) for part in models)
    # A KerasHub task's preprocessor has no weights, and its config has no vocabulary: it is shared.
    preprocessors = [found for m in models if (found := getattr(m, "preprocessor", None))]
    known = keras.saving.custom_object_scope(_named(layers))
    try:
        with (
            known,
            uncompiled,
            unquantized,
            loadable_configs(model),
            one_copy_each([*layers, *preprocessors]),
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
    config = {key: _with_fresh_layers(value) for key, value in layer.get_config().items()}
    if isinstance(layer, keras.layers.Bidirectional):
        for direction in ("layer", "backward_layer"):
            config[direction].pop("build_config", None)  # It holds the old input width.
    twin = type(layer).from_config(config | (changes or {}))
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
    if not twin.built and (config := layer.get_build_config()):
        twin.build_from_config(config)
    return twin


def copy_state(
    layer: keras.Layer,
    twin: keras.Layer,
    read: Callable[[keras.Variable], np.ndarray] = to_numpy,
    narrow: Callable[[keras.Variable, np.ndarray], np.ndarray] = lambda variable, values: values,
) -> None:
    """Give `twin` what a config does not hold: weights, plan, flags, adapters, seeds and assets.

    `narrow` takes the removed units out of an array that has the shape of a variable of `layer`.
    """
    for old, new in _pairs(parts(layer), parts(twin), layer):
        if old is new:
            continue
        if old.quantization_mode and not new.quantization_mode:
            config = getattr(old, "quantization_config", None)
            new.quantize(old.quantization_mode, **({"config": config} if config else {}))
        if getattr(old, "lora_enabled", False) and not new.lora_enabled:
            new.enable_lora(old.lora_rank, old.lora_alpha)
        if new.trainable != old.trainable:
            new.trainable = old.trainable
        sources, targets = own_weights(old), own_weights(new)
        if sorted(w.name for w in sources) == sorted(w.name for w in targets):
            # Quantizing a built layer leaves its weights in another order.
            sources, targets = (sorted(own, key=lambda w: w.name) for own in (sources, targets))
        for source, target in _pairs(sources, targets, old):
            if target is not source:
                _copy_variable(source, target, read(source), functools.partial(narrow, source))
        _copy_other_state(old, new)


def _copy_variable(
    source: keras.Variable, target: keras.Variable, values: np.ndarray, narrow: Narrow
) -> None:
    values = narrow(values)
    if values.shape != tuple(target.shape):
        raise ValueError(
            f"The weight {source.path} cannot be copied: its values have the shape {values.shape}, "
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


def _copy_other_state(old: keras.Layer, new: keras.Layer) -> None:
    for name, seeds in vars(old).items():
        if isinstance(seeds, keras.random.SeedGenerator) and hasattr(new, name):
            getattr(new, name).state.assign(to_numpy(seeds.state))
    if isinstance(old, keras.layers.RNN) and old.stateful:
        keras.tree.map_structure(lambda a, b: b.assign(to_numpy(a)), old.states, new.states)
    if hasattr(old, "save_assets"):
        if not old.weights:  # A lookup layer keeps its IDF weights here.
            store: dict[str, Any] = {}
            old.save_own_variables(store)
            new.load_own_variables(store)
        with tempfile.TemporaryDirectory() as folder:
            old.save_assets(folder)
            new.load_assets(folder)
    elif hasattr(new, "finalize_state"):  # Normalization caches its statistics.
        new.finalize_state()


def check_independent(model: keras.Model, twin: keras.Model) -> None:
    """Frozen weights may be shared, since nothing here changes them."""
    own = {id(weight) for weight in twin.weights}
    if shared := [weight.path for weight in model.trainable_weights if id(weight) in own]:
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
    with keras.saving.custom_object_scope(_named(leaf_optimizers(optimizer))):
        return keras.saving.deserialize_keras_object(keras.saving.serialize_keras_object(optimizer))


def _fresh_metric(metric: Any) -> Any:
    """A metric object with its own variables. A custom one's config may lack its settings.

    If two models shared one, the first `evaluate` of the second would start from the other's sums.
    """
    if not isinstance(metric, keras.Metric):
        return metric
    twin = object.__new__(type(metric))
    copies: dict[int, Any] = {id(metric): twin}
    for part in keras.tree.flatten(list(vars(metric).values())):
        if id(part) in copies:
            continue
        if isinstance(part, keras.Variable):
            settings = {"trainable": False, "aggregation": part.aggregation, "name": part.name}
            copies[id(part)] = keras.Variable(to_numpy(part), dtype=part.dtype, **settings)
        elif isinstance(part, keras.Metric | keras.Layer | keras.losses.Loss):
            copies[id(part)] = _fresh_metric(part)
    vars(twin).update(copy.deepcopy(vars(metric), copies))
    twin.reset_state()
    return twin


def compile_like(model: keras.Model, source: keras.Model, **changes: Any) -> None:
    """Compile `model` with the loss of `source`, and fresh metrics and an optimizer like its."""
    arguments = {**compile_arguments(source), **changes}
    for name in ("metrics", "weighted_metrics"):
        arguments[name] = keras.tree.map_structure(_fresh_metric, arguments[name])
    if "optimizer" not in changes and isinstance(source.optimizer, keras.optimizers.Optimizer):
        arguments["optimizer"] = _fresh_optimizer(source.optimizer)
    keras.Model.compile(model, **arguments)
    if type(model) is type(source) and type(source).compile is not keras.Model.compile:
        # What the class's own `compile` keeps, such as a GAN's loss or a language model's sampler.
        for name, value in list(vars(source).items()):
            if name == "sampler" or not (name.startswith("_") or hasattr(model, name)):
                is_optimizer = isinstance(value, keras.optimizers.Optimizer)
                vars(model)[name] = _fresh_optimizer(value) if is_optimizer else value
