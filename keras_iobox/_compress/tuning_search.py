"""Which widths, sizes and learning rates to fine-tune at. Each run is costly, so they are few."""

import functools
import math
from typing import NamedTuple

from keras_iobox._compress.budgets import Rank, SizeBudget
from keras_iobox._compress.evaluator import Trial
from keras_iobox._compress.fine_tuning import FineTuner
from keras_iobox._compress.widths import FEW_BITS, MANY_BITS, Widths

# Factors on the learning rate: two to start with, and the next one out on either side.
_LOWEST_SCALE, _LOW_SCALE, _HIGH_SCALE, _HIGHEST_SCALE = 0.5, 1, 2, 4
# A width is too wide if all but its kernels take more than this share of the file.
_MOST_BESIDE_KERNELS = 0.8

# The most sizes to train at. One that gives no model does not count, so more may be attempted.
_MOST_SIZES, _MOST_ATTEMPTS = 5, 10
# Fine-tuning usually beats rounding by more than this factor, so the first size is a safe one.
_FIRST_GAIN = 2.5
# The search ends once a size that fails is this share of one that passes: runs vary by as much.
_CLOSE_SIZES = 0.93
# Risks are noisy, so the next size lies in this middle part of the interval that is left.
_NEAREST_SHARE, _FARTHEST_SHARE = 0.3, 0.7


def search_learning_rates(tuner: FineTuner, widths: Widths, budget: SizeBudget) -> None:
    """At the budget's size: three learning rates, and then the best on a narrower model."""
    size = budget.max_bytes

    def width_for(bits_per_weight: float) -> int:
        """Narrower than usual, if that is needed to leave room for the kernels."""
        last = len(widths) - 1
        for index in range(widths.for_size(size, bits_per_weight), last):
            if tuner.size_beside_kernels(index) <= _MOST_BESIDE_KERNELS * size:
                return index
        return last

    wide, narrow = width_for(FEW_BITS), width_for(MANY_BITS)

    @functools.cache
    def rank_at(scale: float) -> Rank:
        trial = tuner.tune(wide, size, scale)
        return Rank(True, math.inf, math.inf) if trial is None else budget.rank(trial)

    if rank_at(_LOW_SCALE) > rank_at(_HIGH_SCALE):
        best_scale: float = min(_HIGH_SCALE, _HIGHEST_SCALE, key=rank_at)
    else:
        best_scale = min(_LOW_SCALE, _LOWEST_SCALE, key=rank_at)
    if narrow != wide:
        tuner.tune(narrow, size, best_scale)


class _Probe(NamedTuple):
    """A size that was tried, and its risk, which is 1 at the edge of the budget."""

    size: float
    risk: float


def search_sizes(tuner: FineTuner, widths: Widths, to_beat: Trial) -> None:
    """Halve the size until it is too small, then close in. The first size picks the rate."""
    enough = _Probe(to_beat.bytes, to_beat.riskiest.risk)
    too_small: _Probe | None = None
    size = to_beat.bytes / _FIRST_GAIN
    scales = [_LOW_SCALE, _HIGH_SCALE]
    sizes_trained = 0
    for _ in range(_MOST_ATTEMPTS):
        index = widths.for_size(size, math.sqrt(FEW_BITS * MANY_BITS))
        runs = {scale: tuner.tune(index, size, scale) for scale in scales}
        trials = {scale: trial for scale, trial in runs.items() if trial is not None}
        risks = {scale: trial.riskiest.risk for scale, trial in trials.items()}
        if trials:
            scales = [min(risks, key=risks.__getitem__)]
            sizes_trained += 1

        risk = min(risks.values(), default=math.inf)
        passing_sizes = [trial.bytes for trial in trials.values() if trial.within_budget]
        if passing_sizes:
            enough = _Probe(min(size, *passing_sizes), risk)
        else:
            too_small = _Probe(size, risk)

        is_close = too_small is not None and too_small.size > _CLOSE_SIZES * enough.size
        if is_close or sizes_trained == _MOST_SIZES:
            return
        size = enough.size / 2 if too_small is None else _size_between(too_small, enough)


def _size_between(too_small: _Probe, enough: _Probe) -> float:
    """Where risk, taken as linear in log(size), is 1. Halfway, if the two do not straddle 1."""
    share = 0.5
    if enough.risk < 1 < too_small.risk < math.inf:
        share = (too_small.risk - 1) / (too_small.risk - enough.risk)
        share = min(max(share, _NEAREST_SHARE), _FARTHEST_SHARE)
    return too_small.size * (enough.size / too_small.size) ** share
