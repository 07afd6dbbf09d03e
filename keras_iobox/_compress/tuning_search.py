"""Which widths and sizes to fine-tune at. Each run is costly, so they are few."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from keras_iobox._compress.budgets import SizeBudget
from keras_iobox._compress.evaluator import Trial
from keras_iobox._compress.fine_tuning import FineTuner, Settings
from keras_iobox._compress.widths import FEW_BITS, MANY_BITS, Widths

# The widths that `search_widths` tries.
MOST_WIDTHS = 2
# A width is too wide if all but its kernels take more than this share of the file.
_MOST_BESIDE_KERNELS = 0.8
# A longer run is worth its time once a metric has lost this share of its default budget.
_WORTH_MORE_TIME = 0.25
# It has time to thin out a wider model than the one that won, of down to this many bits a weight.
_LONGER_RUNS_BITS = 0.4

# The most sizes to train at. One that gives no model does not count, so more may be attempted.
MOST_SIZES, _MOST_ATTEMPTS = 5, 10
# Fine-tuning usually beats rounding by more than this factor, so the first size is a safe one.
_FIRST_GAIN = 2.5
# The search ends once a size that fails is this share of one that passes: runs vary by as much.
_CLOSE_SIZES = 0.93
# Risks are noisy, so the next size lies in this middle part of the interval that is left.
_NEAREST_SHARE, _FARTHEST_SHARE = 0.3, 0.7


def search_widths(tuner: FineTuner, widths: Widths, budget: SizeBudget, rounded: Trial) -> None:
    """At the budget's size: a wide model picks the settings, then a narrower one has a try.

    `rounded` is the best model that had no training.
    """
    size = budget.max_bytes

    def width_for(bits_per_weight: float) -> int:
        """Narrower than usual, if that is needed to leave room for the kernels."""
        last = len(widths) - 1
        for index in range(widths.for_size(size, bits_per_weight), last):
            if tuner.size_beside_kernels(index) <= _MOST_BESIDE_KERNELS * size:
                return index
        return last

    wide, narrow = width_for(FEW_BITS), width_for(MANY_BITS)
    settings, best = _best_settings(tuner, wide, size, budget.rank)
    index = width_for(_LONGER_RUNS_BITS)
    may_help = narrow != wide and not (tuner.has_many_steps and best)
    other = tuner.tune(narrow, size, settings) if may_help else None
    if other is not None and (best is None or budget.rank(other) < budget.rank(best)):
        index, best = wide, other
    has_lost = best is not None and best.worst.spent > _WORTH_MORE_TIME
    # A short run can match an original that was not fully trained, and still be far from its best.
    is_tight = best is not None and tuner.has_many_steps and rounded.worst.spent > 1
    if (has_lost or is_tight) and (longer := tuner.longer(index, settings)):
        tuner.tune(index, size, longer)


def _best_settings(
    tuner: FineTuner, index: int, size: float, rank: Callable[[Trial], Any]
) -> tuple[Settings, Trial | None]:
    """The usual run, and then each promising change, which stays if it gives a lower `rank`."""
    settings = tuner.first_settings()
    best = tuner.tune(index, size, settings)
    for change in tuner.promising_changes():
        changed = settings._replace(**change)
        trial = tuner.tune(index, size, changed)
        if trial is not None and (best is None or rank(trial) < rank(best)):
            settings, best = changed, trial
    return settings, best


class _Probe(NamedTuple):
    """A size that was tried, and its risk, which is 1 at the edge of the budget."""

    size: float
    risk: float


def search_sizes(tuner: FineTuner, widths: Widths, to_beat: Trial) -> None:
    """Halve the size until it is too small, then close in. The first size picks the settings."""
    enough = _Probe(to_beat.bytes, to_beat.riskiest.risk)
    too_small: _Probe | None = None
    size = to_beat.bytes / _FIRST_GAIN
    settings, sizes_trained = Settings(), 0
    for _ in range(_MOST_ATTEMPTS):
        index = widths.for_size(size, math.sqrt(FEW_BITS * MANY_BITS))
        if sizes_trained:
            trial = tuner.tune(index, size, settings)
        else:
            settings, trial = _best_settings(tuner, index, size, _failure_and_risk)
        sizes_trained += trial is not None

        if trial is not None and trial.within_budget:
            enough = _Probe(min(size, trial.bytes), trial.riskiest.risk)
        else:
            too_small = _Probe(size, trial.riskiest.risk if trial else math.inf)

        is_close = too_small is not None and too_small.size > _CLOSE_SIZES * enough.size
        if is_close or sizes_trained == MOST_SIZES:
            return
        size = enough.size / 2 if too_small is None else _size_between(too_small, enough)


def _failure_and_risk(trial: Trial) -> tuple[bool, float]:
    return not trial.within_budget, trial.riskiest.risk


def _size_between(too_small: _Probe, enough: _Probe) -> float:
    """Where risk, taken as linear in log(size), is 1. Halfway, if the two do not straddle 1."""
    share = 0.5
    if enough.risk < 1 < too_small.risk < math.inf:
        share = (too_small.risk - 1) / (too_small.risk - enough.risk)
        share = min(max(share, _NEAREST_SHARE), _FARTHEST_SHARE)
    return too_small.size * (enough.size / too_small.size) ** share
