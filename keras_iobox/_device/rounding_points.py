"""Putting the rounding where an integer runtime has it."""

from typing import Any, NamedTuple

import keras
import numpy as np
from keras import layers

from keras_iobox._data import to_numpy
from keras_iobox._device.layers import RoundActivations, RoundWeights
from keras_iobox._device.unfolding import (
    WEIGHTED,
    Names,
    Saturated,
    Unfolding,
    arguments,
    as_graph,
    channel_scaling,
    why_not_weighted,
)
from keras_iobox._graph.copying import copy_state, copying, fresh_layer
from keras_iobox._graph.graph import Graph, Step, Value
from keras_iobox._keras_internals.layers import (
    as_function,
    comes_with_keras,
    has_mask,
    op_name,
    op_setting,
)

# By class name, which a layer and its function in `keras.ops` often share.
# These only pick or move their input's integers, or do nothing in inference.
_MOVING = """AlphaDropout Cropping1D Cropping2D Dropout ExpandDims Flatten GaussianDropout
    GaussianNoise GetItem GlobalMaxPooling1D GlobalMaxPooling2D Identity Max MaxPool MaxPooling1D
    MaxPooling2D Permute RandomFlip RandomRotation RandomTranslation RandomZoom Reshape
    SpatialDropout1D SpatialDropout2D Split Squeeze Transpose UpSampling1D ZeroPadding1D
    ZeroPadding2D""".split()  # noqa: SIM905
# These round their result to their input's levels.
_AVERAGING = ("AveragePool", "AveragePooling1D", "AveragePooling2D", "UpSampling2D")
# These apply a ReLU that follows them before they round.
_FUSING = ("Add", "Multiply", "Rescaling", "Subtract")
_RESCALING = """Concatenate GlobalAveragePooling1D GlobalAveragePooling2D LeakyReLU LeakyRelu
    Mean ReLU""".split()  # noqa: SIM905
# LiteRT's specification fixes the ranges of these.
_LIMITS = {"sigmoid": (0, 255 / 256), "Softmax": (0, 255 / 256), "tanh": (-1, 127 / 128)}


class Rounded(NamedTuple):
    tensor: Any
    range: Any


def with_rounding(
    model: keras.Model, inputs: Any, bits: int, chosen: set[int] | None
) -> tuple[keras.Model, dict[str, str]]:
    """A copy of `model` with its ranges not yet set, and by name why some layers stay in float.

    `inputs` is a batch. `chosen` has the ids of the layers to quantize, or is None for all.
    """
    function = as_function(model) or _traced_model(model, inputs)
    names = Names([*(tensor.name for tensor in function.inputs), *function.output_names])
    declared = [_input_like(tensor) for tensor in function.inputs]
    unfolding = Unfolding(model, names)
    flat = Graph(keras.Model(declared, unfolding.run(Graph(function), declared)))
    origins = unfolding.origins.items()
    wanted = None if chosen is None else {key: id(origin) in chosen for key, origin in origins}
    rounding = _Rounding(flat, names, bits, wanted)
    declared = [_input_like(tensor) for tensor in function.inputs]
    # Losses and metrics may be given by the outputs' names.
    pairs = zip(function.output_names, rounding.run(declared), strict=True)
    unique = Names([])
    outputs = [layers.Identity(name=unique(name), dtype="float32")(x) for name, x in pairs]
    for key, origin in origins:
        if key in rounding.wrapped:  # Inside its wrapper, a layer can have its old name again.
            rounding.wrapped[key].name = origin.name
    aware = keras.Model(
        keras.tree.pack_sequence_as(function.input, declared),
        keras.tree.pack_sequence_as(function.output, outputs),
        name=model.name,
    )
    return aware, rounding.skipped


def _traced_model(model: keras.Model, inputs: Any) -> keras.Model:
    def declare(path: tuple, array: np.ndarray) -> keras.KerasTensor:
        dtype = "float32" if array.dtype.kind == "f" else array.dtype.name
        name = "_".join(map(str, path)).replace("/", "_") or None  # Keras wants a dict's keys.
        return keras.Input(array.shape[1:], dtype=dtype, name=name)

    flat = [declare(*pair) for pair in keras.tree.flatten_with_path(inputs)]
    declared = keras.tree.pack_sequence_as(inputs, flat)
    try:
        graph = as_graph(model, (declared,), {}, training=False)
    except Exception as error:  # From the user's own `call`.
        raise ValueError(
            f"The subclassed model {model.name!r} cannot be followed. Its `call` must use only "
            "layers and `keras.ops`; move anything else into a layer of its own, or build the "
            f"model with the Functional API. Trying it gave: {error}"
        ) from error
    return keras.Model(keras.tree.pack_sequence_as(declared, graph.inputs), graph.output)


