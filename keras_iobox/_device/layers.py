"""The two layers that a quantization-aware model adds. Their configs are part of saved files.

An integer file holds each real number as `(integer - zero point) * step`. Activations have one
step for a tensor, and kernels one for each output channel, with no zero point.
"""

import math
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from keras_iobox._graph.geometry import describe
from keras_iobox._methods.device import Tensor

HIGHEST_LEVEL = 127  # Of a kernel in a file.
_STEPS = 255  # From the lowest int8 to the highest.
# A range follows a batch that exceeds it within ten steps, and forgets it over a hundred.
_GROWTH, _DECAY = 0.1, 0.01
# A tensor that is always zero, or a channel with no weights, still needs a step above zero.
_NARROWEST_RANGE, _FINEST_STEP = 1e-6, 1e-12
# A bias is an int32 that the products are added to. This leaves them room, and float32 is exact.
_LARGEST_BIAS = 2.0**24
_OFF_GRID = 1e-3  # In steps: more than float32's error at level 127.
_SMALL_KERNEL = 4096  # On a grid, a kernel with more weights has one at the first level.
_EUCLID_ROUNDS = 2  # Among dozens of weights, one round nearly always leaves a single step.


@keras.saving.register_keras_serializable(package="keras_iobox")
class RoundActivations(keras.layers.Layer):
    """Rounds a tensor to 256 levels. Returns it and its range, (lowest, highest) with shape (2,).

    The range follows the batches while the layer trains, one step behind. It is `like` if the call
    has that: the range of another tensor.

    Args:
        lowest, highest: Bounds on the range, where whatever reads the tensor has saturated.
        fixed: Whether the bounds are the range, as the runtime demands of a softmax. Training does
            not round such a tensor, since a probability of zero has no gradient.
    """

    def __init__(
        self,
        lowest: float | None = None,
        highest: float | None = None,
        fixed: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.lowest, self.highest, self.fixed = lowest, highest, fixed
        self.range: Any = None

    def build(self, inputs_shape: tuple, like_shape: tuple | None = None) -> None:
        if not self.fixed and like_shape is None:
            self.range = self.add_weight(
                shape=(2,), initializer="zeros", trainable=False, aggregation="mean", name="range"
            )

    def call(self, inputs: Tensor, like: Tensor = None, training: bool = False) -> tuple:
        limits = self.current_range(like)
        if training and self.trainable and self.range is not None:
            seen = ops.stop_gradient(ops.stack([ops.min(inputs), ops.max(inputs)]))
            grows = ops.stack([seen[0] < self.range[0], seen[1] > self.range[1]])
            self.range.assign(self.range + ops.where(grows, _GROWTH, _DECAY) * (seen - self.range))
        if training and self.fixed:
            return inputs, limits
        rounded = keras.quantizers.fake_quant_with_min_max_vars(inputs, limits[0], limits[1])
        if self.fixed:  # The slope of log(0) would swamp those of all other probabilities.
            rounded = ops.where(rounded == 0, 0.0, rounded)
        return rounded, limits

    def current_range(self, like: Tensor = None) -> Tensor:
        """It holds zero, which padding and ReLU need."""
        if like is not None:
            return like
        if self.fixed:
            return ops.convert_to_tensor([self.lowest, self.highest], "float32")
        lower = np.array([self.lowest or -np.inf, _NARROWEST_RANGE], "float32")
        upper = np.array([0, self.highest or np.inf], "float32")
        return ops.minimum(ops.maximum(self.range, lower), upper)

    def compute_output_spec(self, inputs: Any, like: Any = None, training: bool = False) -> tuple:
        return keras.KerasTensor(inputs.shape), keras.KerasTensor((2,))

    def get_config(self) -> dict[str, Any]:
        bounds = {"lowest": self.lowest, "highest": self.highest, "fixed": self.fixed}
        return super().get_config() | bounds


class Integers(NamedTuple):
    """A layer in a file: kernel = levels * steps, and bias = bias_levels * input step * steps.

    `levels` has the kernel's shape, and the others one entry for each output channel.
    """

    levels: Tensor
    steps: Tensor
    bias_levels: Tensor


@keras.saving.register_keras_serializable(package="keras_iobox")
class RoundWeights(keras.layers.Layer):
    """Calls a dense or convolutional layer with rounded weights, on a tensor and its range.

    The layer's own weights are never rounded, so small updates add up, and masks and shared values
    hold. Normalization only scales whole channels, so it folds into the steps and the bias, and
    leaves the levels as they are.

    Args:
        layer: A stock layer with a bias and no activation.
        normalization: The BatchNormalization that follows it, if any.
        bits: A kernel's levels go from -(2^(bits - 1) - 1) to the same above zero.
        batch_statistics: Whether training normalizes by the batch. If not, it uses the moving
            statistics as the file will, and leaves them as they are.
    """

    def __init__(
        self,
        layer: Any,
        normalization: Any = None,
        bits: int = 8,
        batch_statistics: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.layer, self.normalization = layer, normalization
        self.bits, self.batch_statistics = bits, batch_statistics

    def build(self, inputs_shape: tuple) -> None:
        if not self.layer.built:
            self.layer.build(inputs_shape)
        if self.normalization is not None and not self.normalization.built:
            self.normalization.build(self.layer.compute_output_shape(inputs_shape))

    def call(self, inputs: Tensor, input_range: Tensor, training: bool = False) -> Tensor:
        input_step = step_of(input_range)
        gains, bias = self.folded()
        if training and self.batch_statistics:
            steps = self.along_channels(self.kernel_steps(gains, bias, input_step))
            kernel = _straight_through(
                self.layer.kernel, ops.round(self.layer.kernel / steps) * steps
            )
            return self.normalization(
                self.apply(inputs, kernel, self.layer.bias.value), training=True
            )
        levels, steps, bias_levels = self.integers(input_step)
        kernel, rounded_bias = levels * self.along_channels(steps), bias_levels * input_step * steps
        # In inference too, since pruning and clustering weigh channels by their gradients there.
        kernel = _straight_through(self.layer.kernel * self.along_channels(gains), kernel)
        return self.apply(inputs, kernel, _straight_through(bias, rounded_bias))

    def apply(self, inputs: Tensor, kernel: Tensor, bias: Tensor) -> Tensor:
        """What the layer gives with these weights in place of its own."""
        with keras.StatelessScope([(self.layer.kernel, kernel), (self.layer.bias, bias)]):
            return self.layer.call(inputs)

    def folded(self) -> tuple[Tensor, Tensor]:
        """Each channel's gain = gamma / sqrt(variance + epsilon), and (b - mean) * gain + beta."""
        norm, bias = self.normalization, self.layer.bias.value
        if norm is None:
            return ops.ones_like(bias), bias
        gains = ops.rsqrt(norm.moving_variance + norm.epsilon) * (norm.gamma if norm.scale else 1)
        return gains, (bias - norm.moving_mean) * gains + (norm.beta if norm.center else 0)

    def integers(self, input_step: Tensor) -> Integers:
        gains, bias = self.folded()
        own_steps = self.kernel_steps(gains, bias, input_step)
        levels = ops.round(self.layer.kernel * self.along_channels(ops.sign(gains) / own_steps))
        steps = own_steps * _magnitude(gains)
        return Integers(levels, steps, ops.round(bias / (input_step * steps)))

    def kernel_steps(self, gains: Tensor, bias: Tensor, input_step: Tensor) -> Tensor:
        """Each channel's step before normalization: its largest weight over the highest level.

        A kernel that is on a grid already keeps that grid's step. A dead channel gets a step
        that is wide enough for its bias to fit an int32.
        """
        kernel, highest = self.layer.kernel, 2 ** (self.bits - 1) - 1
        outputs = {axis % kernel.ndim for axis in describe(self.layer, kernel).output_axes}
        sizes = ops.abs(kernel)
        largest = ops.ravel(ops.max(sizes, [a for a in range(kernel.ndim) if a not in outputs]))
        if self.only_scales:
            steps = largest / HIGHEST_LEVEL  # Any level is exact, and the bias needs a fine step.
        else:
            smallest = ops.min(ops.where(sizes > 0, sizes, ops.max(largest) + _FINEST_STEP))
            unit = smallest
            if math.prod(kernel.shape) <= _SMALL_KERNEL:
                unit = _common_divisor(sizes, smallest)
            multiples = sizes / unit
            on_grid = ops.max(ops.abs(multiples - ops.round(multiples))) < _OFF_GRID
            fits = largest / unit < highest + _OFF_GRID
            steps = ops.where(ops.logical_and(on_grid, fits), unit, largest / highest)
        finest = ops.maximum(ops.abs(bias) / (input_step * _LARGEST_BIAS), _FINEST_STEP)
        return ops.stop_gradient(ops.maximum(steps, finest / _magnitude(gains)))

    @property
    def only_scales(self) -> bool:
        """Whether each output channel has a single weight."""
        return math.prod(self.layer.kernel.shape) == self.layer.bias.shape[0]

    def along_channels(self, vector: Tensor) -> Tensor:
        """One number for each output channel, in a shape that broadcasts to the kernel's."""
        channels = describe(self.layer, self.layer.kernel).output_channels()
        return ops.reshape(vector, channels.shape)

    def compute_output_spec(self, inputs: Any, input_range: Any, training: bool = False) -> Any:
        return keras.KerasTensor(self.layer.compute_output_shape(inputs.shape))

    def get_config(self) -> dict[str, Any]:
        inner = {"layer": self.layer, "normalization": self.normalization}
        config = {key: keras.saving.serialize_keras_object(part) for key, part in inner.items()}
        for part in filter(None, config.values()):
            part.pop("build_config", None)  # `build` builds them, at the width that they then get.
        settings = {"bits": self.bits, "batch_statistics": self.batch_statistics}
        return super().get_config() | config | settings

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> RoundWeights:
        keys = ("layer", "normalization")
        inner = {key: keras.saving.deserialize_keras_object(config[key]) for key in keys}
        return cls(**config | inner)


def step_of(limits: Tensor) -> Tensor:
    return (limits[1] - limits[0]) / _STEPS


def _common_divisor(sizes: Tensor, smallest: Tensor) -> Tensor:
    """The step of the grid that `sizes` lie on, if there is one, by Euclid's algorithm."""
    unit = smallest
    for _ in range(_EUCLID_ROUNDS):
        remainders = ops.abs(sizes - unit * ops.round(sizes / unit))
        unit = ops.min(ops.where(remainders > _OFF_GRID * unit, remainders, unit))
    return smallest / ops.round(smallest / unit)  # A remainder has lost digits.


def _straight_through(exact: Tensor, rounded: Tensor) -> Tensor:
    """`rounded`, with the gradient of `exact`."""
    return ops.stop_gradient(rounded) + (exact - ops.stop_gradient(exact))


def _magnitude(gains: Tensor) -> Tensor:
    """A gain of zero has levels of zero, for which any step serves."""
    return ops.where(gains == 0, 1.0, ops.abs(gains))
