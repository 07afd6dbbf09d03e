"""The search with no training: over widths, and at each width over how coarsely to round."""

import functools
import math
from collections import defaultdict
from collections.abc import Callable

import keras
import numpy as np

from keras_iobox._compress.budgets import SizeBudget, is_no_larger
from keras_iobox._compress.evaluator import Trial
from keras_iobox._compress.rounder import Rounder, vectors
from keras_iobox._compress.trials import ROUNDED, Trials
from keras_iobox._compress.variables import usable_kernels
from keras_iobox._compress.widths import NARROWER, WIDER, Widths
from keras_iobox._methods.bisection import find_flip
from keras_iobox._pruning.calibration import Calibration

# The square of the default budget for distance.
_FIRST_ERROR = 0.01
# Four times the error doubles each grid's step, which saves about a bit a weight.
_ERROR_FACTOR = 4
# The most steps of that factor to take. Ten bits either way span all useful grids. But where
# narrowing may have used up the budget, finer grids soon stop helping.
_FULL_REACH, _SHORT_REACH = 10, 4
# Bisections of the last such step. Five leave a thirtieth of a bit a weight.
_ROUGH_HALVINGS, _THOROUGH_HALVINGS = 1, 5
# A huge model's trials take minutes, so it gets one width. For a budget of quality that is within
# this distance, which leaves most of the budget to rounding.
_HUGE_MODEL, _HUGE_MODELS_DISTANCE = 5_000_000, 0.03
# For a size, the best width leaves about this many bits a weight, and the file should fill this
# share of it.
ROUNDED_BITS, _FULL_ENOUGH = 2, 0.97
# Its search ends at two sizes within this factor, or at a model that passes with this much risk.
_HUGE_MODELS_SIZE_STEP, _HUGE_MODELS_RISK = 1.08, 0.75
# Risk grows about as the error does, so one far over the budget skips up to this many steps.
_LONGEST_STRIDE = 3
# In logarithms: the most that the error changes at once, and a slope of size that gains nothing.
_LONGEST_STEP, _FLAT_SLOPE = 7, -0.002
# A model of up to this many parameters has noisy sizes and cheap trials. So it is searched in both
# directions, and has the patience to go on past a width that gains nothing.
_SMALL_MODEL, _SMALL_MODEL_PATIENCE = 100_000, 1
# Dozens of nearly equal models are tried, and the smallest that passes has usually been lucky.
# So each must pass by this many standard errors.
_MARGIN_FOR_LUCK = 0.5


