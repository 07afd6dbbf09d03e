"""How much of each metric a model may lose."""

import math
from dataclasses import dataclass, replace

import keras

from keras_iobox._compress.references import References
from keras_iobox._keras_internals.callbacks import higher_is_better

# By default a metric may lose this share of the model's gain over a constant prediction, an error
# may grow by the same share, and a score from 0 to 1 may lose a point.
_SHARE, _POINT = 0.05, 0.01
# An output with no metric may move by this share of its standard deviation.
_DISTANCE = 0.1
# However large `max_drop` is, the other metrics keep this share of their gain.
_KEPT_GAIN = 0.5
# No estimate can show a drop of exactly zero, so `max_drop=0` allows this share of the default.
_NEGLIGIBLE = 0.05
# A gain below this share of the metric's value is float32's rounding.
_ROUNDING_NOISE = 1e-6
# A lead below this share is that of a statistic, such as the mean prediction, and not of a measure.
_LEAST_LEAD = 1e-3


@dataclass(frozen=True)
class Guard:
    """The budget for one metric.

    Attributes:
        sign: 1 if a higher value is better, and -1 if a lower one is.
        baseline: The original's value on the validation rows.
        gain: How much better that is than a constant prediction's; NaN if it is no better.
        allowed: The largest drop, in the metric's units.
        output: The name of the output that it measures, if it measures just one.
    """

    metric: str
    sign: int
    baseline: float
    gain: float
    allowed: float
    output: str | None

    @property
    def is_score(self) -> bool:
        """Whether it runs from 0 to 1, as accuracy and AUC do."""
        return self.sign > 0 and 0 <= self.baseline <= 1


def distance_guard(output: str, alone: bool) -> Guard:
    """A constant prediction lies at a distance of one."""
    return Guard("distance" if alone else f"{output}_distance", -1, 0.0, 1.0, _DISTANCE, output)


def default_monitor(metrics: list[str], outputs: list[str]) -> str:
    accuracies = [name for name in metrics if "accuracy" in name or name == "acc"]
    return accuracies[0] if accuracies and len(outputs) == 1 else "loss"


def metric_guards(
    signs: dict[str, int],
    baselines: dict[str, float],
    references: list[References],
    outputs: list[str],
    regressed: list[str],
) -> list[Guard]:
    """A guard with the default budget for each metric in `signs`.

    Args:
        references: On the validation rows, and then on any others.
        regressed: The outputs that are numbers, not classes.
    """
    guards = [
        Guard(name, sign, baselines[name], _gain(name, sign, references), 0, _owner(name, outputs))
        for name, sign in signs.items()
    ]
    # A score says what a classifier is for. Its loss may then double, if it starts near zero.
    scored = {g.output for g in guards if g.is_score and g.gain > 0} - set(regressed)
    if scored:
        scored.add(None)  # The total loss.

    def allowed(guard: Guard) -> float:
        limits = [_POINT] if guard.is_score else []
        if guard.gain > 0:
            limits.append(_SHARE * guard.gain)
            own, _, perfect = references[0]
            error = guard.sign * (perfect[guard.metric] - own[guard.metric])
            if error > 0 and guard.output not in scored:
                limits.append(_SHARE * error)
        return min(limits, default=_SHARE * abs(guard.baseline))

    return [replace(guard, allowed=allowed(guard)) for guard in guards]


def _gain(metric: str, sign: int, references: list[References]) -> float:
    """The smallest gain that is one. Few validation rows may hold no example of a rare class."""
    known = [found for found in references if metric in found.constant]
    gains = [sign * (found.model[metric] - found.constant[metric]) for found in known]
    noise = _ROUNDING_NOISE * max((abs(found.model[metric]) for found in known), default=0)
    return min((gain for gain in gains if noise < gain < math.inf), default=math.nan)


def _owner(metric: str, outputs: list[str]) -> str | None:
    if len(outputs) == 1:
        return outputs[0]
    return max((name for name in outputs if metric.startswith(f"{name}_")), key=len, default=None)


def direction(model: keras.Model, metric: str, references: list[References]) -> int | None:
    """Which way a metric points: as Keras says, or else as the model leads a constant."""
    if metric.endswith("loss"):
        return -1
    higher = higher_is_better(model, metric)
    if higher is not None:
        return 1 if higher else -1
    leads = set()
    for own, constant, _ in references:
        lead = own.get(metric, 0) - constant.get(metric, 0)
        if abs(lead) > _LEAST_LEAD * abs(own.get(metric, 0)):
            leads.add(1 if lead > 0 else -1)
    return leads.pop() if len(leads) == 1 else None


def with_max_drop(guards: list[Guard], monitored: list[Guard], max_drop: float) -> list[Guard]:
    """`max_drop` for the `monitored` guards. If that is above the default, others loosen alike."""
    usual = _POINT if monitored[0].is_score else monitored[0].allowed
    looser = max(max_drop / usual, 1) if usual else 1

    def allowed(guard: Guard) -> float:
        if guard in monitored:
            return max_drop or _NEGLIGIBLE * guard.allowed
        most = (1 - _KEPT_GAIN) * guard.gain if guard.gain > 0 else math.inf
        return min(looser * guard.allowed, most)

    return [replace(guard, allowed=allowed(guard)) for guard in guards]
