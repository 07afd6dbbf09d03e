"""What it takes to make a layer, a metric or a compiled model again, beyond its config."""

import copy
import functools
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import keras
from keras.src.backend.common.stateless_scope import in_stateless_scope

from keras_iobox._keras_internals.layers import comes_with_keras, original_class, replaced

type Config = dict[str, Any]


def custom_objects(owners: Iterable[Any]) -> dict[str, Any]:
    """The user's own classes, and the functions and objects that their instances were given."""
    found = {}
    for owner in owners:
        for item in (owner, *filter(callable, vars(owner).values())):
            named = item if hasattr(item, "__name__") else original_class(item)
            if getattr(named, "__module__", "builtins") != "builtins" and not comes_with_keras(
                named
            ):
                found[keras.saving.get_registered_name(named)] = named
    return found


def edited_config(layer: keras.Layer, edit: Callable[[Config], Config]) -> AbstractContextManager:
    """Have the layer's config pass through `edit`, also where another config holds it."""
    get_config = layer.get_config
    # Keras adds the constructor's arguments only while `get_config` looks like its own.
    return replaced(layer, "get_config", functools.wraps(get_config)(lambda: edit(get_config())))


def serialized_uncompiled(model: keras.Model) -> AbstractContextManager:
    """Or else deserializing it would compile the copy, and allocate its optimizer's state."""
    return replaced(model, "compiled", False)


def unbuilt_config(layer: Any, changes: Config | None = None) -> Config:
    """A config with `changes`, which does not fix the width of the layer's inputs.

    A change to the `units` of a Bidirectional layer is one to both of its directions.
    """
    config = dict(layer.get_config()) | (changes or {})
    if isinstance(layer, keras.layers.Bidirectional):
        units = {"units": config.pop("units")} if "units" in config else {}
        for direction in ("layer", "backward_layer"):
            config[direction].pop("build_config", None)
            config[direction]["config"] |= units
    return config


@contextmanager
def zeros_for_random_weights() -> Iterator[None]:
    """Have this thread's layers build with zeros where they would draw random values.

    It is for copies, whose first weights are overwritten. Drawing them takes time, the more so on
    JAX, which compiles the draw for each new shape. A block makes its layers out of our sight, so
    the method is replaced for all of them.
    """
    usual, threads = keras.Layer.add_weight, {threading.get_ident()}
    shared_zeros = functools.cache(keras.ops.zeros)

    def zeros(shape: Any, dtype: Any = None) -> Any:
        """TensorFlow's variables share a tensor until they change. One of a trace must not last."""
        can_share = keras.backend.backend() == "tensorflow" and not in_stateless_scope()
        return (shared_zeros if can_share and threads else keras.ops.zeros)(tuple(shape), dtype)

    def add_weight(layer: keras.Layer, *args: Any, **kwargs: Any) -> keras.Variable:
        if threading.get_ident() not in threads:
            return usual(layer, *args, **kwargs)
        kwargs |= zip(("shape", "initializer", "dtype"), args, strict=False)
        initializer = keras.initializers.get(kwargs.get("initializer") or "glorot_uniform")
        if hasattr(initializer, "seed"):
            kwargs["initializer"] = zeros
        return usual(layer, **kwargs)

    keras.Layer.add_weight = add_weight
    try:
        yield
    finally:
        shared_zeros.cache_clear()
        threads.clear()  # Another thread's scope may yet put this function back.
        keras.Layer.add_weight = usual


def copy_seeds(layer: keras.Layer, twin: keras.Layer) -> None:
    for name, seeds in vars(layer).items():
        if isinstance(seeds, keras.random.SeedGenerator) and hasattr(twin, name):
            getattr(twin, name).state.assign(keras.ops.convert_to_numpy(seeds.state))


def copy_adapted_state(layer: keras.Layer, twin: keras.Layer) -> None:
    """What `adapt` found and no weight holds. The weights must be copied first."""
    if hasattr(layer, "save_assets"):
        if not layer.weights:  # A lookup layer keeps its IDF weights here.
            store: dict[str, Any] = {}
            layer.save_own_variables(store)
            twin.load_own_variables(store)
        with tempfile.TemporaryDirectory() as folder:
            layer.save_assets(folder)
            twin.load_assets(folder)
    elif hasattr(twin, "finalize_state"):  # Normalization caches its statistics.
        twin.finalize_state()


def fresh_metric(metric: Any) -> Any:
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
            values = keras.ops.convert_to_numpy(part)
            copies[id(part)] = keras.Variable(values, dtype=part.dtype, **settings)
        elif isinstance(part, keras.Metric | keras.Layer | keras.losses.Loss):
            copies[id(part)] = fresh_metric(part)
    vars(twin).update(copy.deepcopy(vars(metric), copies))
    twin.reset_state()
    return twin


def copy_compile_attributes(
    model: keras.Model, twin: keras.Model, fresh_optimizer: Callable[[Any], Any]
) -> None:
    """What a class's own `compile` keeps, such as a GAN's loss or a language model's sampler."""
    for name, value in list(vars(model).items()):
        if name == "sampler" or not (name.startswith("_") or hasattr(twin, name)):
            is_optimizer = isinstance(value, keras.optimizers.Optimizer)
            vars(twin)[name] = fresh_optimizer(value) if is_optimizer else value
