"""One fine-tuning run: a model of a given width, trained in floats or to a file's size."""

import math
from typing import Any, NamedTuple

import keras
import numpy as np

from keras_iobox._compress.augmentation import are_images, can_augment
from keras_iobox._compress.data import LARGE_MODEL, Data, Training
from keras_iobox._compress.distillation import Teacher, trains_plainly
from keras_iobox._compress.evaluator import Trial
from keras_iobox._compress.guards import Guard
from keras_iobox._compress.learning_rate import RateFinder, peak_learning_rate
from keras_iobox._compress.references import Outputs
from keras_iobox._compress.rounder import Rounder, vectors
from keras_iobox._compress.target import File
from keras_iobox._compress.trainer import Trainer, rate_aware
from keras_iobox._compress.trials import FINE_TUNED, Trials
from keras_iobox._compress.variables import usable_kernels
from keras_iobox._compress.widths import Widths
from keras_iobox._data import Batch, to_numpy
from keras_iobox._graph.flops import multiplications
from keras_iobox._graph.surgery import narrow_copy
from keras_iobox._keras_internals.data import declared_output_names
from keras_iobox._methods.grids import rms
from keras_iobox._pruning.calibration import Calibration
from keras_iobox._training.rate_aware import RateAware

# A run aims at this share of its size, since the file's size is known only roughly beforehand.
_AIM = 0.997
# A longer run takes up this share of the bytes that the runs before it left unused.
_REGAINED_SHARE = 0.8
# Bits for each weight. Fewer leave nothing of the kernels, and more gain nothing.
_FEWEST_BITS, _MOST_BITS = 0.005, 5

# Factors on the usual learning rate. A network that was trained on the data at hand bears one of
# the first few, and a pretrained one a thirtieth of those.
_RATE_SCALES = [2.0**power for power in range(2, -10, -1)]
# With more weights for each row, the model knows more than the rows can teach it again. With fewer,
# the labels suffice, and a teacher added only time.
_WEIGHTS_A_ROW = 200
# A teacher from few labels is poor, and with a larger share a student could not outgrow it.
_TEACHER_SHARE = 0.25
# The best rate is the highest whose first steps cost this share of the gain, or else half of it.
_SHARE_OF_GAIN = 0.4
# At this factor on the usual rate or less, a run moves too few weights to another level.
_TOO_LOW_FOR_GRIDS = 1 / 8
# A model overfits if its validation loss is this many times its training loss. From that many on,
# it would in a run ten times as long.
_OVERFITTING, _BEGINS_TO_OVERFIT = 2, 1.4
_TINY_LOSS = 1e-30
# A run of this many steps thins out a wide model by itself, so a narrower one does worse. It also
# does better at the gentler rate, which a shorter run only may.
_MANY_STEPS, _GENTLER = 3000, 0.5
# A longer run has this many times the epochs, or on data for many steps that many, if it takes no
# more multiply-adds than a minute on one core allows.
_LONGER, _LONGEST, _MOST_MULTIPLY_ADDS = 4, 10, 4e11
# The learning rate rises for one step in this many, while Adam's moments are still poor.
_STEPS_PER_WARMUP_STEP = 50
# A long memory averages out the noise of rounding, but a fit must last this many memories.
_MEMORIES_PER_FIT = 100
_MIN_MOMENTUM, _MAX_MOMENTUM = 0.9, 0.97

# Biases and scales are few, so rounding them may add only a small squared error to the outputs:
# at most this, and at most that share of the error which the rounding search found affordable.
_MOST_VECTOR_ERROR, _VECTOR_ERROR_SHARE = 1e-3, 0.25
# Factors on that error for a file that does not fit. Each saves about a bit an entry more.
_COARSER_VECTORS = (4, 16, 64)


class _Start(NamedTuple):
    """One width before any training: its usable kernels' weights, and the rest of its file."""

    weight_count: int
    weight_rms: float
    size_beside_kernels: float


class Settings(NamedTuple):
    """How a run differs from the usual one."""

    rate_factor: float = 1
    augment: bool = False
    epochs_factor: int = 1


