"""Steering weights onto grids, so that together they cost a given number of bits."""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from keras_iobox._methods import entropy

# The smooth stand-in for a weight's bits is log(1 + _SHARPNESS * |w| / step).
_SHARPNESS = 3
_GAIN = 0.2
_MOST_LEVELS = 2**15 - 1
_SAMPLE = 2**17
_CODER_INTERVAL = 16
_MOST_SHRINKS = 30


def short_float(value: float, bits: int = 4) -> float:
    """`value` with `bits` significant bits, so that its multiples are exact in float32."""
    mantissa, exponent = math.frexp(value)
    return math.ldexp(round(mantissa * 2**bits), exponent - bits)


def rms(values: np.ndarray) -> float:
    return math.sqrt(np.mean(np.square(values), dtype=float))


def rounded(values: np.ndarray) -> np.ndarray:
    return np.rint(values.clip(-_MOST_LEVELS, _MOST_LEVELS)).astype(np.int32)


def _histogram(levels: np.ndarray) -> np.ndarray:
    return np.bincount(levels.ravel() - levels.min())


def _sample(values: np.ndarray) -> np.ndarray:
    """The same scattered entries each time."""
    stride = math.ceil(values.size / _SAMPLE)
    while math.gcd(stride, values.size) != 1:
        stride += 1
    return values.ravel()[::stride].copy()


def grid_steps(
    kernels: Sequence[np.ndarray], squares: Sequence[np.ndarray | None], bits: float
) -> list[float]:
    """A step for each kernel, such that plain rounding costs about `bits` in all.

    The loss grows with a step's square times the mean squared gradient, so steps go with one
    over the latter's root. With no `squares`, large kernels of large weights count as robust.
    """
    scales, sizes = np.array([rms(k) for k in kernels]), np.array([k.size for k in kernels])
    overall = math.sqrt(np.average(scales**2, weights=sizes)) or 1.0
    roots = np.array([math.sqrt(s.mean()) if s is not None else 0 for s in squares])
    if all(square is not None for square in squares) and roots.any():
        relative = 1 / np.maximum(roots / np.average(roots, weights=sizes), 1e-3)
    else:
        relative = np.maximum(scales / overall, 0.1) * (sizes / sizes.max()) ** 0.25
    widest, finest = 3 * np.maximum(scales, overall), np.where(scales, scales, overall) / 256
    samples = list(map(_sample, kernels))

    def steps_at(octave: float) -> list[float]:
        return list(map(short_float, np.clip(overall * relative * 2**octave, finest, widest)))

    def cost(octave: float) -> float:
        return sum(
            entropy.order_zero_bits(_histogram(rounded(sample / step))) * size / len(sample)
            for sample, step, size in zip(samples, steps_at(octave), sizes, strict=True)
        )

    fine, coarse = -12.0, 6.0
    for _ in range(10):
        middle = (fine + coarse) / 2
        fine, coarse = (middle, coarse) if cost(middle) > bits else (fine, middle)
    return steps_at(coarse)


