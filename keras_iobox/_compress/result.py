"""What `compress` returns or raises, and what it has to say about it."""

import math
import warnings
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import keras

from keras_iobox._compress.budgets import SizeBudget
from keras_iobox._compress.evaluator import Finding, Trial
from keras_iobox._compress.trials import Trials
from keras_iobox._compress.variables import record_shared_values
from keras_iobox._graph.copying import compile_like
from keras_iobox._graph.layers import kernels
from keras_iobox._report import Report, side_by_side

if TYPE_CHECKING:
    import pandas as pd

_INTERVAL_ERRORS = 1.96  # 95% of a Gaussian.
# Kernels that were left alone explain a small saving if they hold this share of the weights.
_MOSTLY_SKIPPED = 0.5
# Saving less than this share of the file, or losing more than this share of a metric's gain over
# a constant prediction, calls for a warning.
_LITTLE_SAVED, _MUCH_LOST = 0.1, 0.25


@dataclass(frozen=True, eq=False)
class Compression:
    """What `compress` found.

    Attributes:
        model: The new model, compiled like the original.
        bytes: The size of its `.iobox` file.
        monitor: The name of the metric that `max_drop` and the next four fields refer to.
        baseline: That metric for the original, on the validation data.
        score: That metric for `model`.
        drop: How much worse `model` is expected to be on new rows.
        interval: A 95% interval for `drop`.
        metrics: A DataFrame with a row for each guarded metric: its `baseline`, `score`, the
            original's `gain` over a constant prediction, the `drop` with its interval from `low`
            to `high`, and the drop `allowed` when there is no `max_bytes`.
        report: The two models side by side; None if making it failed.
        trials: A DataFrame of every model tried: its `method`, `parameters`, `bytes`, `score`,
            `drop` on the validation data, the metric that did `worst` for its budget, the share
            of that budget `spent` on new rows, and whether it was `within_budget`.
        skipped: Why each kernel that was left alone was, by name.
        adopted: The zeros and shared values that a kernel came with, from a file or another tool.
            Those zeros stay zero.
        notes: The warnings that were given: why little was saved, what was lost to `max_bytes`,
            or what cut the search short.
    """

    model: keras.Model = field(repr=False)
    bytes: int
    monitor: str
    baseline: float
    score: float
    drop: float
    interval: tuple[float, float]
    metrics: "pd.DataFrame" = field(repr=False)
    report: Report | None = field(repr=False)
    trials: "pd.DataFrame" = field(repr=False)
    skipped: dict[str, str]
    adopted: dict[str, str]
    notes: tuple[str, ...]


class BudgetError(ValueError):
    """No model met the budget. `closest` is the `Compression` that came nearest."""

    closest: Compression


def conclude(
    model: keras.Model,
    trials: Trials,
    inputs: Any,
    skipped: dict[str, str],
    adopted: dict[str, str],
    notes: list[str],
) -> Compression:
    """The result for the user's `model`. `notes` say what cut the search short, if anything did."""
    budget = trials.budget
    if isinstance(budget, SizeBudget):
        if not trials.best.within_budget:
            raise _budget_error(
                _result(model, trials, inputs, skipped, adopted, notes), budget.max_bytes
            )
        notes = [*notes, *_what_was_lost(trials.best, budget.max_bytes)]
    elif not notes:
        notes = _why_little_was_saved(model, trials, skipped)

    result = _result(model, trials, inputs, skipped, adopted, notes)
    for note in result.notes:
        warnings.warn(note, stacklevel=3)
    if trials.verbose:
        print(f"Kept {_summary(result)}.")
        if len(result.metrics) > 1:
            print(result.metrics.to_string(float_format="{:.4g}".format))
        if skipped:
            print(f"Left {len(skipped)} kernels alone; `skipped` says why.")
    return result


