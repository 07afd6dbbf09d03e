"""Spending one budget across groups of units, where it costs least."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class ModelSize:
    """A model's size as a function of the units removed: a sum of scale x rows x columns.

    Attributes:
        scales: One factor for each term.
        sizes: The full rows and columns of each term, with shape (2, terms).
        per_unit: What one unit of each group takes off those, with shape (2, terms, groups).
    """

    scales: np.ndarray
    sizes: np.ndarray
    per_unit: np.ndarray

    @classmethod
    def of_units(cls, widths: Sequence[int]) -> "ModelSize":
        count = len(widths)
        return cls(
            np.ones(count),
            np.array([widths, np.ones(count)]),
            np.array([np.eye(count), np.zeros((count, count))]),
        )

    def total(self, removed: np.ndarray) -> float:
        rows, columns = self.sizes - self.per_unit @ removed
        return float(self.scales @ (rows * columns))

    def savings(self, removed: np.ndarray) -> np.ndarray:
        """What one more unit of each group would save."""
        rows, columns = (self.sizes - self.per_unit @ removed) * self.scales
        return columns @ self.per_unit[0] + rows @ self.per_unit[1]


def removal_path(
    costs: Sequence[np.ndarray], start: np.ndarray, size: ModelSize, multiple: int
) -> Iterator[np.ndarray]:
    """Ever larger counts of units removed from each group, by least cost for the size saved.

    `costs[g][i]` is the cost of group g's i-th removal. A group only narrows to multiples of
    `multiple`, and never to nothing.
    """
    totals = [np.concatenate([[0.0], np.cumsum(group)]) for group in costs]
    removed = start.copy()

    def next_step(group: int) -> tuple[int, float]:
        """The group's next count of removed units, and the mean cost of getting there."""
        width, done = len(costs[group]), removed[group]
        target = width - (width - done - 1) // multiple * multiple
        if target >= width:
            return done, np.inf
        return target, (totals[group][target] - totals[group][done]) / (target - done)

    steps = np.array([next_step(group) for group in range(len(costs))])
    yield removed.copy()
    while np.isfinite(steps[:, 1]).any():
        savings = np.maximum(size.savings(removed), 1e-9)  # A group that saves nothing goes last.
        group = int(np.argmin(steps[:, 1] / savings))
        removed[group] = steps[group, 0]
        steps[group] = next_step(group)
        yield removed.copy()
