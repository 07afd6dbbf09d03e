"""The inside of layers and of their graphs."""

import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import keras
from keras.src.backend.common import masking


@contextmanager
def replaced(owner: object, name: str, value: object) -> Iterator[None]:
    """Shadow an attribute for a while, unseen by Keras's attribute tracking."""
    attributes = vars(owner)
    before = {name: attributes[name]} if name in attributes else {}
    attributes[name] = value
    try:
        yield
    finally:
        del attributes[name]
        attributes.update(before)


def on_call(layer: keras.Layer, wrapper: Callable[..., Any]) -> AbstractContextManager:
    """Run `wrapper(call, *args, **kwargs)` in place of the layer's `call`."""
    return replaced(layer, "call", functools.partial(wrapper, layer.call))


def on_preactivation(layer: keras.Layer, change: Callable[[Any], Any]) -> AbstractContextManager:
    """Pass what a stock layer gives to its activation through `change` first."""
    activation = layer.activation or keras.activations.linear
    return replaced(layer, "activation", lambda tensor: activation(change(tensor)))


def taking_any_shape(layer: keras.Layer) -> AbstractContextManager:
    """Switch off the check of a built layer's inputs."""
    return replaced(layer, "_input_spec", None)


def comes_with_keras(class_or_function: Any) -> bool:
    return str(class_or_function.__module__).startswith("keras.")


def original_class(layer: Any) -> Any:
    """The class of `layer`, or the one that it had before it lost units inside."""
    return getattr(type(layer), "narrowed_from", type(layer))


def is_cached_attention(kind: type) -> bool:
    """Whether this is the attention of KerasHub's decoders, told without importing KerasHub."""
    names = "CachedMultiHeadAttention", "WhisperCachedMultiHeadAttention"
    return kind.__module__.startswith("keras_hub.") and kind.__name__ in names


def op_name(operation: Any) -> str | None:
    """The name of the private class by which a graph records a call of `keras.ops`."""
    kind = type(operation)
    return kind.__name__ if kind.__module__.startswith("keras.src.ops.") else None


def op_setting(operation: Any, name: str) -> Any:
    """An argument of such a call that is not a tensor, as `axis` is, or its default."""
    return getattr(operation, name)


def lora_settings(layer: keras.Layer) -> tuple[int, float] | None:
    """The arguments of the layer's `enable_lora`, if that was called."""
    return (layer.lora_rank, layer.lora_alpha) if getattr(layer, "lora_enabled", False) else None


def child_layers(layer: keras.Layer) -> list[keras.Layer]:
    if isinstance(layer, keras.Model):
        # A Sequential also tracks the Functional that it runs on, which `layers` leaves out.
        return layer.layers
    return layer._flatten_layers(include_self=False, recursive=False)


def attention_projections(layer: keras.Layer) -> dict[str, keras.layers.EinsumDense]:
    """The sublayers of a built attention layer: query, key, value, output, and maybe gate."""
    roles = ("query", "key", "value", "output", "gate")
    found = {role: getattr(layer, f"_{role}_dense", None) for role in roles}
    return {role: dense for role, dense in found.items() if hasattr(dense, "equation")}


def cell_weights(layer: keras.layers.RNN) -> tuple[Any, Any, Any]:
    """The kernel, recurrent kernel and bias of a stock cell, each (..., gates * units)."""
    return layer.cell.kernel, layer.cell.recurrent_kernel, layer.cell.bias


@contextmanager
def on_state(layer: keras.layers.RNN, change: Callable[[Any], Any]) -> Iterator[None]:
    """Unroll the layer, and pass the state that each step's recurrent kernel reads to `change`."""

    def step(call: Callable[..., Any], inputs: Any, states: Any, **kwargs: Any) -> Any:
        first, *others = keras.tree.flatten(states)
        return call(inputs, keras.tree.pack_sequence_as(states, [change(first), *others]), **kwargs)

    # PyTorch's loop is plain Python anyway, and its unrolled one fails backwards under a mask.
    unrolled = replaced(layer, "unroll", keras.backend.backend() != "torch")
    with unrolled, replaced(layer, "use_cudnn", False), on_call(layer.cell, step):
        yield


def states_of(layer: keras.layers.RNN, sequences: Any) -> Any:
    """The layer's output after each step, in the order in which it takes them."""
    with replaced(layer, "return_sequences", True), replaced(layer, "return_state", False):
        return layer(sequences)


@contextmanager
def without_cell_dropout(layer: keras.layers.RNN) -> Iterator[None]:
    with replaced(layer.cell, "dropout", 0.0), replaced(layer.cell, "recurrent_dropout", 0.0):
        yield


def on_graph_run(function: keras.Function, run: Callable[[list], list]) -> AbstractContextManager:
    """Have a Functional model get its flat outputs from `run(flat inputs)`."""
    usual = function._run_through_graph

    def run_through_graph(inputs: Any, *args: Any, **kwargs: Any) -> Any:
        flat = keras.tree.flatten(inputs)
        if not all(map(keras.ops.is_tensor, flat)):
            return usual(inputs, *args, **kwargs)
        return keras.tree.pack_sequence_as(function._outputs_struct, run(flat))

    return replaced(function, "_run_through_graph", run_through_graph)


def as_function(layer: Any) -> keras.Function | None:
    """The graph that `layer` runs, if it is a Sequential or Functional model."""
    if type(layer).__call__ is not keras.Model.__call__:
        return None
    if isinstance(layer, keras.Sequential):
        return layer._functional if type(layer).call is keras.Sequential.call else None
    runs_its_graph = isinstance(layer, keras.Function) and (
        type(layer).call.__module__ == "keras.src.models.functional"
    )
    return layer if runs_its_graph else None


def graph_calls(function: keras.Function) -> Iterator[tuple[Any, tuple, dict, list]]:
    """Each call in running order: operation, arguments, keyword arguments, flat outputs."""
    for depth in sorted(function._nodes_by_depth, reverse=True):
        for node in function._nodes_by_depth[depth]:
            if not node.is_input:
                yield node.operation, node.arguments.args, node.arguments.kwargs, node.outputs


def graph_inputs(function: keras.Function, inputs: Any) -> list[Any]:
    """`inputs` as the model would see them: flat, in its order, dtypes and ranks."""
    return function._standardize_inputs(inputs)


def compile_arguments(model: keras.Model) -> dict[str, Any]:
    """What `compile` was given. The public config would need custom losses to be registered."""
    return dict(model._compile_config.config)


def untrack(layer: keras.Layer, variable: keras.Variable) -> None:
    """Take a weight off a layer's lists of them."""
    layer._untrack_variable(variable)


def has_mask(tensor: Any) -> bool:
    return masking.get_keras_mask(tensor) is not None


def with_mask_of(source: Any, tensor: Any) -> Any:
    """`tensor`, carrying the mask of `source` to losses and metrics."""
    if (mask := masking.get_keras_mask(source)) is not None:
        masking.set_keras_mask(tensor, mask)
    return tensor
