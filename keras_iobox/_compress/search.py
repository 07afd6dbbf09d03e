"""The search for the best model within a budget, in the order that the guide gives."""

import keras

from keras_iobox._compress.budgets import SizeBudget, is_no_larger
from keras_iobox._compress.data import Data
from keras_iobox._compress.device_search import DeviceSearch
from keras_iobox._compress.fine_tuning import FINE_TUNED, FineTuner
from keras_iobox._compress.rounding_search import RoundingSearch
from keras_iobox._compress.trials import Trials
from keras_iobox._compress.tuning_search import search_learning_rates, search_sizes
from keras_iobox._compress.widths import Widths
from keras_iobox._pruning.calibration import Calibration


def search(
    model: keras.Model, data: Data, calibration: Calibration, trials: Trials, epochs: int
) -> None:
    """Add candidates to `trials`, which holds the original `model` and keeps the best."""
    budget = trials.budget
    if trials.target.is_integer or (isinstance(budget, SizeBudget) and budget.min_speedup):
        fast = DeviceSearch(model, data, calibration, trials, epochs).run()
        if trials.target.is_integer or fast is None or budget.fits(trials.target.size(fast)):
            return
        model = fast
    if trials.original.within_budget and not _can_shrink(model, trials):
        return

    # 1. Rank the units, which gives ever narrower models.
    widths = Widths(model, data.train)
    rounding = RoundingSearch(widths, calibration, trials)

    if epochs:
        # 2. Round one width roughly, for a size to beat.
        rounding.roughly()

        # 3. Fine-tune.
        tuner = FineTuner(widths, data, calibration, trials, epochs, rounding.error)
        if isinstance(trials.budget, SizeBudget):
            search_learning_rates(tuner, widths, trials.budget)
        else:
            search_sizes(tuner, widths, trials.best)
        if trials.best.method == FINE_TUNED:
            return

    # 4. With no training, or none that paid, as when the model overfits, round thoroughly.
    rounding.thoroughly()


def _can_shrink(model: keras.Model, trials: Trials) -> bool:
    """Whether the weights that may change take up more than a trifle of the original's file."""
    size = trials.original.bytes
    return not is_no_larger(size, size - trials.target.most_saved(model))
