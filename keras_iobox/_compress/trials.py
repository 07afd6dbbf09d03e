"""The models that a search has tried, and the best of them."""

import math
from typing import NamedTuple

import keras
import numpy as np

from keras_iobox._compress.judges import Judge
from keras_iobox._files.compact import file_size


class Trial(NamedTuple):
    method: str
    parameters: int
    bytes: int
    score: float
    drop: float
    within_budget: bool


class Trials:
    """The budget is `max_bytes` if that is given, and `max_drop` if not."""

    def __init__(self, judge: Judge, max_drop: float, max_bytes: int | None, verbose: int) -> None:
        self.judge, self.max_drop, self.max_bytes = judge, max_drop, max_bytes
        self.verbose = verbose
        self.all: list[Trial] = []
        self._leader: tuple[keras.Model, list[np.ndarray]]

    def add(self, method: str, model: keras.Model) -> Trial:
        size, score = file_size(model, ".iobox"), self.judge.score(model)
        drop = self.judge.sign * (self.judge.baseline - score) if math.isfinite(score) else math.inf
        if self.max_bytes is None:
            # Metrics are float32, so a drop of exactly `max_drop` may come out a little above it.
            within = drop <= self.max_drop + 2e-7 * abs(self.judge.baseline) or not self.all
        else:
            within = size <= self.max_bytes and drop < math.inf
        self.all.append(trial := Trial(method, model.count_params(), size, score, drop, within))
        if self.best is trial:
            self._leader = model, model.get_weights()
        if self.verbose:
            print(
                f"{method:>10}: {trial.parameters:>11,} parameters, {size:>11,} bytes, "
                f"{self.judge.monitor} {score:.4g}{'' if within else ' (outside the budget)'}",
                flush=True,
            )
        return trial

    def rank(self, trial: Trial) -> tuple:
        """Lower is better. Outside the budget, closer is better."""
        if self.max_bytes is not None and trial.within_budget:
            return False, trial.drop, trial.bytes
        return not trial.within_budget, trial.bytes, trial.drop

    @property
    def best(self) -> Trial:
        return min(self.all, key=self.rank)

    def best_model(self) -> keras.Model:
        model, weights = self._leader
        model.set_weights(weights)
        return model
