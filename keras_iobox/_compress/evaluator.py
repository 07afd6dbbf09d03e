"""Judging a model against the original: what each guarded metric will lose on new rows."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import keras

from keras_iobox._compress.data import Data
from keras_iobox._compress.distances import Distances
from keras_iobox._compress.guards import Guard, distance_guard, with_max_drop
from keras_iobox._compress.metrics import Metrics
from keras_iobox._compress.rows import Predictor
from keras_iobox._methods.estimation import Estimate

# A drop must stay this many standard errors under twice its budget, which fails 1 time in 100.
_TAIL_ERRORS = 2.33
# Stands in for a budget of zero, which any drop then exceeds.
_TINY_BUDGET = 1e-30


class Finding(NamedTuple):
    """One guarded metric of one model: its value on validation rows, and its drop on new ones."""

    guard: Guard
    score: float
    drop: Estimate

    @property
    def validation_drop(self) -> float:
        drop = self.guard.sign * (self.guard.baseline - self.score)
        return drop if math.isfinite(drop) else math.inf

    def spent_at(self, errors: float) -> float:
        """The expected drop plus that many standard errors, as a share of the budget."""
        drop = self.drop.mean + errors * self.drop.error
        return drop / max(self.guard.allowed, _TINY_BUDGET) if math.isfinite(drop) else math.inf

    @property
    def spent(self) -> float:
        return self.spent_at(0)

    @property
    def risk(self) -> float:
        """At most 1 if the drop is expected within the budget, and unlikely to be twice it."""
        return max(self.spent, self.spent_at(_TAIL_ERRORS) / 2)


class Assessment(NamedTuple):
    """A finding for each guard, and every compiled metric on the validation rows."""

    findings: list[Finding]
    monitored: Finding
    metrics: dict[str, float]

    def risk(self, margin: float) -> float:
        """The largest finding's, if each expected drop must pass by `margin` standard errors."""
        return max(max(finding.risk, finding.spent_at(margin)) for finding in self.findings)


@dataclass(frozen=True, eq=False)
class Trial:
    """What is known of one model that the search made. Costs that were not measured are NaN."""

    method: str
    parameters: int
    bytes: int
    assessment: Assessment
    within_budget: bool
    latency: float = math.nan
    speedup: float = math.nan
    ram: float = math.nan

    @property
    def worst(self) -> Finding:
        """The metric that has spent the largest share of its budget."""
        return max(self.assessment.findings, key=lambda finding: finding.spent)

    @property
    def riskiest(self) -> Finding:
        return max(self.assessment.findings, key=lambda finding: finding.risk)


class Evaluator:
    """With no `monitor`, it guards each metric, and the distance of each output that has none."""

    def __init__(
        self,
        model: keras.Model,
        data: Data,
        labelled: bool,
        monitor: str | None,
        mode: str,
        max_drop: float | None,
    ) -> None:
        self._metrics = Metrics(model, data) if labelled and monitor != "distance" else None
        self.monitor = "distance"
        guards: list[Guard] = []
        if self._metrics is not None:
            self.monitor, guards = self._metrics.guards(monitor, mode)
        self._metric_count = len(guards)
        self._distances: Distances | None = None
        if self._metrics is None or (monitor is None and self._metrics.unguarded(guards)):
            self._distances = Distances(model, data)
            guards = [*guards, *self._distance_guards(self._distances.names, guards)]
        self.guards = guards
        if max_drop is not None:
            monitored = [guard for guard in self.guards if self._is_monitored(guard)]
            self.guards = with_max_drop(self.guards, monitored, max_drop)

    def _distance_guards(self, outputs: list[str], metric_guards: list[Guard]) -> list[Guard]:
        """One for each output that no metric guards, or for all if `predict` gives other ones."""
        unguarded = outputs
        if self._metrics is not None and self._metrics.outputs == outputs:
            unguarded = self._metrics.unguarded(metric_guards)
        return [distance_guard(name, alone=len(outputs) == 1) for name in unguarded]

    def _is_monitored(self, guard: Guard) -> bool:
        return self._metrics is None or guard.metric == self.monitor

    def original(self) -> Assessment:
        findings = [Finding(guard, guard.baseline, Estimate(0.0, 0.0)) for guard in self.guards]
        return self._assessment(findings, self._metrics.baselines if self._metrics else {})

    def assess(self, model: keras.Model | Predictor, must_pass: bool = False) -> Assessment:
        findings: list[Finding] = []
        scores: dict[str, float] = {}
        if self._metrics is not None:
            guards = self.guards[: self._metric_count]
            scores, drops = self._metrics.drops(model, guards, must_pass)
            findings += [
                Finding(guard, scores[guard.metric], drops[guard.metric]) for guard in guards
            ]
        if self._distances is not None:
            distances = self._distances.measure(model)
            for guard in self.guards[self._metric_count :]:
                distance = distances[str(guard.output)]
                findings.append(Finding(guard, distance.mean, distance))
        return self._assessment(findings, scores)

    def _assessment(self, findings: list[Finding], scores: dict[str, float]) -> Assessment:
        monitored = (finding for finding in findings if self._is_monitored(finding.guard))
        return Assessment(findings, max(monitored, key=lambda finding: finding.spent), scores)
