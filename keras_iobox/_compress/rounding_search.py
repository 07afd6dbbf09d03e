"""The search with no training: over widths, and at each width over how coarsely to round."""

import functools
from collections.abc import Callable

from keras_iobox._compress.budgets import SizeBudget, is_no_larger
from keras_iobox._compress.evaluator import Trial
from keras_iobox._compress.rounded_width import RoundedWidth
from keras_iobox._compress.trials import Trials
from keras_iobox._compress.widths import NARROWER, WIDER, Widths
from keras_iobox._methods.bisection import find_flip
from keras_iobox._pruning.calibration import Calibration

# The square of the default budget for distance.
_FIRST_ERROR = 0.01
# Four times the error doubles each grid's step, which saves about a bit a weight.
ERROR_FACTOR = 4
# The most steps of that factor to take. Ten bits either way span all useful grids. But where
# narrowing may have used up the budget, finer grids soon stop helping.
FULL_REACH, _SHORT_REACH = 10, 4
# Bisections of the last such step. Five leave a thirtieth of a bit a weight.
_ROUGH_HALVINGS, _THOROUGH_HALVINGS = 1, 5
# A model of up to this many parameters has noisy sizes and cheap trials. So it is searched in both
# directions, and has the patience to go on past a width that gains nothing.
_SMALL_MODEL, _SMALL_MODEL_PATIENCE = 100_000, 1


class RoundingSearch:
    """Looks for the error, in `RoundedWidth`'s sense, at which a model just meets the budget.

    Attributes:
        error: The last one that was found at the edge of the budget. The next width starts there.
    """

    def __init__(self, widths: Widths, calibration: Calibration, trials: Trials) -> None:
        self._widths, self._trials, self._budget = widths, trials, trials.budget
        self._width = functools.cache(
            lambda index: RoundedWidth(widths, index, calibration, trials)
        )
        self.error = _FIRST_ERROR

    def roughly(self) -> None:
        """At one width, and at the full one too if narrowing may have broken the budget."""
        index = self._first_width()
        if not self._best_at(index, _ROUGH_HALVINGS).within_budget and self._spends_budget(index):
            self._best_at(0, _ROUGH_HALVINGS)

    def at_full_width(self) -> None:
        self._best_at(0, _THOROUGH_HALVINGS)

    def thoroughly(self) -> None:
        index = self._first_width()
        self._try_other_widths(index, self._best_at(index, _THOROUGH_HALVINGS))

    def _first_width(self) -> int:
        return self._budget.first_width(self._widths)

    def _try_other_widths(self, index: int, first: Trial) -> None:
        """Wider ones and then narrower ones, for as long as that gains."""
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
        width = self._width(index)
        self._find_edge(width, halvings)
        width.close()
        return min(width.tried.values(), key=self._budget.rank)

    def _find_edge(self, width: RoundedWidth, halvings: int) -> None:
        """Try errors until one just meets the budget."""

        def is_too_fine(error: float) -> bool:
            if isinstance(self._budget, SizeBudget):
                return not self._budget.fits(width.size(error))
            return width.trial(error).within_budget

        reach = _SHORT_REACH if self._spends_budget(width.index) else FULL_REACH
        stride = functools.partial(self._stride, width)
        fine, coarse = _bracket(is_too_fine, self.error, reach, stride)
        are_close = functools.partial(self._are_close, width)
        fine, coarse = find_flip(
            is_too_fine, fine, coarse, halvings, geometric=True, close_enough=are_close
        )
        width.trial(coarse)
        if any(trial.within_budget for trial in width.tried.values()):
            self.error = fine

    def _stride(self, width: RoundedWidth, error: float) -> int:
        """The steps to take from an error that is too coarse."""
        return 1

    def _are_close(self, width: RoundedWidth, fine: float, coarse: float) -> bool:
        return is_no_larger(width.size(fine), width.size(coarse))

    def _spends_budget(self, index: int) -> bool:
        """Whether narrowing to that width has taken a part of the budget."""
        return index > 0 and self._budget.easier_width == WIDER


def _bracket(
    is_too_fine: Callable[[float], bool], error: float, reach: int, stride: Callable[[float], int]
) -> tuple[float, float]:
    """Two errors, of which only the first is too fine; or else twice the last in reach.

    `stride` gives the steps to take from an error that is too coarse.
    """
    if is_too_fine(error):
        for _ in range(reach):
            if not is_too_fine(error * ERROR_FACTOR):
                return error, error * ERROR_FACTOR
            error *= ERROR_FACTOR
    else:
        for _ in range(reach):
            finer = error / ERROR_FACTOR ** stride(error)
            if is_too_fine(finer):
                return finer, error
            error = finer
    return error, error
