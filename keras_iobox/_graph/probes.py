"""Watching and changing what passes through a layer, while the model runs eagerly."""

import functools
import inspect
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import keras
import numpy as np

from keras_iobox._data import to_numpy
from keras_iobox._graph.graph import Graph
from keras_iobox._graph.layers import Kernel, walk
from keras_iobox._keras_internals.layers import on_call


@contextmanager
def together(probes: Iterable[AbstractContextManager]) -> Iterator[None]:
    with ExitStack() as stack:
        for probe in probes:
            stack.enter_context(probe)
        yield


@contextmanager
def inference(weights: Iterable[tuple[keras.Variable, Any]] = ()) -> Iterator[None]:
    """Run with `weights` in place of the model's own, with no gradients and no lasting change."""
    with ExitStack() as stack:
        stack.enter_context(keras.StatelessScope(list(weights)))
        if keras.backend.backend() == "torch":
            import torch

            stack.enter_context(torch.no_grad())
        yield


def on_input(layer: keras.Layer, change: Callable[[Any], Any]) -> AbstractContextManager:
    first = next(iter(inspect.signature(layer.call).parameters))

    def wrapper(call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return call(change(args[0] if args else kwargs.pop(first)), *args[1:], **kwargs)

    return on_call(layer, wrapper)


def on_output(layer: keras.Layer, change: Callable[[Any], Any]) -> AbstractContextManager:
    """Pass the layer's first output through `change`."""

    def wrapper(call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        outputs = call(*args, **kwargs)
        first, *others = keras.tree.flatten(outputs)
        return keras.tree.pack_sequence_as(outputs, [change(first), *others])

    return on_call(layer, wrapper)


type Tap = Callable[[Callable[[Any], Any]], AbstractContextManager]


def record(taps: Sequence[Tap], run: Callable[[], Any]) -> list[list[Any]]:
    """The tensors that pass each tap, call by call."""
    seen: list[list[Any]] = [[] for _ in taps]

    def keep(into: list[Any], tensor: Any) -> Any:
        into.append(tensor)
        return tensor

    with together(tap(functools.partial(keep, into)) for tap, into in zip(taps, seen, strict=True)):
        run()
    return seen


def gradient(function: Callable[[list[Any]], Any], at: list[Any]) -> list[np.ndarray]:
    """The gradient of a scalar `function` at some tensors; zero for those that it does not use."""
    return list(map(to_numpy, _gradient_tensors(function, at)))


def _gradient_tensors(function: Callable[[list[Any]], Any], at: list[Any]) -> list[Any]:
    """`keras.ops.grad` does this from Keras 3.16 on."""
    if keras.backend.backend() == "jax":
        import jax

        found = jax.grad(function)(at)
    elif keras.backend.backend() == "torch":
        import torch

        at = [tensor.detach().requires_grad_() for tensor in at]
        with torch.enable_grad():
            found = torch.autograd.grad(function(at), at, materialize_grads=True)
    else:
        import tensorflow as tf

        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(at)
            value = function(at)
        sparse = tape.gradient(value, at, unconnected_gradients="zero")
        found = [tf.convert_to_tensor(tensor) for tensor in sparse]
    return list(found)


def values_and_gradients(
    taps: Sequence[Tap], objective: Callable[[], Any]
) -> tuple[list[list[Any]], list[list[Any]]]:
    """The tensors that pass each tap, call by call, and the gradient of `objective()` at each."""
    if keras.backend.backend() == "jax":
        return _by_nudging(taps, objective)
    seen: list[list[Any]] = [[] for _ in taps]

    def run(watched: Callable[[Any], Any]) -> Any:
        def keep(into: list[Any], tensor: Any) -> Any:
            into.append(watched(tensor))
            return into[-1]

        probes = (tap(functools.partial(keep, into)) for tap, into in zip(taps, seen, strict=True))
        with keras.StatelessScope(), together(probes):
            return objective()

    # Each tap passes on a tensor of its own, since other layers may read the one that it gets.
    if keras.backend.backend() == "torch":
        import torch

        with torch.enable_grad():
            total = run(lambda tensor: tensor.clone().requires_grad_())
            found = torch.autograd.grad(total, keras.tree.flatten(seen), materialize_grads=True)
    else:
        import tensorflow as tf

        def watched(tensor: Any) -> Any:
            tape.watch(own := tf.identity(tensor))
            return own

        with tf.GradientTape(watch_accessed_variables=False) as tape:
            total = run(watched)
        sparse = tape.gradient(total, keras.tree.flatten(seen), unconnected_gradients="zero")
        found = [tf.convert_to_tensor(tensor) for tensor in sparse]
    return seen, keras.tree.pack_sequence_as(seen, found)


def _by_nudging(taps: Sequence[Tap], objective: Callable[[], Any]) -> tuple[list, list]:
    """JAX takes gradients only at a function's arguments, so each tap adds one that is zero."""

    def nudge(nudges: Iterator[Any], tensor: Any) -> Any:
        return tensor + keras.ops.cast(next(nudges), tensor.dtype)

    def nudged(nudges: list[Any]) -> Any:
        pairs = zip(taps, keras.tree.pack_sequence_as(seen, nudges), strict=True)
        with together(tap(functools.partial(nudge, iter(own))) for tap, own in pairs):
            return objective()

    with keras.StatelessScope():
        seen = record(taps, objective)
        zeros = [keras.ops.zeros(tuple(t.shape), "float32") for own in seen for t in own]
        return seen, keras.tree.pack_sequence_as(seen, gradient(nudged, zeros))


def weight_gradients(
    variables: Sequence[keras.Variable], objective: Callable[[], Any]
) -> list[Any]:
    """As the backend's tensors, since a NumPy copy of them all would double their memory."""

    def at(values: list[Any]) -> Any:
        with keras.StatelessScope(list(zip(variables, values, strict=True))):
            return objective()

    return _gradient_tensors(at, [keras.ops.convert_to_tensor(own.value) for own in variables])


def largest_activation(model: keras.Model, inputs: Any) -> int:
    """The most numbers that any layer returns, or that the model is given."""
    sizes = [math.prod(tensor.shape) for tensor in keras.tree.flatten(inputs)]

    def measure(call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        outputs = call(*args, **kwargs)
        shapes = (getattr(tensor, "shape", ()) for tensor in keras.tree.flatten(outputs))
        sizes.extend(math.prod(size or 1 for size in shape) for shape in shapes)
        return outputs

    with inference(), together(on_call(place.layer, measure) for place in walk(model)):
        model(inputs)
    return max(sizes)


def reading_the_inputs(model: keras.Model, kernels: list[Kernel], inputs: Any) -> list[Kernel]:
    """The kernels with no other kernel between them and the model's inputs.

    Every layer with a kernel is made to return noise, twice over. Those that receive the same
    both times read the inputs. Needing no graph, this also sees into subclassed models.
    """

    def holder(kernel: Kernel) -> keras.Layer:
        owner = kernel.layer_path.owner  # A recurrent cell runs inside a traced loop.
        return owner if isinstance(owner, keras.layers.RNN) else kernel.layer_path.layer

    layers = {id(holder(kernel)): holder(kernel) for kernel in kernels}
    graph = Graph(model)
    rng = np.random.default_rng(0)

    def noise(tensor: Any) -> Any:
        return keras.ops.cast(rng.standard_normal(tuple(tensor.shape), np.float32), tensor.dtype)

    def received() -> dict[int, list[int]]:
        seen: dict[int, list[int]] = {}

        def spy(key: int, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            first = keras.tree.flatten([*args, *kwargs.values()])[0]
            seen.setdefault(key, []).append(hash(to_numpy(first).tobytes()))
            outputs = call(*args, **kwargs)
            return keras.tree.map_structure(lambda t: t if t is None else noise(t), outputs)

        spies = (on_call(layer, functools.partial(spy, key)) for key, layer in layers.items())
        with inference(), together(spies):
            _run_up_to(model, graph, set(layers), inputs)
        return seen

    once, again = received(), received()
    direct = {
        key for key in once if any(a == b for a, b in zip(once[key], again[key], strict=False))
    }
    return [
        kernel
        for kernel in kernels
        if id(holder(kernel)) in direct and kernel.variable.name != "recurrent_kernel"
    ]


def _run_up_to(model: keras.Model, graph: Graph, barriers: set[int], inputs: Any) -> None:
    """Run until each path from the inputs has met one of these layers, or to the end."""
    if not graph.steps:
        model(inputs)
        return
    reached, last = set(graph.inputs), 0
    for index, step in enumerate(graph.steps):
        if reached.intersection(step.inputs):
            last = index
            reached.update(() if id(step.operation) in barriers else step.outputs)
    tensors = graph.feed(inputs)
    for step in graph.steps[: last + 1]:
        graph.advance(step, tensors)
