"""Choosing the weights to prune by their magnitudes."""

import bisect
import math
from collections.abc import Iterable

import numpy as np

# A shared threshold leaves each kernel at least this much of the density that the model keeps,
# or a kernel with a few huge weights would lose all its others.
_LEAST_DENSITY = 0.1
_LARGEST_COPY = 2**22


def ramp(progress: float) -> float:
    """Zhu and Gupta's schedule, 1 - (1 - progress)^3: fast while many weights are spare."""
    return 1 - (1 - progress) ** 3


def smallest(kernels: Iterable[np.ndarray], total: int, share: float) -> list[np.ndarray]:
    """Masks of the `share` of all `total` weights with the least |w| / |W|, W being w's kernel.

    That changes the kernels least, each relative to its own norm. So a kernel's scale, which the
    next normalization undoes, does not count, and a small kernel is pruned less than a large one.
    """
    sizes, shapes, ends = np.empty(total, np.float32), [], [0]
    for kernel in kernels:
        sizes[ends[-1] : ends[-1] + kernel.size] = np.abs(kernel).ravel() / _norm(kernel)
        shapes.append(kernel.shape)
        ends.append(ends[-1] + kernel.size)
    borders = ends[1:-1]
    for own in np.split(sizes, borders):
        spared = math.ceil(_LEAST_DENSITY * (1 - share) * len(own))
        own[~_lowest(own, len(own) - spared)] = np.inf
    pruned = _lowest(sizes, round(share * len(sizes))) & np.isfinite(sizes)
    parts = zip(np.split(pruned, borders), shapes, strict=True)
    return [part.reshape(shape) for part, shape in parts]


def _norm(kernel: np.ndarray) -> float:
    return math.sqrt(np.sum(np.square(kernel), dtype=np.float64)) or 1.0


def in_pattern(kernel: np.ndarray, zeros: int, run: int, share: float) -> np.ndarray:
    """The smallest `zeros` of each `run` inputs to a unit; with `share` below 1, a part of them."""
    sizes = np.abs(kernel).reshape(-1, run, kernel.shape[-1])
    doomed = sizes.argsort(axis=1, kind="stable").argsort(axis=1) < zeros
    doomed[doomed] = _lowest(sizes[doomed], round(share * np.count_nonzero(doomed)))
    return doomed.reshape(kernel.shape)


def _lowest(values: np.ndarray, count: int) -> np.ndarray:
    """Exactly `count` entries. Among equals, as in a clustered kernel, they are spread evenly."""
    if count == 0:
        return np.zeros(len(values), bool)
    threshold = _nth_lowest(values, count)
    chosen, equal = values < threshold, np.flatnonzero(values == threshold)
    missing = count - np.count_nonzero(chosen)
    chosen[equal[np.arange(missing) * len(equal) // missing]] = True
    return chosen


def _nth_lowest(sizes: np.ndarray, count: int) -> np.floating:
    if len(sizes) <= _LARGEST_COPY:
        return np.partition(sizes, count - 1)[count - 1]
    # With no copy: floats that are not negative have the order of their bit patterns.
    bits = sizes.view(f"i{sizes.itemsize}")
    found = bisect.bisect_left(
        range(int(bits.max())), count, key=lambda most: int(np.count_nonzero(bits <= most))
    )
    return bits.dtype.type(found).view(sizes.dtype)
