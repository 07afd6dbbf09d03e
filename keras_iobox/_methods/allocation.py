"""Spending one budget across groups of units, where it costs least."""

from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

_NO_SAVING = 1e-12  # Stands in for zero, so that a move which saves nothing goes last.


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
    def of_units(cls, widths: Sequence[int]) -> ModelSize:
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
    costs: Sequence[np.ndarray],
    start: np.ndarray,
    size: ModelSize,
    multiple: int | np.ndarray,
    may_empty: Container[int] = (),
) -> Iterator[np.ndarray]:
    """Ever larger counts of units removed from each group, by least cost for the size saved.

    `costs[g][i]` is the cost of group g's i-th removal. A group only narrows to multiples of
    `multiple`, which may be its own, and to nothing only if its number is in `may_empty`.
    """
    totals = [np.concatenate([[0.0], np.cumsum(group)]) for group in costs]
    removed, multiples = start.copy(), np.broadcast_to(multiple, len(costs))

    def next_step(group: int) -> tuple[int, float]:
        """The group's next count of removed units, and the mean cost of getting there."""
        width, done = len(costs[group]), removed[group]
        target = width - (width - done - 1) // multiples[group] * multiples[group]
        if done >= width or (target == width and group not in may_empty):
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


def cheapest_within(
    errors: Sequence[np.ndarray], excess: Callable[[np.ndarray], np.ndarray]
) -> np.ndarray:
    """An option for each group, of low total error, that has no excess; or else each group's last.

    `errors[g][i]` is the error of group g's i-th option, and rises with i. `excess` takes choices
    with the shape (n, groups), and gives how far each lies outside the budget, or zero. It need not
    fall smoothly: a runtime pads widths, so that only every second option may save anything.

    It moves on by least error for the excess removed, and then trades between groups.
    """
    last = np.array([len(own) - 1 for own in errors])
    table = np.array([np.pad(own, (0, last.max() + 1 - len(own)), "edge") for own in errors])
    single = np.eye(len(errors), dtype=int)
    narrower = np.concatenate([single, 2 * single])

    def error(choices: np.ndarray) -> np.ndarray:
        return table[np.arange(len(errors)), choices].sum(axis=-1)

    def reachable(choices: np.ndarray) -> np.ndarray:
        return choices[((choices >= 0) & (choices <= last)).all(axis=1)]

    choice = np.zeros(len(errors), int)
    while (left := excess(choice[None])[0]) > 0:
        options = reachable(choice + narrower)
        if not len(options):
            return choice
        removed = np.maximum(left - excess(options), _NO_SAVING)
        choice = options[np.argmin((error(options) - error(choice) + _NO_SAVING) / removed)]

    trades = np.concatenate([-narrower, *(narrower - move for move in narrower)])
    while True:
        options = reachable(choice + trades)
        options = options[error(options) < error(choice)]
        options = options[excess(options) <= 0]
        if not len(options):
            return choice
        choice = options[np.argmin(error(options))]
