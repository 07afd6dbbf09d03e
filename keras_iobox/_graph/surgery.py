"""Building a narrower copy of a model."""

import warnings
from typing import Any

import keras
import numpy as np

from keras_iobox._data import to_numpy
from keras_iobox._graph.copying import (
    built_layer,
    check_independent,
    compile_like,
    copy_state,
    copying,
    fresh_layer,
    unfilled,
)
from keras_iobox._graph.dead_units import find_dead
from keras_iobox._graph.equivalence import check_copy, probe_inputs
from keras_iobox._graph.graph import entering, is_plain_graph
from keras_iobox._graph.layers import non_finite, walk
from keras_iobox._graph.rules import rule_for
from keras_iobox._graph.units import Units
from keras_iobox._keras_internals.copies import clonable
from keras_iobox._keras_internals.layers import as_function, comes_with_keras


def remove_dead_units(model: keras.Model) -> keras.Model:
    """A new, narrower model that predicts what `model` predicts.

    A unit is dead if every weight that reads it is zero, or if its value is a constant that the
    next layer can absorb. The weights decide, so the model may have been pruned by any tool. A
    dead unit stays only where its removal would break a pattern of `PruneWeights((m, n))`.

    Names, dtypes, frozen flags, regularizers and constraints carry over, and the copy is
    compiled like the original, with a fresh optimizer. `model` is left as it is.

    Raises:
        ValueError: If the copy's outputs for some random inputs are not the original's, in
            inference or in training.

    Example:

    ```python
    model.fit(x, y, epochs=20, callbacks=[iobox.PruneHiddenUnits(x, fraction=0.5)])
    small = iobox.remove_dead_units(model)
    ```
    """
    check_built(model)
    if not is_plain_graph(model):
        warnings.warn(
            f"The inside of the subclassed model {model.name!r} cannot be followed, so its copy "
            "keeps every unit. Build it with the Sequential or Functional API instead, or take "
            "its graph with `keras.Model(model.input, model.output)` if it has one.",
            stacklevel=2,
        )
    inputs = probe_inputs(model)
    small = narrow_copy(model, inputs)
    for training in () if inputs is None else (False, True):
        check_copy(model, small, inputs, training)
    return small


def narrow_copy(model: keras.Model, inputs: Any = None) -> keras.Model:
    """A copy that is compiled alike, and has no dead units if the model is a plain graph.

    `inputs` are the model's `probe_inputs`, if they are at hand.
    """
    if not is_plain_graph(model):
        return whole_copy(model)
    units = Units(model)
    return _finished(model, _Surgeon(units, *find_dead(units, inputs)).copy(model))


def whole_copy(model: keras.Model) -> keras.Model:
    """An independent copy that keeps every unit, and is compiled alike."""
    if not is_plain_graph(model):
        with copying(model):
            twin = built_layer(model)
        copy_state(model, twin)
        return _finished(model, twin)
    units = Units(model)
    alive = np.ones(units.count, bool)
    try:
        return _finished(model, _Surgeon(units, alive, {}).copy(model))
    except ValueError:  # A subclass that its config cannot make again still has its graph.
        return _finished(model, _Surgeon(units, alive, {}, keep_classes=False).copy(model))


def _finished(model: keras.Model, twin: keras.Model) -> keras.Model:
    check_independent(model, twin)
    if model.compiled:
        compile_like(twin, model)
    return twin


def check_built_and_finite(model: Any) -> None:
    check_built(model)
    if broken := non_finite(model):
        raise ValueError(
            f"The weights must be finite, but {broken[0]} holds NaN or infinite values. "
            "Train the model again."
        )


def check_built(model: Any, argument: str = "model") -> None:
    if not isinstance(model, keras.Model):
        raise TypeError(f"`{argument}` must be a Keras 3 model. Received: {type(model)}")
    if not model.built:
        raise ValueError(
            f"The model {model.name!r} is not built, so it has no weights yet. "
            "Fit it, call it on data, or give it a `keras.Input`."
        )