def _result(
    model: keras.Model,
    trials: Trials,
    inputs: Any,
    skipped: dict[str, str],
    adopted: dict[str, str],
    notes: list[str],
) -> Compression:
    """`inputs` give the report its shapes."""
    import pandas as pd

    best, small = trials.best, trials.best_model()
    if best is not trials.original:
        record_shared_values(small)
    if model.compiled:
        compile_like(small, model)
    try:
        metrics = [trials.original.assessment.metrics, best.assessment.metrics]
        report = side_by_side(model, small, metrics, inputs)
    except (Exception, KeyboardInterrupt) as error:  # The model matters more than its report.
        report = None
        notes = [*notes, f"The result has no report, because of {error!r}."]

    monitored, findings = best.assessment.monitored, best.assessment.findings
    return Compression(
        model=small,
        bytes=best.bytes,
        monitor=trials.evaluator.monitor,
        baseline=monitored.guard.baseline,
        score=monitored.score,
        drop=monitored.drop.mean,
        interval=_interval(monitored),
        metrics=pd.DataFrame(map(_metric_row, findings), [f.guard.metric for f in findings]),
        report=report,
        trials=pd.DataFrame(map(_trial_row, trials.all)),
        skipped=skipped,
        adopted=adopted,
        notes=tuple(notes),
    )


def _budget_error(closest: Compression, max_bytes: int) -> BudgetError:
    left = "".join(f"\n  Left alone: {name}: {why}" for name, why in closest.skipped.items())
    error = BudgetError(
        f"No model fits in max_bytes={max_bytes:,}. The closest has {_summary(closest)}. "
        f"It is this error's `closest`. Allow more bytes. {' '.join(closest.notes)}{left}"
    )
    error.closest = closest
    return error


def _interval(finding: Finding) -> tuple[float, float]:
    mean, error = finding.drop
    return mean - _INTERVAL_ERRORS * error, mean + _INTERVAL_ERRORS * error


def _metric_row(finding: Finding) -> dict[str, float]:
    guard, (low, high) = finding.guard, _interval(finding)
    values = {"baseline": guard.baseline, "score": finding.score, "gain": guard.gain}
    return values | {"drop": finding.drop.mean, "low": low, "high": high, "allowed": guard.allowed}


def _trial_row(trial: Trial) -> dict[str, Any]:
    return {
        "method": trial.method,
        "parameters": trial.parameters,
        "bytes": trial.bytes,
        "score": trial.assessment.monitored.score,
        "drop": trial.assessment.monitored.validation_drop,
        "worst": trial.worst.guard.metric,
        "spent": trial.worst.spent,
        "within_budget": trial.within_budget,
    }


def _summary(result: Compression) -> str:
    low, high = result.interval
    return (
        f"{result.bytes:,} bytes, with {result.monitor} {result.score:.4g} against the original's "
        f"{result.baseline:.4g}; on new rows, expect a drop of {result.drop:.2g} "
        f"({low:.2g} to {high:.2g})"
    )


def _why_little_was_saved(model: keras.Model, trials: Trials, skipped: dict[str, str]) -> list[str]:
    original, best = trials.original, trials.best
    smaller = [trial for trial in trials.all if trial.bytes < (1 - _LITTLE_SAVED) * original.bytes]
    if best in smaller:
        return []
    saved = f"`compress` saved only {original.bytes - best.bytes:,} of {original.bytes:,} bytes"
    sizes = {kernel.name: kernel.variable.shape for kernel in kernels(model)}
    left = {name: math.prod(sizes[name]) for name in skipped}
    share = sum(left.values()) / original.parameters
    if share > _MOSTLY_SKIPPED:
        largest = max(left, key=lambda name: left[name])
        return [
            f"{saved}, because {share:.0%} of the weights are in kernels that it must leave alone, "
            f"such as {largest}: {skipped[largest]}. To compress a frozen layer, set its "
            "`trainable = True`."
        ]
    if not smaller:
        return [f"{saved}, because the file holds little but its architecture and assets."]
    closest = min(smaller, key=lambda trial: trial.riskiest.risk).riskiest
    low, high = _interval(closest)
    return [
        f"{saved}, because no smaller model was sure enough to keep {closest.guard.metric} within "
        f"{closest.guard.allowed:.2g}: the best would lose {low:.2g} to {high:.2g}. Pass more "
        "validation rows or a larger `max_drop`, or name the one metric that matters in `monitor`."
    ]


def _what_was_lost(best: Trial, max_bytes: int) -> list[str]:
    lost = [
        f"{finding.guard.metric} went from {finding.guard.baseline:.4g} to {finding.score:.4g}"
        for finding in best.assessment.findings
        if finding.drop.mean > _MUCH_LOST * finding.guard.gain
    ]
    if not lost:
        return []
    return [
        f"To fit in max_bytes={max_bytes:,}, the model gave up much of its lead over a constant "
        f"prediction: {'; '.join(lost)}. Allow more bytes."
    ]
