"""A model as one flat list of calls, with nested models unfolded."""

import inspect
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import keras

from keras_iobox._keras_internals.layers import as_function, graph_calls, graph_inputs, has_mask

# A class that overrides one of these is more than its graph.
_METHODS = """compile compute_loss compute_metrics evaluate fit predict predict_step test_step
    train_step""".split()  # noqa: SIM905


def is_plain_graph(model: keras.Model) -> bool:
    """Whether a model rebuilt from the graph alone would train and predict alike."""
    return as_function(model) is not None and not has_own_steps(model)


def has_own_steps(model: keras.Model) -> bool:
    return any(getattr(type(model), name) is not getattr(keras.Model, name) for name in _METHODS)


@dataclass(frozen=True, eq=False)
class Value:
    """A tensor of the graph. `after_mask` says that it, or one that it comes from, has a mask."""

    shape: tuple[int | None, ...]
    dtype: str
    after_mask: bool = False


@dataclass(frozen=True, eq=False)
class Step:
    operation: Any
    args: tuple
    kwargs: dict[str, Any]
    outputs: list[Value]

    @property
    def inputs(self) -> list[Value]:
        leaves = keras.tree.flatten((self.args, self.kwargs))
        return [leaf for leaf in leaves if isinstance(leaf, Value)]

    @property
    def arguments(self) -> dict[str, Any]:
        """By the names that the operation's `call` gives them."""
        return inspect.signature(self.operation.call).bind(*self.args, **self.kwargs).arguments

    def run(self, tensors: dict[Value, Any]) -> list[Any]:
        args, kwargs = keras.tree.map_structure(
            lambda leaf: tensors[leaf] if isinstance(leaf, Value) else leaf,
            (self.args, self.kwargs),
        )
        return keras.tree.flatten(self.operation(*args, **kwargs))


class Entry(keras.Operation):
    """A tensor entering a nested model, which casts it. All calls of that model share this."""

    def __init__(self, dtype: str) -> None:
        super().__init__(name="entry")
        self.dtype = dtype

    def call(self, tensor: Any) -> Any:
        same = keras.backend.standardize_dtype(tensor.dtype) == self.dtype
        return tensor if same else keras.ops.cast(tensor, self.dtype)


class Boundary:
    """A tensor entering or leaving a block whose inside is followed."""

    def __init__(self, block: keras.Layer) -> None:
        self.name = block.name


def entering(function: keras.Function, args: tuple, kwargs: dict[str, Any]) -> list[Any] | None:
    """A nested model's call arguments in the order of its inputs, if they match one to one."""
    given = args[0] if args else kwargs["inputs"]
    if isinstance(given, dict) and not isinstance(function.input, dict):
        given = [given.get(tensor.name) for tensor in function.inputs]
    flat = keras.tree.flatten(given)
    ranks = [len(tensor.shape) if hasattr(tensor, "shape") else None for tensor in flat]
    return flat if ranks == [len(tensor.shape) for tensor in function.inputs] else None


class Graph:
    """The calls of a Sequential or Functional model. Any other model has none.

    Attributes:
        entries: By the id of each input of a nested model.
        in_code: The steps whose widths some class's code may count on.
        opened: The ids of the blocks whose inside is followed.
        fixed: Tensors that must keep their width, and why.
        unseen: By their ids, weights that are used in a way that no step shows, and how.
    """

    def __init__(self, model: keras.Model) -> None:
        self._function = as_function(model)
        self.entries: dict[int, Entry] = {}
        self.steps: list[Step] = []
        self.inputs: list[Value] = []
        self.outputs: list[Value] = []
        self.in_code: set[Step] = set()
        self.opened: set[int] = set()
        self.fixed: list[tuple[Value, str]] = []
        self.unseen: dict[int, str] = {}
        self._follow_model(model)
        self.consumers: dict[Value, list[Step]] = defaultdict(list)
        for step in self.steps:
            for value in step.inputs:
                self.consumers[value].append(step)

    def _follow_model(self, model: keras.Model) -> None:
        if self._function is not None:
            self.inputs = [Value(tensor.shape, tensor.dtype) for tensor in self._function.inputs]
            self.outputs = self._unfold(self._function, self.inputs)

    def _unfold(self, function: keras.Function, inputs: list[Value]) -> list[Value]:
        values = dict(zip(map(id, function.inputs), inputs, strict=True))
        for operation, args, kwargs, outputs in graph_calls(function):
            args, kwargs = keras.tree.map_structure(
                lambda leaf: values.get(id(leaf), leaf), (args, kwargs)
            )
            results = self._follow_call(operation, args, kwargs, outputs)
            values.update(zip(map(id, outputs), results, strict=True))
        return [values[id(tensor)] for tensor in function.outputs]

    def _follow_call(self, operation: Any, args: tuple, kwargs: dict, outputs: list) -> list[Value]:
        """Add the steps of one call, and give a value for each of its symbolic `outputs`."""
        nested = as_function(operation)
        given = None if nested is None else entering(nested, args, kwargs)
        if nested is not None and given:
            entered = [self._enter(*pair) for pair in zip(nested.inputs, given, strict=True)]
            return self._unfold(nested, entered)
        return self._add_step(operation, args, kwargs, outputs)

    def _add_step(self, operation: Any, args: tuple, kwargs: dict, outputs: list) -> list[Value]:
        step = Step(operation, args, kwargs, [])
        masked = any(value.after_mask for value in step.inputs)
        step.outputs.extend(Value(t.shape, t.dtype, masked or has_mask(t)) for t in outputs)
        self.steps.append(step)
        return step.outputs

    def _enter(self, declared: keras.KerasTensor, given: Value) -> Value:
        entry = self.entries.setdefault(id(declared), Entry(declared.dtype))
        inside = Value(declared.shape, declared.dtype, getattr(given, "after_mask", False))
        self.steps.append(Step(entry, (given,), {}, [inside]))
        return inside

    def feed(self, inputs: Any) -> dict[Value, Any]:
        return dict(zip(self.inputs, graph_inputs(self._function, inputs), strict=True))

    def advance(self, step: Step, tensors: dict[Value, Any]) -> None:
        """Run one step on `tensors`, and drop those that no later step needs."""
        tensors.update(zip(step.outputs, step.run(tensors), strict=True))
        for value in step.inputs:
            if self.consumers[value][-1] is step and value not in self.outputs:
                tensors.pop(value, None)

    def finish(self, tensors: dict[Value, Any], start: int = 0) -> list[Any]:
        """The outputs, from the tensors that are live before step number `start`."""
        tensors = dict(tensors)
        for step in self.steps[start:]:
            self.advance(step, tensors)
        return [tensors[value] for value in self.outputs]
