"""The search for a runtime: measuring finds the widths, and then very few runs train them."""

import functools
import math
import warnings
from collections.abc import Iterable
from typing import NamedTuple

import keras
import numpy as np

from keras_iobox._compress.budgets import SizeBudget
from keras_iobox._compress.data import Data, Training
from keras_iobox._compress.device_tuning import DeviceTuner, ToFileSize
from keras_iobox._compress.device_widths import Kept, Limits, RankedUnits, WidthSearch
from keras_iobox._compress.distillation import trains_plainly
from keras_iobox._compress.evaluator import Trial
from keras_iobox._compress.rounder import Rounder
from keras_iobox._compress.target import Costs
from keras_iobox._compress.trials import AWARE, NARROWED, RETRAINED, ROUNDED, Trials
from keras_iobox._compress.variables import usable_kernels
from keras_iobox._data import Replayed, for_keras, to_numpy
from keras_iobox._device.aware import quantize_aware
from keras_iobox._graph.surgery import whole_copy
from keras_iobox._methods.bisection import find_flip
from keras_iobox._methods.entropy import order_zero_bits
from keras_iobox._methods.grids import levels_of, steps_for_bits
from keras_iobox._projections.constraints import assign_tied
from keras_iobox._pruning.calibration import Calibration

# The widths aim under the limits: training may change a file by a few bytes, and another
# measurement of its latency will differ by about this much.
_SPARE_BYTES, _SHARE_OF_LATENCY = 64, 0.98
# Where fewer levels take fewer bytes, the widths leave each weight about this many bits.
_BITS = 2.0
_FEWEST_BITS = 0.01  # Fewer leave nothing of the kernels.
# The squared errors between which rounding looks for a size, and its halvings of that range.
_FINEST_ERROR, _COARSEST_ERROR, _ROUNDING_HALVINGS = 1e-5, 10.0, 8
# How often to choose the widths, if a real file comes out larger than its draft.
_MOST_DRAFTS = 3
# Quantization-aware training follows if int8 costs this share of a metric's budget, and then
# takes that share of the epochs.
_INT8_COST, _AWARE_SHARE = 0.3, 0.2
# For `max_drop`: how many sizes to try with no training and with it, the smallest share of the
# original's bytes to consider, and the ratio of two sizes at which the search ends.
_UNTRAINED_SIZES, _TRAINED_SIZES = 5, 4
_SMALLEST_SHARE, _CLOSE_SIZES = 1 / 50, 0.9


class _Start(NamedTuple):
    """An untrained model that meets some limits. `size` is what its grids aim at, if it has any."""

    kept: Kept
    model: keras.Model
    trial: Trial
    size: float | None


