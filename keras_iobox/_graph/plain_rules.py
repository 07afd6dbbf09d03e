"""Rules for the stock layers and `keras.ops` calls that have no weights."""

import math
from typing import Any

import keras
import numpy as np
from keras import layers

from keras_iobox._data import to_numpy, to_tensors
from keras_iobox._graph.flow import Channels, Flow, from_end
from keras_iobox._graph.geometry import channel_axis
from keras_iobox._graph.graph import Boundary, Entry, Value
from keras_iobox._graph.probes import inference
from keras_iobox._graph.rules import rule
from keras_iobox._keras_internals.layers import op_setting

_ELEMENTWISE_ACTIVATIONS = [
    keras.activations.get(name)
    for name in """celu elu exponential gelu hard_shrink hard_sigmoid hard_silu hard_tanh leaky_relu
    linear log_sigmoid mish relu relu6 selu sigmoid silu soft_shrink softplus softsign sparse_plus
    sparse_sigmoid squareplus tanh tanh_shrink""".split()  # noqa: SIM905
]
_ELEMENTWISE_OPS = """Abs Absolute Add Cast Celu Clip ConvertToTensor Cos Divide Elu Erf Exp Gelu
    HardShrink HardSigmoid HardSilu HardTanh LeakyRelu Log Log1p LogSigmoid Maximum Minimum Multiply
    Negative Power Relu Relu6 Rsqrt Selu Sigmoid Silu Sin SoftShrink Softplus Softsign Sqrt Square
    StopGradient Subtract Tanh TanhShrink TrueDivide""".split()  # noqa: SIM905


def _of_each_rank(*names: str) -> list[type]:
    """Those that this version of Keras has."""
    classes = (f"{name}{rank}D" for name in names for rank in (1, 2, 3))
    return [getattr(layers, name) for name in classes if hasattr(layers, name)]


def _tracked(flow: Flow, values: list[Value]) -> list[Channels]:
    """The channels of those `values` that have slots."""
    return [channels for channels in map(flow.channels, values) if channels is not None]


def check_activation(activation: Any, flow: Flow, slots: np.ndarray) -> None:
    stock = type(activation) in (layers.ReLU, layers.LeakyReLU, layers.ELU)
    if not (stock or activation in _ELEMENTWISE_ACTIVATIONS or _treats_channels_alike(activation)):
        name = getattr(activation, "__name__", type(activation).__name__)
        flow.pin(slots, f"the activation {name} of {flow.label} may mix channels")


def _treats_channels_alike(activation: Any) -> bool:
    """Whether a function gives some channels alone what it gives them among others."""
    if isinstance(activation, keras.Layer):
        return False
    inputs = np.random.default_rng(0).normal(0, 2, (4, 12)).astype("float32")
    some = [7, 2, 9, 3, 11]
    try:
        with inference():
            among, alone = (activation(to_tensors(x)) for x in (inputs, inputs[:, some]))
        return np.allclose(to_numpy(among)[:, some], to_numpy(alone), atol=1e-6)
    except Exception:  # It needs some shape.
        return False


@rule(
    Boundary,
    layers.ActivityRegularization,
    layers.ELU,
    layers.GaussianDropout,
    layers.Identity,
    layers.LeakyReLU,
    layers.ReLU,
)
def _unchanged(layer: Any, flow: Flow) -> None:
    if channels := flow.channels():
        flow.output(*channels)


@rule(layers.GaussianNoise)
def _noise(layer: Any, flow: Flow) -> None:
    if channels := flow.channels():
        flow.output(flow.remark(channels.slots, False), channels.axis)


@rule(Entry)
def _entry(entry: Entry, flow: Flow) -> None:
    channels = flow.channels()
    slots, axis = channels or (flow.input(), -1)
    flow.resize(slots, lambda width: {})  # One nested model has one width, in all its calls.
    flow.output(slots, axis)


@rule(layers.Activation)
def _activation(layer: layers.Activation, flow: Flow) -> None:
    if channels := flow.channels():
        check_activation(layer.activation, flow, channels.slots)
        flow.output(*channels)


@rule(layers.Dropout, layers.AlphaDropout, *_of_each_rank("SpatialDropout"))
def _dropout(layer: Any, flow: Flow) -> None:
    if channels := flow.channels():
        noise_shape = layer.noise_shape or ()
        if len(noise_shape) >= -channels.axis and noise_shape[channels.axis] not in (None, 1):
            flow.pin(channels.slots, f"the noise_shape of {flow.label} fixes the width")
        # AlphaDropout does not drop to zero, so no value passes it unchanged.
        constant = flow.is_constant(channels.slots) & (not isinstance(layer, layers.AlphaDropout))
        flow.output(flow.remark(channels.slots, constant), channels.axis)


