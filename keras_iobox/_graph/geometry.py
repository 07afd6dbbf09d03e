"""How each type of layer uses its kernel. Everything that depends on the type is asked here.

A layer that mixes its input channels computes, before its bias and activation,

    outputs[row, o] = sum over t and i of patches(inputs)[row, t, i] * matrix(kernel)[t, i, o]

A row is one position of one example, and a tap t is one offset of a convolution's window.
"""

import math
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import keras
import numpy as np
from keras import layers

from keras_iobox._data import to_numpy
from keras_iobox._graph.layers import Kernel
from keras_iobox._graph.probes import inference
from keras_iobox._keras_internals.layers import attention_projections, states_of

type Shape = tuple[float, ...]  # A length that is not known is NaN.


class Call(NamedTuple):
    """One call of a layer: the shapes of its tensors and first output, and arguments by name."""

    inputs: list[Shape]
    output: Shape
    arguments: dict[str, Any]


class Geometry:
    """How `layer` uses `kernel`. As it stands, this is the guess for a layer of unknown type.

    Attributes:
        input_axis: The kernel's axis with an entry for each input channel.
        output_axes: The kernel's axes that together number the output channels.
        kernel_name: The layer's attribute that holds the kernel.
        width_key: The config key of the number of output channels. A layer that has one gets
            the rule that reads every input channel and makes new units.
        groups: The number of equal blocks of channels, each connected only to itself.
        has_units: Whether the output channels are the layer's own, whether or not they can go.
        has_input_rows: Whether a unit's inputs lie along axis -2, as an m:n pattern needs.
        is_lookup_table: Whether the inputs pick rows of the kernel.
        is_matrix: Whether `matrix` is only a reshape, with no entry added or moved.
        reads_rows: Whether each of its patches is just one row of its input.
        reads_states: Whether it multiplies the layer's own last outputs, and not its inputs.
        shifts_evenly: Whether a constant input channel adds the same at every output position.
    """

    input_axis: int = -2
    output_axes: tuple[int, ...] = (-1,)
    kernel_name: ClassVar[str] = "kernel"
    width_key: ClassVar[str | None] = None
    groups: int = 1
    has_units: bool = True
    has_input_rows: bool = False
    is_lookup_table: bool = False
    is_matrix: bool = False
    reads_rows: bool = True
    reads_states: bool = False
    shifts_evenly: bool = True

    def __init__(self, layer: Any, kernel: keras.Variable) -> None:
        self.layer, self.kernel = layer, kernel
        self.channel_axis = channel_axis(layer)

    @property
    def input_width(self) -> int:
        return self.kernel.shape[self.input_axis] * self.groups

    def output_channels(self) -> np.ndarray:
        """The output channel of each weight, in a shape that broadcasts to the kernel's."""
        axes = {axis % self.kernel.ndim for axis in self.output_axes}
        shape = [size if axis in axes else 1 for axis, size in enumerate(self.kernel.shape)]
        return np.arange(math.prod(shape)).reshape(shape)

    def multiply_adds(self, call: Call) -> float:
        """How often `call` uses each weight: once at each output position."""
        return _positions(call.output, self.channel_axis)

    def input_weights(self) -> list[tuple[keras.Variable, int, int]]:
        """What shrinks with the input channels: (variable, axis, entries for each channel)."""
        return [(self.kernel, self.input_axis, 1)]

    def matrix(self, kernel: np.ndarray) -> np.ndarray:
        """The kernel's values with shape (taps, input channels, outputs)."""
        return kernel.reshape(1, self.input_width, -1)

    def kernel_from(self, matrix: np.ndarray) -> np.ndarray:
        return matrix.reshape(self.kernel.shape)

    def rows(self, inputs: np.ndarray) -> np.ndarray:
        """The layer's inputs with shape (rows, input channels)."""
        return as_rows(inputs, self.channel_axis, self.input_width)

    def patches(self, inputs: Any, most: int, seed: int) -> np.ndarray:
        """What up to `most` output positions read, with shape (rows, taps, input channels)."""
        rows = self.rows(to_numpy(inputs))
        return rows[_sample(len(rows), most, seed), None]


# By layer class and variable name. No name stands for any kernel of the layer.
GEOMETRIES: dict[tuple[type, str | None], type[Geometry]] = {}


def describes[Kind: type[Geometry]](
    *classes: type, kernel: str | None = None
) -> Callable[[Kind], Kind]:
    def register(kind: Kind) -> Kind:
        GEOMETRIES.update({(layer_class, kernel): kind for layer_class in classes})
        return kind

    return register


