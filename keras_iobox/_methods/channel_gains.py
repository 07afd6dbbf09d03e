"""Telling channels that are small but amplified from channels that are just small.

A kernel's rows may be tiny because their inputs are huge, and its columns because a later layer
scales them up. Magnitudes then say little. Weighted by a gain for each channel, they compare again.
"""

import functools
import math
from collections.abc import Sequence

import numpy as np

# Ordinary training leaves channels within this factor of each other, in size and in gain.
_USUAL_SPREAD = 10


def _channel_rms(values: np.ndarray, axis: int) -> np.ndarray:
    """One number for each slice along `axis`, in a shape that broadcasts to `values`."""
    others = tuple(other for other in range(values.ndim) if other != axis)
    return np.sqrt(np.mean(np.square(values), others, np.float64, keepdims=True))


def is_uneven(weights: np.ndarray) -> bool:
    """Whether the channels along some axis differ widely in size. Pruned ones do not count."""
    for axis in range(weights.ndim):
        sizes = _channel_rms(weights, axis)
        if sizes.max() > _USUAL_SPREAD * sizes[sizes > 0].min(initial=np.inf):
            return True
    return False


def channel_gains(weights: np.ndarray, slopes: np.ndarray) -> list[np.ndarray]:
    """For each axis, the factor by which each channel's weights count more than they look.

    `slopes` is the root mean square gradient of the outputs, for each weight.
    """
    gains = []
    for axis in reversed(range(weights.ndim)):
        per_channel = weights.size // weights.shape[axis]
        gain = _gains(_channel_rms(weights, axis), _channel_rms(slopes, axis), per_channel)
        weights, slopes = weights * gain, slopes / gain
        gains.append(gain)
    return gains[::-1]


def _gains(sizes: np.ndarray, slopes: np.ndarray, per_channel: int) -> np.ndarray:
    """gain = share * max(sizes) / size, where share is the channel's effect over the largest.

    So a channel with a full effect, size * slope, comes level with the largest. No gain is below
    1, because a few rows of data cannot show that a channel does not matter.
    """
    effects, ones = sizes * slopes, np.ones(sizes.shape, np.float32)
    if not effects.any():
        return ones
    shares = effects / effects.max()
    levelling = np.divide(sizes.max(), sizes, out=np.zeros_like(sizes), where=sizes > 0)
    if (shares * levelling).max() <= _USUAL_SPREAD:
        return ones
    # The data never reached some channels, such as the rows of rare tokens.
    shares[effects == 0] = np.median(shares[effects > 0])
    # One batch measures slopes far worse than many weights measure a size, so trust the latter.
    doubt = min(math.sqrt(per_channel), _USUAL_SPREAD)
    return np.maximum(np.minimum(doubt * shares, 1) * levelling, 1).astype(np.float32)


def weight_gains(gains: Sequence[np.ndarray]) -> np.ndarray:
    """Each weight's gain: the product of its channels'."""
    return functools.reduce(np.multiply, gains)
