"""Spending one budget across groups of units, where it costs least."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Measure:
    """A model's size as a function of the units removed: a sum of scale x rows x columns.

    Attributes:
        scales: One factor for each term.
        sizes: The full rows and columns of each term, with shape (2, terms).
        shrinkage: What one unit of each group takes off those, with shape (2, terms, groups).
    """

    scales: np.ndarray
    sizes: np.ndarray
    shrinkage: np.ndarray

    @classmethod
    def of_units(cls, widths: Sequence[int]) -> "Measure":
        count = len(widths)
        return cls(
            np.ones(count),
            np.array([widths, np.ones(count)]),
            np.array([np.eye(count), np.zeros((count, count))]),
        )

    def total(self, removed: np.ndarray) -> float:
        rows, columns = self.sizes - self.shrinkage @ removed
        return float(self.scales @ (rows * columns))

    def savings(self, removed: np.ndarray) -> np.ndarray:
        """What one more unit of each group would save."""
        rows, columns = (self.sizes - self.shrinkage @ removed) * self.scales
        return columns @ self.shrinkage[0] + rows @ self.shrinkage[1]


def removal_path(
    costs: Sequence[np.ndarray], start: np.ndarray, measure: Measure, multiple: int
) -> Iterator[np.ndarray]:
    """Ever larger counts of units removed from each group, by least cost for the size saved.

    `costs[g][i]` is the cost of group g's i-th removal. A group only narrows to multiples of
    `multiple`, and never to nothing.
    """
    totals = [np.concatenate([[0.0], np.cumsum(group)]) for group in costs]
    removed = start.copy()

    def next_step(group: int) -> tuple[int, float]:
        width, done = len(costs[group]), removed[group]
        target = width - (width - done - 1) // multiple * multiple
        if target >= width:
            return done, np.inf
        return target, (totals[group][target] - totals[group][done]) / (target - done)

    steps = np.array([next_step(group) for group in range(len(costs))])
    yield removed.copy()
    while np.isfinite(steps[:, 1]).any():
        group = int(np.argmin(steps[:, 1] / np.maximum(measure.savings(removed), 1e-9)))
        removed[group] = steps[group, 0]
        steps[group] = next_step(group)
        yield removed.copy()
