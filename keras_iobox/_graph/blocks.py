"""The graph of a model with the inside of its blocks: custom layers and subclassed models.

One real run gives the shapes. Each block's `call` then runs on symbolic tensors of those shapes,
which shows all that it does with them. It does not show where the code counts on a width, so
nothing that this graph says is acted on before `trial.py` has tried it.
"""

import functools
import itertools
import warnings
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import keras

from keras_iobox._data import to_tensors
from keras_iobox._graph.graph import Boundary, Graph, Step, Value, has_own_steps, is_plain_graph
from keras_iobox._graph.heads import Heads, find_heads
from keras_iobox._graph.layers import parts
from keras_iobox._graph.probes import inference, together
from keras_iobox._graph.rules import rule_for
from keras_iobox._graph.running import all_time_steps_at_once
from keras_iobox._keras_internals.layers import as_function, child_layers, comes_with_keras, on_call
from keras_iobox._keras_internals.tracing import (
    RealCall,
    SymbolicCall,
    is_symbolic,
    symbolic_like,
    trace,
)


class _Inside(NamedTuple):
    """One call of a block, in symbolic tensors.

    Attributes:
        arguments: By position or name.
        lost: Tensors that go where no call shows.
    """

    arguments: dict[int | str, Any]
    calls: list[SymbolicCall]
    outputs: list[Any]
    lost: list[Any]


class _Values:
    """The value of each symbolic tensor. Any may have had a mask, which a trace does not show."""

    def __init__(self) -> None:
        self._known: dict[int, tuple[Any, Value]] = {}  # The tensor is held, so its id stays its.

    def name(self, tensors: list[Any], values: list[Value]) -> None:
        self._known.update((id(t), (t, value)) for t, value in zip(tensors, values, strict=True))

    def of(self, nest: Any) -> Any:
        def find(leaf: Any) -> Any:
            if is_symbolic(leaf) and id(leaf) not in self._known:
                self.name([leaf], [Value(leaf.shape, leaf.dtype, after_mask=True)])
            return self._known[id(leaf)][1] if is_symbolic(leaf) else leaf

        return keras.tree.map_structure(find, nest)


def is_block(layer: Any) -> bool:
    """Whether only its code says what it does, and any kernels in it belong to other layers."""
    if type(layer) is keras.layers.TimeDistributed:
        return True
    if not isinstance(layer, keras.Layer) or comes_with_keras(type(layer)):
        return False
    if as_function(layer) is not None or rule_for(layer) is not None:
        return False
    # A subclass of a stock layer, such as an attention layer, uses that class's code as well.
    stock_bases = [
        base for base in type(layer).__mro__ if base.__module__.startswith("keras.src.layers.")
    ]
    if stock_bases[0] is not keras.Layer:
        return False
    return not layer.weights or any(child.weights for child in child_layers(layer))


def has_own_code(model: keras.Model) -> bool:
    """Whether following its units, or removing them, takes inputs to try it on."""
    is_graph = as_function(model) is not None
    return any(map(is_block, parts(model))) or (is_graph and has_own_steps(model))


class OpenGraph(Graph):
    """For following units, and not for running. `probe()` gives inputs to try, or None."""

    def __init__(self, model: keras.Model, probe: Callable[[], Any]) -> None:
        self._real: dict[int, deque[RealCall]] = defaultdict(deque)
        self._probe = probe() if any(map(is_block, parts(model))) else None
        super().__init__(model)
        if not is_plain_graph(model):
            self.in_code.update(self.steps)

    def _follow_model(self, model: keras.Model) -> None:
        if self._probe is None:
            super()._follow_model(model)
            return
        with inference(), all_time_steps_at_once(model):
            whole = _real_run(model, self._probe)
            with self._within([whole]):
                if self._function is not None:
                    super()._follow_model(model)
                else:
                    outputs = _tensors(symbolic_like(whole.outputs))
                    self.outputs = self._follow_call(model, (), {}, outputs)
        self._real.clear()

    @contextmanager
    def _within(self, calls: list[RealCall]) -> Iterator[None]:
        """Take each layer's next real call from `calls`, or from the nested graphs among them."""
        outer, self._real = self._real, defaultdict(deque)
        for call in _unfolded(calls):
            self._real[id(call.layer)].append(call)
        yield
        self._real = outer

    def _follow_call(self, operation: Any, args: tuple, kwargs: dict, outputs: list) -> list[Value]:
        waiting = self._real[id(operation)]
        real = waiting.popleft() if waiting else None
        if real is None or not is_block(operation):
            return super()._follow_call(operation, args, kwargs, outputs)
        self.opened.add(id(operation))
        first = len(self.steps)
        inside = self._open(real, args, kwargs)
        results = [Value(tensor.shape, tensor.dtype, after_mask=True) for tensor in outputs]
        if len(inside) == len(results):
            for inner, outer in zip(inside, results, strict=True):
                self.steps.append(Step(Boundary(operation), (inner,), {}, [outer]))
        else:
            self._fix(inside, f"{_label(operation)} returns it")
        self.in_code.update(self.steps[first:])
        return results

    def _open(self, real: RealCall, args: tuple, kwargs: dict[str, Any]) -> list[Value]:
        """Add the steps inside one call of a block, and give its outputs."""
        block = real.layer
        inside = _traced(real, False) or _traced(real, True) or _handovers(real)
        values, heads = _Values(), find_heads(real)
        projected: dict[int, Value] = {}
        hidden = f"the code of {_label(block)} cannot be followed"

        for key, argument in (dict(enumerate(args)) | kwargs).items():
            outer, inner = map(keras.tree.flatten, (argument, inside.arguments.get(key)))
            if len(outer) != len(inner):
                inner = [None] * len(outer)
            for value, tensor in zip(outer, inner, strict=True):
                if isinstance(value, Value) and is_symbolic(tensor):
                    self.steps.append(Step(Boundary(block), (value,), {}, [values.of(tensor)]))
                else:
                    self._fix([value], hidden)

        with self._within(real.inner):
            for operation, inner_args, inner_kwargs, outputs in inside.calls:
                arguments = inner_args, inner_kwargs
                if isinstance(operation, keras.Layer):  # To its rule, a constant is an input too.
                    arguments = symbolic_like(arguments)
                made = _tensors(outputs)
                inner_args, inner_kwargs = values.of(arguments)
                if heads and operation is heads.output.layer:
                    mixed = keras.tree.flatten((inner_args, inner_kwargs.get("inputs")))[0]
                    inner_args, inner_kwargs = (self._attend(heads, projected, mixed),), {}
                results = self._follow_call(operation, inner_args, inner_kwargs, made)
                if heads and any(operation is own.layer for own in heads.inputs):
                    projected[id(operation)] = results[0]  # The code that reads it gets no slots.
                else:
                    values.name(made, results)
            for call in itertools.chain(*self._real.values()):
                reason = f"{_label(block)} also calls {call.layer.name!r} on constants"
                self.unseen.update(dict.fromkeys(map(id, call.layer.weights), reason))
        self._fix(values.of(inside.lost), hidden)
        trains_itself = isinstance(block, keras.Model) and has_own_steps(block)
        if trains_itself and _has_spare_parts(real, inside):
            made = [tensor for *_, outputs in inside.calls for tensor in outputs]
            self._fix(values.of(made), f"{_label(block)} may use it otherwise in training")
        return values.of(_tensors(symbolic_like(inside.outputs)))

    def _attend(self, heads: Heads, projected: dict[int, Value], mixed: Value) -> Value:
        """One step from the projections to what stands for `mixed`, which the code made of them."""
        inputs = [projected[id(own.layer)] for own in heads.inputs]
        result = Value(mixed.shape, mixed.dtype, after_mask=True)
        self.steps.append(Step(heads, (*inputs, mixed), {}, [result]))
        return result

    def _fix(self, values: Any, reason: str) -> None:
        self.fixed += [(value, reason) for value in values if isinstance(value, Value)]


