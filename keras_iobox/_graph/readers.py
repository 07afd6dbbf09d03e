"""Layers that mix their input channels, each seen as `patches(inputs) @ matrix(kernel)`."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

import keras
import numpy as np

from keras_iobox._data import to_numpy
from keras_iobox._graph.graph import Step
from keras_iobox._graph.probes import on_input


def as_rows(tensor: np.ndarray, axis: int, channels: int) -> np.ndarray:
    """One row for each example and position, one column for each channel."""
    return np.moveaxis(tensor, axis, -1).reshape(-1, channels)


@dataclass(eq=False)
class Reader:
    """A layer that multiplies its input's last axis by a kernel.

    Attributes:
        slots: The slot of each input channel.
        outputs: The slot of each column of the matrix, if those can be removed.
        steps: The calls in which the layer runs.
        offset: A variable that shifts each column's result, by `offset_sign` times its value.
    """

    layer: keras.Layer
    kernel: keras.Variable
    slots: np.ndarray
    outputs: np.ndarray | None = None
    offset: keras.Variable | None = None
    offset_sign: int = 1
    axis: int = -1
    steps: list[Step] = field(default_factory=list)

    @property
    def absorbs_constants(self) -> bool:
        """Whether a constant input channel shifts every output position alike."""
        return self.offset is not None

    def tap(self, change: Callable[[Any], Any]) -> AbstractContextManager:
        return on_input(self.layer, change)

    def rows(self, inputs: np.ndarray) -> np.ndarray:
        return as_rows(inputs, self.axis, len(self.slots))

    def matrix(self, kernel: np.ndarray) -> np.ndarray:
        """The kernel with shape (taps, input channels, outputs)."""
        return kernel.reshape(1, len(self.slots), -1)

    def kernel_from(self, matrix: np.ndarray) -> np.ndarray:
        return matrix.reshape(self.kernel.shape)

    def patches(self, inputs: Any, most: int, seed: int) -> np.ndarray:
        """What up to `most` output positions read, with shape (rows, taps, input channels)."""
        rows = self.rows(to_numpy(inputs))
        return rows[_some(len(rows), most, seed), None]


def _some(count: int, most: int, seed: int) -> np.ndarray:
    if count <= most:
        return np.arange(count)
    return np.sort(np.random.default_rng(seed).choice(count, most, replace=False))


@dataclass(eq=False)
class ConvolutionReader(Reader):
    """A convolution: plain, grouped or transposed."""

    _taps: dict[tuple[int, ...], np.ndarray] = field(default_factory=dict)

    @property
    def _transposed(self) -> bool:
        return hasattr(self.layer, "output_padding")

    @property
    def absorbs_constants(self) -> bool:
        unpadded = self.layer.padding == "valid" or math.prod(self.layer.kernel_size) == 1
        return self.offset is not None and unpadded and not self._transposed

    def matrix(self, kernel: np.ndarray) -> np.ndarray:
        matrix = kernel.reshape(-1, *kernel.shape[-2:])
        if self._transposed:
            return matrix.swapaxes(1, 2)
        groups = self.layer.groups
        if groups == 1:
            return matrix
        taps, rows, columns = matrix.shape
        blocks = (
            matrix.reshape(taps, 1, rows, groups, -1)
            * np.eye(groups, dtype=matrix.dtype)[:, None, :, None]
        )
        return blocks.reshape(taps, groups * rows, columns)

    def kernel_from(self, matrix: np.ndarray) -> np.ndarray:
        if self._transposed:
            return matrix.swapaxes(1, 2).reshape(self.kernel.shape)
        groups = self.layer.groups
        blocks = matrix.reshape(len(matrix), groups, -1, groups, matrix.shape[2] // groups)
        return np.einsum("tgigo->tigo", blocks).reshape(self.kernel.shape)

    def patches(self, inputs: Any, most: int, seed: int) -> np.ndarray:
        images = np.moveaxis(to_numpy(inputs), self.axis, -1)
        size = images.shape[1:-1]
        if size not in self._taps:
            self._taps[size] = self._tap_positions(size)
        taps = self._taps[size]
        examples, positions = np.divmod(_some(len(images) * len(taps), most, seed), len(taps))
        pixels = images.reshape(len(images), -1, images.shape[-1])
        found = pixels[examples[:, None], taps[positions]]
        found[taps[positions] < 0] = 0
        return found

    def _tap_positions(self, size: tuple[int, ...]) -> np.ndarray:
        """The input position that each tap reads for each output position; -1 is padding.

        Convolving an image of position numbers with one-hot filters finds these for every
        stride, dilation and padding. The numbers go byte by byte, exact at any GPU precision.
        """
        taps = math.prod(self.layer.kernel_size)
        geometry = ("kernel_size", "strides", "padding", "dilation_rate", "output_padding")
        config = {key: value for key, value in self.layer.get_config().items() if key in geometry}
        numbers = np.arange(1, math.prod(size) + 1, dtype="<u4").view(np.uint8).reshape(-1, 4)
        image = numbers.T.reshape(4, *size, 1).astype(np.float32)
        finder = type(self.layer)(
            taps,
            use_bias=False,
            data_format="channels_last",
            kernel_initializer=lambda shape, dtype: np.eye(taps, dtype=dtype).reshape(shape),
            dtype="float32",
            name="taps",
            **config,
        )
        finder.build(image.shape)
        digits = np.rint(to_numpy(finder(image))).astype(np.int64).reshape(4, -1, taps)
        return np.tensordot(256 ** np.arange(4), digits, 1) - 1


class SeparableReader(Reader):
    """The pointwise half of a separable convolution. Its taps are the depth multiples."""

    @property
    def absorbs_constants(self) -> bool:
        return False

    def matrix(self, kernel: np.ndarray) -> np.ndarray:
        return kernel.reshape(len(self.slots), self.layer.depth_multiplier, -1).swapaxes(0, 1)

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
        rows = as_rows(to_numpy(filtered), self.axis, len(self.slots) * layer.depth_multiplier)
        rows = rows[_some(len(rows), most, seed)]
        return rows.reshape(len(rows), len(self.slots), -1).swapaxes(1, 2)
