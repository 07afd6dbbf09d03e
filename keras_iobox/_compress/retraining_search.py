"""The search for a pretrained model with few rows: narrow it, retrain it in floats, and round it.

Such a model bears only a low learning rate, at which `RateAware` would prune it by magnitude and
could not repair it. Rounding with error feedback does far less harm. Each narrower model starts
from the one before.
"""

from collections.abc import Callable

import keras
import numpy as np

from keras_iobox._compress.augmentation import are_images, with_shifted_copies
from keras_iobox._compress.budgets import SizeBudget
from keras_iobox._compress.data import Data
from keras_iobox._compress.evaluator import Trial
from keras_iobox._compress.huge_rounding_search import rounding_search
from keras_iobox._compress.trials import RETRAINED, Trials
from keras_iobox._compress.widths import Widths
from keras_iobox._pruning.calibration import Calibration

MOST_RUNS = 3
# Shifted copies of each image to calibrate on, and the images that are shifted alike.
_MOST_COPIES, _IMAGES_A_SHIFT = 2, 16
# For a size, the best width leaves about this many bits a weight.
_ROUNDED_BITS = 2
# Each narrowing is expected to move the outputs by this distance, or after a failure by that much.
STEP_DISTANCE, _CAUTIOUS_DISTANCE = 0.3, 0.1


class RetrainingSearch:
    """`retrain` trains a model in place, and says whether that succeeded."""

    def __init__(
        self,
        retrain: Callable[[keras.Model], bool],
        data: Data,
        calibration: Calibration,
        trials: Trials,
        error: float,
    ) -> None:
        self._retrain, self._rows, self._calibration = retrain, data.train, calibration
        self._trials, self._error = trials, error

    def run(self, widths: Widths) -> None:
        widths = self._with_more_images(widths)
        if isinstance(self._trials.budget, SizeBudget):
            self._to_size(widths, self._trials.budget.max_bytes)
        else:
            self._within_quality(widths)

    def _with_more_images(self, widths: Widths) -> Widths:
        """A late layer has more inputs than few images give it rows, so least squares overfits."""
        batches, limits = self._calibration.batches, self._calibration.limits
        copies = min(limits.rows // sum(batch.size for batch in batches) - 1, _MOST_COPIES)
        if copies < 1 or not are_images(batches[0]):
            return widths
        self._rows = with_shifted_copies(limits.batches(batches, _IMAGES_A_SHIFT), copies)
        self._calibration = Calibration(widths.model, self._rows, False, np.random.default_rng(0))
        return Widths(widths.model, self._rows)

    def _to_size(self, widths: Widths, size: float) -> None:
        for run in range(1, MOST_RUNS + 1):
            step = max(widths.expected_within(STEP_DISTANCE), 1)
            goal = widths.filling(size, _ROUNDED_BITS)
            is_last = goal <= step or run == MOST_RUNS
            model = widths.build(goal if is_last else step)
            if not self._retrain(model):
                return
            widths = Widths(model, self._rows)
            if is_last:
                self._round(widths)
                return

    def _within_quality(self, widths: Widths) -> None:
        distance, promising = STEP_DISTANCE, None
        for run in range(MOST_RUNS):
            best = self._trials.best
            if promising is None:
                model = widths.build(index := widths.expected_within(distance))
            else:
                model, promising = promising, None
            trial = self._trials.add(RETRAINED, model) if self._retrain(model) else None
            if trial is not None and trial.within_budget:
                widths = Widths(model, self._rows)
                self._round(widths)
                if self._trials.best is best:
                    return
            elif trial is not None and not run and _seems_better(trial):
                promising, distance = model, _CAUTIOUS_DISTANCE  # More training may prove it.
            elif widths.expected_within(_CAUTIOUS_DISTANCE) < index:
                distance = _CAUTIOUS_DISTANCE
            else:
                return

    def _round(self, widths: Widths) -> None:
        rounding = rounding_search(widths, self._calibration, self._trials)
        rounding.error = self._error
        rounding.at_full_width()
        self._error = rounding.error


def _seems_better(trial: Trial) -> bool:
    return all(finding.drop.mean < 0 for finding in trial.assessment.findings)
