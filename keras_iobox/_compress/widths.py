"""Ever narrower copies of a model."""

import bisect
from typing import Any

import keras
import numpy as np

from keras_iobox._data import to_numpy
from keras_iobox._graph.surgery import is_plain_graph, narrow_copy
from keras_iobox._pruning.eligible import NothingToPrune
from keras_iobox._pruning.pruner import Pruner, Recipe
from keras_iobox._pruning.refit import Changes
from keras_iobox._pruning.settings import Budget
from keras_iobox._training.hold import constrained

# Each rung keeps this share of the removable parameters of the one before.
_RATIO, _RUNGS = 0.75, 18


class Widths:
    """A ladder from `model`, at rung 0, down to one unit a layer. Least squares picks the units."""

    def __init__(self, model: keras.Model, data: Any) -> None:
        self.model = model
        self._refits: dict[int, tuple[Changes, float]] = {0: ({}, 0.0)}
        self._removed: list[np.ndarray] = []
        self._parameters = [float(model.count_params())]
        if not is_plain_graph(model):
            return
        recipe = Recipe(None, Budget(of="parameters"), None, True, 0)
        try:
            self._pruner = Pruner(model, data, recipe)
        except NothingToPrune:
            return
        self._removed, self._parameters = self._pruner.ladder(_RATIO ** np.arange(_RUNGS))

    def __len__(self) -> int:
        return len(self._parameters)

    def _refit(self, rung: int) -> tuple[Changes, float]:
        if rung not in self._refits:
            changes = self._pruner.changes(self._removed[rung])
            self._refits[rung] = changes, self._pruner.distance(changes)
        return self._refits[rung]

    def narrowest(self, parameters: float, distance: float) -> int:
        """The last rung with that many parameters, whose outputs stay within `distance`."""
        last = max(sum(count >= parameters for count in self._parameters) - 1, 0)
        if parameters and self._refit(last)[1] <= distance:
            return last
        rungs = range(last + 1)
        return bisect.bisect(rungs, False, 1, key=lambda r: self._refit(r)[1] > distance) - 1

    def build(self, rung: int) -> keras.Model:
        changes = self._refit(rung)[0].values()
        originals = [(variable, to_numpy(variable)) for variable, _ in changes]
        for variable, values in changes:
            variable.assign(constrained(variable, values) if variable.constraint else values)
        try:
            return narrow_copy(self.model)
        finally:
            for variable, values in originals:
                variable.assign(values)