def _input_like(tensor: keras.KerasTensor) -> keras.KerasTensor:
    dtype = "float32" if keras.backend.is_float_dtype(tensor.dtype) else tensor.dtype
    return keras.Input(batch_shape=tensor.shape, dtype=dtype, name=tensor.name)


def _kind(step: Step) -> str | None:
    """The name under which the tables above list the step, if its settings have an int8 kernel."""
    operation, kind = step.operation, type(step.operation)
    if not comes_with_keras(kind) or getattr(operation, "data_format", "") == "channels_first":
        return None
    if kind is layers.Activation:
        return operation.activation.__name__ if comes_with_keras(operation.activation) else None
    if kind is layers.ReLU:
        is_plain = not operation.negative_slope and not operation.threshold
        return "ReLU" if is_plain and operation.max_value in (None, 1, 6) else None
    if kind is layers.Rescaling and (np.ndim(operation.scale) or np.ndim(operation.offset)):
        return None
    if kind.__name__ == "Softmax":
        axis = op_setting(operation, "axis")
        return "Softmax" if axis in (-1, len(step.inputs[0].shape) - 1) else None
    has_a_constant = op_name(operation) in _FUSING and len(step.inputs) < 2
    return None if has_a_constant else kind.__name__


class _Rounding:
    """Calls the layers of an unfolded graph again, with rounding between them.

    `wanted` says by id whether the user chose a layer. It is None if they made no choice.
    """

    def __init__(
        self, graph: Graph, names: Names, bits: int, wanted: dict[int, bool] | None
    ) -> None:
        self._graph, self._names, self._bits, self._wanted = graph, names, bits, wanted
        self._tensors: dict[Value, Any] = {}
        self._rounded: dict[Value, Rounded] = {}
        self._makers: dict[Value, str] = {}
        self._wrappers: dict[int, RoundWeights] = {}
        self.wrapped: dict[int, keras.Layer] = {}
        self.skipped: dict[str, str] = {}

    def run(self, inputs: list[Any]) -> list[Any]:
        for value, tensor in zip(self._graph.inputs, inputs, strict=True):
            self._tensors[value], self._makers[value] = tensor, tensor.name
        for step in self._graph.steps:
            self._makers |= dict.fromkeys(step.outputs, self._name(step))
            if step.outputs[0] in self._tensors:  # It was fused into an earlier step.
                continue
            if isinstance(step.operation, Saturated):
                self._pass_on(step.inputs[0], step.outputs[0])
            elif reason := self._why_in_float(step):
                self.skipped[self._name(step)] = reason
                self._in_float(step)
            elif self._follows_a_float_part(step):
                self._in_float(step)
            else:
                self._in_integers(step)
        return [self._tensors[value] for value in self._graph.outputs]

    def _in_float(self, step: Step) -> None:
        self._tensors.update(zip(step.outputs, self._call(step, self._tensors), strict=True))

    def _follows_a_float_part(self, step: Step) -> bool:
        """`layers` chooses among layers with weights, and the others go as their inputs do."""
        if self._wanted is None or (
            self._wanted.get(id(step.operation)) and step.operation.weights
        ):
            return False
        return not all(value in self._rounded for value in step.inputs)

    def _why_in_float(self, step: Step) -> str | None:
        operation = step.operation
        if any(value.dtype != "float32" for value in (*step.inputs, *step.outputs)):
            return "it does not map floats to floats"
        if any(has_mask(self._tensors[value]) for value in step.inputs):
            return "its input has a mask"
        if type(operation) in WEIGHTED or _normalizes_channels(step):
            if self._wanted is not None and not self._wanted.get(id(operation), True):
                return "`layers` leaves it out"
            if type(operation) in WEIGHTED:
                return why_not_weighted(operation)
            # A table's own columns may differ too much in scale for one step.
            rank, is_rounded = len(step.inputs[0].shape), step.inputs[0] in self._rounded
            can_scale = rank in (3, 4) or (rank == 2 and is_rounded)
            return None if can_scale else "it follows no layer that it could be folded into"
        if _kind(step) not in (*_MOVING, *_AVERAGING, *_FUSING, *_RESCALING, *_LIMITS):
            return f"this {type(operation).__name__} has no int8 form here"
        return None

    def _in_integers(self, step: Step) -> None:
        given = [self._on_levels(value) for value in step.inputs]
        kind, value = _kind(step), step.outputs[0]
        is_weighted = type(step.operation) in WEIGHTED or _normalizes_channels(step)
        if _normalizes_channels(step) and len(value.shape) == 2:
            sequence = self._reshaped(step, given[0].tensor, (1, value.shape[1]))
            _, sequence = self._weighted(step, Rounded(sequence, given[0].range))
            tensor = self._reshaped(step, sequence, value.shape[1:])
        elif is_weighted:
            value, tensor = self._weighted(step, given[0])
        else:
            tensors = {v: rounded.tensor for v, rounded in zip(step.inputs, given, strict=True)}
            outputs = self._call(step, tensors)
            tensor = outputs[0]
        if kind in _MOVING:
            for value, tensor in zip(step.outputs, outputs, strict=True):
                self._tensors[value], self._rounded[value] = tensor, Rounded(tensor, given[0].range)
            return
        after, cap = self._only_reader(value), None
        if (is_weighted or kind in _FUSING) and after and _kind(after) == "ReLU":
            self._tensors[value] = tensor
            value, tensor = after.outputs[0], after.operation(tensor)
            cap = after.operation.max_value
        name = self._names(f"{self._name(step)}_rounded")
        lowest, highest = _LIMITS.get(kind or "") or self._bounds(value)
        layer = RoundActivations(
            lowest, cap or highest, kind in _LIMITS, name=name, dtype="float32"
        )
        like = (given[0].range,) if kind in _AVERAGING else ()
        self._rounded[value] = Rounded(*layer(tensor, *like))
        self._tensors[value] = self._rounded[value].tensor

    def _weighted(self, step: Step, given: Rounded) -> tuple[Value, Any]:
        """The last value that the wrapper stands for, and its tensor."""
        layer, value, normalization = step.operation, step.outputs[0], None
        after = self._only_reader(value)
        if _normalizes_channels(step):
            normalization = _rebuilt(layer, given.tensor.shape)
            layer = channel_scaling(given.tensor.shape, f"{layer.name}_input")
        elif after and _normalizes_channels(after) and self._always_together(step, after):
            value, normalization = after.outputs[0], after.operation
        key = id(step.operation)
        if key not in self._wrappers:
            name = self._names(f"{self._name(step)}_int{self._bits}")
            is_new = normalization is not None and not to_numpy(normalization.moving_mean).any()
            self._wrappers[key] = RoundWeights(
                layer, normalization, self._bits, is_new, name=name, dtype="float32"
            )
            self.wrapped[key] = normalization if _normalizes_channels(step) else layer
        return value, self._wrappers[key](*given)

    def _reshaped(self, step: Step, tensor: Any, shape: tuple) -> Any:
        name = self._names(f"{self._name(step)}_reshaped")
        return layers.Reshape(shape, name=name, dtype="float32")(tensor)

    def _on_levels(self, value: Value) -> Rounded:
        """Rounds what comes from an input or a float layer. Float layers still read it as it is."""
        if value not in self._rounded:
            name = self._names(f"{self._makers[value]}_rounded")
            layer = RoundActivations(name=name, dtype="float32")
            self._rounded[value] = Rounded(*layer(self._tensors[value]))
        return self._rounded[value]

    def _name(self, step: Step) -> str:
        return self._names.wanted(step.operation.name)

    def _always_together(self, first: Step, second: Step) -> bool:
        """Whether the second layer is called just where it alone reads the first one."""
        firsts, seconds = (
            [own for own in self._graph.steps if own.operation is step.operation]
            for step in (first, second)
        )
        return {self._only_reader(step.outputs[0]) for step in firsts} == set(seconds)

    def _bounds(self, value: Value) -> tuple:
        reader = self._only_reader(value)
        if reader and isinstance(reader.operation, Saturated):
            return reader.operation.bounds
        return None, None

    def _pass_on(self, source: Value, result: Value) -> None:
        self._tensors[result], self._makers[result] = self._tensors[source], self._makers[source]
        if source in self._rounded:
            self._rounded[result] = self._rounded[source]

    def _only_reader(self, value: Value) -> Step | None:
        readers = self._graph.consumers[value]
        return readers[0] if len(readers) == 1 and value not in self._graph.outputs else None

    @staticmethod
    def _call(step: Step, tensors: dict[Value, Any]) -> list[Any]:
        args, kwargs = arguments(step, tensors)
        return keras.tree.flatten(step.operation(*args, **kwargs))


def _rebuilt(normalization: Any, shape: tuple) -> Any:
    """A copy for inputs of this shape, whose rank may be another."""
    with copying(normalization):
        twin = fresh_layer(normalization, {"axis": -1})
    twin.build(shape)
    copy_state(normalization, twin)
    return twin


def _normalizes_channels(step: Step) -> bool:
    if type(step.operation) is not layers.BatchNormalization:
        return False
    return step.operation.axis in (-1, len(step.inputs[0].shape) - 1)
