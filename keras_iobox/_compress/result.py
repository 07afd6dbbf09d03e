"""What `compress` returns or raises, and what it has to say about it."""

import builtins
import math
import os
import warnings
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import keras

from keras_iobox._compress.budgets import SizeBudget
from keras_iobox._compress.evaluator import Finding, Trial
from keras_iobox._compress.target import Target
from keras_iobox._compress.trials import FINE_TUNED, ROUNDED, Trials
from keras_iobox._compress.variables import record_shared_values
from keras_iobox._files import storage
from keras_iobox._graph.copying import compile_like
from keras_iobox._graph.layers import kernels
from keras_iobox._report import Report, side_by_side

if TYPE_CHECKING:
    import pandas as pd

_KIB = 1024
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
        model: The new model, compiled like the original. An int8 file was made from it, and
            rounds what it computes.
        target: The kind of file, as a `Target`.
        bytes: The size of the file; for `"ethos-u"`, the flash that Vela reports for it.
        latency: The file's seconds for one example. None for Keras's files without `min_speedup`.
        speedup: The latency of the original's file, over that.
        ram: The bytes of an int8 file's activations at their peak; for `"ethos-u"`, Vela's SRAM.
        monitor: The name of the metric that `max_drop` and the next four fields refer to.
        baseline: That metric for the original, on the validation data.
        score: That metric for the file.
        drop: How much worse the file is expected to be on new rows.
        interval: A 95% interval for `drop`.
        metrics: A DataFrame with a row for each guarded metric: its `baseline`, `score`, the
            original's `gain` over a constant prediction, the `drop` with its interval from `low`
            to `high`, and the drop `allowed` when there is no `max_bytes`.
        report: The two models side by side; None if making it failed.
        trials: A DataFrame of every model tried: its `method`, `parameters`, `bytes`; `latency`,
            `speedup` and `ram` where measured; `score`, `drop` on the validation data, the metric
            that did `worst` for its budget, the share of that budget `spent` on new rows, and
            whether it was `within_budget`.
        skipped: Why each kernel that was left alone was, by name.
        adopted: The zeros and shared values that a kernel came with, from a file or another tool.
            Those zeros stay zero.
        notes: The warnings that were given: why little was saved, what was lost to `max_bytes`,
            or what cut the search short.
        content: The file that was measured and scored, which `save` writes.
    """

    model: keras.Model = field(repr=False)
    target: Target
    bytes: int
    latency: float | None
    speedup: float | None
    ram: int | None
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
    content: builtins.bytes = field(repr=False)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the very file that was scored, whole or not at all. Later training is not in it."""
        if not os.fspath(path).endswith(self.target.suffix):
            raise ValueError(
                f"This result is a file for the target {self.target.name!r}, so `path` must end in "
                f"{self.target.suffix!r}. For another format, pass `target=` to `compress`, or "
                f"`result.model` to `save_compact` or `export`. Received: path={path!r}"
            )
        storage.write(os.fspath(path), self.content)


class BudgetError(ValueError):
    """No model met the budget. `closest` is the `Compression` that came nearest."""

    closest: Compression


class Original(NamedTuple):
    """The user's model, `inputs` that give the report its shapes, and facts on its kernels."""

    model: keras.Model
    inputs: Any
    skipped: dict[str, str]
    adopted: dict[str, str]


def conclude(original: Original, trials: Trials) -> Compression:
    budget, notes = trials.budget, [*trials.notes, *trials.target.notes]
    if not trials.best.within_budget:
        raise _budget_error(_result(original, trials, notes), trials)
    if isinstance(budget, SizeBudget):
        notes += _what_was_lost(trials.best, budget)
    elif not trials.notes:
        notes += _why_little_was_saved(original, trials)

    result = _result(original, trials, notes)
    for note in result.notes:
        warnings.warn(note, stacklevel=3)
    if trials.verbose:
        print(f"Kept {_summary(result)}.")
        if len(result.metrics) > 1:
            print(result.metrics.to_string(float_format="{:.4g}".format))
        if original.skipped:
            print(f"Left {len(original.skipped)} kernels alone; `skipped` says why.")
    return result


def _result(original: Original, trials: Trials, notes: list[str]) -> Compression:
    import pandas as pd

    best, small = trials.best, trials.best_model()
    if best.method in (ROUNDED, FINE_TUNED):
        record_shared_values(small)
    trials.scope.restore(small)
    if original.model.compiled:
        compile_like(small, original.model)
    try:
        report = _report(original, small, trials)
    except (Exception, KeyboardInterrupt) as error:  # The model matters more than its report.
        report = None
        notes = [*notes, f"The result has no report, because of {error!r}."]

    monitored, findings = best.assessment.monitored, best.assessment.findings
    is_timed = not math.isnan(best.latency)
    return Compression(
        model=small,
        target=trials.target.settings,
        bytes=best.bytes,
        latency=best.latency if is_timed else None,
        speedup=best.speedup if is_timed else None,
        ram=None if math.isnan(best.ram) else int(best.ram),
        monitor=trials.evaluator.monitor,
        baseline=monitored.guard.baseline,
        score=monitored.score,
        drop=monitored.drop.mean,
        interval=_interval(monitored),
        metrics=pd.DataFrame(map(_metric_row, findings), [f.guard.metric for f in findings]),
        report=report,
        trials=pd.DataFrame(map(_trial_row, trials.all)),
        skipped=original.skipped,
        adopted=original.adopted,
        notes=tuple(notes),
        content=trials.best_file(),
    )


