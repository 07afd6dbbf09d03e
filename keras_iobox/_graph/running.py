"""Running a model a step at a time, in little memory, and stopping at layers deep inside it."""

import functools
import inspect
import queue
import threading
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from typing import Any, NamedTuple

import keras

from keras_iobox._graph.graph import Graph, Step, Value
from keras_iobox._graph.layers import parts
from keras_iobox._graph.probes import inference, on_input, on_output, together
from keras_iobox._keras_internals.layers import as_function, on_call, on_graph_run, replaced

# A layer that is about to run, and its input.
type Stop = tuple[keras.Layer, Any]
# Tensors to use in place of some variables, by each variable's id.
type Weights = dict[int, tuple[keras.Variable, Any]]

_thread = threading.local()


class Program(Graph):
    """The steps that run any model. A subclassed one is a single step, on its inputs as a whole."""

    def _follow_model(self, model: keras.Model) -> None:
        super()._follow_model(model)
        self.model = model
        if self._function is None:
            self.inputs, self.outputs = [Value((), "float32")], [Value((), "float32")]
            self.steps = [_WholeModel(model, (self.inputs[0],), {}, self.outputs)]

    def feed(self, inputs: Any) -> dict[Value, Any]:
        return {self.inputs[0]: inputs} if self._function is None else super().feed(inputs)

    def first_step_with(self, layers: Iterable[keras.Layer]) -> int:
        wanted = set(map(id, layers))
        return next(i for i, step in enumerate(self.steps) if wanted & _layers_in(step))


class _WholeModel(Step):
    def run(self, tensors: dict[Value, Any]) -> list[Any]:
        return [self.operation(tensors[self.inputs[0]])]


def _layers_in(step: Step) -> set[int]:
    is_layer = isinstance(step.operation, keras.Layer)
    return set(map(id, parts(step.operation))) if is_layer else set()


class _OwnCalls(Graph):
    """A model's own calls. A nested model stays one, and so gets its `training` and `mask`."""

    def _follow_call(self, operation: Any, args: tuple, kwargs: dict, outputs: list) -> list[Value]:
        return self._add_step(operation, args, kwargs, outputs)


def sparing_memory(model: keras.Model) -> AbstractContextManager:
    """Have Functional models drop each tensor after its last use. Keras holds all to the end."""

    def lean(function: keras.Function) -> AbstractContextManager:
        graph = _OwnCalls(function)
        return on_graph_run(
            function, lambda inputs: graph.finish(dict(zip(graph.inputs, inputs, strict=True)))
        )

    functions = (as_function(layer) for layer in parts(model))
    return together(lean(function) for function in functions if function is not None)


def all_time_steps_at_once(model: keras.Model) -> AbstractContextManager:
    """Have TimeDistributed call its layer once, on real tensors. For inference only."""

    def merged(tensor: Any) -> Any:
        return keras.ops.reshape(tensor, (-1, *tensor.shape[2:]))

    def at_once(layer: Any, call: Any, inputs: Any, mask: Any = None, **options: Any) -> Any:
        takes_mask = mask is not None and "mask" in inspect.signature(type(layer).call).parameters
        outputs = layer(merged(inputs), **({"mask": merged(mask)} if takes_mask else {}))
        return keras.ops.reshape(outputs, (*inputs.shape[:2], *outputs.shape[1:]))

    wrappers = (layer for layer in parts(model) if type(layer) is keras.layers.TimeDistributed)
    return together(on_call(w, functools.partial(at_once, w.layer)) for w in wrappers)


def dense_on_rows(model: keras.Model) -> AbstractContextManager:
    """Have each Dense multiply one table of rows.

    Given sequences, TensorFlow's tape computes a gradient of the kernel for each, wanted or not.
    """

    def on_rows(call: Any, inputs: Any, **options: Any) -> Any:
        if len(inputs.shape) <= 2 or None in tuple(inputs.shape):
            return call(inputs, **options)
        outputs = call(keras.ops.reshape(inputs, (-1, inputs.shape[-1])), **options)
        return keras.ops.reshape(outputs, (*inputs.shape[:-1], outputs.shape[-1]))

    def flattened(layer: keras.layers.Dense) -> AbstractContextManager:
        activated = on_output(layer, layer.activation)  # The activation may need all axes.
        return together([replaced(layer, "activation", None), on_call(layer, on_rows), activated])

    return together(flattened(own) for own in parts(model) if type(own) is keras.layers.Dense)


