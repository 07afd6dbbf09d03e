"""Training a model for a device, under its teacher: narrowing it as it trains, then rounding it."""

import math
from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from keras_iobox._compress.data import Data
from keras_iobox._compress.device_widths import Kept, RankedUnits
from keras_iobox._compress.distillation import Teacher
from keras_iobox._compress.learning_rate import RateFinder
from keras_iobox._compress.progress import Progress
from keras_iobox._compress.trainer import Trainer, rate_aware
from keras_iobox._compress.variables import usable_kernels
from keras_iobox._data import to_numpy
from keras_iobox._graph.layers import non_finite
from keras_iobox._graph.surgery import whole_copy
from keras_iobox._keras_internals.muon import Muon
from keras_iobox._methods.grids import rms
from keras_iobox._pruning.calibration import Calibration
from keras_iobox._training.rate_aware import RateAware
from keras_iobox._training.results import RateResult
from keras_iobox._training.state import FitState

# Units go in up to this many rounds, one for each tenth of the epochs, so that those which stay
# can take over their work before more is lost.
_MOST_ROUNDS, _ROUND_SHARE = 3, 0.1
# The weights reach their grids after this share of the last fit.
_RAMP_SHARE = 0.5
# The highest learning rate lets a random walk cross this many times the weights' rms in a run,
# but no more than that share of it in a step.
_LONGEST_WALK, _LARGEST_STEP = 8, 0.08
# Each lower rate that is tried is this much lower.
_RATE_FACTOR, _MOST_RATES = 2.5, 6
# A try has no warm-up, and Adam's first steps are about twice as long as its later ones.
_COLD_SHARE = 0.5
# The learning rate rises for this many steps of each fit, while Adam's moments are still poor.
_WARMUP_STEPS, _MOST_WARMUP_SHARE = 50, 0.1
# A file's size is measured this often while the weights are on their grids, in updates.
_UPDATES_A_MEASUREMENT = 50
_MOST_CORRECTIONS = 6  # At the end, until the file fits. Each removes most of the excess.
# Grids of more bits than this would not fit in int8.
_MOST_BITS = 6


class DeviceTuner:
    """Each run gives a new model, or None if it diverges."""

    def __init__(
        self,
        model: keras.Model,
        data: Data,
        calibration: Calibration,
        progress: Progress,
        learning_rate: float | None,
    ) -> None:
        self._data, self._given_rate = data, learning_rate
        teacher = Teacher(model, calibration.batches)
        self._finder = RateFinder(teacher, data, calibration)
        self._trainer = Trainer(model, teacher, data, progress)

    def tune(
        self,
        ranked: RankedUnits | None,
        kept: Kept,
        untrained: keras.Model,
        epochs: int,
        stage: ToFileSize | None,
    ) -> keras.Model | None:
        """Train the model of `ranked` down to `kept`, which `untrained` is with no training."""
        peak = self._given_rate or self._learning_rate(untrained, epochs, _weight_rms(untrained))
        if ranked is None:
            return self._fit(whole_copy(untrained), peak, range(epochs), epochs, stage)
        length = math.ceil(_ROUND_SHARE * epochs)
        rounds = min(_MOST_ROUNDS, math.ceil(epochs / length / _MOST_ROUNDS))
        full = ranked.kept
        for done in range(1, rounds if kept != full else 0):
            share = 1 - (1 - done / rounds) ** 2  # The first units are the easiest to spare.
            between = {
                name: math.ceil(width - share * (width - kept[name]))
                for name, width in full.items()
            }
            own = range((done - 1) * length, done * length)
            model = self._fit(ranked.build(between), peak, own, epochs, None)
            if model is None:
                return None
            ranked = RankedUnits(model, self._data.train)
        first = (rounds - 1) * length if kept != full else 0
        return self._fit(ranked.build(kept), peak, range(first, epochs), epochs, stage)

    def tune_aware(self, aware: keras.Model, epochs: int, hold_kernels: bool) -> keras.Model | None:
        """With `hold_kernels` only the biases, scales and ranges adapt, so the size stays."""
        held = [kernel.variable for kernel in usable_kernels(aware)]
        weight_rms = _weight_rms(aware)
        for variable in held:
            variable.trainable = not hold_kernels
        try:
            peak = self._learning_rate(aware, epochs, weight_rms)
            return self._fit(aware, peak, range(epochs), epochs, None)
        finally:
            for variable in held:
                variable.trainable = True

    def _learning_rate(self, model: keras.Model, epochs: int, weight_rms: float) -> float:
        """The highest rate at which a few steps leave the loss no higher than it is.

        A model that has lost much bears a high rate, and needs it. One that has lost little, or
        that knows its training rows by heart, gets a low one and keeps what it has learned.
        """
        share = min(_LONGEST_WALK / math.sqrt(epochs * self._data.steps), _LARGEST_STEP)
        rates = share * weight_rms / _RATE_FACTOR ** np.arange(_MOST_RATES)
        return self._finder.highest(model, (_COLD_SHARE * rates).tolist()) / _COLD_SHARE

    def _fit(
        self,
        model: keras.Model,
        peak: float,
        own: range,
        epochs: int,
        stage: ToFileSize | None,
    ) -> keras.Model | None:
        """Train `model` in place for its `own` part of a run of `epochs`."""
        steps = self._data.steps
        rate = _CosinePart(peak, own.start * steps, len(own) * steps, epochs * steps)
        rounding = stage.on(model, _RAMP_SHARE * len(own)) if stage else None
        # Muon gets more out of a small network, but `RateAware` goes by Adam's moments.
        optimizer = keras.optimizers.Adam(rate) if stage else Muon(rate, _convolutions(model))
        loss = self._trainer.fit(model, optimizer, len(own), rounding)
        return None if loss is None else model


