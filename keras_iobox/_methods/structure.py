"""Reading from a kernel's values what was done to it, by any tool."""

from typing import NamedTuple

import numpy as np

from keras_iobox._methods.codebook import by_channel
from keras_iobox._methods.grids import grid_step

# Above this, repeats come from rounding (bfloat16, say) more often than from clustering.
_MOST_CLUSTERS = 256
# Fewer zeros than this share, and than one row, are strays.
_LEAST_SPARSITY = 0.01
# Quantizers give a scale to each channel, or to blocks of at least this many of its weights.
_SMALLEST_BLOCK = 32
# How far from a whole number of steps float32 may leave an int8 weight.
_LEVEL_TOLERANCE = 0.02


class Structure(NamedTuple):
    is_pruned: bool
    is_clustered: bool


def is_blank(values: np.ndarray) -> bool:
    """Whether this is a constant or an identity, as an initializer leaves it."""
    first = values.flat[0]
    if values.min() == values.max():
        return True
    return (
        values.ndim == 2
        and np.count_nonzero(values) == min(values.shape)
        and bool((np.diagonal(values) == first).all() and first != 0)
    )


def structure_of(values: np.ndarray, channels: np.ndarray) -> Structure:
    """What is plainly there. `channels` numbers each weight's output channel."""
    if not np.isfinite(values).all() or is_blank(values):
        return Structure(False, False)
    zeros = values.size - int(np.count_nonzero(values))
    has_zeros = zeros >= min(_LEAST_SPARSITY * values.size, values.size / max(values.shape))
    has_clusters = _has_clusters(values, channels)
    if not (has_zeros or has_clusters):
        return Structure(False, False)
    levels = _quantized_levels(by_channel(values, channels)[:, :_SMALLEST_BLOCK])
    if levels is None:
        return Structure(has_zeros, has_clusters)
    # Rounding gives zero about as many weights as each of its neighbours. Pruning gives it more.
    return Structure(bool((levels == 0).sum() > 2 * (abs(levels) == 1).sum()), False)


def _has_clusters(values: np.ndarray, channels: np.ndarray) -> bool:
    """Whether the weights that are not zero share a few values, as a whole or in each channel."""
    ordered = values[values != 0]
    ordered.sort()
    repeats = ordered[1:][ordered[1:] == ordered[:-1]]
    distinct = len(ordered) - len(repeats)
    # The box makes repeats too, but only at its two edges.
    if distinct > len(ordered) / 2 and len(np.unique(np.abs(repeats))) <= 2:
        return False
    if distinct <= _MOST_CLUSTERS:
        return True
    if distinct > 0.9 * len(ordered):
        return False
    rows = np.sort(by_channel(values, channels))
    per_channel = ((np.diff(rows, prepend=np.inf) != 0) & (rows != 0)).sum(axis=1)
    # Rounding to 16 bits repeats values across channels; per-channel clustering does not.
    return bool(per_channel.max() <= _MOST_CLUSTERS and per_channel.sum() <= 1.5 * distinct)


def _quantized_levels(blocks: np.ndarray) -> np.ndarray | None:
    """The whole numbers behind `blocks` (channels, weights), if a quantizer made most of them."""
    gaps = np.diff(np.sort(blocks.astype(np.float64)))
    steps = np.where(gaps > 0, gaps, np.inf).min(axis=1, initial=np.inf)
    levels = blocks / steps[:, None]
    is_whole = (np.abs(levels - np.rint(levels)) < _LEVEL_TOLERANCE).all(axis=1)
    is_quantized = is_whole & ((gaps > 0).sum(axis=1) >= 3)  # Fewer values prove nothing.
    if is_quantized.mean() <= 0.5:
        return None
    step = steps[is_quantized].min()
    is_our_grid = step == grid_step(step, 0, np.inf)  # A quantizer's scale has more bits.
    return None if is_our_grid else np.rint(levels[is_quantized])
