"""Making fresh Keras objects like the user's, whether or not their classes are registered."""

from collections.abc import Iterable
from typing import Any

import keras

from keras_iobox._graph.layers import walk
from keras_iobox._keras_internals import compile_arguments, leaf_optimizers


def custom_objects(model: keras.Model) -> dict[str, Any]:
    """The user's own layer classes, and the functions and objects that layers were given."""
    return _named([model, *(place.layer for place in walk(model))])


def _named(owners: Iterable[Any]) -> dict[str, Any]:
    found = {}
    for owner in owners:
        for item in (owner, *filter(callable, vars(owner).values())):
            named = item if hasattr(item, "__name__") else type(item)
            if not str(getattr(named, "__module__", "keras.")).startswith(("keras.", "builtins")):
                found[keras.saving.get_registered_name(named)] = named
    return found


def compile_like(model: keras.Model, source: keras.Model, **changes: Any) -> None:
    """Compile `model` with the loss and metrics of `source`, and a fresh optimizer like its."""
    arguments = {**compile_arguments(source), **changes}
    if "optimizer" not in changes and isinstance(source.optimizer, keras.optimizers.Optimizer):
        with keras.saving.custom_object_scope(_named(leaf_optimizers(source.optimizer))):
            config = keras.saving.serialize_keras_object(source.optimizer)
            arguments["optimizer"] = keras.saving.deserialize_keras_object(config)
    keras.Model.compile(model, **arguments)
