"""Ever narrower copies of a model."""

import bisect
import functools
from typing import Any, NamedTuple

import keras
import numpy as np

from keras_iobox._compress.variables import assigned
from keras_iobox._graph.surgery import narrow_copy
from keras_iobox._projections.constraints import constrained
from keras_iobox._pruning.eligible import NothingToPrune
from keras_iobox._pruning.pruner import Pruner, Recipe, Removal
from keras_iobox._pruning.refit import Changes
from keras_iobox._pruning.settings import Budget

# The steps from one width index to the next.
WIDER, NARROWER = -1, 1
# For a file of a given size, the best width leaves each weight between this many bits.
FEW_BITS, MANY_BITS = 0.7, 1.25
# Each width keeps three quarters of the removable parameters of the one before, so the last of
# this many keeps under a hundredth.
_SHARE_KEPT, _MOST_WIDTHS = 0.75, 18
# Fine-tuning wins back what narrowing lost, if the outputs have moved by at most this distance.
_RECOVERABLE_DISTANCE = 0.4


def narrowed(model: keras.Model, changes: Changes) -> keras.Model:
    """A copy with `changes`, and without the units that those leave dead."""
    allowed = [(variable, constrained(variable, values)) for variable, values in changes.values()]
    with assigned(allowed):
        return narrow_copy(model)


class _Refit(NamedTuple):
    """New weights, in which the removed units are dead, and how far they move the outputs."""

    changes: Changes
    distance: float


class Widths:
    """Index 0 is `model` at its full width. Least squares picks the units that the others lack."""

    def __init__(self, model: keras.Model, data: Any) -> None:
        self.model, self._data = model, data
        self._refits = {0: _Refit({}, 0.0)}

    @functools.cached_property
    def _pruner(self) -> Pruner:
        recipe = Recipe(None, Budget(of="parameters"), None, True, 0, spares_frozen=True)
        return Pruner(self.model, self._data, recipe)

    @functools.cached_property
    def _removals(self) -> list[Removal]:
        """The units are ranked only once a narrower width is of interest."""
        try:
            return self._pruner.removals_keeping(_SHARE_KEPT ** np.arange(_MOST_WIDTHS))
        except NothingToPrune:
            return [Removal(np.zeros(0, bool), self.model.count_params(), 0.0)]

    def __len__(self) -> int:
        return len(self._removals)

    def narrowest_within(self, distance: float, among: int | None = None) -> int:
        """The last index, of all or of the first `among`, that moves the outputs no further."""
        indices = range(among or len(self))
        return bisect.bisect(indices, distance, 1, key=lambda i: self._refit(i).distance) - 1

    def expected_within(self, distance: float) -> int:
        """Like `narrowest_within`, from the estimates alone. They are low if the rows are few."""
        return max(sum(removal.distance <= distance for removal in self._removals) - 1, 0)

    def filling(self, size: float, bits_per_weight: float) -> int:
        """The last index with enough weights to fill `size` bytes."""
        weights = 8 * size / bits_per_weight
        if weights >= self.model.count_params():
            return 0
        return max(sum(removal.parameters >= weights for removal in self._removals) - 1, 0)

    def for_size(self, size: float, bits_per_weight: float) -> int:
        """Like `filling`, but no narrower than fine-tuning recovers from."""
        large_enough = self.filling(size, bits_per_weight) + 1
        if self._refit(large_enough - 1).distance <= _RECOVERABLE_DISTANCE:
            return large_enough - 1
        return self.narrowest_within(_RECOVERABLE_DISTANCE, among=large_enough)

    def build(self, index: int) -> keras.Model:
        return narrowed(self.model, self._refit(index).changes)

    def _refit(self, index: int) -> _Refit:
        if index not in self._refits:
            changes = self._pruner.changes(self._removals[index].units)
            self._refits[index] = _Refit(changes, self._pruner.distance(changes))
        return self._refits[index]
