"""Measuring how much the model amplifies each channel of an uneven kernel."""

import functools
from typing import Any

import keras
import numpy as np

from keras_iobox._data import Batch, to_numpy, to_tensors
from keras_iobox._graph.layers import Kernel
from keras_iobox._graph.probes import inference, largest_activation, weight_gradients
from keras_iobox._methods.channel_gains import channel_gains, is_uneven
from keras_iobox._pruning.calibration import float_outputs
from keras_iobox._training.state import FitState
from keras_iobox._training.workers import from_chief

# A gain is averaged over a whole channel, so a few random directions of the outputs suffice.
_PROBES = 4
# Numbers in the model's largest activation, over the rows used. This bounds the memory.
_BATCH_NUMBERS = 2**22

Gains = dict[str, list[np.ndarray]]


def measure_gains(fit: FitState, batch: Batch | None, kernels: list[Kernel]) -> Gains:
    """The `channel_gains` of each kernel that needs any, by name. Most kernels do not."""
    if batch is None:
        return {}
    uneven = [kernel for kernel in kernels if is_uneven(fit.hold(kernel).read())]
    if not uneven:
        return {}
    try:
        slopes = _slopes(fit, batch, [kernel.variable for kernel in uneven])
    except Exception:  # Some models run only in their own `train_step`. Magnitudes must do there.
        return {}
    found = {}
    for kernel, slope in zip(uneven, slopes, strict=True):
        gains = list(map(from_chief, channel_gains(fit.hold(kernel).read(), slope)))
        if any(gain.max() > 1 for gain in gains):
            found[kernel.name] = gains
    return found


def _slopes(fit: FitState, batch: Batch, variables: list[keras.Variable]) -> list[np.ndarray]:
    """The root mean square gradient of the outputs, for each weight."""
    if fit.takes_any_batch_size:
        largest = largest_activation(fit.model, to_tensors(batch.take(slice(1)).x))
        batch = batch.take(slice(max(_BATCH_NUMBERS // largest, 1)))
    inputs = to_tensors(batch.x)
    with inference():
        outputs = [to_numpy(output) for output in float_outputs(fit.model(inputs))]
    are_probabilities = [output.min() >= 0 and output.max() <= 1 for output in outputs]
    rng = np.random.default_rng(0)
    objective = functools.partial(_random_sum, fit.model, inputs, are_probabilities, rng)
    squares = [np.zeros(variable.shape, np.float32) for variable in variables]
    for _ in range(_PROBES):
        for square, gradient in zip(squares, weight_gradients(variables, objective), strict=True):
            square += np.square(gradient)
    return [np.sqrt(np.nan_to_num(square / _PROBES, posinf=0)) for square in squares]


def _random_sum(
    model: keras.Model, inputs: Any, are_probabilities: list[bool], rng: np.random.Generator
) -> Any:
    total = 0.0
    for output, is_probability in zip(float_outputs(model(inputs)), are_probabilities, strict=True):
        output = keras.ops.cast(output, "float32")
        if is_probability:  # Or else only the few rows on which the model is unsure would count.
            output = keras.ops.log(output + 1e-30)
        signs = rng.choice(np.array([-1, 1], np.float32), tuple(output.shape))
        total += keras.ops.sum(keras.ops.multiply(output, signs))
    return total
