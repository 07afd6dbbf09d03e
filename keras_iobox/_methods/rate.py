"""Steering weights onto grids, so that together they cost a given number of bits.

A weight z, in units of its grid's step, has the penalty log(1 + 3 |z|), a smooth stand-in for
its bits. A proximal step on it sends each weight to zero or leaves it well clear of zero:

    |z| <- max(|z| - multiplier * shrinkage, 0)
    shrinkage = preconditioner / (step^2 * (1 + 3 |z|))

The preconditioner is the optimizer's own. The Lagrange multiplier is solved for at each update,
on a sample of the weights, so that the bits track a target.
"""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from keras import ops

from keras_iobox._methods import coded_size
from keras_iobox._methods.device import (
    Tensor,
    compiled,
    scattered,
    stride_for,
    sum_by_index,
    widened,
)
from keras_iobox._methods.entropy import ADAPTIVE_WEIGHTS, order_zero_bits
from keras_iobox._methods.grids import LARGEST_LEVEL, levels_of

# How sharply the penalty bends at zero.
_SHARPNESS = 3
# Bounds the preconditioner of a weight that gets no gradient, at about 30 times the usual.
_DAMPING = 0.03
# An update asks for the penalty times (target / bits) to this power, which damps the loop, and
# for no more than twice the bits. With no training between them, updates can be bolder.
_TRACKING_GAIN, _MOST_GROWTH = 0.2, 2
_MEETING_GAIN, _LEAST_PROGRESS = 0.7, 0.998
# After this many updates the sample has no weights left to give up, and all are scaled down.
_MOST_MEETING_UPDATES, _LAST_RESORT = 30, 0.9
# Newton's step starts a little under the last multiplier, where the penalty is convex.
_WARM_START = 0.9
# The sample's size in all, and its least size in a kernel.
_SAMPLE, _LEAST_SAMPLE = 2**18, 2**12
# The finest grids have levels out to about this far from zero.
_HISTOGRAM_REACH = 2047
# What the adaptive coder saves changes slowly, so it is estimated once in this many updates.
_SAVINGS_INTERVAL = 16

SecondMoments = Sequence[Tensor] | None


class RateControl:
    """The unrounded weights of some kernels, and the penalty that holds their bits to a target.

    `second_moments` are the running squared gradients of each kernel, if the optimizer divides
    its steps by their root.

    Attributes:
        latent: Each kernel's unrounded weights, in units of its step.
        bits: What they cost in a file once rounded: exact at first and after `meet`.
    """

    def __init__(
        self, kernels: Iterable[Tensor], steps: Sequence[float], second_moments: SecondMoments
    ) -> None:
        self.steps = list(steps)
        self._steps = [np.array(step, np.float32) for step in steps]
        self.latent = list(map(_in_steps, kernels, self._steps, strict=True))
        sizes = [math.prod(latent.shape) for latent in self.latent]
        self._may_adapt = sum(sizes) <= ADAPTIVE_WEIGHTS
        self._strides = tuple(
            stride_for(size, max(_SAMPLE * size / sum(sizes), _LEAST_SAMPLE)) for size in sizes
        )
        self._multiplier, self._updates = 0.0, 0
        self.bits, self._correction = 0.0, 1.0
        self._shrink(second_moments, wanted=math.inf)  # This only measures the penalty.
        self._measure_exactly()

    def weights(self) -> Iterator[Tensor]:
        """Each kernel's unrounded weights."""
        return map(_times, self.latent, self._steps, strict=True)

    def absorb(self, kernels: Iterable[Tensor], were_rounded: bool) -> bool:
        """Take in the weights that training reached. False if some are not finite."""
        are_finite = []
        for index, weights in enumerate(kernels):
            arguments = self.latent[index], weights, self._steps[index], np.array(were_rounded)
            self.latent[index], is_finite = _absorbed(*arguments)
            are_finite.append(is_finite)
        return all(map(bool, are_finite))

    def track(self, second_moments: SecondMoments, target: float) -> None:
        """One proximal step, which takes the bits some of the way to `target`."""
        ratio = min(target / (self.bits or 1), _MOST_GROWTH)
        self._shrink(second_moments, self._penalty * ratio**_TRACKING_GAIN)
        self._updates += 1
        if self._updates % _SAVINGS_INTERVAL == 0:
            self._estimate_savings()
        self.bits = self._correction * self._estimate()

    def meet(self, second_moments: SecondMoments, target: float) -> None:
        """Shrink, with no training, until the bits are at most `target`."""
        for attempt in itertools.count():
            self._measure_exactly()
            if self.bits <= target:
                return
            if attempt >= _MOST_MEETING_UPDATES:
                self.latent = [_LAST_RESORT * latent for latent in self.latent]
            self._multiplier = 0.0
            share = min((target / self.bits) ** _MEETING_GAIN, _LEAST_PROGRESS)
            self._shrink(second_moments, self._penalty * share)

    def _shrink(self, second_moments: SecondMoments, wanted: float) -> None:
        """The proximal step after which the penalty is about `wanted`."""
        moments = second_moments or [None] * len(self.latent)
        start = np.array([_WARM_START * self._multiplier, wanted], np.float32)
        kernels = tuple(zip(self.latent, moments, self._steps, strict=True))
        multiplier, mean_root, penalty, histograms = _solve(kernels, start, strides=self._strides)
        del kernels  # Or the old latent weights would stay in memory beside the new.
        for index, (moment, step) in enumerate(zip(moments, self._steps, strict=True)):
            self.latent[index] = _shrunk(self.latent[index], moment, step, mean_root, multiplier)
        self._multiplier, self._penalty = float(multiplier), float(penalty)
        self._plain_bits = list(map(order_zero_bits, ops.convert_to_numpy(histograms)))

    def _estimate_savings(self) -> None:
        self._adaptive_shares = [1.0] * len(self.latent)
        for index, latent in enumerate(self.latent if self._may_adapt else ()):
            sums = [ops.convert_to_numpy(part) for part in coded_size.activities(latent)]
            self._adaptive_shares[index] = coded_size.adaptive_share(sums)

    def _estimate(self) -> float:
        return float(np.dot(self._plain_bits, self._adaptive_shares))

    def _measure_exactly(self) -> None:
        """Run the file's coder on the host, and correct the estimates that follow by it."""
        levels = (levels_of(ops.convert_to_numpy(latent)) for latent in self.latent)
        self.bits = sum(coded_size.exact_bits(own, self._may_adapt) for own in levels)
        self._estimate_savings()
        self._correction = self.bits / self._estimate() if self._estimate() else 1.0