class FineTuner:
    """Adds fine-tuned models to `trials`. `rounding_error` is `RoundingSearch.error`.

    Attributes:
        has_few_rows: Whether the model knows more than the training rows could teach it again.
        has_many_steps: Whether a run is so long that a narrower start would not help it.
    """

    def __init__(
        self,
        widths: Widths,
        data: Data,
        calibration: Calibration,
        trials: Trials,
        training: Training,
        rounding_error: float,
    ) -> None:
        self._widths, self._data, self._calibration = widths, data, calibration
        self._trials, self._target, self._training = trials, trials.target, training
        self._steps, self._rows = training.epochs * data.steps, data.steps * data.batch_size
        self._rate_scale: float | None = None
        model, batches = widths.model, calibration.batches
        self.has_many_steps = self._steps >= _MANY_STEPS
        self._inputs = Batch(batches[0].x)
        self.has_few_rows = model.count_params() > _WEIGHTS_A_ROW * self._rows
        self._teacher = Teacher(model, batches, _TEACHER_SHARE if self.has_few_rows else 0)
        self._trainer = Trainer(model, self._teacher, data, trials.progress)
        self._vector_error = min(_MOST_VECTOR_ERROR, _VECTOR_ERROR_SHARE * rounding_error)
        self._starts: dict[int, _Start] = {}
        # The bytes by which earlier runs overshot, which later ones leave free.
        self._overshoot = 0.0
        # The fewest bytes that a run has left unused.
        self._unused = math.inf
        # The most that a run's validation loss has been, over its training loss.
        self._loss_ratio = 0.0

    def size_beside_kernels(self, index: int) -> float:
        return self._start(index).size_beside_kernels

    def can_train_on_grids(self, index: int) -> bool:
        """Whether that width bears a learning rate at which `RateAware` can do its work."""
        usual = peak_learning_rate(self._start(index).weight_rms, 1, self._steps)
        return self.float_rate(index) > _TOO_LOW_FOR_GRIDS * usual

    def float_rate(self, index: int) -> float:
        """The peak learning rate for that width's weights, if they are not rounded."""
        return self._peak(index, 1, self._steps)

    def first_settings(self) -> Settings:
        is_gentle = self.has_many_steps and self._training.learning_rate is None
        return Settings(rate_factor=_GENTLER if is_gentle else 1)

    def promising_changes(self) -> list[dict[str, Any]]:
        """Fields of `Settings` that are worth a run each, going by the runs so far."""
        model = self._widths.model
        if model.count_params() > LARGE_MODEL:
            return []
        changes: list[dict[str, Any]] = []
        if self._training.learning_rate is None and not self.has_many_steps:
            changes.append({"rate_factor": _GENTLER})
        if (self.has_few_rows or self._loss_ratio > _OVERFITTING) and self._can_augment():
            changes.append({"augment": True})
        return changes

    def _can_augment(self) -> bool:
        return any(map(can_augment, self._inputs.arrays)) and trains_plainly(self._widths.model)

    def longer(self, index: int, settings: Settings) -> Settings | None:
        """None if the user has set the epochs, or if such a run would take long."""
        if not self._training.may_train_longer:
            return None
        model, batch = self._widths.build(index), self._calibration.batches[0]
        uses = multiplications(model, batch.x)
        a_row = sum(uses.get(id(own), 0) * math.prod(own.shape) for own in model.weights)
        affordable = _MOST_MULTIPLY_ADDS / max(a_row * self._rows * self._training.epochs, 1)
        factor = int(min(affordable, _LONGEST if self.has_many_steps else _LONGER))
        if factor < _LONGER:
            return None
        self._trials.progress.expect(1, factor * self._training.epochs)
        would_overfit = self.has_many_steps and self._loss_ratio > _BEGINS_TO_OVERFIT
        if would_overfit and self._can_augment() and _classifies(model, batch):
            # Augmentation holds back overfitting, so the gentler rate is not needed for that.
            return Settings(augment=True, epochs_factor=factor)
        return settings._replace(epochs_factor=factor)

    def tune(self, index: int, size: float, settings: Settings) -> Trial | None:
        """None if `size` leaves nothing for the kernels at that width, or if training diverges."""
        start = self._start(index)
        kernel_bytes = _AIM * size - start.size_beside_kernels - self._overshoot
        if settings.epochs_factor > 1 and 0 < self._unused < size:
            kernel_bytes += _REGAINED_SHARE * self._unused
        entropy = 8 * kernel_bytes / self._target.bits_per_entropy_bit
        bits = min(entropy / start.weight_count, _MOST_BITS)
        if bits < _FEWEST_BITS:
            return None

        epochs = settings.epochs_factor * self._training.epochs
        peak = settings.rate_factor * self._peak(index, bits, epochs * self._data.steps)
        model = self._widths.build(index)
        stage = rate_aware(RateAware, model, bits, epochs / 2)
        loss = self._fit(model, peak, epochs, stage, settings.augment)
        if loss is None:
            return None
        model = narrow_copy(model)  # Training leaves units whose weights are all zero.
        trial = self._trials.add(FINE_TUNED, model, file=self._round_vectors(model, size, bits))
        ratio = trial.assessment.metrics.get("loss", 0) / (abs(loss) or _TINY_LOSS)
        self._loss_ratio = max(self._loss_ratio, ratio)
        return trial

    def retrain(self, model: keras.Model, rate: float) -> bool:
        """In floats. False if training diverges."""
        # A small shift leaves an image's class as it is, so it needs no run to prove its worth.
        augment = self._teacher.classifies and are_images(self._inputs)
        return self._fit(model, rate, self._training.epochs, None, augment) is not None

    def _fit(
        self, model: keras.Model, peak: float, epochs: int, stage: RateAware | None, augment: bool
    ) -> float | None:
        balance = {}
        if self._teacher.has_labels:
            balance = balanced_loss_weights(model, self._trials.evaluator.guards)
        optimizer = _adam(peak, epochs * self._data.steps)
        return self._trainer.fit(model, optimizer, epochs, stage, augment=augment, **balance)

    def _peak(self, index: int, bits: float, steps: int) -> float:
        """The first call finds the factor on the usual learning rate, and the others keep it."""
        if self._training.learning_rate is not None:
            return self._training.learning_rate
        weight_rms = self._start(index).weight_rms
        usual = peak_learning_rate(weight_rms, 1, steps)
        if self._rate_scale is None:
            finder = RateFinder(self._teacher, self._data, self._calibration)
            rates = [scale * usual for scale in _RATE_SCALES]
            found = finder.highest(self._widths.build(index), rates, _SHARE_OF_GAIN)
            self._rate_scale = _RATE_SCALES[rates.index(found)]
        highest = _RATE_SCALES[0] * peak_learning_rate(weight_rms, bits, steps)
        return min(self._rate_scale * usual, highest)

    def _round_vectors(self, model: keras.Model, size: float, bits: float) -> File:
        """Round the biases and scales: finely, or as coarsely as the budget demands."""
        rounder = Rounder(model, [], vectors(model), self._calibration)
        multiplier = self._vector_error / max(rounder.count, 1)
        rounder.round(multiplier)
        file = self._trials.write(model)
        self._unused = min(self._unused, _AIM * size - file.costs.bytes)
        if file.costs.bytes > size and bits < _MOST_BITS:
            self._overshoot += file.costs.bytes - _AIM * size
        for factor in _COARSER_VECTORS:
            if self._trials.budget.fits(file.costs.bytes):
                break
            rounder.round(factor * multiplier)
            file = self._trials.write(model)
        return file

    def _start(self, index: int) -> _Start:
        if index not in self._starts:
            model = self._widths.build(index)
            weights = np.concatenate([to_numpy(k.variable).ravel() for k in usable_kernels(model)])
            beside = self._target.size_beside_kernels(model)
            self._starts[index] = _Start(len(weights), rms(weights), beside)
        return self._starts[index]


