"""The search for the best model within a budget: first by rounding alone, then by fine-tuning."""

import functools
import math
import warnings
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import keras
import numpy as np

from keras_iobox._compress.data import Data
from keras_iobox._compress.guards import Guard
from keras_iobox._compress.rounder import Rounder, vectors
from keras_iobox._compress.rows import method, reset_states
from keras_iobox._compress.trials import ONE_SIZE, Trial, Trials
from keras_iobox._compress.widths import Widths
from keras_iobox._data import to_numpy, unpack
from keras_iobox._files.compact import file_size
from keras_iobox._graph.copying import compile_like
from keras_iobox._graph.layers import Kernel, kernels
from keras_iobox._graph.surgery import narrow_copy
from keras_iobox._methods.rate import rms
from keras_iobox._pruning.calibration import Calibration
from keras_iobox._training.hold import can_be_tied
from keras_iobox._training.rate_aware import RateAware
from keras_iobox._training.state import ineligible

# How far narrowing alone may move the outputs, before rounding and before fine-tuning.
_ROUNDING_DISTANCE, _TUNING_DISTANCE = 0.06, 0.4
# Bits for each weight that a width is chosen to leave. The best lies between these.
_SPARSE, _DENSE = 0.7, 1.25
_SIZES = 5
# A small model's sizes are noisy and its trials cheap, so it gets one more width in each direction.
_SMALL_MODEL = 100_000
_MOST_BITS = 5
# The most squared output error that rounding the biases and scales of a tuned model may add.
_VECTOR_ERROR, _VECTOR_BITS = 1e-3, 5.5


def sort_kernels(model: keras.Model) -> tuple[list[Kernel], dict[str, str]]:
    """The kernels that may be compressed, and why the others may not."""
    usable, skipped, found = [], {}, kernels(model)
    bound = {id(kernel.place.owner) for kernel in found if not can_be_tied(kernel.variable)}
    for kernel in found:
        if reason := ineligible(kernel):
            skipped[kernel.name] = reason
        elif id(kernel.place.owner) in bound:
            skipped[kernel.name] = "its layer's constraint leaves no room for shared values"
        else:
            usable.append(kernel)
    return usable, skipped


def _last_true(
    holds: Callable[[float], bool],
    start: float,
    reach: int,
    halvings: int,
    alike: Callable[[float, float], bool],
) -> float:
    """Search by factors of four, then by bisection, for where `holds` turns false as x grows.

    Bisection ends early if its two ends are `alike`.
    """
    low = high = start
    upward = holds(start)
    for _ in range(reach):
        low, high = (high, 4 * high) if upward else (low / 4, low)
        if holds(high if upward else low) != upward:
            break
    else:
        return high if upward else low
    for _ in range(halvings):
        if alike(low, high):
            break
        middle = math.sqrt(low * high)
        low, high = (middle, high) if holds(middle) else (low, middle)
    return low


class _Probe(NamedTuple):
    """A size that was tried, and its risk, which is 1 at the edge of the budget."""

    size: float
    risk: float


def _size_between(too_few: _Probe, enough: _Probe) -> float:
    """Where their line over log size meets the budget, but not near an end, as risks are noisy."""
    share = 0.5
    if enough.risk < 1 < too_few.risk < math.inf:
        share = min(max((too_few.risk - 1) / (too_few.risk - enough.risk), 0.3), 0.7)
    return too_few.size * (enough.size / too_few.size) ** share


