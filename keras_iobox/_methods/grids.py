"""Evenly spaced levels, w = level * step, and the steps that suit a budget of bits."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from keras_iobox._methods.bisection import find_flip
from keras_iobox._methods.device import stride_for
from keras_iobox._methods.entropy import order_zero_bits

LARGEST_LEVEL = 2**15 - 1
# A step with this many significant bits has multiples that are exact in float32.
_STEP_BITS = 4
# Weights of a kernel from which its bits at a step are estimated.
_SAMPLE = 2**17
_PIECE = 2**22
# In units of a kernel's rms. Finer steps gain nothing, and wider ones would leave only zeros.
_FINEST_STEP, _WIDEST_STEP = 1 / 256, 3
# The steps are searched between these powers of two times the rms, to a fiftieth of an octave.
_FINEST_OCTAVE, _WIDEST_OCTAVE, _HALVINGS = -12.0, 6.0, 10
# No kernel's gradients, or weights, count as less than this share of the model's.
_LEAST_GRADIENT, _LEAST_RMS = 1e-3, 0.1


def rms(values: np.ndarray) -> float:
    return math.sqrt(np.mean(np.square(values), dtype=float))


def grid_step(wanted: float, finest: float, widest: float, bits: int = _STEP_BITS) -> float:
    """The step near `wanted`, within the limits, whose multiples are exact in float32."""
    mantissa, exponent = math.frexp(min(max(wanted, finest), widest))
    return math.ldexp(round(mantissa * 2**bits), exponent - bits)


def levels_of(latent: np.ndarray) -> np.ndarray:
    """The nearest level to each weight, which is given in units of the step."""
    return np.rint(latent.clip(-LARGEST_LEVEL, LARGEST_LEVEL)).astype(np.int32)


def count_levels(levels: np.ndarray) -> np.ndarray:
    """How many weights have each level, from the lowest to the highest."""
    lowest, highest = int(levels.min()), int(levels.max())
    count = highest - lowest + 1
    return np.sum([np.bincount(own.astype(int) - lowest, None, count) for own in pieces(levels)], 0)


def level_bits(levels: np.ndarray) -> float:
    """What the levels cost if each is coded by how common it is."""
    return order_zero_bits(count_levels(levels))


def blocks(rows: np.ndarray, columns: np.ndarray) -> Iterator[tuple[np.ndarray, ...]]:
    """The index of each block of a matrix, given a class for each row and for each column."""
    for row, column in itertools.product(np.unique(rows), np.unique(columns)):
        yield np.ix_(rows == row, columns == column)


def block_bits(levels: np.ndarray, rows: np.ndarray, columns: np.ndarray) -> float:
    """What the levels cost if each block has a histogram of its own."""
    return sum(level_bits(levels[block]) for block in blocks(rows, columns))


def pieces(values: np.ndarray) -> list[np.ndarray]:
    """Flat parts that are small enough to be widened to another dtype."""
    flat = values.ravel()
    return [flat[start : start + _PIECE] for start in range(0, len(flat), _PIECE)]


def steps_for_bits(
    kernels: Iterable[np.ndarray], mean_second_moments: Sequence[float] | None, bits: float
) -> list[float]:
    """A step for each kernel, such that plain rounding costs about `bits` in all.

    The loss grows with step^2 * mean(gradient^2), so a step goes with one over the root of its
    kernel's mean second moment. With none, large kernels of large weights count as robust.
    """
    # One kernel at a time, so that no copy of them all is held.
    summaries = [(kernel.size, rms(kernel), _sample(kernel)) for kernel in kernels]
    sizes = np.array([size for size, _, _ in summaries])
    scales = np.array([scale for _, scale, _ in summaries])
    overall = math.sqrt(np.average(scales**2, weights=sizes)) or 1.0
    if mean_second_moments is not None and any(mean_second_moments):
        roots = np.sqrt(mean_second_moments)
        relative = 1 / np.maximum(roots / np.average(roots, weights=sizes), _LEAST_GRADIENT)
    else:
        relative = np.maximum(scales / overall, _LEAST_RMS) * (sizes / sizes.max()) ** 0.25
    finest = _FINEST_STEP * np.where(scales, scales, overall)
    widest = _WIDEST_STEP * np.maximum(scales, overall)

    def steps_at(octave: float) -> list[float]:
        return list(map(grid_step, overall * relative * 2**octave, finest, widest, strict=True))

    def is_too_fine(octave: float) -> bool:
        cost = 0.0
        for (size, _, sample), step in zip(summaries, steps_at(octave), strict=True):
            cost += level_bits(levels_of(sample / step)) * size / len(sample)
        return cost > bits

    _, octave = find_flip(is_too_fine, _FINEST_OCTAVE, _WIDEST_OCTAVE, _HALVINGS)
    return steps_at(octave)


def _sample(kernel: np.ndarray) -> np.ndarray:
    return kernel.flat[:: stride_for(kernel.size, _SAMPLE)]
