"""A flat float32 copy of a model, in which each layer is at most one operation of a runtime."""

import inspect
from collections.abc import Callable
from numbers import Real
from typing import Any

import keras
import numpy as np
from keras import layers

from keras_iobox._data import to_numpy
from keras_iobox._graph.copying import copy_state, copy_variable, copying, fresh_layer
from keras_iobox._graph.geometry import channel_axis
from keras_iobox._graph.graph import Entry, Graph, Step, Value
from keras_iobox._graph.layers import own_weights, unsupported
from keras_iobox._keras_internals.copies import zeros_for_random_weights
from keras_iobox._keras_internals.layers import comes_with_keras, has_mask, op_name, op_setting
from keras_iobox._keras_internals.rebuilding import shallow_copy

WEIGHTED = (
    layers.Dense,
    layers.Conv1D,
    layers.Conv2D,
    layers.Conv1DTranspose,
    layers.Conv2DTranspose,
    layers.DepthwiseConv1D,
    layers.DepthwiseConv2D,
)
_HALVES = {
    layers.SeparableConv1D: (layers.DepthwiseConv1D, layers.Conv1D),
    layers.SeparableConv2D: (layers.DepthwiseConv2D, layers.Conv2D),
}
_DEPTHWISE_BY_RANK = {3: layers.DepthwiseConv1D, 4: layers.DepthwiseConv2D}
_ACTIVATION_OPS = {
    "Relu": "relu",
    "Relu6": "relu6",
    "Sigmoid": "sigmoid",
    "Tanh": "tanh",
    "Silu": "silu",
    "HardSigmoid": "hard_sigmoid",
    "HardSilu": "hard_silu",
}

# Beyond these inputs an activation is constant, to within a tenth of a step of its output or so.
# A hard function's bound is a little past its corner, since the zero point moves a range's ends.
_SATURATION = {
    keras.activations.hard_sigmoid: (-3.05, 3.05),
    keras.activations.hard_silu: (-3.5, None),
    keras.activations.sigmoid: (-8.0, 8.0),
    keras.activations.silu: (-10.0, None),
    keras.activations.tanh: (-4.0, 4.0),
}


