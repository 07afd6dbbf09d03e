"""Building a narrower copy of a model."""

import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import keras
import numpy as np

from keras_iobox._data import to_numpy
from keras_iobox._graph.copying import compile_like, custom_objects
from keras_iobox._graph.dead_units import find_dead
from keras_iobox._graph.graph import entering
from keras_iobox._graph.layers import own_weights, walk
from keras_iobox._graph.probes import together
from keras_iobox._graph.rules import rule_for
from keras_iobox._graph.units import Units
from keras_iobox._keras_internals import as_function, replaced

_ONE_KERNEL = (keras.layers.Dense, keras.layers.Conv1D, keras.layers.Conv2D, keras.layers.Conv3D)


def remove_dead_units(model: keras.Model) -> keras.Model:
    """A new, narrower model that predicts what `model` predicts.

    A unit is dead if every weight that reads it is zero, or if its value is a constant that the
    next layer can absorb. The weights alone decide, so the model may have been pruned by any
    tool. Names, dtypes, frozen flags, regularizers and constraints carry over, and the copy is
    compiled like the original, with a fresh optimizer. `model` is left as it is.

    Example:

    ```python
    model.fit(x, y, epochs=20, callbacks=[iobox.PruneHiddenUnits(x, fraction=0.5)])
    small = iobox.remove_dead_units(model)
    ```
    """
    check_built(model)
    if not is_plain_graph(model, ("predict", "predict_step")):
        warnings.warn(
            f"The inside of the subclassed model {model.name!r} cannot be followed, so its copy "
            "keeps every unit. Build it with the Sequential or Functional API instead, or take "
            "its graph with `keras.Model(model.input, model.output)` if it has one.",
            stacklevel=2,
        )
        return whole_copy(model)
    units = Units(model)
    surgeon = _Surgeon(units, *find_dead(units))
    with _copying(model):
        small = surgeon.rebuild(model, model.inputs)
    if not model.trainable:
        small.trainable = False
    surgeon.copy_weights()
    if model.compiled:
        compile_like(small, model)
    return small


def is_plain_graph(model: keras.Model, methods: Iterable[str]) -> bool:
    """Whether a model rebuilt from the graph alone would have the same `methods`."""
    stock = (getattr(type(model), name) is getattr(keras.Model, name) for name in methods)
    return as_function(model) is not None and all(stock)


def whole_copy(model: keras.Model) -> keras.Model:
    """A copy of the same class and widths, compiled alike."""
    with _copying(model):
        config = keras.saving.serialize_keras_object(model)
        twin = keras.saving.deserialize_keras_object(config, safe_mode=False)
    _copy_state(model, twin, to_numpy)
    if model.compiled:
        compile_like(twin, model)
    return twin


@contextmanager
def _copying(model: keras.Model) -> Iterator[None]:
    nested = [place.layer for place in walk(model) if isinstance(place.layer, keras.Model)]
    # Left to itself, Keras would compile from a config and allocate optimizer state.
    uncompiled = together(replaced(part, "compiled", False) for part in (model, *nested))
    with keras.saving.custom_object_scope(custom_objects(model)), uncompiled:
        yield


def _copy_state(
    layer: keras.Layer, twin: keras.Layer, read: Callable[[keras.Variable], np.ndarray]
) -> None:
    inner = zip(walk(layer), walk(twin), strict=True)
    for old, new in [(layer, twin), *((old.layer, new.layer) for old, new in inner)]:
        if new.trainable != old.trainable:
            new.trainable = old.trainable
        for source, target in zip(own_weights(old), own_weights(new), strict=True):
            target.assign(read(source))
            target.trainable = source.trainable
            target.constraint, target.regularizer = source.constraint, source.regularizer
        if hasattr(new, "finalize_state"):  # Normalization caches its statistics.
            new.finalize_state()


def check_built(model: Any, argument: str = "model") -> None:
    if not isinstance(model, keras.Model):
        raise TypeError(f"`{argument}` must be a Keras 3 model. Received: {type(model)}")
    if not model.built:
        raise ValueError(
            f"The model {model.name!r} is not built, so it has no weights yet. "
            "Fit it, call it on data, or give it a `keras.Input`."
        )


