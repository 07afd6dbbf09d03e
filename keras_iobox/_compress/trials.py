"""The models that a search has tried, and the best of them."""

import math
from typing import NamedTuple

import keras
import numpy as np

from keras_iobox._compress.budgets import Budget, QualityBudget
from keras_iobox._compress.evaluator import Evaluator, Trial
from keras_iobox._compress.progress import Progress
from keras_iobox._compress.scope import Scope
from keras_iobox._compress.target import File, Format
from keras_iobox._graph.memory import free_memory

# How a trial's model was made.
ORIGINAL, ROUNDED, FINE_TUNED = "original", "rounded", "fine-tuned"
NARROWED, RETRAINED, AWARE = "narrowed", "retrained", "aware"


class _Contender(NamedTuple):
    """A trial that may yet win. Rounding changes a model in place, so those keep their weights.

    The original's lossless file is large and seldom wins, so it is written again if it does.
    """

    model: keras.Model
    weights: list[np.ndarray] | None
    content: bytes | None


class Trials:
    """`target` gives each model's file, `evaluator` its scores, and `budget` its rank.

    Attributes:
        notes: What the search has to tell the user.
    """

    def __init__(
        self, target: Format, evaluator: Evaluator, budget: Budget, scope: Scope, verbose: int
    ) -> None:
        self.target, self.evaluator, self.budget, self.verbose = target, evaluator, budget, verbose
        self.scope, self.progress = scope, Progress(is_shown=verbose == 1)
        self.all: list[Trial] = []
        self.notes: list[str] = []
        self._contenders: dict[Trial, _Contender] = {}

    def add(
        self,
        method: str,
        model: keras.Model,
        margin: float = 0,
        file: File | None = None,
        will_change: bool = False,
    ) -> Trial:
        """The first model is the original. Each drop must pass by `margin` standard errors.

        `file` is what `write` gave for the model as it is now, if that is at hand. If the model
        `will_change` afterwards, its weights are kept for as long as it may win.
        """
        content, (size, latency, ram), predictor = file or self.write(model)
        free_memory(model)
        is_lossless_original = not self.all and predictor is model
        if is_lossless_original:
            assessment = self.evaluator.original()
        else:
            with self.scope.as_given(model):
                assessment = self.evaluator.assess(
                    predictor, isinstance(self.budget, QualityBudget)
                )
        free_memory(model)
        speedup = (self.original.latency if self.all else latency) / latency
        within_budget = self.budget.is_met(size, speedup, assessment, margin)
        parameters = model.count_params()
        trial = Trial(method, parameters, size, assessment, within_budget, latency, speedup, ram)
        contenders = self._shortlist([*self._contenders, trial])
        if trial in contenders:
            weights = list(map(_kept, model.weights)) if will_change else None
            self._contenders[trial] = _Contender(
                model, weights, None if is_lossless_original else content
            )
        self.all.append(trial)
        self._contenders = {contender: self._contenders[contender] for contender in contenders}
        self.progress.finished("trial")
        if self.verbose == 2:
            print(self._line(trial), flush=True)
        return trial

    def write(self, model: keras.Model) -> File:
        with self.scope.as_given(model):
            return self.target.write(model)

    def size(self, model: keras.Model) -> int:
        """The bytes that `add` would find, without its scores."""
        with self.scope.as_given(model):
            return self.target.size(model)

    @property
    def original(self) -> Trial:
        return self.all[0]

    @property
    def best(self) -> Trial:
        return self._shortlist(list(self._contenders))[-1]

    def best_model(self) -> keras.Model:
        model, weights, _ = self._contenders[self.best]
        if weights is not None:
            for variable, values in zip(model.weights, weights, strict=True):
                variable.assign(values.astype(variable.dtype))
        return model

    def best_file(self) -> bytes:
        model, _, content = self._contenders[self.best]
        return content or self.write(model).content

    def _shortlist(self, trials: list[Trial]) -> list[Trial]:
        """The first in rank, and each near tie with it that is more faithful than all before."""
        first, *others = sorted(trials, key=self.budget.rank)
        shortlist = [first]
        for trial in others:
            more_faithful = _unfaithfulness(trial) < _unfaithfulness(shortlist[-1])
            if more_faithful and self.budget.is_near_tie(first, trial):
                shortlist.append(trial)
        return shortlist

    def _line(self, trial: Trial) -> str:
        speed = "" if math.isnan(trial.speedup) else f"{trial.speedup:.2f} times as fast, "
        line = (
            f"{trial.method:>10}: {trial.parameters:>11,} parameters, {trial.bytes:>11,} bytes, "
            f"{speed}{self.evaluator.monitor} {trial.assessment.monitored.score:.4g}"
        )
        return line if trial.within_budget else f"{line} ({self.budget.why_not_met(trial)})"


def _kept(variable: keras.Variable) -> np.ndarray:
    """Its values, in half the memory if that loses nothing, as on most grids."""
    values = keras.ops.convert_to_numpy(variable)
    if values.dtype != np.float32:
        return values
    with np.errstate(over="ignore"):
        halved = values.astype(np.float16)
    return halved if np.array_equal(halved, values) else values


def _unfaithfulness(trial: Trial) -> float:
    """Zero for the original. A model that seems better than it has probably been lucky."""
    return abs(trial.riskiest.risk)