def _label(layer: keras.Layer) -> str:
    return f"{type(layer).__name__} {layer.name!r}"


def _tensors(nest: Any) -> list[Any]:
    return [leaf for leaf in keras.tree.flatten(nest) if hasattr(leaf, "shape")]


def _unfolded(calls: list[RealCall]) -> Iterator[RealCall]:
    for call in calls:
        yield from [call] if as_function(call.layer) is None else _unfolded(call.inner)


def _real_run(model: keras.Model, inputs: Any) -> RealCall:
    stack: list[list[RealCall]] = [[]]

    def spy(layer: keras.Layer, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        stack.append([])
        try:
            outputs = call(*args, **kwargs)
        finally:
            inner = stack.pop()
        stack[-1].append(RealCall(layer, args, kwargs, outputs, inner))
        return outputs

    with together(on_call(layer, functools.partial(spy, layer)) for layer in parts(model)):
        model(to_tensors(inputs), training=False)
    return stack[0][0]


def _has_spare_parts(real: RealCall, inside: _Inside) -> bool:
    """Whether `call` leaves a layer or a result unused, as that of a VAE does its variances."""
    used = {id(weight) for call in real.inner for weight in call.layer.weights}
    weights = (weight for child in child_layers(real.layer) for weight in child.weights)
    return bool(_unread(inside.calls, inside.outputs)) or not used.issuperset(map(id, weights))


def _unread(calls: list[SymbolicCall], returned: list[Any]) -> list[Any]:
    """The float results of `calls` that go nowhere. Keras makes masks that nothing need read."""
    read = set(map(id, keras.tree.flatten([returned, *(call[1:3] for call in calls)])))
    made = (tensor for *_, outputs in calls for tensor in _tensors(outputs))
    return [t for t in made if id(t) not in read and keras.backend.is_float_dtype(t.dtype)]


def _traced(real: RealCall, with_symbolic_weights: bool) -> _Inside | None:
    args, kwargs = symbolic_like((real.args, real.kwargs))
    results = [(call.layer, call.outputs) for call in real.inner]
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # The real run has given any that are true.
            calls, outputs, losses = trace(real.layer, args, kwargs, results, with_symbolic_weights)
    except Exception:  # It uses a backend's own functions, or reads a tensor's values.
        return None
    return _Inside(dict(enumerate(args)) | kwargs, calls, outputs, losses)


def _handovers(real: RealCall) -> _Inside:
    """The layers that a block calls, joined only where one is given another's very output."""
    symbols: dict[int, Any] = {}

    def symbol(leaf: Any) -> Any:
        return symbols.setdefault(id(leaf), symbolic_like(leaf))

    calls = []
    for call in real.inner:
        args, kwargs = keras.tree.map_structure(symbol, (call.args, call.kwargs))
        outputs = _tensors(call.outputs)
        made = symbolic_like(outputs)
        symbols.update(zip(map(id, outputs), made, strict=True))
        calls.append((call.layer, args, kwargs, made))
    returned = [symbol(tensor) for tensor in _tensors(real.outputs)]
    return _Inside({}, calls, returned, _unread(calls, []))
