"""The compiled metrics, on the validation rows and on rows with simulated labels."""

import itertools
import math
from collections.abc import Iterable

import keras
import numpy as np

from keras_iobox._compress.data import LARGE_MODEL, Data
from keras_iobox._compress.guards import Guard, default_monitor, direction, metric_guards
from keras_iobox._compress.heads import Head, Numbers
from keras_iobox._compress.references import Outputs, outputs_for
from keras_iobox._compress.rows import Predictor, Reading, RelabelledRows, Rows, interleaved
from keras_iobox._data import Batch, to_numpy
from keras_iobox._methods.estimation import Estimate, Measured, combine, measure
from keras_iobox._pruning.calibration import blaming

# A standard error comes from the spread between this many batches.
_VALIDATION_BATCHES, _SIMULATED_BATCHES = 32, 16
_FEWEST_ROWS_A_BATCH = 4
# Batches may be up to this factor larger, if the rows then divide evenly.
_LARGER_BATCHES = 1.3
# Few rows get new labels up to this many times, which averages out the chance in the labels.
_MOST_DRAWS = 4
# A large model with room for only so few rows runs once for that many draws, where it can.
_FEW_ROWS, _SHARED_DRAWS = 1024, 16
# A score loses at least about this much of its gain, for each share that the loss loses of its own.
_SCORE_PER_LOSS = 0.4
# A drop this many standard errors over its budget needs no second opinion.
_HOPELESS_ERRORS = 3


def checked_readings(model: keras.Model, rows: Rows, name: str) -> dict[str, Reading]:
    with blaming(name, model):
        readings = rows.evaluate(model)
    if "loss" in readings and not math.isfinite(readings["loss"].value):
        raise ValueError(
            f"The model's loss on `{name}` is {readings['loss'].value}, and must be finite. "
            "Look for gaps (NaN) in the data, and for labels out of range."
        )
    return readings


class _Comparison:
    """Fixed rows, and what the original scores on them."""

    def __init__(
        self,
        model: keras.Model,
        rows: Rows | RelabelledRows,
        readings: dict[str, Reading],
        draws: int,
    ) -> None:
        self.rows, self.readings, self._draws = rows, readings, draws
        self._penalty = _penalty(model)

    def read(self, model: keras.Model | Predictor) -> dict[str, Reading]:
        readings = self.rows.evaluate(model)
        if "loss" in readings and not isinstance(model, Predictor):
            # Fewer weights pay a smaller penalty, which must not hide worse predictions.
            saved = max(self._penalty - _penalty(model), 0)
            readings["loss"] = readings["loss"]._replace(value=readings["loss"].value + saved)
        return readings

    def drop(self, readings: dict[str, Reading], guard: Guard) -> Measured:
        old, new = self.readings[guard.metric], readings[guard.metric]
        batches = np.nan_to_num(old.batches - new.batches, posinf=0, neginf=0)
        return measure(guard.sign * (old.value - new.value), batches, self.rows.sizes, self._draws)


