"""From a `Budget` to the number of units that each group loses."""

import bisect
import math
from collections.abc import Callable, Collection, Iterator
from typing import Any

import numpy as np

from keras_iobox._graph.flops import multiplications
from keras_iobox._graph.units import Group, Units
from keras_iobox._methods.allocation import ModelSize, removal_path
from keras_iobox._pruning.settings import Budget

# A search by distance tries the path in steps of half a percent, which takes 8 refits.
_MOST_OPTIONS = 200
_SLACK = 1 + 1e-9  # A size that equals its target but for rounding meets it.


class Allocator:
    """Checks at once that the budget can be met, and shares it out later, when costs are known.

    `allocate` may take every unit of the groups whose numbers are in `may_empty`.
    """

    def __init__(
        self,
        budget: Budget,
        units: Units,
        groups: list[Group],
        inputs: Any,
        may_empty: Collection[int] = (),
    ) -> None:
        self._budget, self._may_empty = budget, may_empty
        # What hardware sees is channels, and a head has many.
        spans = [min(producer.span for producer in group.producers) for group in groups]
        self._multiples = budget.multiple_of // np.gcd(budget.multiple_of, spans)
        self._widths = np.array([len(group.units) for group in groups])
        self._size = ModelSize.of_units(self._widths.tolist())
        if budget.of in ("parameters", "flops"):
            uses = multiplications(units.model, inputs) if budget.of == "flops" else None
            self._size = size_in_weights(units, groups, uses)
        self._full = self._size.total(np.zeros(len(groups)))
        left = np.where(np.isin(range(len(groups)), list(may_empty)), 0, self._multiples)
        least = self._size.total(np.maximum(self._widths - left, 0))
        removable = 1 - least / self._full
        if budget.of != "each_layer" and (budget.fraction or 0) > removable:
            raise ValueError(
                f"The budget asks for {budget.fraction:.1%} of the {budget.of}, but at most "
                f"{removable:.1%} can be removed from the eligible layers. "
                "Ask for less, or choose more layers."
            )

    def allocate(
        self, costs: list[np.ndarray], close_enough: Callable[[np.ndarray], bool]
    ) -> np.ndarray:
        """How many of each group's living units to remove, given their `costs` in order."""
        budget, widths = self._budget, self._widths
        dead = widths - [len(group) for group in costs]
        if budget.fraction == 0:
            return np.zeros_like(dead)
        if budget.fraction is not None and budget.of == "each_layer":
            multiples = np.floor(widths * (1 - budget.fraction) / self._multiples + 0.5)
            left = multiples.astype(int).clip(1) * self._multiples
            return np.maximum(widths - left - dead, 0)
        path = self._path(costs, dead, self._may_empty)
        if budget.fraction is not None:
            target = (1 - budget.fraction) * self._full * _SLACK
            for removed in path:
                if self._size.total(removed) <= target:
                    break
            return removed - dead
        options = [removed - dead for removed in path]
        options = options[:: math.ceil(len(options) / _MOST_OPTIONS)]
        too_far = bisect.bisect_left(options, True, lo=1, key=lambda n: not close_enough(n))
        return options[too_far - 1]

    def removals_keeping(
        self, costs: list[np.ndarray], shares: np.ndarray
    ) -> tuple[list[np.ndarray], list[float]]:
        """The counts to remove that keep each of `shares` of what can go, and the sizes left."""
        dead = self._widths - [len(group) for group in costs]
        path = list(self._path(costs, dead))
        sizes = np.array([self._size.total(removed) for removed in path])
        wanted = sizes[-1] + shares * (sizes[0] - sizes[-1])
        indices = np.unique(np.searchsorted(-sizes, -wanted * _SLACK))
        return [path[index] - dead for index in indices], sizes[indices].tolist()

    def _path(
        self, costs: list[np.ndarray], dead: np.ndarray, may_empty: Collection[int] = ()
    ) -> Iterator[np.ndarray]:
        padded = [np.pad(group, (n, 0)) for group, n in zip(costs, dead, strict=True)]
        return removal_path(padded, dead, self._size, self._multiples, may_empty)


def size_in_weights(units: Units, groups: list[Group], uses: dict[int, float] | None) -> ModelSize:
    """The model's parameters, or with `uses` its multiplications."""
    group_of = np.full(units.count, len(groups))
    for index, group in enumerate(groups):
        group_of[group.units] = index
    widths = [len(group.units) for group in groups]
    weights = units.model.weights
    scales = np.array([math.prod(weight.shape) for weight in weights], float)
    sizes, per_unit = np.ones((2, len(weights))), np.zeros((2, len(weights), len(groups)))
    for term, weight in enumerate(weights):
        carried = [
            units.dependencies.carried.get((id(weight), axis)) for axis in range(weight.ndim)
        ]
        for side, slots in zip((0, 1), [c.slots for c in carried if c], strict=False):
            scales[term] /= len(slots)
            sizes[side, term] = len(slots)
            counts = np.bincount(group_of[units.of[slots]], minlength=len(groups) + 1)
            per_unit[side, term] = counts[:-1] / widths
    if uses is not None:
        scales *= [uses.get(id(weight), 0) for weight in weights]
    return ModelSize(scales, sizes, per_unit)
