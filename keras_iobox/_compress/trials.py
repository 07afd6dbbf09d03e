"""The models that a search has tried, and the best of them."""

import math
from dataclasses import dataclass

import keras
import numpy as np

from keras_iobox._compress.evaluator import Assessment, Evaluator, Finding
from keras_iobox._files.compact import file_size

# Files that differ by less than this factor are of one size, and the most faithful is kept.
ONE_SIZE = 1.02
# Rounding tries dozens of nearly equal models, and the smallest that passes has usually been lucky.
# So a rounded model must pass by this many standard errors.
_LUCK = 0.5


@dataclass(frozen=True, eq=False)
class Trial:
    method: str
    parameters: int
    bytes: int
    assessment: Assessment
    within_budget: bool

    @property
    def worst(self) -> Finding:
        """The metric that has spent the largest share of its budget."""
        return max(self.assessment.findings, key=lambda finding: finding.spent)

    @property
    def riskiest(self) -> Finding:
        return max(self.assessment.findings, key=lambda finding: finding.risk)


def validation_drop(finding: Finding) -> float:
    drop = finding.guard.sign * (finding.guard.baseline - finding.score)
    return drop if math.isfinite(drop) else math.inf


class Trials:
    """The budget is `max_bytes` if that is given, and the evaluator's guards if not."""

    def __init__(self, evaluator: Evaluator, max_bytes: int | None, verbose: int) -> None:
        self.evaluator, self.max_bytes, self.verbose = evaluator, max_bytes, verbose
        self.all: list[Trial] = []
        # Rounding changes a model in place, so each trial that may yet win keeps its weights.
        self._contenders: dict[Trial, tuple[keras.Model, list[np.ndarray]]] = {}

    def add(self, method: str, model: keras.Model) -> Trial:
        """The first model is the original."""
        size = file_size(model, ".iobox")
        assessment = self.evaluator.assess(model) if self.all else self.evaluator.original()
        within = self._is_within(size, assessment, _LUCK if method == "rounded" else 0)
        trial = Trial(method, model.count_params(), size, assessment, within)
        contenders = self._shortlist([*self._contenders, trial])
        if trial in contenders:
            self._contenders[trial] = model, model.get_weights()
        self.all.append(trial)
        self._contenders = {contender: self._contenders[contender] for contender in contenders}
        if self.verbose:
            print(self._line(trial), flush=True)
        return trial

    def _is_within(self, size: int, assessment: Assessment, margin: float) -> bool:
        risk = max(max(finding.risk, finding.spent_at(margin)) for finding in assessment.findings)
        if self.max_bytes is not None:
            return size <= self.max_bytes and risk < math.inf
        guard = assessment.monitored.guard
        # Metrics are float32, so a drop of exactly the budget may come out a little above it.
        slack = 2e-7 * abs(guard.baseline)
        return risk <= 1 and validation_drop(assessment.monitored) <= guard.allowed + slack

    def _line(self, trial: Trial) -> str:
        line = (
            f"{trial.method:>10}: {trial.parameters:>11,} parameters, {trial.bytes:>11,} bytes, "
            f"{self.evaluator.monitor} {trial.assessment.monitored.score:.4g}"
        )
        if trial.within_budget:
            return line
        if self.max_bytes is not None:
            return f"{line} (outside the budget)"
        return f"{line} (outside the budget for {trial.riskiest.guard.metric})"

    def rank(self, trial: Trial) -> tuple:
        """Lower is better. Outside the budget, closer is better."""
        if self.max_bytes is not None and trial.within_budget:
            return False, trial.worst.spent, trial.bytes
        return not trial.within_budget, trial.bytes, trial.worst.spent

    def _shortlist(self, trials: list[Trial]) -> list[Trial]:
        """The first in rank, and any of its size that is more faithful than all before it."""
        first, *others = sorted(trials, key=self.rank)
        shortlist = [first]
        if self.max_bytes is not None and first.within_budget:
            return shortlist
        for trial in others:
            alike = (
                trial.within_budget == first.within_budget and trial.bytes <= ONE_SIZE * first.bytes
            )
            if alike and _unfaithfulness(trial) < _unfaithfulness(shortlist[-1]):
                shortlist.append(trial)
        return shortlist

    @property
    def best(self) -> Trial:
        return self._shortlist(list(self._contenders))[-1]

    def best_model(self) -> keras.Model:
        model, weights = self._contenders[self.best]
        model.set_weights(weights)
        return model


def _unfaithfulness(trial: Trial) -> float:
    """Zero for the original. A model that seems better than it has probably been lucky."""
    return abs(trial.riskiest.risk)