@describes(layers.Dense)
class Dense(Geometry):
    """A kernel of shape (inputs, outputs)."""

    width_key = "units"
    has_input_rows = is_matrix = True


class DeclaredMatrix(Geometry):
    """A custom layer's kernel, which its rule says is (inputs, outputs) or (outputs, inputs)."""

    def __init__(self, layer: Any, kernel: keras.Variable, input_axis: int) -> None:
        super().__init__(layer, kernel)
        self.channel_axis = -1
        self.input_axis, self.output_axes = input_axis, (1 - input_axis,)

    def matrix(self, kernel: np.ndarray) -> np.ndarray:
        return np.moveaxis(kernel, self.input_axis, 0)[None]

    def kernel_from(self, matrix: np.ndarray) -> np.ndarray:
        return np.moveaxis(matrix[0], 0, self.input_axis)


@describes(layers.EinsumDense)
class Einsum(Geometry):
    """A kernel whose axes the layer's equation names.

    Attributes:
        summed, made: The letters of the axes that it sums over, and of those that it adds.
        sums_inputs: Whether no axis that it shares with the input is left in the output.
        made_come_last: Whether the added axes end the output, in the kernel's order.
    """

    def __init__(self, layer: Any, kernel: keras.Variable) -> None:
        super().__init__(layer, kernel)
        inputs, self._own, self._outputs = layer.equation.replace("->", ",").split(",")
        self.output_axes = tuple(i for i, letter in enumerate(self._own) if letter in self._outputs)
        self.summed = "".join(letter for letter in self._own if letter in inputs)
        lines_up = inputs.endswith(self.summed) and self._own.startswith(self.summed)
        self.sums_inputs = bool(self.summed) and not set(self.summed) & set(self._outputs)
        self.is_matrix = lines_up and not set(self.summed) & set(self._outputs)
        self.made = "".join(letter for letter in self._own if letter not in inputs)
        self.made_come_last = bool(self.made) and self._outputs.endswith(self.made)

    @property
    def input_width(self) -> int:
        return math.prod(self.kernel.shape[: len(self.summed)])

    def multiply_adds(self, call: Call) -> float:
        first, _, last = self._outputs.partition("...")
        sizes = dict(zip(first, call.output, strict=False))
        sizes |= zip(reversed(last), reversed(call.output), strict=False)
        channels = math.prod(sizes[self._own[axis]] for axis in self.output_axes)
        return math.prod(call.output) / channels


class _Windowed(Geometry):
    """A convolution that reads all channels at each tap."""

    width_key = "filters"
    reads_rows = False

    def __init__(self, layer: Any, kernel: keras.Variable) -> None:
        super().__init__(layer, kernel)
        self._taps_by_size: dict[tuple[int, ...], np.ndarray] = {}

    def patches(self, inputs: Any, most: int, seed: int) -> np.ndarray:
        images = np.moveaxis(to_numpy(inputs), self.channel_axis, -1)
        size = images.shape[1:-1]
        if size not in self._taps_by_size:
            self._taps_by_size[size] = _tap_positions(self.layer, size)
        taps = self._taps_by_size[size]
        examples, positions = np.divmod(_sample(len(images) * len(taps), most, seed), len(taps))
        pixels = images.reshape(len(images), -1, images.shape[-1])
        found = pixels[examples[:, None], taps[positions]]
        found[taps[positions] < 0] = 0
        return found


