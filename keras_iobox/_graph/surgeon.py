"""Building a copy of a model at the widths that some of its units leave."""

from typing import Any

import keras
import numpy as np

from keras_iobox._data import to_numpy
from keras_iobox._graph.branches import plus_constant
from keras_iobox._graph.copying import built_layer, copy_state, copying, fresh_layer
from keras_iobox._graph.graph import Step, Value, entering, is_plain_graph
from keras_iobox._graph.heads import Heads
from keras_iobox._graph.layers import parts
from keras_iobox._graph.narrowed import addresses, narrow
from keras_iobox._graph.rules import rule_for
from keras_iobox._graph.units import Units
from keras_iobox._keras_internals.copies import Config
from keras_iobox._keras_internals.layers import as_function, comes_with_keras
from keras_iobox._keras_internals.rebuilding import shallow_copy


class Surgeon:
    """Copies `units.model`, with the units that are `alive`, and `shifts` added to weights by id.

    A graph is made anew, by calling a copy of each layer as it does. What has code of its own is
    built whole and then narrowed inside. The `constant_branches` are left out.
    """

    def __init__(
        self,
        units: Units,
        alive: np.ndarray,
        shifts: dict[int, np.ndarray],
        constant_branches: dict[int, tuple[int, np.ndarray]] | None = None,
    ) -> None:
        self._constant_branches = constant_branches or {}
        self._units, self._alive, self._shifts = units, alive, shifts
        self._keep_classes = True
        self._twins: dict[int, tuple[Any, Any]] = {}
        self._new_graphs: set[int] = set()
        self._shallow: set[int] = set()

    def copy(self) -> keras.Model:
        try:
            return self._copy()
        except ValueError:  # A subclass that its config cannot make again still has its graph.
            if not is_plain_graph(self._units.model):
                raise
            self._keep_classes, self._twins, self._new_graphs = False, {}, set()
            return self._copy()

    def twins(self) -> dict[int, keras.Layer]:
        """After `copy`, the copy of each layer, by the original's id."""
        pairs = (zip(parts(old), parts(new), strict=True) for old, new in self._copied_whole())
        return {id(old): new for own in pairs for old, new in own}

    def _copy(self) -> keras.Model:
        model = self._units.model
        with copying(model):
            if is_plain_graph(model):
                small = self._copy_of_model(model, model.inputs)
            else:
                small = self._narrowed_inside(model)
        self._twins[id(model)] = model, small
        # Outer models come first, because setting `trainable` reaches the layers inside.
        for old, new in reversed(self._twins.values()):
            if id(old) in self._new_graphs and not old.trainable:
                new.trainable = False
        for old, new in self._copied_whole():
            if id(old) not in self._shallow:
                copy_state(old, new, self._shifted, self._narrowed)
        return small

    def _copied_whole(self) -> list[tuple[keras.Layer, keras.Layer]]:
        pairs = reversed(self._twins.values())
        layers = (pair for pair in pairs if isinstance(pair[0], keras.Layer))
        return [(old, new) for old, new in layers if id(old) not in self._new_graphs]

    def _kept(self, slots: np.ndarray) -> np.ndarray:
        return self._alive[self._units.of[slots]]

    def _narrower_steps(self, holder: keras.Layer) -> list[Step]:
        inside = {id(layer) for layer in parts(holder)[1:]}
        steps = (step for step in self._units.graph.steps if id(step.operation) in inside)
        return [step for step in steps if not self._kept(self._units.slots_at(step)).all()]

    def _keeps_its_class(self, model: keras.Model) -> bool:
        """As a KerasHub backbone must. But a graph of stock layers opens without this package."""
        if not self._keep_classes or comes_with_keras(type(model)):
            return False
        steps = self._narrower_steps(model)
        return not steps or not self._units.graph.in_code.isdisjoint(steps)

    def _copy_of_model(self, model: keras.Model, given: list[keras.KerasTensor]) -> keras.Model:
        """A copy of `model`, without weights, whose inputs are as wide as `given`."""
        if self._keeps_its_class(model):
            return self._narrowed_inside(model)
        self._new_graphs.add(id(model))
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
        if id(operation) in self._constant_branches:
            position, constant = self._constant_branches[id(operation)]
            return plus_constant(
                operation, keras.tree.flatten((args, kwargs))[1 - position], constant
            )
        if id(operation) not in self._twins:
            self._twins[id(operation)] = operation, self._twin(operation, args, kwargs)
        return self._twins[id(operation)][1](*args, **kwargs)

    def _twin(self, operation: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        if (function := as_function(operation)) is not None:
            return self._copy_of_model(
                operation, entering(function, args, kwargs) or function.inputs
            )
        is_layer = isinstance(operation, keras.Layer)
        if is_layer and id(operation) in self._units.graph.opened and self._changes(operation):
            return self._narrowed_inside(operation)
        stateless = not is_layer or not (operation.variables or rule_for(operation))
        if stateless and id(operation) not in self._units.dependencies.resized:
            # This keeps what a config loses: closures, vocabularies.
            self._shallow.add(id(operation))
            return shallow_copy(operation)
        return fresh_layer(operation, self._config_changes(operation))

    def _config_changes(self, operation: Any) -> Config:
        resized = self._units.dependencies.resized.get(id(operation))
        return resized.changes(int(self._kept(resized.slots).sum())) if resized else {}

    def _narrowed_inside(self, block: keras.Layer) -> Any:
        twin = built_layer(block)
        if changes := self._changes(block):
            narrow(twin, changes)
        return twin

    def _changes(self, block: keras.Layer) -> dict[str, Config]:
        """What `narrow` must do to a copy of `block`."""
        found, changes = addresses(block), {}
        for step in self._narrower_steps(block):
            layer = step.operation
            if layer.weights or id(layer) in self._units.dependencies.resized:
                changes[found[id(layer)]] = {
                    "config": self._config_changes(layer),
                    "build_config": self._build_config(step),
                }
        for step in self._units.graph.steps:
            heads = step.operation
            is_inside = isinstance(heads, Heads) and id(heads.block) in found
            if is_inside and (change := self._config_changes(heads))["heads"] < heads.count:
                changes[found[id(heads.block)]] = change
        entered = {
            step.operation: step.outputs[0] for step in self._units.graph.steps if step.outputs
        }
        for layer in parts(block):
            declared = getattr(as_function(layer), "inputs", [])
            values = [entered.get(self._units.graph.entries.get(id(t))) for t in declared]
            before = [list(tensor.shape) for tensor in declared]
            if (shapes := self._shapes(before, values)) != before:
                changes[found[id(layer)]] = {"input_shapes": shapes}
        return changes

    def _build_config(self, step: Step) -> Config | None:
        """The layer's own, for the inputs that it will get."""
        config = step.operation.get_build_config()
        if not config:
            return None
        given = step.arguments
        if "input_shape" in config:
            return {"input_shape": self._shapes(config["input_shape"], next(iter(given.values())))}
        shapes = {
            name: self._shapes(shape, given.get(name.removesuffix("_shape")))
            for name, shape in config["shapes_dict"].items()
        }
        return {"shapes_dict": shapes}

    def _shapes(self, shapes: Any, values: Any) -> Any:
        """A shape, or a list of them, with the channels that are left of each of `values`."""
        if shapes is None:
            return None
        if isinstance(values, list | tuple):
            return [self._shapes(*pair) for pair in zip(shapes, values, strict=True)]
        shape = list(shapes)
        if isinstance(values, Value) and values in self._units.dependencies.channels:
            slots, axis = self._units.dependencies.channels[values]
            if not self._kept(slots).all():
                shape[axis] = int(self._kept(slots).sum())
        return shape

    def _shifted(self, variable: keras.Variable) -> np.ndarray | None:
        """None if the copy gets the values as they are, which spares a trip to the host."""
        if id(variable) in self._shifts:
            values = to_numpy(variable)
            return (values + self._shifts[id(variable)]).astype(values.dtype)
        carried = self._units.dependencies.carried
        axes = (carried.get((id(variable), axis)) for axis in range(variable.ndim))
        is_whole = all(self._kept(own.slots).all() for own in axes if own)
        return None if is_whole else to_numpy(variable)

    def _narrowed(self, variable: keras.Variable, values: np.ndarray) -> np.ndarray:
        for axis in range(variable.ndim):
            if carried := self._units.dependencies.carried.get((id(variable), axis)):
                values = values.compress(self._kept(carried.slots), axis)
        return values


def _is_input(layer: keras.Layer) -> bool:
    return isinstance(layer, keras.layers.InputLayer)