class RateControl:
    """The unrounded weights of some kernels, in units of their grids' steps.

    After training has moved `latent`, `follow` takes a proximal step on the sum of
    log(1 + 3 |w| / step), which sends each weight to zero or leaves it well clear of zero. The
    penalty's factor is solved for each time, so that the rounded weights' bits track a target.
    `squares` are the running squared gradients, if the optimizer divides its steps by their root.
    """

    def __init__(self, kernels: list[np.ndarray], steps: Sequence[float]) -> None:
        """`kernels` are taken over, and changed in place."""
        self.steps, self.latent = list(steps), kernels
        for latent, step in zip(kernels, steps, strict=True):
            latent /= step
        self._counts = [_histogram(rounded(latent)) for latent in kernels]
        self._sample_weights = [latent.size / len(_sample(latent)) for latent in kernels]
        self._penalty = self._penalty_of(self._sampled_sizes())
        self._factor, self._calls, self._coder_share = 0.0, 0, 1.0
        self.bits = self._measure()

    def _measure(self, exact: bool = False) -> float:
        """What the rounded weights cost in a file. The adaptive coder is asked now and then."""
        plain = list(map(entropy.order_zero_bits, self._counts))
        small = sum(latent.size for latent in self.latent) <= entropy.ADAPTIVE_WEIGHTS
        if small and (exact or self._calls % _CODER_INTERVAL == 0) and any(plain):
            self._coder_share = sum(map(_coded_bits, self.latent)) / sum(plain)
        return sum(plain) * self._coder_share

    def follow(self, squares: Sequence[np.ndarray | None], target: float) -> None:
        self._shrink(squares, self._penalty * min(target / (self.bits or 1), 2) ** _GAIN)
        self._calls += 1
        self.bits = self._measure()

    def meet(self, squares: Sequence[np.ndarray | None], target: float) -> None:
        """Shrink, with no training, until the bits are at most `target`."""
        for attempt in itertools.count():
            self.bits = self._measure(exact=True)
            if self.bits <= target:
                return
            if attempt >= _MOST_SHRINKS:  # The sample has run out of weights to give up.
                self.latent = [0.9 * latent for latent in self.latent]
            self._factor = 0
            self._shrink(squares, self._penalty * min((target / self.bits) ** 0.7, 0.998))

    def _sampled_sizes(self) -> list[np.ndarray]:
        return [np.abs(_sample(latent)) for latent in self.latent]

    def _penalty_of(self, sizes: Sequence[np.ndarray]) -> float:
        sums = [np.log(1 + _SHARPNESS * size).sum() for size in sizes]
        return float(np.dot(sums, self._sample_weights))

    def _shrink(self, squares: Sequence[np.ndarray | None], wanted: float) -> None:
        sampled = [None if square is None else _sample(square) for square in squares]
        usual, sizes = _mean_root(sampled, self._sample_weights), self._sampled_sizes()

        def pull(size: np.ndarray, square: np.ndarray | None, step: float) -> np.ndarray:
            """How far the optimizer would move each weight under the penalty's gradient."""
            mobility = (
                usual / (np.sqrt(square) + 0.03 * usual) if square is not None and usual else 1
            )
            return mobility / (step**2 + _SHARPNESS * step**2 * size)

        pulls = list(map(pull, sizes, sampled, self.steps))

        def shrunk(factor: float) -> list[np.ndarray]:
            return [np.maximum(s - factor * p, 0) for s, p in zip(sizes, pulls, strict=True)]

        # One Newton step on the sample, from a little under the last factor.
        trial = shrunk(factor := 0.9 * self._factor)
        slopes = [
            np.vdot(p / (1 + _SHARPNESS * s), np.sign(s)) for s, p in zip(trial, pulls, strict=True)
        ]
        slope = _SHARPNESS * float(np.dot(slopes, self._sample_weights))
        self._factor = max(factor + (self._penalty_of(trial) - wanted) / slope, 0) if slope else 0
        self._penalty = self._penalty_of(shrunk(self._factor))
        for latent, square, step in zip(self.latent, squares, self.steps, strict=True):
            size = np.abs(latent)
            size -= self._factor * pull(size, square, step)
            np.copysign(np.maximum(size, 0, out=size), latent, out=latent)
        self._counts = [_histogram(rounded(latent)) for latent in self.latent]


def _coded_bits(latent: np.ndarray) -> float:
    counts = _histogram(levels := rounded(latent))
    plain = entropy.order_zero_bits(counts)
    if not plain or not entropy.can_adapt(levels.size, len(counts)):
        return plain
    return min(plain + 4 * len(counts), entropy.adaptive_bits(levels - levels.min(), counts))


def _mean_root(squares: Sequence[np.ndarray | None], weights: Sequence[float]) -> float:
    """Zero unless every kernel has squared gradients."""
    roots = [np.sqrt(square) for square in squares if square is not None]
    if len(roots) < len(squares):
        return 0.0
    mean = np.dot([r.sum() for r in roots], weights) / np.dot([r.size for r in roots], weights)
    return float(mean) if np.isfinite(mean) else 0.0
