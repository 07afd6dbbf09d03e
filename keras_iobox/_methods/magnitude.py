"""Choosing the weights to prune by their magnitudes.

A weight's score is |w| / |W|, W being its kernel. Pruning the lowest scores changes the kernels
least, each relative to its own norm. So a kernel's scale, which the next normalization undoes,
does not count, and a small kernel is pruned less than a large one.

The device makes a histogram of each kernel's scores, and the host reads the counts from those.
"""

import functools
import math
from typing import NamedTuple

import numpy as np
from keras import ops

from keras_iobox._methods.device import Tensor, compiled, scattered, sum_by_index

# A shared threshold leaves each kernel at least this much of the density that the model keeps,
# or a kernel with a few huge weights would lose all its others.
_LEAST_DENSITY = 0.1
# Scores lie from 0 to 1. Bins are half a percent wide, but the first, which holds all below 2^-32.
_OCTAVES, _BINS_AN_OCTAVE = 32, 128
_BINS = _OCTAVES * _BINS_AN_OCTAVE
_EDGES = np.append(0, 2 ** (np.arange(1, _BINS + 1) / _BINS_AN_OCTAVE - _OCTAVES))
# Multiples of 2^16 over the golden ratio fill the 16-bit numbers evenly.
_GOLDEN, _SIXTEEN_BITS = 40503, 2**16 - 1

# (m, n): m of every n consecutive inputs to a unit are pruned.
type Pattern = tuple[int, int]


class Scoring(NamedTuple):
    """What a kernel's scores depend on, beside its weights.

    Attributes:
        gains: Factors that broadcast to the kernel; see `channel_gains`.
        live_rows: For a pattern, the indices of the inputs that are alive, if some are not.
        row_positions: Then each input's position among those, or their count for a dead one.
    """

    gains: tuple[Tensor, ...] = ()
    live_rows: Tensor | None = None
    row_positions: Tensor | None = None

    @classmethod
    def of(cls, gains: list[np.ndarray], is_live: np.ndarray | None) -> Scoring:
        scoring = cls(tuple(map(ops.convert_to_tensor, gains)))
        if is_live is None or is_live.all() or not is_live.any():
            return scoring
        positions = np.where(is_live, np.cumsum(is_live) - 1, is_live.sum())
        return scoring._replace(
            live_rows=ops.convert_to_tensor(np.flatnonzero(is_live), "int32"),
            row_positions=ops.convert_to_tensor(positions, "int32"),
        )


def ramp(progress: float) -> float:
    """Zhu and Gupta's schedule, 1 - (1 - progress)^3: fast while many weights are spare."""
    return 1 - (1 - progress) ** 3


def _scores(weights: Tensor, scoring: Scoring, pattern: Pattern | None) -> Tensor:
    """In the kernel's shape. Weights that a `pattern` keeps score infinity."""
    sizes = functools.reduce(ops.multiply, scoring.gains, ops.abs(ops.cast(weights, "float32")))
    norm = ops.sqrt(ops.sum(ops.square(sizes)))
    scores = sizes / ops.where(norm > 0, norm, 1)
    if pattern is None:
        return scores
    rows = ops.reshape(sizes, (-1, *weights.shape[-2:]))
    if scoring.live_rows is None:
        pruned = _smallest_in_groups(rows, *pattern)
    else:
        # The pattern must hold now, and also once the dead inputs have been removed.
        pruned = _smallest_in_groups(ops.take(rows, scoring.live_rows, axis=1), *pattern)
        pruned = ops.pad(pruned, [(0, 0), (0, 1), (0, 0)], constant_values=True)
        pruned = ops.take(pruned, scoring.row_positions, axis=1)
        pruned = pruned | _smallest_in_groups(ops.where(pruned, -1, rows), *pattern)
    return ops.where(ops.reshape(pruned, weights.shape), scores, np.inf)


def _smallest_in_groups(sizes: Tensor, m: int, n: int) -> Tensor:
    """The m smallest of each n rows of `sizes` (taps, rows, units). Zeros fill up a last group."""
    taps, rows, units = sizes.shape
    if rows % n:
        sizes = ops.pad(sizes, [(0, 0), (0, -rows % n), (0, 0)], constant_values=-1)
    groups = ops.reshape(sizes, (-1, n, units))
    position = ops.reshape(ops.arange(n), (1, n, 1))
    rank = 0  # Comparing each pair is many times faster than sorting such short groups.
    for index in range(n):
        other = groups[:, index : index + 1]
        comes_before = (other < groups) | ((other == groups) & (index < position))
        rank = rank + ops.cast(comes_before, "int32")
    return ops.reshape(rank < m, (taps, -1, units))[:, :rows]