@describes(layers.Conv1D, layers.Conv2D, layers.Conv3D)
class Convolution(_Windowed):
    """A kernel of shape (*window, inputs / groups, outputs)."""

    has_input_rows = True

    def __init__(self, layer: Any, kernel: keras.Variable) -> None:
        super().__init__(layer, kernel)
        self.groups = layer.groups
        self.is_matrix = layer.groups == 1
        self.shifts_evenly = layer.padding == "valid" or math.prod(layer.kernel_size) == 1

    def matrix(self, kernel: np.ndarray) -> np.ndarray:
        """Block diagonal, with a block for each group."""
        rows, columns = kernel.shape[-2:]
        if self.groups == 1:
            return kernel.reshape(-1, rows, columns)
        blocks = kernel.reshape(-1, 1, rows, self.groups, columns // self.groups)
        diagonal = np.eye(self.groups, dtype=kernel.dtype)[:, None, :, None]
        return (blocks * diagonal).reshape(-1, self.input_width, columns)

    def kernel_from(self, matrix: np.ndarray) -> np.ndarray:
        taps, _, columns = matrix.shape
        blocks = matrix.reshape(taps, self.groups, -1, self.groups, columns // self.groups)
        return np.einsum("tgigo->tigo", blocks).reshape(self.kernel.shape)


@describes(layers.Conv1DTranspose, layers.Conv2DTranspose, layers.Conv3DTranspose)
class TransposedConvolution(_Windowed):
    """A kernel of shape (*window, outputs, inputs)."""

    input_axis, output_axes = -1, (-2,)
    shifts_evenly = False

    def multiply_adds(self, call: Call) -> float:
        return _positions(call.inputs[0], self.channel_axis)

    def matrix(self, kernel: np.ndarray) -> np.ndarray:
        return kernel.reshape(-1, *kernel.shape[-2:]).swapaxes(1, 2)

    def kernel_from(self, matrix: np.ndarray) -> np.ndarray:
        return matrix.swapaxes(1, 2).reshape(self.kernel.shape)


@describes(layers.DepthwiseConv1D, layers.DepthwiseConv2D)
@describes(layers.SeparableConv1D, layers.SeparableConv2D, kernel="depthwise_kernel")
class Depthwise(Geometry):
    """A kernel of shape (*window, inputs, multiplier), which mixes no channels."""

    output_axes = (-2, -1)
    has_units = False


@describes(layers.SeparableConv1D, layers.SeparableConv2D)
class Pointwise(Geometry):
    """A separable convolution's second kernel, (*ones, inputs * multiplier, outputs).

    Its taps are the depth multiples, and its patches are what the depthwise kernel gives.
    """

    kernel_name, width_key = "pointwise_kernel", "filters"
    shifts_evenly = reads_rows = False

    @property
    def input_width(self) -> int:
        return self.layer.depthwise_kernel.shape[-2]

    def input_weights(self) -> list[tuple[keras.Variable, int, int]]:
        return [
            (self.layer.depthwise_kernel, -2, 1),
            (self.kernel, -2, self.layer.depth_multiplier),
        ]

    def matrix(self, kernel: np.ndarray) -> np.ndarray:
        return kernel.reshape(self.input_width, self.layer.depth_multiplier, -1).swapaxes(0, 1)

    def kernel_from(self, matrix: np.ndarray) -> np.ndarray:
        return matrix.swapaxes(0, 1).reshape(self.kernel.shape)

    def patches(self, inputs: Any, most: int, seed: int) -> np.ndarray:
        layer = self.layer
        filtered = keras.ops.depthwise_conv(
            inputs,
            keras.ops.cast(layer.depthwise_kernel, inputs.dtype),
            layer.strides,
            layer.padding,
            layer.data_format,
            layer.dilation_rate,
        )
        rows = as_rows(to_numpy(filtered), self.channel_axis, self.kernel.shape[-2])
        rows = rows[_sample(len(rows), most, seed)]
        return rows.reshape(len(rows), self.input_width, -1).swapaxes(1, 2)


@describes(layers.Embedding)
class Embedding(Geometry):
    """A table of shape (tokens, outputs). With `reverse=True`, it is also the output head.

    A reversible embedding that is not tied has a second kernel for that, (outputs, tokens).
    """

    has_units = False

    def __init__(self, layer: Any, kernel: keras.Variable) -> None:
        super().__init__(layer, kernel)
        self.is_lookup_table = not kernel.name.startswith("reverse_")

    def multiply_adds(self, call: Call) -> float:
        is_head = getattr(self.layer, "tie_weights", True) or not self.is_lookup_table
        return super().multiply_adds(call) if is_head and call.arguments.get("reverse") else 0


@describes(layers.RNN)
class Recurrent(Geometry):
    """A cell's kernel of shape (inputs or states, gates * units), used once a time step."""

    has_input_rows = True

    def multiply_adds(self, call: Call) -> float:
        return _positions(call.inputs[0], -1)


class RecurrentState(Recurrent):
    """The recurrent kernel of a SimpleRNN, GRU or LSTM, as a reader of the layer's own units."""

    reads_states, reads_rows = True, False

    def patches(self, inputs: Any, most: int, seed: int) -> np.ndarray:
        with inference():
            return super().patches(states_of(self.layer, inputs), most, seed)


@describes(layers.ConvLSTM1D, layers.ConvLSTM2D, layers.ConvLSTM3D)
class ConvolutionalRecurrent(Recurrent):
    def multiply_adds(self, call: Call) -> float:
        rows, steps = call.inputs[0][:2]
        state = call.output[2:] if self.layer.return_sequences else call.output[1:]
        return rows * steps * math.prod(state) / self.layer.filters


@describes(layers.MultiHeadAttention, layers.GroupQueryAttention)
class Attention(Geometry):
    """The kernel of one of an attention layer's projections."""

    def __init__(self, layer: Any, kernel: keras.Variable) -> None:
        super().__init__(layer, kernel)
        self._role = None
        for role, projection in attention_projections(layer).items():
            if any(weight is kernel for weight in projection.weights):
                self._role = role
                self.output_axes = Einsum(projection, kernel).output_axes

    def multiply_adds(self, call: Call) -> float:
        """Scoring and mixing each take pairs * heads * head width, and use no weights.

        They are charged to the query and output kernels, which lose heads as they do.
        """
        queries, keys = (_positions(shape, -1) for shape in call.inputs[:2])
        pairs = queries * keys / call.output[0]  # Only within each example.
        if self._role == "query":
            return queries + pairs / self.kernel.shape[0]
        if self._role == "output":
            return queries + pairs / math.prod(self.kernel.shape[2:])
        return keys if self._role in ("key", "value") else queries


def describe(layer: keras.Layer, kernel: keras.Variable) -> Geometry:
    """How `layer` uses `kernel`. A subclass is taken to use it as its stock class does."""
    for layer_class in type(layer).__mro__:
        for name in (kernel.name, None):
            if kind := GEOMETRIES.get((layer_class, name)):
                return kind(layer, kernel)
    # KerasHub's table of positions has this name, and is no subclass of Embedding.
    return (Embedding if kernel.name == "embeddings" else Geometry)(layer, kernel)


def is_stock(layer: keras.Layer) -> bool:
    """Whether its geometry is certain. A subclass may compute anything."""
    return (type(layer), None) in GEOMETRIES


def geometry_of(kernel: Kernel) -> Geometry:
    return describe(kernel.layer_path.owner, kernel.variable)


def output_channels(kernel: Kernel) -> np.ndarray:
    """The output channel, from 0, of each weight, in a shape that broadcasts to the kernel's."""
    return geometry_of(kernel).output_channels()


def has_input_rows(kernel: Kernel) -> bool:
    """Whether a unit's inputs lie along axis -2, so that an m:n pattern applies there."""
    return geometry_of(kernel).has_input_rows


def is_lookup_table(kernel: Kernel) -> bool:
    return geometry_of(kernel).is_lookup_table


def channel_axis(layer: Any) -> int:
    """The axis of the layer's inputs and outputs along which the channels lie."""
    return 1 if getattr(layer, "data_format", None) == "channels_first" else -1


def as_rows(tensor: np.ndarray, axis: int, channels: int) -> np.ndarray:
    """One row for each example and position, one column for each channel."""
    return np.moveaxis(tensor, axis, -1).reshape(-1, channels)


def _positions(shape: Shape, channel_axis: int) -> float:
    return math.prod(shape) / shape[channel_axis] if shape else 0


def _sample(count: int, most: int, seed: int) -> np.ndarray:
    if count <= most:
        return np.arange(count)
    return np.sort(np.random.default_rng(seed).choice(count, most, replace=False))


def _tap_positions(layer: Any, size: tuple[int, ...]) -> np.ndarray:
    """The input position that each tap reads, with shape (output positions, taps); -1 is padding.

    Convolving an image of position numbers with one-hot filters finds these for every stride,
    dilation and padding. The numbers go byte by byte, which is exact at any GPU precision.
    """
    window = ("kernel_size", "strides", "padding", "dilation_rate", "output_padding")
    settings = {key: value for key, value in layer.get_config().items() if key in window}
    taps = math.prod(layer.kernel_size)
    numbers = np.arange(1, math.prod(size) + 1, dtype="<u4").view(np.uint8).reshape(-1, 4)
    image = numbers.T.reshape(4, *size, 1).astype(np.float32)
    finder = type(layer)(
        taps,
        use_bias=False,
        data_format="channels_last",
        kernel_initializer=lambda shape, dtype: keras.ops.reshape(keras.ops.eye(taps), shape),
        dtype="float32",
        name="taps",
        **settings,
    )
    finder.build(image.shape)
    digits = np.rint(to_numpy(finder(image))).astype(np.int64).reshape(4, -1, taps)
    return np.tensordot(256 ** np.arange(4), digits, 1) - 1
