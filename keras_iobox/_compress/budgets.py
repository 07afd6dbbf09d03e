"""The two kinds of budget. One limits the file's size and latency, the other what metrics lose."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from keras_iobox._compress.evaluator import Assessment, Trial
from keras_iobox._compress.widths import MANY_BITS, NARROWER, WIDER, Widths

# Files that differ by less than this factor are of one size, and the most faithful is kept.
_ONE_SIZE = 1.02
# With no training to follow, narrowing may use a part of the default budget for distance, 0.1.
_NARROWING_DISTANCE = 0.06
# Metrics are float32, so a drop of exactly the budget may come out above it, by this share of
# the metric.
_FLOAT32_SLACK = 2e-7


def is_no_larger(size: float, other: float) -> bool:
    """Whether a file of `size` bytes is smaller than one of `other`, or larger by a trifle."""
    return size <= _ONE_SIZE * other


class Rank(NamedTuple):
    """Lower is better, field by field."""

    outside_budget: bool
    objective: float
    tie_break: float


class QualityBudget:
    """The smallest file that keeps each metric within its guard."""

    # The change of width that brings a model nearer to meeting the budget.
    easier_width = WIDER

    def fits(self, size: int) -> bool:
        return True

    def is_met(self, size: int, speedup: float, assessment: Assessment, margin: float) -> bool:
        """Each expected drop must pass by `margin` standard errors."""
        monitored = assessment.monitored
        slack = _FLOAT32_SLACK * abs(monitored.guard.baseline)
        passes_validation = monitored.validation_drop <= monitored.guard.allowed + slack
        return passes_validation and assessment.risk(margin) <= 1

    def rank(self, trial: Trial) -> Rank:
        if trial.within_budget:
            return Rank(False, trial.bytes, trial.worst.spent)
        return Rank(True, trial.riskiest.risk, trial.bytes)

    def is_near_tie(self, first: Trial, other: Trial) -> bool:
        """Whether `other` ranks so little behind `first` that faithfulness should decide."""
        return other.within_budget and is_no_larger(other.bytes, first.bytes)

    def first_width(self, widths: Widths) -> int:
        """The index at which rounding starts."""
        return widths.narrowest_within(_NARROWING_DISTANCE)

    def why_not_met(self, trial: Trial) -> str:
        return f"outside the budget for {trial.riskiest.guard.metric}"


@dataclass(frozen=True)
class SizeBudget:
    """The best model in at most `max_bytes`, which may be infinite, and at least `min_speedup`.

    Its methods mean what `QualityBudget`'s do.
    """

    max_bytes: float
    min_speedup: float | None = None
    easier_width = NARROWER

    def fits(self, size: int) -> bool:
        return size <= self.max_bytes

    def is_met(self, size: int, speedup: float, assessment: Assessment, margin: float) -> bool:
        is_fast = self.min_speedup is None or speedup >= self.min_speedup
        return self.fits(size) and is_fast and assessment.risk(margin) < math.inf

    def rank(self, trial: Trial) -> Rank:
        if trial.within_budget:
            return Rank(False, trial.worst.spent, trial.bytes)
        return Rank(True, self._excess(trial), trial.worst.spent)

    def is_near_tie(self, first: Trial, other: Trial) -> bool:
        both_outside = not first.within_budget and not other.within_budget
        return both_outside and is_no_larger(self._excess(other), self._excess(first))

    def _excess(self, trial: Trial) -> float:
        """The factor by which the trial misses the limit that it misses most."""
        too_slow = self.min_speedup / trial.speedup if self.min_speedup else 0
        return max(trial.bytes / self.max_bytes, too_slow)

    def __str__(self) -> str:
        limits = [f"max_bytes={self.max_bytes:,}"] if self.max_bytes < math.inf else []
        if self.min_speedup:
            limits.append(f"min_speedup={self.min_speedup:g}")
        return " and ".join(limits)

    def first_width(self, widths: Widths) -> int:
        return widths.for_size(self.max_bytes, MANY_BITS)

    def why_not_met(self, trial: Trial) -> str:
        return "outside the budget"


type Budget = QualityBudget | SizeBudget