def _classifies(model: keras.Model, batch: Batch) -> bool:
    outputs = Outputs(model, [batch])
    return outputs.are_classes(outputs.heads())


def _adam(learning_rate: float, steps: int) -> keras.optimizers.Adam:
    """With a cosine schedule. Its memory is 1 / (1 - momentum) steps."""
    warmup = steps // _STEPS_PER_WARMUP_STEP
    schedule = keras.optimizers.schedules.CosineDecay(
        0.0, steps - warmup, warmup_target=learning_rate, warmup_steps=warmup
    )
    momentum = min(max(1 - _MEMORIES_PER_FIT / steps, _MIN_MOMENTUM), _MAX_MOMENTUM)
    return keras.optimizers.Adam(schedule, momentum)


def balanced_loss_weights(model: keras.Model, guards: list[Guard]) -> dict[str, Any]:
    """The `compile` argument under which each output's loss counts by the share of its budget.

    w_i = c / allowed_i, where c makes sum_i w_i gain_i the total loss's gain, so that regularizers
    keep their strength. Empty unless there are several outputs, each with a loss that gains.
    """
    by_output = {g.output: g for g in guards if g.metric == f"{g.output}_loss" and g.gain > 0}
    total_gain = next((guard.gain for guard in guards if guard.metric == "loss"), math.nan)
    is_named = isinstance(model.loss, dict)
    names = list(model.loss) if is_named else declared_output_names(model)
    if len(names) < 2 or set(names) != set(by_output) or not total_gain > 0:
        return {}
    scale = total_gain / sum(guard.gain / guard.allowed for guard in by_output.values())
    weights = {name: scale / by_output[name].allowed for name in names}
    return {"loss_weights": weights if is_named else list(weights.values())}