class Call(NamedTuple):
    """A layer that is about to run.

    Attributes:
        inputs: For each batch, its number, and the layer's input without and with the changes.
            The passes advance as this is read. Those that are not read catch up later.
    """

    layer: keras.Layer
    inputs: Iterator[tuple[int, tuple[Any, Any]]]


@contextmanager
def side_by_side(
    program: Program, layers: list[keras.Layer], batches: list[Any], changes: Weights
) -> Iterator[Iterator[Call]]:
    """Run all `batches` with and without `changes`, and stop before each call of the `layers`.

    What is added to `changes` during a stop holds from that call on.
    """
    wanted = {id(layer): layer for layer in layers}
    stopping = {step for step in program.steps if not _layers_in(step).isdisjoint(wanted)}

    def one_pass(inputs: Any, weights: Weights) -> Generator[Stop]:
        tensors = program.feed(inputs)
        for step in program.steps:
            advance = functools.partial(program.advance, step, tensors)
            own = functools.partial(_weights_of, step, weights)
            if id(step.operation) in wanted:
                yield step.operation, tensors[step.inputs[0]]
            elif step in stopping:
                yield from _stops_within(advance, own)
                continue
            with inference(own()):
                advance()

    passes = [(one_pass(inputs, {}), one_pass(inputs, changes)) for inputs in batches]

    def inputs_of(layer: keras.Layer, first: Any) -> Iterator[tuple[int, tuple[Any, Any]]]:
        for index, (original, changed) in enumerate(passes):
            old, new = _resumed(original, layer) if index else first, _resumed(changed, layer)
            if old is not None and new is not None:
                yield index, (old, new)

    taps = (on_input(layer, functools.partial(_stop, layer)) for layer in wanted.values())
    model, closed = program.model, together(closing(own) for pair in passes for own in pair)
    with sparing_memory(model), all_time_steps_at_once(model), together(taps), closed:
        yield (Call(layer, inputs_of(layer, first)) for layer, first in passes[0][0])


def _resumed(stops: Iterator[Stop], layer: keras.Layer) -> Any:
    """The input of `layer` when a pass next comes to it. None if the pass ends first."""
    return next((tensor for found, tensor in stops if found is layer), None)


def _weights_of(step: Step, weights: Weights) -> list[tuple[keras.Variable, Any]]:
    own = getattr(step.operation, "weights", [])
    return [weights[id(variable)] for variable in own if id(variable) in weights]


def _stop(layer: keras.Layer, tensor: Any) -> Any:
    if hasattr(_thread, "stop"):
        _thread.stop(layer, tensor)
    return tensor


class _Abandoned(BaseException):
    """Unwinds a stopped call that will not be resumed."""


def _stops_within(run: Callable[[], None], weights: Callable[[], list]) -> Generator[Stop]:
    """The stops that `run` comes to.

    Only a thread can halt in the middle of a block's own code. It and its caller take turns.
    """
    reports: queue.SimpleQueue = queue.SimpleQueue()
    go_on: queue.SimpleQueue = queue.SimpleQueue()

    def stop(layer: keras.Layer, tensor: Any) -> None:
        reports.put((layer, tensor))
        if not go_on.get():
            raise _Abandoned
        for variable, values in weights():
            variable.assign(values)  # Only within the scope of `inference`.

    def work() -> None:
        _thread.stop = stop
        try:
            with inference(weights()):
                run()
            reports.put(None)
        except BaseException as error:
            reports.put(error)

    worker = threading.Thread(target=work, daemon=True)
    worker.start()
    try:
        while (report := reports.get()) is not None:
            if isinstance(report, BaseException):
                raise report
            yield report
            go_on.put(True)
    finally:
        go_on.put(False)
        worker.join()
