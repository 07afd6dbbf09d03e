"""Rules for the stock layers that have weights."""

import inspect
from typing import Any

from keras import layers

from keras_iobox._data import to_numpy
from keras_iobox._graph.flow import Flow, Producer, from_end
from keras_iobox._graph.plain_rules import channel_axis, check_activation
from keras_iobox._graph.readers import ConvolutionReader, Reader, SeparableReader
from keras_iobox._graph.rules import rule


def _mix(flow: Flow, reader: Reader, width_key: str, kernel_axis: int = -1) -> None:
    """The part shared by layers that read every input channel and make new units."""
    layer = reader.layer
    varying = reader.matrix(to_numpy(reader.kernel))[:, ~flow.is_constant(reader.slots)]
    slots = flow.new(varying.shape[2], constant=~varying.any(axis=(0, 1)))
    reader.outputs, reader.offset = slots, layer.bias
    flow.read(reader)
    flow.produce(Producer(layer, slots, layer, reader.axis))
    flow.carry(reader.kernel, slots, kernel_axis)
    flow.carry(layer.bias, slots)
    flow.resize(slots, lambda width: {width_key: width})
    check_activation(layer, flow, slots)
    flow.output(slots, reader.axis)


@rule(layers.Dense)
def _dense(layer: layers.Dense, flow: Flow) -> None:
    slots = flow.input()
    flow.carry(layer.kernel, slots, 0)
    _mix(flow, Reader(layer, layer.kernel, slots), "units")


@rule(layers.Conv1D, layers.Conv2D, layers.Conv3D)
def _convolution(layer: Any, flow: Flow) -> None:
    slots = flow.input(axis := channel_axis(layer))
    # Groups must stay equally wide, so the i-th channels of all groups are one unit.
    flow.carry(layer.kernel, flow.fold(slots, layer.groups), -2)
    _mix(flow, ConvolutionReader(layer, layer.kernel, slots, axis=axis), "filters")
    flow.fold(flow.input(axis, flow.step.outputs[0]), layer.groups)


@rule(layers.Conv1DTranspose, layers.Conv2DTranspose, layers.Conv3DTranspose)
def _transposed_convolution(layer: Any, flow: Flow) -> None:
    slots = flow.input(axis := channel_axis(layer))
    flow.carry(layer.kernel, slots, -1)
    _mix(flow, ConvolutionReader(layer, layer.kernel, slots, axis=axis), "filters", -2)


@rule(layers.SeparableConv1D, layers.SeparableConv2D)
def _separable_convolution(layer: Any, flow: Flow) -> None:
    slots = flow.input(axis := channel_axis(layer))
    flow.carry(layer.depthwise_kernel, slots, -2)
    flow.carry(layer.pointwise_kernel, slots.repeat(layer.depth_multiplier), -2)
    _mix(flow, SeparableReader(layer, layer.pointwise_kernel, slots, axis=axis), "filters")


@rule(layers.DepthwiseConv1D, layers.DepthwiseConv2D)
def _depthwise_convolution(layer: Any, flow: Flow) -> None:
    slots = flow.input(axis := channel_axis(layer))
    flow.carry(layer.kernel, slots, -2)
    slots = slots.repeat(layer.depth_multiplier)
    silent = ~to_numpy(layer.kernel).reshape(-1, len(slots)).any(axis=0)
    flow.carry(layer.bias, slots)
    check_activation(layer, flow, slots)
    flow.output(flow.remark(slots, flow.is_constant(slots) | silent), axis)


@rule(layers.BatchNormalization)
def _batch_normalization(layer: layers.BatchNormalization, flow: Flow) -> None:
    slots = flow.input(layer.axis)
    for variable in layer.weights:
        flow.carry(variable, slots)
    silent = layer.scale and to_numpy(layer.gamma) == 0
    flow.output(flow.remark(slots, flow.is_constant(slots) | silent), layer.axis)


@rule(layers.PReLU)
def _prelu(layer: layers.PReLU, flow: Flow) -> None:
    # Every axis with its own slopes is asked for, so that a shared layer ties its calls.
    channels = flow.channels()
    own = [from_end(i + 1, flow.step.inputs[0]) for i, n in enumerate(layer.alpha.shape) if n > 1]
    for axis in own:
        followed = channels is not None and channels.axis == axis
        slots = flow.input(axis) if followed else flow.new(layer.alpha.shape[axis])
        if not followed:
            flow.pin(slots, f"{flow.label} is also used on a tensor of fixed width")
        flow.carry(layer.alpha, slots, axis)
    if channels is not None:
        flow.output(*channels)


@rule(layers.SimpleRNN, layers.GRU, layers.LSTM)
def _recurrent(layer: Any, flow: Flow) -> None:
    slots = flow.input()
    flow.carry(layer.cell.kernel, slots, 0)
    flow.read(Reader(layer, layer.cell.kernel, slots))


@rule(layers.Bidirectional)
def _bidirectional(layer: layers.Bidirectional, flow: Flow) -> None:
    directions = layer.forward_layer, layer.backward_layer
    if all(type(inner) in (layers.SimpleRNN, layers.GRU, layers.LSTM) for inner in directions):
        for inner in directions:
            _recurrent(inner, flow)


@rule(layers.MultiHeadAttention)
def _attention(layer: layers.MultiHeadAttention, flow: Flow) -> None:
    if layer.get_config().get("use_gate"):
        return
    given = inspect.signature(layer.call).bind(*flow.step.args, **flow.step.kwargs).arguments
    heads = flow.new(layer.num_heads)
    mask = given.get("attention_mask")
    if given.get("return_attention_scores") or (mask is not None and len(mask.shape) > 3):
        flow.pin(heads, f"{flow.label} has scores or a mask for each head")
    for dense, value in (
        (layer.query_dense, given["query"]),
        (layer.key_dense, given.get("key") or given["value"]),
        (layer.value_dense, given["value"]),
    ):
        slots = flow.input(value=value)
        flow.carry(dense.kernel, slots, 0)
        flow.carry(dense.kernel, heads, 1)
        flow.carry(dense.bias, heads, 0)
        flow.read(
            Reader(dense, dense.kernel, slots, heads.repeat(dense.kernel.shape[2]), dense.bias)
        )
    out = layer.output_dense
    flow.carry(out.kernel, heads, 0)
    flow.read(Reader(out, out.kernel, heads.repeat(layer.value_dim), offset=out.bias))
    flow.produce(Producer(layer, heads, layer.value_dense, span=layer.value_dim))
    # Left to its default, the output's width would follow the query's.
    shape = tuple(out.kernel.shape[2:])
    flow.resize(heads, lambda width: {"num_heads": width, "output_shape": shape})
