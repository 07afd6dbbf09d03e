"""Rules for the stock layers that have weights."""

import functools
import inspect
from typing import Any

from keras import layers

from keras_iobox._data import to_numpy
from keras_iobox._graph.flow import Flow, from_end
from keras_iobox._graph.geometry import GEOMETRIES, describe
from keras_iobox._graph.plain_rules import check_activation
from keras_iobox._graph.readers import Producer, Reader
from keras_iobox._graph.rules import rule, rule_for
from keras_iobox._keras_internals.layers import (
    attention_projections,
    cell_input_kernel,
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
    check_activation(layer, flow, units)
    flow.output(units, axis)


@rule(layers.DepthwiseConv1D, layers.DepthwiseConv2D)
def _depthwise_convolution(layer: Any, flow: Flow) -> None:
    geometry = describe(layer, layer.kernel)
    inputs = flow.input(geometry.channel_axis)
    flow.carry(layer.kernel, inputs, geometry.input_axis)
    slots = inputs.repeat(layer.depth_multiplier)
    silent = ~to_numpy(layer.kernel).reshape(-1, len(slots)).any(axis=0)
    flow.carry(layer.bias, slots)
    check_activation(layer, flow, slots)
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


@rule(layers.SimpleRNN, layers.GRU, layers.LSTM)
def _recurrent(layer: Any, flow: Flow) -> None:
    geometry = describe(layer, cell_input_kernel(layer))
    slots = flow.input()
    flow.carry(geometry.kernel, slots, geometry.input_axis)
    flow.add_reader(Reader(geometry, slots))


@rule(layers.Bidirectional)
def _bidirectional(layer: layers.Bidirectional, flow: Flow) -> None:
    directions = layer.forward_layer, layer.backward_layer
    if all(rule_for(inner) is _recurrent for inner in directions):
        for inner in directions:
            _recurrent(inner, flow)


@rule(layers.MultiHeadAttention)
def _attention(layer: layers.MultiHeadAttention, flow: Flow) -> None:
    """Its units are its heads.

    The output's kernel is (heads, head width, *outputs), the others (inputs, heads, head width).
    """
    projections = attention_projections(layer)
    if "gate" in projections:
        return
    given = inspect.signature(layer.call).bind(*flow.step.args, **flow.step.kwargs).arguments
    heads = flow.new(layer.num_heads)
    mask = given.get("attention_mask")
    if given.get("return_attention_scores") or (mask is not None and len(mask.shape) > 3):
        flow.pin(heads, f"{flow.label} has scores or a mask for each head")
    for role in ("query", "key", "value"):
        dense = projections[role]
        slots = flow.input(value=given.get(role) or given["value"])
        flow.carry(dense.kernel, slots, 0)
        flow.carry(dense.kernel, heads, 1)
        flow.carry(dense.bias, heads, 0)
        columns = heads.repeat(dense.kernel.shape[2])
        flow.add_reader(Reader(describe(dense, dense.kernel), slots, columns, dense.bias))
    out = projections["output"]
    _, head_width, *output_shape = out.kernel.shape
    flow.carry(out.kernel, heads, 0)
    flow.add_reader(Reader(describe(out, out.kernel), heads.repeat(head_width), offset=out.bias))
    values = functools.partial(on_preactivation, projections["value"])
    flow.add_producer(Producer(layer, heads, values, span=head_width))
    # Left to its default, the output's width would follow the query's.
    flow.resize(heads, lambda width: {"num_heads": width, "output_shape": tuple(output_shape)})