class Metrics:
    def __init__(self, model: keras.Model, data: Data) -> None:
        self._model, self._limits = model, data.limits
        rows = Rows(self._in_batches(data.validation, _VALIDATION_BATCHES))
        readings = checked_readings(model, rows, "validation_data")
        self._validation = _Comparison(model, rows, readings, 1)
        self.baselines = {name: reading.value for name, reading in readings.items()}

        sample = data.limits.batches(data.validation_sample(data.limits.rows))
        outputs = Outputs(model, sample)
        self.outputs, self._heads = outputs.names, outputs.heads()
        self._references = [outputs.references(sample, self._heads)]
        self._simulated: _Comparison | None = None
        heads = {place: head for place, head in self._heads.items() if head is not None}
        all_recognised = heads and len(heads) == len(self._heads)
        if all_recognised:
            self._simulate(data.unseen(), heads, sample[0].y)
        elif data.withheld and _labelled_alike(data.withheld[0], sample[0]):
            # Their own labels serve too, though the original has had the advantage of them.
            rows = Rows(self._in_batches(data.withheld, _SIMULATED_BATCHES))
            self._simulated = _Comparison(model, rows, rows.evaluate(model), 1)

    def _finite_metrics(self) -> list[str]:
        return [name for name, value in self.baselines.items() if math.isfinite(value)]

    def _in_batches(self, parts: list[Batch], count: int) -> list[Batch]:
        """About `count` batches; of one size if possible, since each size is compiled anew."""
        rows = sum(part.size for part in parts)
        least = max(math.ceil(rows / count), _FEWEST_ROWS_A_BATCH)
        near = range(least, math.ceil(_LARGER_BATCHES * least))
        size = next((own for own in near if rows % own == 0), least)
        return interleaved(self._limits.batches(parts, size))

    def _simulate(self, parts: list[Batch], heads: dict[int, Head], structure: object) -> None:
        """Label `parts` by drawing from the original's predictions."""
        rng = np.random.default_rng(0)
        batches = self._in_batches(parts, _SIMULATED_BATCHES)
        if len(parts) == 1 and len(batches) > 1:  # Batches of one size need one compilation.
            batches = [batch for batch in batches if batch.size == batches[0].size]
        outputs = Outputs(self._model, batches)
        others = outputs_for(self._model, batches[len(outputs.batches) :])
        others = (list(map(to_numpy, keras.tree.flatten(nest))) for nest in others)

        def labelled(batch: Batch, arrays: list[np.ndarray]) -> Batch:
            labels = [head.draw(arrays[place], rng) for place, head in heads.items()]
            return batch._replace(y=keras.tree.pack_sequence_as(structure, labels))

        # Together the draws stay under twice the rows of a full sample. A row with a label at each
        # of many positions averages out the chance by itself.
        positions = min(math.prod(outputs.arrays[0][place].shape[1:-1]) for place in heads)
        count = positions * sum(batch.size for batch in batches)
        draws = min(max(2 * self._limits.rows // count - 1, 1), _MOST_DRAWS)
        is_slow = self._model.count_params() > LARGE_MODEL and self._limits.rows <= _FEW_ROWS
        runs_once = is_slow and outputs.decide_the_scores()
        draws = _SHARED_DRAWS if runs_once else draws
        arrays: Iterable[list[np.ndarray]] = itertools.chain(outputs.arrays, others)
        arrays = list(arrays) if runs_once else arrays
        pairs = zip(batches, arrays, strict=True)
        by_batch = [[labelled(*pair) for _ in range(draws)] for pair in pairs]
        drawn = [own[draw] for draw in range(draws) for own in by_batch]
        rows: Rows | RelabelledRows
        if runs_once:
            rows = RelabelledRows(by_batch, outputs.structure)
            readings = rows.score(self._model, arrays)
        else:
            rows = Rows(drawn)
            readings = rows.evaluate(self._model)
        if all(math.isfinite(readings[name].value) for name in self._finite_metrics()):
            self._simulated = _Comparison(self._model, rows, readings, draws)
            self._references.append(outputs.references(drawn, self._heads))

    def guards(self, monitor: str | None, mode: str) -> tuple[str, list[Guard]]:
        """The metric to report, and guards for `monitor`, or for every informative metric."""
        name = monitor or default_monitor(list(self.baselines), self.outputs)
        name = name if name in self.baselines else name.removeprefix("val_")
        signs = {name: self._direction(name, monitor, mode)}
        if monitor is None:
            for other in self._finite_metrics():
                sign = direction(self._model, other, self._references)
                if sign is not None:
                    signs.setdefault(other, sign)
        regressed = [
            self.outputs[i] for i, head in self._heads.items() if isinstance(head, Numbers)
        ]
        guards = metric_guards(signs, self.baselines, self._references, self.outputs, regressed)
        return name, [g for g in guards if g.metric == name or g.gain > 0 or g.is_score]

    def _direction(self, name: str, monitor: str | None, mode: str) -> int:
        if name not in self.baselines:
            raise ValueError(
                f"`monitor` must be one of the model's compiled metrics, {list(self.baselines)}. "
                f"Received: monitor={monitor!r}"
            )
        if not math.isfinite(self.baselines[name]):
            raise ValueError(
                f"The model's {name} on the validation data is {self.baselines[name]}, and a "
                "budget needs a finite number. Choose another `monitor`."
            )
        if mode != "auto":
            return 1 if mode == "max" else -1
        sign = direction(self._model, name, self._references)
        if sign is None:
            raise ValueError(
                f"Keras cannot tell whether a higher or a lower {name!r} is better. "
                'Pass `mode="max"` or `mode="min"`.'
            )
        return sign

    def unguarded(self, guards: list[Guard]) -> list[str]:
        """The outputs that could turn into a constant without any of `guards` noticing."""
        guarded = {guard.output for guard in guards if guard.gain > 0}
        return [name for name in self.outputs if name not in guarded]

    def drops(
        self, model: keras.Model | Predictor, guards: list[Guard], must_pass: bool
    ) -> tuple[dict[str, float], dict[str, Estimate]]:
        """Each metric on the validation rows, and each guarded one's drop on new rows.

        A model that `must_pass` its guards, and plainly does not, is run on no further rows.
        """
        readings = self._validation.read(model)
        scores = {name: reading.value for name, reading in readings.items()}
        measured = {guard: self._validation.drop(readings, guard) for guard in guards}
        is_hopeless = any(
            m.drop - _HOPELESS_ERRORS * m.error > g.allowed for g, m in measured.items()
        )
        if self._simulated is None or (must_pass and is_hopeless):
            return scores, {g.metric: Estimate(m.drop, m.error) for g, m in measured.items()}

        readings = self._simulated.read(model)
        simulated = {guard: self._simulated.drop(readings, guard) for guard in guards}
        losses = [guard for guard in guards if guard.metric.endswith("loss") and guard.gain > 0]
        lost_share = {guard.output: simulated[guard].drop / guard.gain for guard in losses}
        rows = int(self._validation.rows.sizes.sum())
        estimates = {}
        for guard in guards:
            least = 0.0
            if guard.is_score and guard.gain > 0:
                least = _SCORE_PER_LOSS * guard.gain * lost_share.get(guard.output, 0)
            estimates[guard.metric] = combine(measured[guard], rows, simulated[guard], least)
        return scores, estimates


def _labelled_alike(first: Batch, second: Batch) -> bool:
    """Whether both have labels, or neither has."""
    return (first.y is None) == (second.y is None)


def _penalty(model: keras.Model) -> float:
    penalised = (weight for weight in model.trainable_weights if weight.regularizer is not None)
    return sum(float(to_numpy(weight.regularizer(weight))) for weight in penalised)
