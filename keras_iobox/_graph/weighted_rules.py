"""Rules for the stock layers that have weights."""

import functools
import math
from typing import Any

import keras
import numpy as np
from keras import layers

from keras_iobox._data import to_numpy
from keras_iobox._graph.flow import Flow, from_end
from keras_iobox._graph.geometry import GEOMETRIES, Einsum, RecurrentState, describe
from keras_iobox._graph.graph import Value
from keras_iobox._graph.plain_rules import check_activation
from keras_iobox._graph.probes import on_output
from keras_iobox._graph.readers import Producer, Reader
from keras_iobox._graph.rules import rule
from keras_iobox._keras_internals.layers import (
    attention_projections,
    cell_weights,
    on_preactivation,
)


@rule(*(layer_class for (layer_class, _), kind in GEOMETRIES.items() if kind.width_key))
def _mixing(layer: Any, flow: Flow) -> None:
    """A layer that reads every input channel and makes new units, as its geometry says."""
    kind = GEOMETRIES[type(layer), None]
    geometry = kind(layer, getattr(layer, kind.kernel_name))
    axis = geometry.channel_axis
    reader = Reader(geometry, flow.input(axis), offset=layer.bias)
    # Groups must stay equally wide, so the i-th channels of all groups are one unit.
    one_group = flow.fold(reader.slots, geometry.groups)
    for variable, input_axis, entries in geometry.input_weights():
        flow.carry(variable, one_group.repeat(entries), input_axis)

    on_varying_inputs = reader.matrix()[:, ~flow.is_constant(reader.slots)]
    units = flow.new(on_varying_inputs.shape[2], constant=~on_varying_inputs.any(axis=(0, 1)))
    reader.outputs = units
    flow.fold(units, geometry.groups)
    flow.carry(geometry.kernel, units, *geometry.output_axes)
    flow.carry(layer.bias, units)
    flow.resize(units, lambda width: {str(kind.width_key): width})
    flow.add_reader(reader)
    flow.add_producer(Producer(layer, units, functools.partial(on_preactivation, layer), axis))
    check_activation(layer.activation, flow, units)
    flow.output(units, axis)


@rule(layers.DepthwiseConv1D, layers.DepthwiseConv2D)
def _depthwise_convolution(layer: Any, flow: Flow) -> None:
    geometry = describe(layer, layer.kernel)
    inputs = flow.input(geometry.channel_axis)
    flow.carry(layer.kernel, inputs, geometry.input_axis)
    slots = inputs.repeat(layer.depth_multiplier)
    silent = ~to_numpy(layer.kernel).reshape(-1, len(slots)).any(axis=0)
    flow.carry(layer.bias, slots)
    check_activation(layer.activation, flow, slots)
    flow.output(flow.remark(slots, flow.is_constant(slots) | silent), geometry.channel_axis)


@rule(layers.BatchNormalization)
def _batch_normalization(layer: layers.BatchNormalization, flow: Flow) -> None:
    slots = flow.input(layer.axis)
    for variable in layer.weights:
        flow.carry(variable, slots)
    silent = layer.scale and to_numpy(layer.gamma) == 0
    flow.output(flow.remark(slots, flow.is_constant(slots) | silent), layer.axis)


@rule(layers.PReLU)
def _prelu(layer: layers.PReLU, flow: Flow) -> None:
    # Every axis with its own slopes is asked for, so that a shared layer couples its calls.
    channels = flow.channels()
    own = [from_end(i + 1, flow.step.inputs[0]) for i, n in enumerate(layer.alpha.shape) if n > 1]
    for axis in own:
        if channels is not None and channels.axis == axis:
            slots = flow.input(axis)
        else:
            slots = flow.new(layer.alpha.shape[axis])
            flow.pin(slots, f"{flow.label} is also used on a tensor of fixed width")
        flow.carry(layer.alpha, slots, axis)
    if channels is not None:
        flow.output(*channels)


