"""Measuring how much the model amplifies each channel of an uneven kernel."""

import keras
import numpy as np

from keras_iobox._data import Batch, to_tensors
from keras_iobox._graph.layers import Kernel
from keras_iobox._graph.probes import largest_activation
from keras_iobox._methods.channel_gains import channel_gains, is_uneven
from keras_iobox._pruning.curvature import mean_squared_gradients
from keras_iobox._training.state import FitState
from keras_iobox._training.workers import from_chief

# A gain is averaged over a whole channel, so a few random directions of the outputs suffice.
_PROBES = 4
# Numbers in the model's largest activation, over the rows used. This bounds the memory.
_BATCH_NUMBERS = 2**22

type Gains = dict[str, list[np.ndarray]]


def measure_gains(fit: FitState, batch: Batch | None, kernels: list[Kernel]) -> Gains:
    """The `channel_gains` of each kernel that needs any, by name. Most kernels do not."""
    if batch is None:
        return {}
    uneven = [kernel for kernel in kernels if is_uneven(fit[kernel].values())]
    if not uneven:
        return {}
    try:
        slopes = _slopes(fit, batch, [kernel.variable for kernel in uneven])
    except Exception:  # Some models run only in their own `train_step`. Magnitudes must do there.
        return {}
    found = {}
    for kernel, slope in zip(uneven, slopes, strict=True):
        gains = list(map(from_chief, channel_gains(fit[kernel].values(), slope)))
        if any(gain.max() > 1 for gain in gains):
            found[kernel.name] = gains
    return found


def _slopes(fit: FitState, batch: Batch, variables: list[keras.Variable]) -> list[np.ndarray]:
    """The root mean square gradient of the outputs, for each weight."""
    if fit.takes_any_batch_size:
        largest = largest_activation(fit.model, to_tensors(batch.take(slice(1)).x))
        batch = batch.take(slice(max(_BATCH_NUMBERS // largest, 1)))
    squares = mean_squared_gradients(
        fit.model, variables, [batch.x] * _PROBES, log_probabilities=True
    )
    return [np.sqrt(square) for square in squares]