@rule(
    *_of_each_rank("MaxPooling", "AveragePooling", "GlobalMaxPooling", "GlobalAveragePooling"),
    *_of_each_rank("AdaptiveMaxPooling", "AdaptiveAveragePooling"),
    *_of_each_rank("ZeroPadding", "Cropping", "UpSampling"),
    layers.RepeatVector,
    layers.Resizing,
)
def _spatial(layer: Any, flow: Flow) -> None:
    axis = channel_axis(layer)
    flow.output(flow.input(axis), axis)


@rule(
    layers.Add,
    layers.Average,
    layers.Maximum,
    layers.Minimum,
    layers.Multiply,
    layers.Subtract,
    *_ELEMENTWISE_OPS,
)
def _elementwise(operation: Any, flow: Flow) -> None:
    is_layer = isinstance(operation, keras.Layer)
    operands = [*flow.step.args, *flow.step.kwargs.values()]
    leaves = [leaf for leaf in keras.tree.flatten(operands) if hasattr(leaf, "shape")]
    values = [leaf for leaf in leaves if isinstance(leaf, Value)]
    if not is_layer:
        # An op can take an array as a list, or keep one as a setting, as Clip does its bounds.
        settings = [*operands, *operation.get_config().values()]
        if any(isinstance(setting, list | tuple | dict) for setting in settings):
            return
        leaves += [setting for setting in settings if hasattr(setting, "shape")]
    shape = flow.step.outputs[0].shape
    tracked = _tracked(flow, values)
    wide = [channels for channels in tracked if len(channels.slots) > 1]
    if not wide:
        for channels in tracked:
            flow.pin(channels.slots, f"{flow.label} broadcasts it")
        return
    slots, axis = wide[0]
    # Under a mask, a merge layer leaves out the padded positions of an input.
    masked = is_layer and any(value.after_mask for value in values)
    constant = np.full(len(slots), not masked)
    for leaf in leaves:
        spans = len(leaf.shape) >= -axis and leaf.shape[axis] != 1
        if isinstance(leaf, Value) and spans:
            others = flow.input(axis, leaf)
            flow.tie(slots, others)
            constant &= flow.is_constant(others)
        elif isinstance(leaf, Value):
            constant[:] = False
            for channels in _tracked(flow, [leaf]):
                flow.pin(channels.slots, f"{flow.label} broadcasts it")
        elif spans:
            flow.pin(slots, f"{flow.label} has a constant for each channel")
    # Merge layers line up tensors of different ranks in their own way, unlike NumPy.
    uneven = any(len(value.shape) != len(shape) for value in values)
    if uneven and is_layer and axis != -1:
        for channels in tracked:
            flow.pin(channels.slots, f"{flow.label} joins tensors of different ranks")
    flow.output(flow.remark(slots, constant), axis)


@rule(layers.Concatenate, "Concatenate")
def _concatenate(operation: Any, flow: Flow) -> None:
    parts = flow.step.args[0] if flow.step.args else next(iter(flow.step.kwargs.values()))
    joined_axis = op_setting(operation, "axis")
    if not all(isinstance(part, Value) for part in parts) or joined_axis is None:
        return
    tracked = _tracked(flow, parts)
    if not tracked:
        return
    axis = tracked[0].axis
    slots = [flow.input(axis, part) for part in parts]
    if axis == from_end(joined_axis, parts[0]):
        flow.output(np.concatenate(slots), axis)
    else:
        for others in slots:
            flow.tie(slots[0], others)
        flow.output(flow.remark(slots[0], False), axis)


@rule("Split")
def _split(operation: Any, flow: Flow) -> None:
    """Equal parts of the channels, as a gated unit's two halves are, must stay equally wide."""
    parts = op_setting(operation, "indices_or_sections")
    if channels := flow.channels():
        slots, axis = channels
        if axis == from_end(op_setting(operation, "axis"), flow.step.inputs[0]):
            if not isinstance(parts, int):
                flow.pin(slots, f"{flow.label} picks channels by position")
                return
            slots = flow.remark(flow.fold(slots, parts), False)
        for value in flow.step.outputs:
            flow.output(slots, axis, value)


