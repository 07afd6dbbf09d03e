"""From a `Budget` to the number of units that each group loses."""

import bisect
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from keras_iobox._graph.flops import multiplications
from keras_iobox._graph.units import Group, Units
from keras_iobox._methods.allocation import Measure, removal_path
from keras_iobox._pruning.settings import Budget


class Spender:
    """Checks at once that the budget can be met, and spends it later, when costs are known."""

    def __init__(self, budget: Budget, units: Units, groups: list[Group], inputs: Any) -> None:
        self._budget = budget
        self._widths = np.array([len(group.units) for group in groups])
        self._measure = Measure.of_units(self._widths.tolist())
        if budget.of in ("parameters", "flops"):
            uses = multiplications(units.model, inputs) if budget.of == "flops" else None
            self._measure = _weights_measure(units, groups, uses)
        self._full = self._measure.total(np.zeros(len(groups)))
        least = self._measure.total(np.maximum(self._widths - budget.multiple_of, 0))
        if budget.of != "each_layer" and (budget.fraction or 0) > 1 - least / self._full:
            raise ValueError(
                f"The budget asks for {budget.fraction:.1%} of the {budget.of}, but at most "
                f"{1 - least / self._full:.1%} can be removed from the eligible layers. "
                "Ask for less, or choose more layers."
            )

    def spend(
        self, costs: list[np.ndarray], close_enough: Callable[[np.ndarray], bool]
    ) -> np.ndarray:
        """How many of each group's living units to remove, given their `costs` in order."""
        budget, widths = self._budget, self._widths
        dead = widths - [len(group) for group in costs]
        if budget.fraction is not None and budget.of == "each_layer":
            multiple = budget.multiple_of
            left = np.floor(widths * (1 - budget.fraction) / multiple + 0.5).clip(1) * multiple
            return np.maximum(widths - left.astype(int) - dead, 0) * (budget.fraction > 0)
        path = self._path(costs, dead)
        if budget.fraction is not None:
            for removed in path:
                if self._measure.total(removed) <= (1 - budget.fraction) * self._full * (1 + 1e-9):
                    break
            return removed - dead
        options = [removed - dead for removed in path]
        # Large models are searched in steps of half a percent.
        options = options[:: math.ceil(len(options) / 200)]
        return options[bisect.bisect(options, False, 1, key=lambda n: not close_enough(n)) - 1]

    def ladder(
        self, costs: list[np.ndarray], shares: np.ndarray
    ) -> tuple[list[np.ndarray], list[float]]:
        """The counts to remove that keep each of `shares` of what can go, and the sizes left."""
        dead = self._widths - [len(group) for group in costs]
        path = list(self._path(costs, dead))
        sizes = np.array([self._measure.total(removed) for removed in path])
        wanted = sizes[-1] + shares * (sizes[0] - sizes[-1])
        rungs = np.unique(np.searchsorted(-sizes, -wanted * (1 + 1e-9)))
        return [path[rung] - dead for rung in rungs], sizes[rungs].tolist()

    def _path(self, costs: list[np.ndarray], dead: np.ndarray) -> Iterator[np.ndarray]:
        padded = [np.pad(group, (n, 0)) for group, n in zip(costs, dead, strict=True)]
        return removal_path(padded, dead, self._measure, self._budget.multiple_of)


def _weights_measure(units: Units, groups: list[Group], uses: dict[int, float] | None) -> Measure:
    """The model's parameters, or with `uses` its multiplications."""
    group_of = np.full(units.count, len(groups))
    for index, group in enumerate(groups):
        group_of[group.units] = index
    widths = [len(group.units) for group in groups]
    weights = units.model.weights
    scales = np.array([math.prod(weight.shape) for weight in weights], float)
    sizes, shrinkage = np.ones((2, len(weights))), np.zeros((2, len(weights), len(groups)))
    for term, weight in enumerate(weights):
        carried = [units.ledger.carried.get((id(weight), axis)) for axis in range(weight.ndim)]
        for side, slots in zip((0, 1), [c.slots for c in carried if c], strict=False):
            scales[term] /= len(slots)
            sizes[side, term] = len(slots)
            counts = np.bincount(group_of[units.of[slots]], minlength=len(groups) + 1)
            shrinkage[side, term] = counts[:-1] / widths
    if uses is not None:
        scales *= [uses.get(id(weight), 0) for weight in weights]
    return Measure(scales, sizes, shrinkage)