class Search:
    def __init__(
        self, widths: Widths, data: Data, calibration: Calibration, trials: Trials
    ) -> None:
        self._widths, self._data, self._calibration = widths, data, calibration
        self._trials, self._max_bytes = trials, trials.max_bytes
        self._error = 0.01
        self._rounded: dict[int, dict[float, Trial]] = defaultdict(dict)
        self._spare_bytes = 0.0

    def by_rounding(self, thorough: bool) -> None:
        """With `thorough`, also at narrower or wider widths, for as long as that gains."""
        parameters = 8 * self._max_bytes / _DENSE if self._max_bytes else 0
        distance = _TUNING_DISTANCE if self._max_bytes else _ROUNDING_DISTANCE
        first = self._widths.narrowest(parameters, distance)
        reached = {first: self._round(first, 5 if thorough else 1)}
        if not thorough:
            if first and reached[first][0] and not self._max_bytes:
                self._round(0, 1)
            return
        is_small = self._trials.all[0].parameters <= _SMALL_MODEL
        for direction in (-1, 1):
            best = rung = first
            while 0 <= rung + direction < len(self._widths):
                rung += direction
                reached[rung] = self._round(rung, 5)
                outside = reached[best][0] and (direction > 0) == bool(self._max_bytes)
                if outside or reached[rung] < reached[best]:
                    best = rung
                elif reached[rung][0] or abs(rung - best) > (1 if is_small else 0):
                    break
            if best != first and not is_small:
                break

    def _round(self, rung: int, halvings: int) -> tuple:
        """Find the price of a bit that just meets the budget. Gives the best rank reached."""
        model, found = self._widths.build(rung), self._rounded[rung]
        rounder = Rounder(model, sort_kernels(model)[0], vectors(model), self._calibration)

        def is_cautious(error: float) -> bool:
            if error not in found:
                rounder.round(error / rounder.count)
                found[error] = self._trials.add("rounded", model)
            return found[error].within_budget != bool(self._max_bytes)

        def of_one_size(fine: float, coarse: float) -> bool:
            return found[fine].bytes <= ONE_SIZE * found[coarse].bytes

        # If narrowing has used up the budget for the metric, no finer rounding will help.
        reach = 4 if rung and not self._max_bytes else 10
        error = _last_true(is_cautious, self._error, reach, halvings, of_one_size)
        if any(trial.within_budget for trial in found.values()):
            self._error = error
        return min(map(self._trials.rank, found.values()))

    def by_fine_tuning(self, epochs: int) -> None:
        if self._max_bytes:
            self._tune_at_size(self._max_bytes, epochs)
        else:
            self._tune_sizes(epochs)

    def _rung(self, size: float, density: float) -> int:
        rung = self._widths.narrowest(8 * size / density, _TUNING_DISTANCE)
        while self._max_bytes and rung + 1 < len(self._widths):
            if _bytes_beside(self._widths.build(rung)) <= 0.8 * size:
                break
            rung += 1
        return rung

    def _tune_at_size(self, size: int, epochs: int) -> None:
        """Two learning rates, one more on the better side, and the best on a narrower model."""
        wide, narrow = self._rung(size, _SPARSE), self._rung(size, _DENSE)

        @functools.cache
        def rank(boldness: float) -> tuple:
            trial = self._tune(wide, size, epochs, boldness)
            return self._trials.rank(trial) if trial else (True, math.inf)

        best = min((2, 4) if rank(1) > rank(2) else (1, 0.5), key=rank)
        if narrow != wide:
            self._tune(narrow, size, epochs, best)

    def _tune_sizes(self, epochs: int) -> None:
        """Halve the size until it is too small, then close in. The first size picks the rate."""
        best = self._trials.best
        enough, too_few = _Probe(best.bytes, best.riskiest.risk), None
        size, trained, choices = best.bytes / 2.5, 0, [1, 2]
        for _ in range(2 * _SIZES):
            rung = self._rung(size, math.sqrt(_SPARSE * _DENSE))
            found = {b: trial for b in choices if (trial := self._tune(rung, size, epochs, b))}
            if found:
                choices, trained = [min(found, key=lambda b: found[b].riskiest.risk)], trained + 1
            risk = min((trial.riskiest.risk for trial in found.values()), default=math.inf)
            if within := [trial.bytes for trial in found.values() if trial.within_budget]:
                enough = _Probe(min(size, *within), risk)
            else:
                too_few = _Probe(size, risk)
            if trained == _SIZES or (too_few and too_few.size > 0.93 * enough.size):
                return
            size = _size_between(too_few, enough) if too_few else enough.size / 2

    def _tune(self, rung: int, size: float, epochs: int, boldness: float) -> Trial | None:
        """None if the size leaves nothing for the kernels, or if training diverges."""
        model = self._widths.build(rung)
        usable = sort_kernels(model)[0]
        weights = np.concatenate([to_numpy(kernel.variable).ravel() for kernel in usable])
        room = 0.997 * size - _bytes_beside(model) + self._spare_bytes
        if (bits := min(8 * room / len(weights), _MOST_BITS)) < 0.005:
            return None
        # A share of the grids' steps, which halve with each further bit; more in a short fit.
        share = min(max(2 / math.sqrt(epochs * self._data.steps), 0.007), 0.08)
        rate = boldness * share * rms(weights) * 2 ** (1 - max(bits, 1))
        if not self._fit(model, usable, bits, rate, epochs):
            return None
        reset_states(model)
        model = narrow_copy(model)
        compile_like(model, self._widths.model)
        rounder = Rounder(model, [], vectors(model), self._calibration)
        for coarser in (1, 4, 16, 64):
            rounder.round(coarser * min(_VECTOR_ERROR, self._error / 4) / max(rounder.count, 1))
            reached = file_size(model, ".iobox")
            if coarser == 1 and bits < _MOST_BITS and reached > size:
                self._spare_bytes += 0.997 * size - reached
            if not self._max_bytes or reached <= size:
                break
        return self._trials.add("fine-tuned", model)

    def _fit(
        self, model: keras.Model, usable: list[Kernel], bits: float, rate: float, epochs: int
    ) -> bool:
        steps = epochs * self._data.steps
        schedule = keras.optimizers.schedules.CosineDecay(
            0.0, steps - steps // 50, warmup_target=rate, warmup_steps=steps // 50
        )
        # A long memory averages out the noise of rounding, if the fit is long enough to afford it.
        momentum = min(max(1 - 100 / steps, 0.9), 0.97)
        balance = balanced_loss_weights(model, self._trials.evaluator.guards)
        compile_like(model, model, optimizer=keras.optimizers.Adam(schedule, momentum), **balance)
        owners = {id(kernel.place.owner) for kernel in usable}
        stage = RateAware(
            bits,
            layers=lambda layer: id(layer) in owners,
            start_from_epoch=0,
            end_epoch=epochs / 2,
        )
        callbacks: list[Any] = [stage, keras.callbacks.TerminateOnNaN()]
        if self._trials.verbose == 1:
            bar = keras.utils.Progbar(epochs, unit_name="epoch")
            show = keras.callbacks.LambdaCallback(
                on_epoch_end=lambda epoch, _: bar.update(epoch + 1)
            )
            callbacks.append(show)
        x, y, sample_weight = unpack(self._data.train)
        options = {"sample_weight": sample_weight, "verbose": 0, **self._data.fit_options}
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The loss is not finite")
            fit = method(model, "fit")
            history = fit(x, y, epochs=epochs, callbacks=callbacks, **options).history
        return stage.result is not None and bool(np.isfinite(history.get("loss", 0)).all())