@rule(layers.EinsumDense)
def _einsum(layer: layers.EinsumDense, flow: Flow) -> None:
    """Channels lie along the first of the summed axes, and units along the first of the made."""
    geometry = Einsum(layer, layer.kernel)
    summed, made = geometry.summed, geometry.made
    if not (geometry.sums_inputs and geometry.made_come_last):
        return
    output_sizes = [layer.kernel.shape[axis] for axis in geometry.output_axes]
    axis, span = -len(made), math.prod(output_sizes[1:])
    units = flow.new(output_sizes[0])
    flow.carry(layer.kernel, units, geometry.output_axes[0])
    if made[0] in (layer.bias_axes or ""):
        flow.carry(layer.bias, units, axis)
    if geometry.is_matrix:  # If not, as when the heads come first, its inputs keep their width.
        slots = flow.input(-len(summed))
        flow.carry(layer.kernel, slots, 0)
        offset = layer.bias if set(layer.bias_axes or "") == set(made) else None
        rows = slots.repeat(geometry.input_width // layer.kernel.shape[0])
        flow.add_reader(Reader(geometry, rows, units.repeat(span), offset))

    def output_shape(width: int) -> dict[str, Any]:
        shape = list(layer.get_config()["output_shape"])
        shape[axis] = width
        return {"output_shape": tuple(shape)}

    flow.resize(units, output_shape)
    flow.add_producer(Producer(layer, units, functools.partial(on_preactivation, layer), span=span))
    check_activation(layer.activation, flow, units)
    flow.output(units, axis)


@rule(layers.SimpleRNN, layers.GRU, layers.LSTM, layers.Bidirectional)
def _recurrent(layer: Any, flow: Flow) -> None:
    """A unit has a column for each gate in both kernels, and a row of the recurrent one reads it.

    The two directions of a Bidirectional layer must be equally wide, so their i-th units are one.
    """
    is_pair = isinstance(layer, layers.Bidirectional)
    directions = (layer.forward_layer, layer.backward_layer) if is_pair else (layer,)
    if not all(type(inner) in (layers.SimpleRNN, layers.GRU, layers.LSTM) for inner in directions):
        return
    slots, units = flow.input(), flow.new(directions[0].units)
    for inner in directions:
        own = flow.new(inner.units)
        flow.tie(units, own)
        kernel, recurrent_kernel, bias = cell_weights(inner)
        columns = np.tile(own, kernel.shape[1] // len(own))
        for variable in (kernel, recurrent_kernel, bias):
            flow.carry(variable, columns)
        flow.carry(kernel, slots, 0)
        flow.carry(recurrent_kernel, own, 0)
        flow.add_reader(Reader(describe(inner, kernel), slots, columns))
        flow.add_reader(Reader(RecurrentState(inner, recurrent_kernel), own, columns))
        for name in ("activation", "recurrent_activation"):
            check_activation(getattr(inner, name, keras.activations.linear), flow, units)
    if layer.stateful:
        flow.pin(units, f"{flow.label} is stateful")
    for state in keras.tree.flatten(flow.step.arguments.get("initial_state")):
        if isinstance(state, Value):
            flow.tie(units, flow.input(value=state))
        elif state is not None:
            flow.pin(units, f"{flow.label} starts from a constant state")
    flow.resize(units, lambda width: {"units": width})
    outputs = np.tile(units, 2) if is_pair and layer.merge_mode == "concat" else units
    flow.add_producer(Producer(layer, outputs, functools.partial(on_output, layer)))
    flow.output(outputs)
    for value in flow.step.outputs[1:]:
        flow.output(units, value=value)


@rule(layers.MultiHeadAttention)
def _attention(layer: layers.MultiHeadAttention, flow: Flow) -> None:
    """Its units are its heads."""
    projections, given = attention_projections(layer), flow.step.arguments
    heads = flow.new(layer.num_heads)
    _heads(layer, flow, heads, heads)
    sources = {"query": "query", "gate": "query", "value": "value"}
    sources["key"] = "value" if given.get("key") is None else "key"
    for role, dense in projections.items():
        if role in sources:
            slots = flow.input(value=given[sources[role]])
            flow.carry(dense.kernel, slots, 0)
            columns = heads.repeat(dense.kernel.shape[2])
            flow.add_reader(Reader(describe(dense, dense.kernel), slots, columns, dense.bias))
    # Left to its default, the output's width would follow the query's.
    output_shape = tuple(projections["output"].kernel.shape[2:])
    flow.resize(heads, lambda width: {"num_heads": width, "output_shape": output_shape})


@rule(layers.GroupQueryAttention)
def _grouped_attention(layer: layers.GroupQueryAttention, flow: Flow) -> None:
    """A unit is a key head with its query heads, or a query head if there is one key head.

    The inputs keep their width, since the output's follows the query's.
    """
    if layer.num_key_value_heads == 1:
        queries = flow.new(layer.num_query_heads)
        _heads(layer, flow, queries, None)
        flow.resize(queries, lambda width: {"num_query_heads": width})
        return
    keys, each = (
        flow.new(layer.num_key_value_heads),
        layer.num_query_heads // layer.num_key_value_heads,
    )
    _heads(layer, flow, keys.repeat(each), keys)
    flow.resize(keys, lambda width: {"num_query_heads": width * each, "num_key_value_heads": width})


def _heads(layer: Any, flow: Flow, queries: np.ndarray, keys: np.ndarray | None) -> None:
    """Declare the slot of each query head, and of each key head unless those all stay.

    The output's kernel is (heads, head width, *outputs), the others (inputs, heads, head width).
    """
    projections, given = attention_projections(layer), flow.step.arguments
    out = projections.pop("output")
    for role, dense in projections.items():
        heads = keys if role in ("key", "value") else queries
        if heads is not None:
            flow.carry(dense.kernel, heads, 1)
            flow.carry(dense.bias, heads, 0)
    head_width = out.kernel.shape[1]
    flow.carry(out.kernel, queries, 0)
    flow.add_reader(Reader(describe(out, out.kernel), queries.repeat(head_width), offset=out.bias))
    role, made = ("query", queries) if keys is None else ("value", keys)
    tap = functools.partial(on_preactivation, projections[role])
    flow.add_producer(Producer(layer, made, tap, span=head_width))

    mask = given.get("attention_mask")
    if mask is not None and len(mask.shape) > 3 and mask.shape[1] != 1:
        flow.pin(queries, f"{flow.label} has a mask for each head")
    if given.get("cache") is not None:
        flow.pin(queries, f"{flow.label} is given a cache")
    if given.get("return_attention_scores"):
        flow.output(queries, -3, flow.step.outputs[1])