class _Surgeon:
    def __init__(self, units: Units, alive: np.ndarray, shifts: dict[int, np.ndarray]) -> None:
        self._units, self._alive, self._shifts = units, alive, shifts
        self._twins: dict[int, tuple[Any, Any]] = {}

    def _kept(self, slots: np.ndarray) -> np.ndarray:
        return self._alive[self._units.of[slots]]

    def rebuild(self, model: keras.Model, given: list[keras.KerasTensor]) -> keras.Model:
        """A copy of `model`, without weights, whose inputs are as wide as `given`."""
        function = as_function(model)
        assert function is not None
        declared = {id(layer.output): layer for layer in function.layers if _is_input(layer)}
        inputs = []
        for old, new in zip(function.inputs, given, strict=True):
            config = declared[id(old)].get_config()
            shape = [size and now for size, now in zip(old.shape, new.shape, strict=True)]
            config["batch_shape"] = (old.shape[0], *shape[1:])
            inputs.append(keras.layers.InputLayer.from_config(config).output)
        if not isinstance(model, keras.Sequential):
            return keras.models.clone_model(
                model,
                input_tensors=keras.tree.pack_sequence_as(model.input, inputs),
                clone_function=lambda operation: operation,
                call_function=self._call_twin,
            )
        tensor = inputs[0]
        for layer in model.layers:
            tensor = self._call_twin(layer, tensor)
        twins = [self._twins[id(layer)][1] for layer in model.layers]
        return keras.Sequential([inputs[0], *twins], name=model.name)

    def _call_twin(self, operation: Any, *args: Any, **kwargs: Any) -> Any:
        if id(operation) not in self._twins:
            self._twins[id(operation)] = operation, self._twin(operation, args, kwargs)
        twin = self._twins[id(operation)][1]
        if type(twin) not in _ONE_KERNEL:
            return twin(*args, **kwargs)
        # Random values would only be overwritten, and JAX compiles their draw for each new shape.
        with replaced(twin, "kernel_initializer", keras.initializers.Zeros()):
            return twin(*args, **kwargs)

    def _twin(self, operation: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        if (function := as_function(operation)) is not None:
            return self.rebuild(operation, entering(function, args, kwargs) or function.inputs)
        resized = self._units.ledger.resized.get(id(operation))
        is_layer = isinstance(operation, keras.Layer)
        stateless = not is_layer or not (operation.variables or rule_for(operation))
        if stateless and resized is None:
            # Shared with the original, which keeps what a config loses: closures, vocabularies.
            return operation
        config = operation.get_config()
        if resized is not None:
            config.update(resized.changes(int(self._kept(resized.slots).sum())))
        if isinstance(operation, keras.layers.Bidirectional):
            for direction in ("layer", "backward_layer"):
                config[direction].pop("build_config", None)  # It holds the old input width.
        twin = type(operation).from_config(config)
        if getattr(operation, "activity_regularizer", None) is not None:
            twin.activity_regularizer = operation.activity_regularizer
        return twin

    def copy_weights(self) -> None:
        # Outer models come first, because setting `trainable` reaches the layers inside.
        for old, new in reversed(self._twins.values()):
            if as_function(old) is not None and not old.trainable:
                new.trainable = False
            elif as_function(old) is None and old is not new and isinstance(old, keras.Layer):
                _copy_state(old, new, self._narrowed)

    def _narrowed(self, variable: keras.Variable) -> np.ndarray:
        values = to_numpy(variable)
        if id(variable) in self._shifts:
            values = (values + self._shifts[id(variable)]).astype(values.dtype)
        for axis in range(variable.ndim):
            if carried := self._units.ledger.carried.get((id(variable), axis)):
                values = values.compress(self._kept(carried.slots), axis)
        return values


def _is_input(layer: keras.Layer) -> bool:
    return isinstance(layer, keras.layers.InputLayer)