class DeviceSearch:
    """Adds candidates to `trials`, which holds the original `model` and keeps the best."""

    def __init__(
        self,
        model: keras.Model,
        data: Data,
        calibration: Calibration,
        trials: Trials,
        training: Training,
    ) -> None:
        self._model, self._data, self._calibration = model, data, calibration
        self._trials, self._target, self._epochs = trials, trials.target, training.epochs
        self._learning_rate = training.learning_rate
        self._ranked = RankedUnits.of(model, data.train)
        self._starts: dict[tuple, _Start] = {}
        self._widths = None
        if self._ranked is not None:
            inputs, multiple = calibration.batches[0].x, self._target.settings.multiple_of
            self._widths = WidthSearch(
                self._ranked, inputs, self._estimate, multiple, self._target.is_integer
            )

    def run(self) -> keras.Model | None:
        """Gives the model that it made for a budget of bytes and speed, if any can meet that."""
        budget, original = self._trials.budget, self._trials.original
        if not isinstance(budget, SizeBudget):
            self._shrink_within_quality()
            return None
        if original.within_budget:
            self._adapt_to_int8(self._model, original, self._epochs, False)
            return self._model
        latency = original.latency / budget.min_speedup if budget.min_speedup else math.inf
        # A file of floats is rounded to its size by the search that follows this one.
        size = budget.max_bytes if self._target.is_integer else math.inf
        limits = Limits(size, latency)
        start = self._untrained(limits)
        if not limits.allow(start.trial):
            return None
        if not self._epochs:
            return start.model
        if budget.min_speedup:  # Speed may leave bytes to spare, which training can use.
            roomier = self._untrained(limits, for_training=True)
            start = roomier if limits.allow(roomier.trial) else start
        self._trials.progress.expect(1, self._epochs)
        return self._trained(start)[0] or start.model

    def _shrink_within_quality(self) -> None:
        """Bisect the size, first with no training and then below what that reached."""
        original = self._trials.original
        smallest = _SMALLEST_SHARE * original.bytes
        if self._widths is not None:
            smallest = max(smallest, self._widths.fewest_bytes())
        trained: dict[int, bool] = {}  # By the bytes of the start, since sizes may share one.

        def fails_untrained(size: float) -> bool:
            return not self._untrained(Limits(size, math.inf)).trial.within_budget

        def fails_trained(size: float) -> bool:
            start = self._untrained(Limits(size, math.inf))
            if start.trial.bytes not in trained:
                trained[start.trial.bytes] = start.trial.within_budget or self._trained(start)[1]
            return not trained[start.trial.bytes]

        def are_close(low: float, high: float) -> bool:
            return low > _CLOSE_SIZES * high

        bisect = functools.partial(find_flip, geometric=True, close_enough=are_close)
        runs = _TRAINED_SIZES if self._epochs else 0
        self._trials.progress.expect(_UNTRAINED_SIZES + 2 * runs, runs * self._epochs)
        enough: float = original.bytes
        if self._widths is not None or self._target.codes_weights:
            if original.within_budget:
                _, enough = bisect(fails_untrained, smallest, enough, _UNTRAINED_SIZES)
            if self._epochs:
                bisect(fails_trained, smallest, enough, _TRAINED_SIZES)
        if not self._trials.best.within_budget:
            self._adapt_to_int8(self._model, original, self._epochs, False)

    def _untrained(self, limits: Limits, for_training: bool = False) -> _Start:
        """The most faithful model within `limits`, or the nearest to them."""
        aim = Limits(max(limits.bytes - _SPARE_BYTES, 1), _SHARE_OF_LATENCY * limits.latency)
        if self._trials.original.latency <= limits.latency:
            aim = aim._replace(latency=math.inf)
        for _ in range(_MOST_DRAFTS):
            kept, fits = self._widths.within(aim, for_training) if self._widths else ({}, False)
            start = self._start(kept, aim.bytes)
            if not fits or limits.allow(start.trial):
                break
            aim = Limits(
                aim.bytes / max(start.trial.bytes / limits.bytes, 1),
                aim.latency / max(start.trial.latency / limits.latency, 1),
            )
        return start

    def _start(self, kept: Kept, size: float) -> _Start:
        """A trial of those widths, rounded if that is needed for `size`. Each is made once."""
        key = (*kept.values(), size if self._has_grids else None)
        if key not in self._starts:
            model = self._ranked.build(kept) if self._ranked else whole_copy(self._model)
            needs_grids = self._has_grids and self._trials.size(model) > size
            if needs_grids:
                self._round(model, size)
            trial = self._trials.add(ROUNDED if needs_grids else NARROWED, model)
            self._starts[key] = _Start(kept, model, trial, size if needs_grids else None)
        return self._starts[key]

    def _trained(self, start: _Start) -> tuple[keras.Model | None, bool]:
        """The model after one run, and whether it or its aware form is within the budget."""
        stage = None
        if start.size is not None:
            stage = ToFileSize(_bits_per_weight(start.model), start.size, self._trials.size)
        untrained = whole_copy(start.model)
        model = self._tuner.tune(self._ranked, start.kept, untrained, self._epochs, stage)
        if model is None:
            return None, False
        if start.size is not None and self._trials.size(model) > start.size + _SPARE_BYTES:
            self._round(model, start.size)  # The run was too short to steer.
        trial = self._trials.add(RETRAINED, model)
        epochs = math.ceil(_AWARE_SHARE * self._epochs)
        aware = self._adapt_to_int8(model, trial, epochs, hold_kernels=stage is not None)
        return model, trial.within_budget or (aware is not None and aware.within_budget)

    def _adapt_to_int8(
        self, model: keras.Model, trial: Trial, epochs: int, hold_kernels: bool
    ) -> Trial | None:
        """Train a quantization-aware copy, if the file of `trial` scores worse than `model`."""
        if not (epochs and self._target.is_integer and trains_plainly(model)):
            return None
        in_float = self._trials.evaluator.assess(model).findings
        pairs = zip(trial.assessment.findings, in_float, strict=True)
        costs = [new.spent - old.spent for new, old in pairs if new.spent > _INT8_COST]
        is_hopeless = not isinstance(self._trials.budget, SizeBudget) and any(
            finding.spent > 1 for finding in in_float
        )
        if max(costs, default=0) < _INT8_COST or is_hopeless:
            return None
        rows = Replayed([for_keras(batch).as_tuple() for batch in self._calibration.batches])
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "The learning-rate schedule")
                aware = quantize_aware(model, rows, verbose=0)
        except ValueError as error:
            self._trials.notes.append(f"int8 costs quality, and training for it failed: {error}")
            return None
        if isinstance(self._trials.budget, SizeBudget):  # Then nothing else is left to do.
            self._trials.progress.expect(1, epochs)
        aware = self._tuner.tune_aware(aware, epochs, hold_kernels)
        return None if aware is None else self._trials.add(AWARE, aware)

    @functools.cached_property
    def _tuner(self) -> DeviceTuner:
        progress = self._trials.progress
        return DeviceTuner(
            self._model, self._data, self._calibration, progress, self._learning_rate
        )

    @property
    def _has_grids(self) -> bool:
        return self._target.is_integer and self._target.codes_weights

    def _estimate(self, models: Iterable[keras.Model]) -> list[Costs]:
        if self._has_grids:
            for model in (models := list(models)):
                _round_plainly(model, _BITS)
        return self._target.estimate(models)

    def _round(self, model: keras.Model, size: float) -> None:
        """Put the kernels on the finest grids that fit in `size`, with error feedback."""
        rounder = Rounder(model, usable_kernels(model), [], self._calibration)

        def is_too_large(error: float) -> bool:
            rounder.round(error / rounder.count)
            return self._trials.size(model) > size

        bounds = _FINEST_ERROR, _COARSEST_ERROR
        _, error = find_flip(is_too_large, *bounds, _ROUNDING_HALVINGS, geometric=True)
        rounder.round(error / rounder.count)


def _round_plainly(model: keras.Model, bits: float) -> None:
    variables = [kernel.variable for kernel in usable_kernels(model)]
    values = list(map(to_numpy, variables))
    steps = steps_for_bits(values, None, bits * sum(own.size for own in values))
    for variable, own, step in zip(variables, values, steps, strict=True):
        assign_tied(variable, levels_of(own / step).astype("float32") * step)


def _bits_per_weight(model: keras.Model) -> float:
    """The entropy of a rounded model's kernels."""
    values = [to_numpy(kernel.variable) for kernel in usable_kernels(model)]
    counts = (np.unique(own, return_counts=True)[1] for own in values)
    return max(sum(map(order_zero_bits, counts)) / sum(own.size for own in values), _FEWEST_BITS)
