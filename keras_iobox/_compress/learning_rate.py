"""Finding the learning rate that a model bears, in a few steps and not by whole runs."""

import bisect
import math
from collections.abc import Sequence

import keras

from keras_iobox._compress.data import Data
from keras_iobox._compress.distillation import Teacher
from keras_iobox._compress.references import Outputs
from keras_iobox._compress.rows import interleaved, method, reset_states
from keras_iobox._compress.trainer import last_loss
from keras_iobox._compress.variables import assigned
from keras_iobox._data import Replayed, for_keras, to_numpy
from keras_iobox._pruning.calibration import Calibration

# Adam's steps are of full size from the start, so a rate that is too high shows within this many.
_STEPS_A_TRY = 24
# The gain sets only a rough limit, for which these few batches do.
_BATCHES_FOR_GAIN = 4
# Limits on the learning rate, as shares of a grid's step: less hardly moves a weight to another
# level, and more scrambles the weights.
_MIN_STEP_SHARE, _MAX_STEP_SHARE = 0.007, 0.08


def peak_learning_rate(weight_rms: float, bits: float, steps: int) -> float:
    """High enough that a random walk of `steps` updates crosses about two grid steps.

    A grid's step is about the weights' rms at up to one bit a weight, and halves with each
    further bit.
    """
    step_in_rms = 2 ** (1 - max(bits, 1))
    share = min(max(2 / math.sqrt(steps), _MIN_STEP_SHARE), _MAX_STEP_SHARE)
    return share * weight_rms * step_in_rms


class RateFinder:
    """Tries rates on the same few batches, each seen once, and leaves the model as it was."""

    def __init__(self, teacher: Teacher, data: Data, calibration: Calibration) -> None:
        self._teacher, self._class_weight = teacher, data.fit_options.get("class_weight")
        batches = calibration.limits.batches(calibration.batches, data.batch_size)
        self._batches = interleaved(batches)[:_STEPS_A_TRY]

    def highest(self, model: keras.Model, rates: Sequence[float], share: float = 0) -> float:
        """The first of the falling `rates` that costs at most `share` of the gain, else the last.

        The cost is the rise of the training loss. Where no gain is known, as for a loss that only
        `train_step` computes, the loss itself stands in.
        """
        gain = self._gain(model) if share else 0.0
        sample = Replayed([for_keras(batch).as_tuple() for batch in self._batches])
        optimizer = keras.optimizers.Adam(0.0)
        fit = method(self._teacher.teaching(model, optimizer), "fit")

        def loss_at(rate: float) -> float:
            with assigned((weight, to_numpy(weight)) for weight in model.weights):
                for variable in optimizer.variables:
                    variable.assign(keras.ops.zeros(variable.shape, variable.dtype))
                optimizer.learning_rate = rate
                run = fit(sample, shuffle=False, class_weight=self._class_weight, verbose=0)
                reset_states(model)
            return last_loss(run.history)

        start = loss_at(0.0)
        limit = start + share * (abs(start) if math.isnan(gain) else max(gain, 0))
        last = len(rates) - 1
        return rates[bisect.bisect_left(rates, True, 0, last, key=lambda r: loss_at(r) <= limit)]

    def _gain(self, model: keras.Model) -> float:
        """The model's lead in loss over a constant prediction."""
        if not self._teacher.has_labels:
            return 1.0  # The teacher's loss is scaled so.
        batches = self._batches[:_BATCHES_FOR_GAIN]
        outputs = Outputs(model, batches)
        own, constant, _ = outputs.references(batches, outputs.heads())
        return constant.get("loss", math.nan) - own.get("loss", math.nan)