def nearest_levels(latent: Tensor) -> Tensor:
    levels = ops.round(ops.clip(latent, -LARGEST_LEVEL, LARGEST_LEVEL))
    return ops.where(levels == 0, 0, levels)  # Never -0.0, which a file stores apart from 0.0.


@compiled
def _in_steps(weights: Tensor, step: Tensor) -> Tensor:
    return ops.cast(weights, "float32") / step


@compiled
def _times(latent: Tensor, step: Tensor) -> Tensor:
    return latent * step


@compiled
def _absorbed(
    latent: Tensor, weights: Tensor, step: Tensor, were_rounded: Tensor
) -> tuple[Tensor, Tensor]:
    """If training started from the rounded weights, the latent ones move by as much as those."""
    trained = ops.cast(weights, "float32") / step
    trained = ops.where(were_rounded, latent + (trained - nearest_levels(latent)), trained)
    return ops.where(ops.isfinite(trained), trained, latent), ops.isfinite(
        ops.sum(widened(weights))
    )


def _sample(latent: Tensor, second_moment: Tensor | None, step: Tensor, stride: int) -> Tensor:
    """(4, S) Each sampled weight, its second moment, its step, and how many it stands for."""
    sample = scattered(latent, stride)
    ones = ops.ones_like(sample)
    moment = 0 * ones if second_moment is None else scattered(second_moment, stride)
    count = math.prod(latent.shape) / sample.shape[0]
    return ops.stack([sample, ops.cast(moment, "float32"), step * ones, count * ones])


@compiled
def _solve(
    kernels: tuple[tuple[Tensor, Tensor | None, Tensor], ...],
    start: Tensor,
    *,
    strides: tuple[int, ...],
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """One Newton step for the multiplier, from `start` = (a first guess, the wanted penalty).

    `kernels` has the latent weights, second moments and step of each. Gives the multiplier, the
    mean root of the second moments, and what the proximal step will leave: the penalty, and a
    histogram of levels for each kernel, (kernels, levels).
    """
    samples = [_sample(*kernel, stride) for kernel, stride in zip(kernels, strides, strict=True)]
    latent, moments, steps, counts = ops.unstack(ops.concatenate(samples, axis=1))
    guess, wanted = start[0], start[1]
    mean_root = ops.sum(counts * ops.sqrt(moments)) / ops.sum(counts)
    shrinkage = _shrinkage(latent, moments, steps, mean_root)

    def penalty(shrunk: Tensor) -> Tensor:
        return ops.sum(counts * ops.log(1 + _SHARPNESS * ops.abs(shrunk)))

    sizes = ops.abs(_soft_threshold(latent, guess * shrinkage))
    slope = _SHARPNESS * ops.sum(counts * ops.sign(sizes) * shrinkage / (1 + _SHARPNESS * sizes))
    multiplier = ops.where(slope > 0, ops.maximum(guess + (penalty(sizes) - wanted) / slope, 0), 0)
    shrunk = _soft_threshold(latent, multiplier * shrinkage)

    width = 2 * _HISTOGRAM_REACH + 1
    centres = [
        ops.full((sample.shape[1],), index * width + _HISTOGRAM_REACH, "int32")
        for index, sample in enumerate(samples)
    ]
    levels = ops.round(ops.clip(shrunk, -_HISTOGRAM_REACH, _HISTOGRAM_REACH))
    cells = ops.concatenate(centres) + ops.cast(levels, "int32")
    histograms = ops.reshape(sum_by_index(counts, cells, len(samples) * width), (-1, width))
    return multiplier, mean_root, penalty(shrunk), histograms


@compiled
def _shrunk(
    latent: Tensor, moments: Tensor | None, step: Tensor, mean_root: Tensor, multiplier: Tensor
) -> Tensor:
    return _soft_threshold(latent, multiplier * _shrinkage(latent, moments, step, mean_root))


def _shrinkage(latent: Tensor, moments: Tensor | None, step: Tensor, mean_root: Tensor) -> Tensor:
    """How far the optimizer would move each weight under the penalty's gradient."""
    gradient = 1 / (step * step * (1 + _SHARPNESS * ops.abs(latent)))
    if moments is None:
        return gradient
    preconditioner = mean_root / (ops.sqrt(ops.cast(moments, "float32")) + _DAMPING * mean_root)
    return gradient * ops.where(ops.isfinite(preconditioner), preconditioner, 1)


def _soft_threshold(values: Tensor, amounts: Tensor) -> Tensor:
    return values - ops.clip(values, -amounts, amounts)
