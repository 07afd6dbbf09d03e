"""The search for the best model within a budget, in the order that the guide gives."""

import functools

import keras

from keras_iobox._compress.budgets import SizeBudget, is_no_larger
from keras_iobox._compress.data import Data, Training
from keras_iobox._compress.device_search import DeviceSearch
from keras_iobox._compress.evaluator import Trial
from keras_iobox._compress.fine_tuning import FineTuner
from keras_iobox._compress.huge_rounding_search import rounding_search
from keras_iobox._compress.retraining_search import MOST_RUNS, STEP_DISTANCE, RetrainingSearch
from keras_iobox._compress.trials import Trials
from keras_iobox._compress.tuning_search import MOST_SIZES, MOST_WIDTHS, search_sizes, search_widths
from keras_iobox._compress.widths import Widths
from keras_iobox._pruning.calibration import Calibration

# The trials that rounding usually takes, for the progress bar.
_ROUGH_TRIALS, _THOROUGH_TRIALS = 4, 12
# Rounding thoroughly gains less than this factor on rounding roughly, in bytes or in what is lost.
_MOST_THOROUGH_GAIN = 2


def search(
    model: keras.Model, data: Data, calibration: Calibration, trials: Trials, training: Training
) -> None:
    """Add candidates to `trials`, which holds the original `model` and keeps the best."""
    budget, epochs = trials.budget, training.epochs
    if trials.target.is_integer or (isinstance(budget, SizeBudget) and budget.min_speedup):
        fast = DeviceSearch(model, data, calibration, trials, training).run()
        if trials.target.is_integer or fast is None or budget.fits(trials.size(fast)):
            return
        model = fast
    if trials.original.within_budget and not _can_shrink(model, trials):
        return

    # 1. Rank the units, which gives ever narrower models.
    widths = Widths(model, data.train)
    rounding = rounding_search(widths, calibration, trials)

    if epochs:
        # One more may go to other settings.
        runs = 1 + (MOST_WIDTHS if isinstance(budget, SizeBudget) else MOST_SIZES)
        trials.progress.expect(_ROUGH_TRIALS + runs, runs * epochs)

        # 2. Round one width roughly, for a result to beat.
        rounding.roughly()
        rounded = trials.best

        # 3. Fine-tune.
        tuner = FineTuner(widths, data, calibration, trials, training, rounding.error)
        first = widths.expected_within(STEP_DISTANCE)
        if tuner.has_few_rows and not tuner.can_train_on_grids(first):
            trials.progress.expect(MOST_RUNS * _ROUGH_TRIALS, MOST_RUNS * epochs)
            retrain = functools.partial(tuner.retrain, rate=tuner.float_rate(first))
            RetrainingSearch(retrain, data, calibration, trials, rounding.error).run(widths)
        elif isinstance(budget, SizeBudget):
            search_widths(tuner, widths, budget, rounded)
        else:
            search_sizes(tuner, widths, rounded)
        if _is_out_of_reach(trials.best, rounded, isinstance(budget, SizeBudget)):
            return

    # 4. With no training, or none that clearly paid, round thoroughly.
    trials.progress.expect(_THOROUGH_TRIALS)
    rounding.thoroughly()


def _is_out_of_reach(best: Trial, rounded: Trial, at_one_size: bool) -> bool:
    """Whether `best` leads the roughly `rounded` model by more than rounding could make up."""
    if best is rounded or not best.within_budget:
        return False
    if at_one_size:
        return _MOST_THOROUGH_GAIN * best.worst.spent < rounded.worst.spent
    return _MOST_THOROUGH_GAIN * best.bytes < rounded.bytes


def _can_shrink(model: keras.Model, trials: Trials) -> bool:
    """Whether the weights that may change take up more than a trifle of the original's file."""
    size = trials.original.bytes
    return not is_no_larger(size, size - trials.target.most_saved(model))