@compiled
def histogram(weights: Tensor, scoring: Scoring, *, pattern: Pattern | None, stride: int) -> Tensor:
    """(bins,) How many weights have a finite score in each bin, going by every `stride`-th."""
    sample = scattered(_scores(weights, scoring, pattern), stride)
    is_finite = ops.isfinite(sample)
    bins = (ops.log2(ops.where(is_finite, sample, 0)) + _OCTAVES) * _BINS_AN_OCTAVE
    bins = ops.cast(ops.clip(bins, 0, _BINS - 1), "int32")
    counts = sum_by_index(ops.cast(is_finite, "int32"), bins, _BINS)
    return ops.cast(counts, "float32") * (math.prod(weights.shape) / sample.shape[0])


def counts_to_prune(histograms: np.ndarray, share: float, spare: bool) -> np.ndarray:
    """How many weights of each kernel are among the lowest `share` of all.

    `histograms` is (kernels, bins). With `spare`, each kernel keeps its least density.
    """
    below = _cumulative(histograms)
    sizes = below[:, -1:]
    spared = np.ceil(_LEAST_DENSITY * (1 - share) * np.rint(sizes)) if spare else 0
    below = np.minimum(below, sizes - spared)
    wanted = np.rint(share * sizes.sum())
    counts = [np.interp(wanted, below.sum(axis=0), own) for own in below]
    return np.diff(np.rint(np.cumsum([0, *counts]))).astype(int)  # Rounded so that they add up.


def _cumulative(histograms: np.ndarray) -> np.ndarray:
    """The count below each edge of the bins."""
    return np.insert(np.cumsum(histograms, axis=-1, dtype=float), 0, 0, axis=-1)


def prune_about(
    weights: Tensor, scoring: Scoring, pattern: Pattern | None, histogram: np.ndarray, count: int
) -> Tensor:
    """`weights` with about the `count` lowest scores set to zero, on the device."""
    below = _cumulative(histogram)
    last = min(max(int(np.searchsorted(below, count)) - 1, 0), _BINS - 1)
    share_of_last = (count - below[last]) / (histogram[last] or 1)
    cut = np.array([_EDGES[last], _EDGES[last + 1], share_of_last], np.float32)
    return _prune_below(weights, scoring, cut, pattern=pattern)


@compiled
def _prune_below(
    weights: Tensor, scoring: Scoring, cut: Tensor, *, pattern: Pattern | None
) -> Tensor:
    """`cut` is (low, high, share): all scores below low go, and a share of those below high.

    That share is spread evenly, as a bin may hold all the weights of one cluster.
    """
    scores = _scores(weights, scoring, pattern)
    columns = weights.shape[-1]
    rows = ops.arange(math.prod(weights.shape) // columns, dtype="int32")
    index = ops.reshape(rows[:, None] * columns + ops.arange(columns, dtype="int32"), weights.shape)
    draw = ops.bitwise_and(index * _GOLDEN + _GOLDEN, _SIXTEEN_BITS)
    is_drawn = ops.cast(draw, "float32") < cut[2] * (_SIXTEEN_BITS + 1)
    return ops.where(scores < ops.where(is_drawn, cut[1], cut[0]), 0, weights)


@compiled
def scores(weights: Tensor, scoring: Scoring, *, pattern: Pattern | None) -> Tensor:
    return _scores(weights, scoring, pattern)


def lowest(scores: np.ndarray, count: int) -> np.ndarray:
    """A mask of exactly the `count` lowest scores. Among equals, they are spread evenly."""
    if count == 0:
        return np.zeros(scores.shape, bool)
    flat = scores.ravel()
    threshold = np.partition(flat, count - 1)[count - 1]
    chosen, equal = flat < threshold, np.flatnonzero(flat == threshold)
    missing = count - np.count_nonzero(chosen)
    chosen[equal[np.arange(missing) * len(equal) // missing]] = True
    return chosen.reshape(scores.shape)