def _convolutions(model: keras.Model) -> list[keras.Variable]:
    kinds = keras.layers.Conv1D, keras.layers.Conv2D, keras.layers.Conv3D
    return [k.variable for k in usable_kernels(model) if isinstance(k.layer_path.layer, kinds)]


def _weight_rms(model: keras.Model) -> float:
    """That of the kernel in which the median weight lies. A small head's may be far larger."""
    values = [to_numpy(kernel.variable) for kernel in usable_kernels(model)]
    sizes = [kernel.size for kernel in values]
    return float(np.quantile(list(map(rms, values)), 0.5, weights=sizes, method="inverted_cdf"))


class _CosinePart(keras.optimizers.schedules.LearningRateSchedule):
    """`count` steps from step `first` of a cosine decay over `total`, with their own warm-up."""

    def __init__(self, peak: float, first: int, count: int, total: int) -> None:
        self._config = {"peak": peak, "first": first, "count": count, "total": total}
        self._decay = keras.optimizers.schedules.CosineDecay(peak, total)
        self._first = first
        self._warmup = max(min(_WARMUP_STEPS, _MOST_WARMUP_SHARE * count), 1)

    def __call__(self, step: Any) -> Any:
        warmed = keras.ops.minimum((keras.ops.cast(step, "float32") + 1) / self._warmup, 1.0)
        return warmed * self._decay(step + self._first)

    def get_config(self) -> dict[str, Any]:
        return self._config


class ToFileSize:
    """Makes a `RateAware` stage that ends at a file of `size` bytes, as `measure` gives them."""

    def __init__(self, bits: float, size: float, measure: Callable[[keras.Model], int]) -> None:
        self._bits, self._size, self._measure = min(bits, _MOST_BITS), size, measure

    def on(self, model: keras.Model, end_epoch: float) -> RateAware:
        stage = rate_aware(_Steered, model, self._bits, end_epoch)
        stage.bytes_left = lambda: self._size - self._measure(model)
        return stage


class _Steered(RateAware):
    """Counts bits as an `.iobox` file does, and corrects its budget by the real file's size."""

    bytes_left: Callable[[], float]
    _updates = 0

    def apply(self, fit: FitState) -> RateResult:
        result = super().apply(fit)
        self._steer(fit)
        return result

    def update(self, fit: FitState, is_ending: bool) -> None:
        was_frozen = self._is_frozen
        super().update(fit, is_ending)
        self._updates += 1
        if self._is_frozen and not was_frozen:
            for _ in range(_MOST_CORRECTIONS):
                if self._steer(fit):
                    break
        elif not self._is_frozen and self._updates % _UPDATES_A_MEASUREMENT == 0:
            self._steer(fit)

    def _steer(self, fit: FitState) -> bool:
        """Whether the file fitted. If not, the weights give up the excess at once."""
        control = self._control
        if control is None or non_finite(fit.model):
            return True
        left = self.bytes_left()
        self._budget = max(control.bits + 8 * left, control.bits / 2)
        if left < 0:
            control.meet(self._second_moments(fit), self._budget)
            self._write(fit, control)
        return left >= 0