@rule("Mean", "Sum", "Max", "Amax", "Min", "Amin")
def _reduction(operation: Any, flow: Flow) -> None:
    channels = flow.channels()
    if channels is None:
        return
    value = flow.step.inputs[0]
    given = op_setting(operation, "axis")
    axes = range(len(value.shape)) if given is None else np.ravel(given)
    reduced = {from_end(int(axis), value) for axis in axes}
    if channels.axis in reduced:
        flow.pin(channels.slots, f"{flow.label} reduces across channels")
    else:
        later = sum(axis > channels.axis for axis in reduced)
        gone = 0 if op_setting(operation, "keepdims") else later
        flow.output(flow.remark(channels.slots, False), channels.axis + gone)


@rule(layers.Permute, "Transpose")
def _transpose(operation: Any, flow: Flow) -> None:
    if channels := flow.channels():
        value = flow.step.inputs[0]
        is_layer = isinstance(operation, keras.Layer)
        axes = (0, *operation.dims) if is_layer else op_setting(operation, "axes")
        order = [from_end(axis, value) for axis in axes or range(len(value.shape))[::-1]]
        flow.output(channels.slots, order.index(channels.axis))


@rule("ExpandDims", "Squeeze")
def _unit_axes(operation: Any, flow: Flow) -> None:
    # Without an axis, Squeeze would also drop a layer that is down to one unit.
    if op_setting(operation, "axis") is None:
        return
    if channels := flow.channels():
        before, after = flow.step.inputs[0].shape, flow.step.outputs[0].shape
        wide = [axis for axis, size in enumerate(after) if size != 1]
        if len(channels.slots) > 1:
            flow.output(channels.slots, wide[sum(size != 1 for size in before[: channels.axis])])
        else:
            flow.pin(channels.slots, "it has one unit")


@rule("GetItem")
def _slice(operation: Any, flow: Flow) -> None:
    key = flow.step.args[1] if isinstance(flow.step.args[1], tuple) else (flow.step.args[1],)
    rank = len(flow.step.inputs[0].shape)
    if not all(isinstance(part, int | slice) for part in key):
        return
    if channels := flow.channels():
        key = (*key, *[slice(None)] * (rank - len(key)))
        if key[channels.axis] == slice(None):
            gone = sum(isinstance(part, int) for part in key[channels.axis :])
            flow.output(channels.slots, channels.axis + gone)
        else:
            flow.pin(channels.slots, f"{flow.label} picks channels by position")


@rule(layers.Flatten, layers.Reshape, "Reshape")
def _reshape(operation: Any, flow: Flow) -> None:
    before, after = flow.step.inputs[0].shape, flow.step.outputs[0].shape
    if len(before) < 2 or len(after) < 2 or len(flow.step.inputs) > 1:
        return
    channels = flow.channels()
    slots, axis = channels or (flow.input(), -1)
    target = max((i for i, size in enumerate(after) if i and size != 1), default=1) - len(after)
    if channel_axis(operation) == 1:  # Flatten first moves the channels last.
        before = (before[0], *before[2:], before[1])
        axis = -1 if axis == 1 - len(before) else axis - 1
    flattens = isinstance(operation, layers.Flatten)
    if not flattens and axis == target == -1 and before[-1] == after[-1]:
        moved = slots
    elif None in before[1:] + after[1:] or math.prod(before[1:]) != math.prod(after[1:]):  # type: ignore[arg-type]
        flow.pin(slots, f"{flow.label} works on a shape that is not known in advance")
        return
    else:
        grid = np.broadcast_to(slots.reshape(-1, *[1] * (-axis - 1)), before[1:])  # type: ignore[arg-type]
        moved = flow.fold(grid.ravel(), grid.size // (after[target] or 1))
        if grid.size > len(moved):
            moved = flow.remark(moved, flow.is_constant(slots).all())
    if not flattens:
        key = "target_shape" if isinstance(operation, keras.Layer) else "newshape"
        shape = tuple(op_setting(operation, key))
        rest = shape[len(shape) + target + 1 :]
        flow.resize(moved, lambda width: {key: (*shape[:target], width, *rest)})
    flow.output(moved, target)


@rule(layers.Rescaling)
def _rescaling(layer: layers.Rescaling, flow: Flow) -> None:
    by_channel = np.ndim(layer.scale) or np.ndim(layer.offset)
    if not by_channel and (channels := flow.channels()):
        flow.output(*channels)
