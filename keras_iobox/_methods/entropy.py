"""How many bits an array of small integers needs, and a model that predicts them as it goes."""

import math
from collections.abc import Iterator

import numpy as np

# Probabilities are whole multiples of one over this, so that every machine computes the same.
TOTAL = 2**24
# Adaptive coding is slow, so it is for models of up to this many weights.
ADAPTIVE_WEIGHTS = 2**22
# The numbers below are part of the file format.
# The most symbols times possible values, which bounds the time and memory of one tensor.
_ADAPTIVE_CELLS = 2**26
# Contexts are half an octave of activity apart, and average activity has the exponent 1.
_CONTEXTS, _CONTEXT_OFFSET = 16, 9
# A stride of this many millionths of the size, the golden section, scatters positions most evenly.
_GOLDEN_STRIDE = 618_034
# Chunks grow up to one part in this many, so that the model learns often enough in few steps.
_CHUNKS = 48


def order_zero_bits(counts: np.ndarray) -> float:
    """The sum of -count * log2(count / total)."""
    counts = counts[counts > 0]
    return float(-(counts * np.log2(counts / counts.sum())).sum())


def shares(weights: np.ndarray, total: np.ndarray) -> np.ndarray:
    """Whole numbers in proportion to each row of `weights`, that add up to TOTAL with one each."""
    room = TOTAL - weights.shape[-1]
    whole = np.floor(weights / total * room)
    whole[..., -1] += room - whole.sum(axis=-1)
    return whole


def can_adapt(size: int, count: int) -> bool:
    return size * count <= _ADAPTIVE_CELLS


class AdaptiveModel:
    """Predicts a tensor's symbols, from 0 to below `count`, a scattered chunk at a time.

    A symbol's activity is its distance from `centre`. Its context is the activity seen so far in
    its row, its column and so on along each axis, and each context keeps its own histogram. Rows
    that matter little, and dead units, thus cost almost nothing. `docs/iobox-format.md` fixes
    every operation here: a change needs a new format version.
    """

    def __init__(self, shape: tuple[int, ...], count: int, centre: int) -> None:
        self._shape = tuple(size for size in shape if size > 1) or (1,)
        self._centre = centre
        self._histograms = np.zeros((_CONTEXTS, count))
        # Along a lone axis, no symbol shares its index with another.
        axes = self._shape if len(self._shape) > 1 else ()
        self._seen = [np.zeros(size) for size in axes]
        self._activity = [np.zeros(size) for size in axes]

    def chunks(self, symbols: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """Each chunk's positions in the flat `symbols`, its contexts, and each context's shares.

        The chunk's symbols are read only when the next chunk is asked for.
        """
        size, done = len(symbols), 0
        stride = size * _GOLDEN_STRIDE // 10**6
        while math.gcd(stride, size) != 1:
            stride += 1
        while done < size:
            end = min(size, done + 1 + min(done // 2, size // _CHUNKS))
            positions = np.arange(done, end) * stride % size
            indices = np.unravel_index(positions, self._shape)
            contexts = self._contexts(indices, done)
            yield positions, contexts, self._shares(done)
            self._learn(indices, contexts, symbols[positions])
            done = end

    def _contexts(self, indices: tuple[np.ndarray, ...], done: int) -> np.ndarray:
        ratio = np.ones(len(indices[0]))
        for index, seen, activity in zip(indices, self._seen, self._activity, strict=False):
            expected = seen * (activity.sum() / max(done, 1))
            ratio *= ((activity + 1) / (expected + 1))[index]
        return np.clip(np.frexp(ratio * ratio)[1] + _CONTEXT_OFFSET, 0, _CONTEXTS - 1)

    def _shares(self, done: int) -> np.ndarray:
        """Each context's histogram, smoothed by `trust` symbols' worth of the overall one."""
        count = self._histograms.shape[1]
        overall = (self._histograms.sum(axis=0) + 0.5) / (done + count / 2)
        trust = 4 * count + 16
        totals = self._histograms.sum(axis=1, keepdims=True) + trust
        return shares(self._histograms + trust * overall, totals)

    def _learn(
        self, indices: tuple[np.ndarray, ...], contexts: np.ndarray, symbols: np.ndarray
    ) -> None:
        cells = contexts * self._histograms.shape[1] + symbols
        self._histograms.ravel()[:] += np.bincount(cells, minlength=self._histograms.size)
        distances = np.abs(symbols - self._centre)
        for index, seen, activity in zip(indices, self._seen, self._activity, strict=False):
            seen += np.bincount(index, minlength=len(seen))
            activity += np.bincount(index, distances, len(seen))


def median_symbol(counts: np.ndarray) -> int:
    return int(np.searchsorted(np.cumsum(counts), counts.sum() / 2))


def adaptive_bits(symbols: np.ndarray, counts: np.ndarray) -> float:
    """What `AdaptiveModel` spends on `symbols`, whose histogram is `counts`."""
    flat, model = symbols.ravel(), AdaptiveModel(symbols.shape, len(counts), median_symbol(counts))
    return -sum(
        float(np.log2((table[contexts, flat[positions]] + 1) / TOTAL).sum())
        for positions, contexts, table in model.chunks(flat)
    )