def balanced_loss_weights(model: keras.Model, guards: list[Guard]) -> dict[str, Any]:
    """The `compile` argument under which each output's loss counts by the share of its budget."""
    own = {g.output: g for g in guards if g.metric == f"{g.output}_loss" and g.gain > 0}
    total = next((guard.gain for guard in guards if guard.metric == "loss"), math.nan)
    named = isinstance(model.loss, dict)
    names = list(model.loss) if named else getattr(model, "output_names", None) or []
    if len(names) < 2 or set(names) != set(own) or not total > 0:
        return {}
    # Together they gain as much as before, so that regularizers keep their strength.
    scale = total / sum(guard.gain / guard.allowed for guard in own.values())
    weights = {name: scale / own[name].allowed for name in names}
    return {"loss_weights": weights if named else list(weights.values())}


def can_shrink(model: keras.Model, size: int) -> bool:
    """Whether the weights that may change take up more than a trifle of a file of `size` bytes."""
    variables = [*(kernel.variable for kernel in sort_kernels(model)[0]), *vectors(model)]
    return ONE_SIZE * (size - sum(4 * math.prod(v.shape) for v in variables)) < size


def _bytes_beside(model: keras.Model) -> float:
    """What the file will hold beside the kernels: the architecture, biases and frozen layers."""
    small = vectors(model)
    variables = [*(kernel.variable for kernel in sort_kernels(model)[0]), *small]
    originals = [to_numpy(variable) for variable in variables]
    for variable, values in zip(variables, originals, strict=True):
        variable.assign(np.zeros_like(values))
    size = file_size(model, ".iobox")
    for variable, values in zip(variables, originals, strict=True):
        variable.assign(values)
    return size + 4 * len(variables) + _VECTOR_BITS / 8 * sum(math.prod(v.shape) for v in small)