class Saturated(layers.Identity):
    """Marks a tensor whose values beyond `bounds` need no levels. No finished model has one."""

    def __init__(self, bounds: tuple[float | None, float | None], **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.bounds = bounds


class Names:
    """Hands out each name once, since a graph's operations must differ in name."""

    def __init__(self, taken: list[str]) -> None:
        self._taken = set(taken)
        self._wanted: dict[str, str] = {}

    def wanted(self, name: str) -> str:
        """What was asked for when `name` was handed out, which is the name that the user knows."""
        return self._wanted.get(name, name)

    def __call__(self, wanted: str) -> str:
        name, number = wanted, 1
        while name in self._taken:
            number += 1
            name = f"{wanted}_{number}"
        self._taken.add(name)
        self._wanted[name] = wanted
        return name


def arguments(step: Step, tensors: dict[Value, Any]) -> tuple[tuple, dict[str, Any]]:
    """The step's arguments with `tensors` filled in. `training` is left to the model's caller."""
    kwargs = {key: value for key, value in step.kwargs.items() if key != "training"}
    return keras.tree.map_structure(
        lambda leaf: tensors[leaf] if isinstance(leaf, Value) else leaf, (step.args, kwargs)
    )


def why_not_weighted(layer: Any) -> str | None:
    """Why a layer of a type in `WEIGHTED` cannot compute in integers, if it cannot."""
    if channel_axis(layer) != -1:
        return "its channels come first"
    if layer.activity_regularizer is not None:
        return "it has an activity regularizer"
    return unsupported(layer)


class Unfolding:
    """Calls copies of the layers of `model` on symbolic tensors, inside nested models and blocks.

    Attributes:
        origins: By the id of each new layer, the user's layer that it stands for.
    """

    def __init__(self, model: keras.Model, names: Names) -> None:
        self._model, self._names = model, names
        self._twins: dict[int, Any] = {}
        self.origins: dict[int, Any] = {}

    def run(self, graph: Graph, inputs: list[Any]) -> list[Any]:
        tensors = dict(zip(graph.inputs, inputs, strict=True))
        for step in graph.steps:
            outputs = self._call(step.operation, *arguments(step, tensors))
            tensors.update(zip(step.outputs, keras.tree.flatten(outputs), strict=True))
        return [tensors[value] for value in graph.outputs]

    def _call(self, operation: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        tensors = _tensors_in((args, kwargs))
        if isinstance(operation, Entry):
            is_float = keras.backend.is_float_dtype(operation.dtype)
            dtype = "float32" if is_float else operation.dtype
            return args[0] if args[0].dtype == dtype else keras.ops.cast(args[0], dtype)
        if not any(map(has_mask, tensors)):
            if block := _traced(operation, args, kwargs):
                return self.run(block, tensors)
            simpler = self._simpler(operation, args, tensors)
            if simpler is not None:
                return simpler
        return self._copied(operation, args, kwargs)

    def _simpler(self, operation: Any, args: tuple, tensors: list[Any]) -> Any:
        """The outputs, from layers that the runtimes have in int8. None if it is one already."""
        kind, name, x = type(operation), operation.name, tensors[0]
        if op_name(operation) == "Reshape" and _new_shape(operation)[0] is None:
            # `ops.shape(x)[0]` was None as the block was traced.
            shape = _new_shape(operation)[1:]
            return layers.Reshape(shape, name=self._names(name), dtype="float32")(x)
        if x.dtype != "float32":
            return None
        if kind in (*WEIGHTED, *_HALVES) and not why_not_weighted(operation):
            for part in self._linear_parts(operation, x.shape):
                x = part(x)
            return self._activated(x, operation.activation, name)
        if kind is layers.Activation:
            return self._activated(x, operation.activation, name)
        if activation := _ACTIVATION_OPS.get(op_name(operation) or ""):
            return self._activated(x, keras.activations.get(activation), name)
        if kind is layers.Rescaling and np.ndim(operation.scale) == np.ndim(operation.offset) == 0:
            return self._rescaled(x, operation.scale, operation.offset, name)
        if affine := _scale_and_offset(operation, args):
            return self._rescaled(x, *affine, name)
        if kind is layers.TimeDistributed and type(operation.layer) is layers.Dense:
            return self._simpler(operation.layer, args, tensors)
        if kind in (layers.Add, layers.Multiply, layers.Average):
            merge = layers.Multiply if kind is layers.Multiply else layers.Add
            for other in tensors[1:]:
                x = self._new(merge, name)([x, other])
            return self._rescaled(x, 1 / len(tensors), 0, name) if kind is layers.Average else x
        if kind in (layers.Rescaling, layers.Normalization) and len(x.shape) == 4 and x.shape[-1]:
            return self._by_channel(operation, x)
        return None

    def _new(self, kind: type, name: str, **config: Any) -> Any:
        return kind(**config | {"name": self._names(name), "dtype": "float32"})

    def _activated(self, x: Any, activation: Callable[..., Any], owner: str) -> Any:
        if bounds := _SATURATION.get(activation):
            x = self._new(Saturated, f"{owner}_saturated", bounds=bounds)(x)
        return self._spelled_out(x, activation, owner)

    def _spelled_out(self, x: Any, activation: Callable[..., Any], owner: str) -> Any:
        """Hard swish too, since XNNPACK has no int8 kernel for it."""
        name = f"{owner}_{getattr(activation, '__name__', 'activation')}"
        stock = keras.activations
        if activation is stock.linear:
            return x
        if activation in (stock.relu, stock.relu6):
            cap = 6 if activation is stock.relu6 else None
            return self._new(layers.ReLU, name, max_value=cap)(x)
        if activation is stock.softmax:
            return self._new(layers.Softmax, name)(x)
        if activation is stock.leaky_relu:
            return self._new(layers.LeakyReLU, name, negative_slope=0.2)(x)
        if activation is stock.hard_sigmoid:
            return self._new(layers.ReLU, name, max_value=1)(self._gate_input(x, 1 / 6, 0.5, name))
        if activation is stock.hard_silu:
            gate = self._spelled_out(x, stock.hard_sigmoid, owner)
            return self._new(layers.Multiply, name)([x, gate])
        if activation is stock.silu:
            gate = self._activated(self._gate_input(x, 1, 0, name), stock.sigmoid, owner)
            return self._new(layers.Multiply, name)([x, gate])
        return self._new(layers.Activation, name, activation=activation)(x)

    def _gate_input(self, x: Any, scale: float, offset: float, name: str) -> Any:
        """scale * x + offset, with a scale for each channel if it can be.

        The gate can then undo the evening out of x's channels, which swish networks need most.
        """
        if len(x.shape) not in _DEPTHWISE_BY_RANK or x.shape[-1] is None:
            return self._rescaled(x, scale, offset, name)
        return channel_scaling(x.shape, self._names(f"{name}_gate"), scale, offset)(x)

    def _rescaled(self, x: Any, scale: float, offset: float, name: str) -> Any:
        if scale != 1:
            x = self._new(layers.Rescaling, name, scale=float(scale))(x)
        return (
            self._new(layers.Rescaling, name, scale=1.0, offset=float(offset))(x) if offset else x
        )

    def _by_channel(self, layer: Any, x: Any) -> Any:
        """An image's scale and offset for each channel, as a depthwise convolution."""
        shape = (1, *(size or 1 for size in x.shape[1:]))
        offsets, at_one = (to_numpy(layer(np.full(shape, value, "float32"))) for value in (0, 1))
        if np.ptp([offsets, at_one], axis=(1, 2, 3)).any():
            return None
        scales, name = (at_one - offsets)[0, 0, 0], self._names(layer.name)
        scaling = channel_scaling(x.shape, name, scales, offsets[0, 0, 0])
        self.origins[id(scaling)] = layer
        return scaling(x)

    def _linear_parts(self, layer: Any, shape: tuple) -> list[Any]:
        """Copies with a bias and no activation: one, or the two of a separable convolution."""
        if id(layer) in self._twins:
            return self._twins[id(layer)]
        config = layer.get_config() | {"activation": None, "use_bias": True}
        if type(layer) in WEIGHTED:
            parts = [self._new(type(layer), layer.name, **_without_name(config))]
            kernels = [layer.kernel]
        else:
            depthwise, pointwise = _HALVES[type(layer)]
            window = ("kernel_size", "strides", "padding", "dilation_rate", "depth_multiplier")
            first = {key: config[key] for key in (*window, "trainable")}
            second = {"filters": layer.filters, "kernel_size": 1, "trainable": layer.trainable}
            parts = [
                self._new(depthwise, f"{layer.name}_depthwise", **first),
                self._new(pointwise, layer.name, **second),
            ]
            kernels = [layer.depthwise_kernel, layer.pointwise_kernel]
        for part, kernel in zip(parts, kernels, strict=True):
            _build_from(part, shape, kernel)
            shape = part.compute_output_shape(shape)
            self.origins[id(part)] = layer
        if layer.use_bias:
            copy_variable(layer.bias, parts[-1].bias)
        self._twins[id(layer)] = parts
        return parts

    def _copied(self, operation: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        if id(operation) in self._twins:
            return self._twins[id(operation)](*args, **kwargs)
        is_layer, name = isinstance(operation, keras.Layer), self._names(operation.name)
        is_half = is_layer and operation.compute_dtype in ("float16", "bfloat16")
        if is_layer and not operation.variables and name == operation.name and not is_half:
            # This keeps what a config loses: closures, vocabularies.
            twin = self._twins[id(operation)] = shallow_copy(operation)
            return twin(*args, **kwargs)
        with copying(operation if is_layer else self._model):
            twin = fresh_layer(operation, {"dtype": "float32"} if is_half else None)
            twin.name = name
            outputs = twin(*args, **kwargs)
        if is_layer:
            copy_state(operation, twin)
        self._twins[id(operation)], self.origins[id(twin)] = twin, operation
        return outputs


def channel_scaling(shape: tuple, name: str, scales: Any = 1, offsets: Any = 0) -> Any:
    """scales * x + offsets, as a frozen depthwise convolution: one operation, with exact scales."""
    settings = {"depthwise_initializer": "zeros", "trainable": False, "dtype": "float32"}
    layer = _DEPTHWISE_BY_RANK[len(shape)](1, data_format="channels_last", name=name, **settings)
    with keras.name_scope(name):
        layer.build(shape)
    for variable, values in ((layer.kernel, scales), (layer.bias, offsets)):
        variable.assign(np.full(shape[-1], values, "float32").reshape(variable.shape))
    return layer


def _scale_and_offset(operation: Any, args: tuple) -> tuple[float, float] | None:
    """(a, b), if this call of `keras.ops` gives a * x + b for a tensor x, and a is not zero."""
    match op_name(operation), args:
        case "Negative", _:
            return -1, 0
        case "Add", (_, Real() as number) | (Real() as number, _):
            return 1, float(number)
        case "Subtract", (_, Real() as number):
            return 1, -float(number)
        case "Subtract", (Real() as number, _):
            return -1, float(number)
        case "Multiply", (_, Real() as number) | (Real() as number, _) if number:
            return float(number), 0
        case "Divide" | "TrueDivide", (_, Real() as number) if number:
            return 1 / float(number), 0
    return None


def _new_shape(reshape: Any) -> tuple:
    return tuple(keras.tree.flatten(op_setting(reshape, "newshape"))) or (1,)


def _without_name(config: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in config.items() if key != "name"}


def _build_from(layer: Any, shape: tuple, kernel: keras.Variable) -> None:
    with keras.name_scope(layer.name), zeros_for_random_weights():
        layer.build(shape)
    layer.bias.assign(np.zeros(layer.bias.shape, "float32"))
    copy_variable(kernel, layer.kernel)


def _tensors_in(nest: Any) -> list[Any]:
    return [leaf for leaf in keras.tree.flatten(nest) if isinstance(leaf, keras.KerasTensor)]


def _traced(layer: Any, args: tuple, kwargs: dict[str, Any]) -> Graph | None:
    """The graph of a custom block, if its `call` is the same graph in training and inference."""
    if not isinstance(layer, keras.Layer) or own_weights(layer) or layer.activity_regularizer:
        return None
    if comes_with_keras(type(layer)) and type(layer) is not layers.Lambda:
        return None
    try:
        inferring, training = (Graph(as_graph(layer, args, kwargs, mode)) for mode in (False, True))
    except Exception:  # It uses a backend's own functions, or reads a tensor's values.
        return None
    kinds = [[type(step.operation) for step in graph.steps] for graph in (inferring, training)]
    return inferring if kinds[0] == kinds[1] else None


def as_graph(layer: keras.Layer, args: tuple, kwargs: dict, training: bool) -> keras.Model:
    """What the layer's `call` does to symbolic tensors like those in the arguments."""

    names = Names([])

    def fresh(leaf: Any) -> Any:
        if not isinstance(leaf, keras.KerasTensor):
            return leaf
        return keras.Input(batch_shape=leaf.shape, dtype=leaf.dtype, name=names(leaf.name))

    args, kwargs = keras.tree.map_structure(fresh, (args, kwargs))
    mode = {"training": training} if "training" in inspect.signature(layer.call).parameters else {}
    graph = keras.Model(_tensors_in((args, kwargs)), layer.call(*args, **kwargs, **mode))
    if {id(weight) for weight in graph.weights} != {id(weight) for weight in layer.weights}:
        raise ValueError("it uses a weight without calling that weight's layer")
    reshapes = (step.operation for step in Graph(graph).steps)
    if any(op_name(own) == "Reshape" and None in _new_shape(own)[1:] for own in reshapes):
        raise ValueError("it reshapes to a length that is only known when it runs")
    return graph
