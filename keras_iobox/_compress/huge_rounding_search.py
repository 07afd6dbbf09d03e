"""The search with no training for a huge model, whose trials take minutes: few, at one width."""

import functools
import math
from collections.abc import Callable

import numpy as np

from keras_iobox._compress.budgets import SizeBudget
from keras_iobox._compress.evaluator import Trial
from keras_iobox._compress.rounded_width import RoundedWidth
from keras_iobox._compress.rounding_search import ERROR_FACTOR, FULL_REACH, RoundingSearch
from keras_iobox._compress.trials import Trials
from keras_iobox._compress.widths import MANY_BITS, Widths
from keras_iobox._pruning.calibration import Calibration

_HUGE_MODEL = 5_000_000
# The search ends at two sizes within this factor, or at a model that passes with this much risk.
_SIZE_STEP, _ENOUGH_RISK = 1.08, 0.75
# Risk grows about as the error does, so one far over the budget skips up to this many steps.
_LONGEST_STRIDE = 3
# For a size, the file should fill this share of it.
_FULL_ENOUGH = 0.985
# In logarithms: the most that the error changes at once, and a slope of size that gains nothing.
_LONGEST_STEP, _FLAT_SLOPE = 7, -0.002
# Errors within this factor give grids that differ by a twentieth of a bit.
_SAME_ERROR = 1.07


def rounding_search(widths: Widths, calibration: Calibration, trials: Trials) -> RoundingSearch:
    """The search that suits the original model's size."""
    is_huge = trials.original.parameters > _HUGE_MODEL
    return (HugeRoundingSearch if is_huge else RoundingSearch)(widths, calibration, trials)


class HugeRoundingSearch(RoundingSearch):
    def _first_width(self) -> int:
        """The full one, unless a size leaves it too few bits.

        Rounding makes unimportant units cheap anyway, and ranking them takes as long as two trials.
        """
        if isinstance(self._budget, SizeBudget):
            return self._widths.filling(self._budget.max_bytes, MANY_BITS)
        return 0

    def _try_other_widths(self, index: int, first: Trial) -> None:
        """None: each would take minutes."""

    def _find_edge(self, width: RoundedWidth, halvings: int) -> None:
        if not isinstance(self._budget, SizeBudget):
            super()._find_edge(width, halvings)
        elif not width.tried:
            self._fill(width, self._budget.max_bytes)

    def _fill(self, width: RoundedWidth, most: float) -> None:
        """Sizes are estimated from the weights' entropy, on a line through the last two files."""
        least, weights = _FULL_ENOUGH * most, self._trials.original.parameters
        bytes_a_bit = self._trials.target.bits_per_entropy_bit / 8
        bits, last_bits, last_size = functools.cache(width.bits), 0.0, 0

        def estimate(error: float) -> float:
            return max(last_size + bytes_a_bit * (bits(error) - last_bits), 1)

        for _ in range(FULL_REACH):
            self.error = _error_for_size(estimate, most, self.error, weights)
            file = self._trials.write(width.model(self.error))
            size, expected = file.costs.bytes, estimate(self.error)
            # If the estimate could get no nearer, nor will the next.
            is_out_of_reach = min(size, expected) > most or (expected < least and size <= most)
            if is_out_of_reach or least <= size <= most:
                break
            if last_size and (size - last_size) * (bits(self.error) - last_bits) > 0:
                bytes_a_bit = (size - last_size) / (bits(self.error) - last_bits)
            last_bits, last_size = bits(self.error), size
        width.stop_rounding()
        width.trial(self.error, file)

    def _stride(self, width: RoundedWidth, error: float) -> int:
        steps = math.log(max(width.tried[error].riskiest.risk, 1), ERROR_FACTOR)
        return round(np.clip(steps, 1, _LONGEST_STRIDE))

    def _are_close(self, width: RoundedWidth, fine: float, coarse: float) -> bool:
        trial = width.tried[fine]  # A retrained model may be small by now, and its trials quick.
        is_near_the_edge = trial.parameters > _HUGE_MODEL and trial.riskiest.risk > _ENOUGH_RISK
        return is_near_the_edge or width.size(fine) <= _SIZE_STEP * width.size(coarse)


def _error_for_size(
    size_at: Callable[[float], float], most: float, error: float, weights: int
) -> float:
    """An error whose file nearly fills `most` bytes, or else the nearest; by the secant method.

    The first step takes four times the error to save a bit a weight, as it does on fine grids.
    """
    aim, size = most * (1 + _FULL_ENOUGH) / 2, size_at(error)
    slope = -min(weights / 8 / math.sqrt(size * aim), 1 / 2) / math.log(ERROR_FACTOR)
    sizes = {error: size}
    for _ in range(FULL_REACH):
        too_fine = max((own for own in sizes if sizes[own] > most), default=0.0)
        fitting = min((own for own in sizes if sizes[own] <= most), default=math.inf)
        # The size jumps where a large grid changes, and may skip the aim.
        if _FULL_ENOUGH * most <= size <= most or fitting < _SAME_ERROR * too_fine:
            break
        step = np.clip(math.log(aim / size) / slope, -_LONGEST_STEP, _LONGEST_STEP)
        if not too_fine < error * math.exp(step) < fitting:
            step = math.log(math.sqrt(too_fine * fitting) / error)
        error, before = error * math.exp(step), size
        size = sizes[error] = size_at(error)
        if (found := math.log(size / before) / step) < _FLAT_SLOPE:
            slope = found
        elif abs(step) == _LONGEST_STEP:  # The grids are as fine or as coarse as they get.
            break
        else:
            slope /= 2
    return min(sizes, key=lambda own: (max(sizes[own], most), -sizes[own]))