def _report(original: Original, small: keras.Model, trials: Trials) -> Report:
    """The two models side by side, and below them what a runtime measured of their files."""
    metrics = [trials.evaluator.original().metrics, trials.best.assessment.metrics]
    before, after, name = trials.original, trials.best, trials.target.settings.name
    written = [{trials.target.settings.suffix: trial.bytes} for trial in (before, after)]
    if before.parameters != original.model.count_params():  # It had adapters or dead units.
        written[0] = {}
    report = side_by_side(original.model, small, metrics, original.inputs, written)
    rows = {
        f"{name} KiB": (before.bytes / _KIB, after.bytes / _KIB),
        "latency, ms": (1e3 * before.latency, 1e3 * after.latency),
        "RAM, KiB": (before.ram / _KIB, after.ram / _KIB),
    }
    for label, (old, new) in rows.items():
        if not math.isnan(before.latency) and not math.isnan(old):
            report.totals.loc[label] = old, new, old / new
    return report


def _budget_error(closest: Compression, trials: Trials) -> BudgetError:
    budget = trials.budget
    if not isinstance(budget, SizeBudget):
        guard = trials.best.riskiest.guard
        problem = f"No int8 file is sure enough to keep {guard.metric} within {guard.allowed:.2g}"
        advice = "Allow a larger `max_drop`, or pass more `epochs` or more validation rows."
    elif budget.min_speedup:
        problem, advice = f"No model meets {budget}", "Ask for less."
    else:
        problem, advice = f"No model fits in {budget}", "Allow more bytes."
    left = "".join(f"\n  Left alone: {name}: {why}" for name, why in closest.skipped.items())
    error = BudgetError(
        f"{problem}. The closest has {_summary(closest)}. "
        f"It is this error's `closest`. {advice} {' '.join(closest.notes)}{left}"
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
    costs = {"latency": trial.latency, "speedup": trial.speedup, "ram": trial.ram}
    return {
        "method": trial.method,
        "parameters": trial.parameters,
        "bytes": trial.bytes,
        **{name: value for name, value in costs.items() if not math.isnan(value)},
        "score": trial.assessment.monitored.score,
        "drop": trial.assessment.monitored.validation_drop,
        "worst": trial.worst.guard.metric,
        "spent": trial.worst.spent,
        "within_budget": trial.within_budget,
    }


def _summary(result: Compression) -> str:
    low, high = result.interval
    speed = "" if result.speedup is None else f" at {result.speedup:.2f} times the speed"
    return (
        f"{result.bytes:,} bytes{speed}, with {result.monitor} {result.score:.4g} against the "
        f"original's {result.baseline:.4g}; on new rows, expect a drop of {result.drop:.2g} "
        f"({low:.2g} to {high:.2g})"
    )


def _why_little_was_saved(given: Original, trials: Trials) -> list[str]:
    model, skipped = given.model, given.skipped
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
            f"such as {largest}: {skipped[largest]}."
        ]
    if not smaller and not trials.target.codes_weights:
        return [f"{saved}, because an int8 file shrinks only by losing units, and few can go."]
    if not smaller:
        return [f"{saved}, because the file holds little but its architecture and assets."]
    closest = min(smaller, key=lambda trial: trial.riskiest.risk).riskiest
    low, high = _interval(closest)
    return [
        f"{saved}, because no smaller model was sure enough to keep {closest.guard.metric} within "
        f"{closest.guard.allowed:.2g}: the best would lose {low:.2g} to {high:.2g}. Pass more "
        "validation rows or a larger `max_drop`, or name the one metric that matters in `monitor`."
    ]


def _what_was_lost(best: Trial, budget: SizeBudget) -> list[str]:
    lost = [
        f"{finding.guard.metric} went from {finding.guard.baseline:.4g} to {finding.score:.4g}"
        for finding in best.assessment.findings
        if finding.drop.mean > _MUCH_LOST * finding.guard.gain
    ]
    if not lost:
        return []
    advice = "Ask for less." if budget.min_speedup else "Allow more bytes."
    return [
        f"To fit in {budget}, the model gave up much of its lead over a constant "
        f"prediction: {'; '.join(lost)}. {advice}"
    ]
