"""Steering weights onto grids, so that together they cost a given number of bits."""

import math
from collections.abc import Sequence

import numpy as np

from keras_iobox._methods import entropy

# The smooth stand-in for a weight's bits is log(1 + _SHARPNESS * |w| / step).
_SHARPNESS = 3
_GAIN = 0.2
_MOST_LEVELS = 2**15 - 1
_SAMPLE = 2**15
_CODER_INTERVAL = 16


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
    rng = np.random.default_rng(0)
    samples = [rng.choice(k.ravel(), min(k.size, _SAMPLE), replace=False) for k in kernels]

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

    `follow` adds what training did, then takes a proximal step on the sum of
    log(1 + 3 |w| / step), which sends each weight to zero or leaves it well clear of zero. The
    penalty's factor is solved for each time, so that the rounded weights' bits track a target.
    """

    def __init__(self, kernels: Sequence[np.ndarray], steps: Sequence[float]) -> None:
        self.steps = list(steps)
        self.latent = [kernel / step for kernel, step in zip(kernels, steps, strict=True)]
        self.levels = list(map(rounded, self.latent))
        self._penalty = _penalty([np.abs(latent) for latent in self.latent])
        self._factor, self._calls, self._coder_share = 0.0, 0, 1.0

    def bits(self, exact: bool = False) -> float:
        """What the levels cost in a file. The adaptive coder is only asked now and then."""
        counts = [_histogram(levels) for levels in self.levels]
        plain = [entropy.order_zero_bits(own) for own in counts]
        small = sum(levels.size for levels in self.levels) <= entropy.ADAPTIVE_WEIGHTS
        if small and (exact or self._calls % _CODER_INTERVAL == 0) and any(plain):
            coded = [
                min(bits + 4 * len(own), entropy.adaptive_bits(levels - levels.min(), own))
                if bits and entropy.can_adapt(levels.size, len(own))
                else bits
                for levels, own, bits in zip(self.levels, counts, plain, strict=True)
            ]
            self._coder_share = sum(coded) / sum(plain)
        return sum(plain) * self._coder_share

    def follow(
        self, changes: Sequence[np.ndarray], squares: Sequence[np.ndarray | None], target: float
    ) -> None:
        """`squares` are the running squared gradients, if the optimizer divides by their root."""
        for latent, change, step in zip(self.latent, changes, self.steps, strict=True):
            latent += change / step
        shortfall = min(target / (self.bits() or 1), 2)
        self._calls += 1
        self._shrink(squares, self._penalty * shortfall**_GAIN)

    def meet(self, squares: Sequence[np.ndarray | None], target: float) -> None:
        """Shrink, with no training, until the bits are at most `target`."""
        while (bits := self.bits(exact=True)) > target:
            self._factor = 0
            self._shrink(squares, self._penalty * min((target / bits) ** 0.7, 0.998))

    def _shrink(self, squares: Sequence[np.ndarray | None], wanted: float) -> None:
        sizes = [np.abs(latent) for latent in self.latent]
        pulls = [
            mobility / (step**2 * (1 + _SHARPNESS * size))
            for mobility, step, size in zip(_mobilities(squares), self.steps, sizes, strict=True)
        ]

        def shrunk(factor: float) -> list[np.ndarray]:
            pairs = zip(sizes, pulls, strict=True)
            return [np.maximum(size - factor * pull, 0) for size, pull in pairs]

        # One Newton step, from a little under the last factor.
        trial = shrunk(factor := 0.9 * self._factor)
        slope = _SHARPNESS * sum(
            float(np.vdot(pull / (1 + _SHARPNESS * size), np.sign(size)))
            for size, pull in zip(trial, pulls, strict=True)
        )
        self._factor = max(factor + (_penalty(trial) - wanted) / slope, 0) if slope else 0
        sizes = shrunk(self._factor)
        self._penalty = _penalty(sizes)
        for latent, size in zip(self.latent, sizes, strict=True):
            np.copysign(size, latent, out=latent)
        self.levels = list(map(rounded, self.latent))


def _penalty(sizes: Sequence[np.ndarray]) -> float:
    return sum(float(np.log(1 + _SHARPNESS * size).sum()) for size in sizes)


def _mobilities(squares: Sequence[np.ndarray | None]) -> Sequence[np.ndarray | float]:
    """How far the optimizer would move each weight for a given gradient, up to a common factor."""
    roots = [np.sqrt(square) for square in squares if square is not None]
    mean = sum(float(root.sum()) for root in roots) / max(sum(root.size for root in roots), 1)
    if len(roots) < len(squares) or not 0 < mean < math.inf:
        return [1.0] * len(squares)
    return [mean / (root + 0.03 * mean) for root in roots]