class _Surgeon:
    """Calls a copy of each layer as the graph does, at the widths that `alive` leaves."""

    def __init__(
        self,
        units: Units,
        alive: np.ndarray,
        shifts: dict[int, np.ndarray],
        keep_classes: bool = True,
    ) -> None:
        self._keep_classes = keep_classes
        self._units, self._alive, self._shifts = units, alive, shifts
        self._twins: dict[int, tuple[Any, Any]] = {}

    def _kept(self, slots: np.ndarray) -> np.ndarray:
        return self._alive[self._units.of[slots]]

    def copy(self, model: keras.Model) -> keras.Model:
        with copying(model):
            small = self._copy_of_model(model, model.inputs)
        self._twins[id(model)] = model, small
        self._copy_weights()
        return small

    def _stays_whole(self, model: keras.Model) -> bool:
        """A subclass with nothing to lose keeps its class, as a KerasHub backbone must."""
        if not self._keep_classes or comes_with_keras(type(model)):
            return False
        dependencies = self._units.dependencies
        inside = {id(place.layer) for place in walk(model)}
        steps = [step for step in self._units.graph.steps if id(step.operation) in inside]
        values = [value for step in steps for value in (*step.inputs, *step.outputs)]
        channels = map(dependencies.channels.get, values)
        resized = (dependencies.resized.get(id(step.operation)) for step in steps)
        return all(self._kept(found.slots).all() for found in (*channels, *resized) if found)

    def _copy_of_model(self, model: keras.Model, given: list[keras.KerasTensor]) -> keras.Model:
        """A copy of `model`, without weights, whose inputs are as wide as `given`."""
        if self._stays_whole(model):
            return built_layer(model)
        function = as_function(model)
        assert function is not None
        declared = {id(layer.output): layer for layer in function.layers if _is_input(layer)}
        inputs = []
        for old, new in zip(function.inputs, given, strict=True):
            config = declared[id(old)].get_config()
            sizes = zip(old.shape, new.shape, strict=True)
            shape = [None if before is None else now for before, now in sizes]
            config["batch_shape"] = (old.shape[0], *shape[1:])
            inputs.append(keras.layers.InputLayer.from_config(config).output)
        if not isinstance(model, keras.Sequential):
            return keras.models.clone_model(
                clonable(model),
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
        with unfilled(twin):
            return twin(*args, **kwargs)

    def _twin(self, operation: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        if (function := as_function(operation)) is not None:
            return self._copy_of_model(
                operation, entering(function, args, kwargs) or function.inputs
            )
        resized = self._units.dependencies.resized.get(id(operation))
        is_layer = isinstance(operation, keras.Layer)
        stateless = not is_layer or not (operation.variables or rule_for(operation))
        if stateless and resized is None:
            # Shared with the original, which keeps what a config loses: closures, vocabularies.
            return operation
        changes = resized.changes(int(self._kept(resized.slots).sum())) if resized else {}
        return fresh_layer(operation, changes)

    def _copy_weights(self) -> None:
        # Outer models come first, because setting `trainable` reaches the layers inside.
        for old, new in reversed(self._twins.values()):
            if as_function(old) is not None and not self._stays_whole(old):
                if not old.trainable:
                    new.trainable = False
            elif isinstance(old, keras.Layer):
                copy_state(old, new, self._shifted, self._narrowed)

    def _shifted(self, variable: keras.Variable) -> np.ndarray:
        values = to_numpy(variable)
        if id(variable) not in self._shifts:
            return values
        return (values + self._shifts[id(variable)]).astype(values.dtype)

    def _narrowed(self, variable: keras.Variable, values: np.ndarray) -> np.ndarray:
        for axis in range(variable.ndim):
            if carried := self._units.dependencies.carried.get((id(variable), axis)):
                values = values.compress(self._kept(carried.slots), axis)
        return values


def _is_input(layer: keras.Layer) -> bool:
    return isinstance(layer, keras.layers.InputLayer)