class RoundingSearch:
    """An *error* is the squared distance by which rounding is meant to move the outputs.

    Over the number of weights, it is the Lagrange multiplier at which `Rounder` trades error for
    bits. A larger error gives coarser grids and a smaller file.

    Attributes:
        error: The last one that was found at the edge of the budget. The next width starts there.
    """

    def __init__(self, widths: Widths, calibration: Calibration, trials: Trials) -> None:
        self._widths, self._calibration, self._trials = widths, calibration, trials
        self._budget = trials.budget
        # By width index and error. A size that is far from the budget's is not worth scoring.
        self._sizes: dict[int, dict[float, int]] = defaultdict(dict)
        self._tried: dict[int, dict[float, Trial]] = defaultdict(dict)
        self._is_brief = trials.original.parameters > _HUGE_MODEL
        self.error = _FIRST_ERROR

    def roughly(self) -> None:
        self._at_one_width(_ROUGH_HALVINGS)

    def at_full_width(self) -> None:
        self._best_at(0, _THOROUGH_HALVINGS)

    def _at_one_width(self, halvings: int) -> None:
        """And then at the full width too, if narrowing may have broken the budget."""
        if not self._is_brief:
            index = self._budget.first_width(self._widths)
        elif isinstance(self._budget, SizeBudget):
            index = self._widths.filling(self._budget.max_bytes, ROUNDED_BITS)
        else:
            index = self._widths.safely_within(_HUGE_MODELS_DISTANCE)
        best = self._best_at(index, halvings)
        if not best.within_budget and self._spends_budget(index):
            self._best_at(0, halvings)

    def thoroughly(self) -> None:
        """One width, then wider ones and narrower ones for as long as that gains."""
        if self._is_brief:
            self._at_one_width(_THOROUGH_HALVINGS)
            return
        index = self._budget.first_width(self._widths)
        first = self._best_at(index, _THOROUGH_HALVINGS)
        is_small = self._trials.original.parameters <= _SMALL_MODEL
        patience = _SMALL_MODEL_PATIENCE if is_small else 0
        wider_gained = self._walk(index, first, WIDER, patience) is not first
        if is_small or not wider_gained:
            self._walk(index, first, NARROWER, patience)

    def _walk(self, index: int, best: Trial, direction: int, patience: int) -> Trial:
        """The best trial from `index` on. It gives up once over `patience` widths gain nothing."""
        leads_to_budget = direction == self._budget.easier_width
        misses = 0
        while 0 <= index + direction < len(self._widths):
            index += direction
            trial = self._best_at(index, _THOROUGH_HALVINGS)
            is_better = self._budget.rank(trial) < self._budget.rank(best)
            is_on_the_way = leads_to_budget and not best.within_budget
            if is_better or is_on_the_way:
                best, misses = trial, 0
                continue
            misses += 1
            if misses > patience or not trial.within_budget:
                break
        return best

    def _best_at(self, index: int, halvings: int) -> Trial:
        """Find the error that just meets the budget at one width, and give its best trial."""
        tried, sizes = self._tried[index], self._sizes[index]

        @functools.cache  # Only if some error has not been tried yet.
        def prepared() -> tuple[keras.Model, Rounder]:
            model = self._widths.build(index)
            return model, Rounder(model, usable_kernels(model), vectors(model), self._calibration)

        @functools.lru_cache(1)  # The model holds the last rounding.
        def rounded(error: float) -> keras.Model:
            model, rounder = prepared()
            rounder.round(error / rounder.count)
            return model

        def trial_at(error: float) -> Trial:
            if error not in tried:
                tried[error] = self._trials.add(ROUNDED, rounded(error), _MARGIN_FOR_LUCK)
                sizes[error] = tried[error].bytes
            return tried[error]

        def size_at(error: float) -> int:
            if error not in sizes:
                sizes[error] = self._trials.size(rounded(error))
            return sizes[error]

        if self._is_brief and isinstance(self._budget, SizeBudget):
            if tried:
                return next(iter(tried.values()))
            count = self._trials.original.parameters
            self.error = _error_for_size(size_at, self._budget.max_bytes, self.error, count)
            rounded(self.error)
            prepared.cache_clear()  # It holds two models' worth of memory.
            return trial_at(self.error)

        def is_too_fine(error: float) -> bool:
            if isinstance(self._budget, SizeBudget):
                return not self._budget.fits(size_at(error))
            return trial_at(error).within_budget

        def stride(error: float) -> int:
            risk = tried[error].riskiest.risk if self._is_brief else 0
            return round(np.clip(math.log(max(risk, 1), _ERROR_FACTOR), 1, _LONGEST_STRIDE))

        def are_close(fine: float, coarse: float) -> bool:
            if not self._is_brief:
                return is_no_larger(sizes[fine], sizes[coarse])
            is_near_the_edge = tried[fine].riskiest.risk > _HUGE_MODELS_RISK
            return is_near_the_edge or sizes[fine] <= _HUGE_MODELS_SIZE_STEP * sizes[coarse]

        reach = _SHORT_REACH if self._spends_budget(index) else _FULL_REACH
        fine, coarse = _bracket(is_too_fine, self.error, reach, stride)
        fine, coarse = find_flip(
            is_too_fine, fine, coarse, halvings, geometric=True, close_enough=are_close
        )
        trial_at(coarse)
        if any(trial.within_budget for trial in tried.values()):
            self.error = fine
        return min(tried.values(), key=self._budget.rank)

    def _spends_budget(self, index: int) -> bool:
        """Whether narrowing to that width has taken a part of the budget."""
        return index > 0 and self._budget.easier_width == WIDER


def _error_for_size(
    size_at: Callable[[float], int], most: float, error: float, weights: int
) -> float:
    """An error whose file nearly fills `most` bytes, or else the nearest; by the secant method.

    The first step takes four times the error to save a bit a weight, as it does on fine grids.
    """
    aim, size = most * (1 + _FULL_ENOUGH) / 2, size_at(error)
    slope = -min(weights / 8 / math.sqrt(size * aim), 1 / 2) / math.log(_ERROR_FACTOR)
    sizes = {error: size}
    for _ in range(_FULL_REACH):
        if _FULL_ENOUGH * most <= size <= most:
            break
        step = np.clip(math.log(aim / size) / slope, -_LONGEST_STEP, _LONGEST_STEP)
        error, before = error * math.exp(step), size
        size = sizes[error] = size_at(error)
        if (found := math.log(size / before) / step) < _FLAT_SLOPE:
            slope = found
        elif abs(step) == _LONGEST_STEP:  # The grids are as fine or as coarse as they get.
            break
        else:
            slope /= 2
    return min(sizes, key=lambda own: (max(sizes[own], most), -sizes[own]))


def _bracket(
    is_too_fine: Callable[[float], bool], error: float, reach: int, stride: Callable[[float], int]
) -> tuple[float, float]:
    """Two errors, of which only the first is too fine; or else twice the last in reach.

    `stride` gives the steps to take from an error that is too coarse.
    """
    if is_too_fine(error):
        for _ in range(reach):
            if not is_too_fine(error * _ERROR_FACTOR):
                return error, error * _ERROR_FACTOR
            error *= _ERROR_FACTOR
    else:
        for _ in range(reach):
            finer = error / _ERROR_FACTOR ** stride(error)
            if is_too_fine(finer):
                return finer, error
            error = finer
    return error, error
