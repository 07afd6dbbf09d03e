"""Running a layer's own `call` on symbolic tensors, to see what it does with them."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import keras
from keras.src.ops.node import Node

from keras_iobox._keras_internals.layers import replaced

# An operation, its arguments, its keyword arguments and its flat outputs, as in `graph_calls`.
type SymbolicCall = tuple[Any, tuple, dict, list]


class RealCall(NamedTuple):
    """A call of a layer on real tensors, and the calls of other layers that it made."""

    layer: keras.Layer
    args: tuple
    kwargs: dict[str, Any]
    outputs: Any
    inner: list[RealCall]


def is_symbolic(leaf: Any) -> bool:
    return isinstance(leaf, keras.KerasTensor)


def symbolic_like(nest: Any) -> Any:
    """`nest`, with a new symbolic tensor in place of each real one."""

    def like(leaf: Any) -> Any:
        if not keras.ops.is_tensor(leaf):
            return leaf
        return keras.KerasTensor(tuple(leaf.shape), leaf.dtype)

    return keras.tree.map_structure(like, nest)


def trace(
    block: keras.Layer,
    args: tuple,
    kwargs: dict,
    results: list[tuple[keras.Layer, Any]],
    with_symbolic_weights: bool = False,
) -> tuple[list[SymbolicCall], list[Any], list[Any]]:
    """The calls that `block.call` makes, its flat outputs, and the losses that it adds.

    `results` are the layers that it called in a real run, each with what it returned. They give
    the shapes, so that no layer is traced in turn. Every layer is left as it was.

    `self.scale * x` needs `with_symbolic_weights`, since a variable's operators take only real
    tensors. Code that assigns to a weight, or reads its value, needs the real one.
    """
    waiting: dict[int, deque] = defaultdict(deque)
    for layer, outputs in results:
        waiting[id(layer)].append(outputs)
    returned: list[Any] = []
    losses: list[Any] = []

    def answer_for(layer: keras.Layer) -> Callable[..., Any]:
        def answer(*args: Any, **kwargs: Any) -> Any:
            returned.append(symbolic_like(waiting[id(layer)].popleft()))
            return returned[-1]

        return answer

    called = {id(layer): layer for layer, _ in results}.values()
    with ExitStack() as stack:
        stack.enter_context(_restored([block, *called]))
        stack.enter_context(replaced(block, "add_loss", losses.append))
        if any(leaf is None for _, own in results for leaf in keras.tree.flatten(own)):
            stack.enter_context(_nodes_without_none())
        for name, item in vars(block).items() if with_symbolic_weights else ():
            if isinstance(item, keras.Variable):
                vars(block)[name] = keras.KerasTensor(item.shape, item.dtype)
        for layer in called:
            stack.enter_context(replaced(layer, "compute_output_spec", answer_for(layer)))
        outputs = keras.tree.flatten(block.call(*args, **kwargs))
        return _calls_behind(keras.tree.flatten([returned, outputs, losses])), outputs, losses


@contextmanager
def _nodes_without_none() -> Iterator[None]:
    """A graph refuses a layer that also returns None, as T5's attention does for no cache."""
    usual = Node.__init__

    def make(node: Any, *args: Any, outputs: Any = None, **kwargs: Any) -> None:
        tensors = [leaf for leaf in keras.tree.flatten(outputs) if leaf is not None]
        usual(node, *args, outputs=tensors, **kwargs)

    Node.__init__ = make
    try:
        yield
    finally:
        Node.__init__ = usual


@contextmanager
def _restored(layers: Iterable[keras.Layer]) -> Iterator[None]:
    """Undo what a symbolic call leaves: its nodes, and tensors that are kept as attributes."""
    before = [(layer, dict(vars(layer)), len(layer._inbound_nodes)) for layer in layers]
    counts = [len(layer._outbound_nodes) for layer, _, _ in before]
    try:
        yield
    finally:
        for (layer, attributes, nodes), count in zip(before, counts, strict=True):
            vars(layer).clear()
            vars(layer).update(attributes)
            while len(layer._inbound_nodes) > nodes:
                layer._inbound_nodes.pop()
            while len(layer._outbound_nodes) > count:
                layer._outbound_nodes.pop()


def _calls_behind(tensors: list[Any]) -> list[SymbolicCall]:
    """The calls that lead to each of `tensors` in turn, in an order in which they can run."""
    calls: list[SymbolicCall] = []
    seen = set()

    def visit(tensor: Any) -> None:
        operation, index, _ = getattr(tensor, "_keras_history", (None, 0, 0))
        if operation is None:
            return
        node = operation._inbound_nodes[index]
        if id(node) not in seen:
            seen.add(id(node))
            for earlier in node.input_tensors:
                visit(earlier)
            calls.append((operation, node.arguments.args, node.arguments.kwargs, node.outputs))

    for tensor in tensors:
        visit(tensor)
    return calls
