"""A genetic algorithm over binary masks, with each generation scored in one call."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np

_TOURNAMENT = 3  # Rivals for each parent. More would lose the population's variety sooner.


@dataclass(frozen=True)
class Generation:
    """One generation: its best and mean fitness, and how many units each member removes."""

    best_fitness: float
    mean_fitness: float
    removed: tuple[int, ...]


def evolve(
    fitness: Callable[[np.ndarray], np.ndarray],
    first: np.ndarray,
    population: int,
    selection: Literal["tournament", "proportional"],
    free: bool,
    rng: np.random.Generator,
) -> Iterator[tuple[np.ndarray, Generation]]:
    """Yield the best mask so far after each generation, without end.

    The mask `first` is a founder, and the best mask always survives, so the result is never
    worse. Unless `free`, every mask keeps as many units as `first`. Of equal masks, the one with
    fewer units wins.
    """
    width, size = len(first), None if free else int(first.sum())
    # Founders range from near copies of `first` to random masks.
    flips = rng.random((population, width)) < np.linspace(0, 0.5, population)[:, None]
    masks = _repair(first ^ flips, size, rng)
    while True:
        scores = fitness(masks)
        best = masks[np.lexsort((masks.sum(axis=1), -scores))[0]]
        removed = tuple((~masks).sum(axis=1).tolist())
        yield best, Generation(float(scores.max()), float(scores.mean()), removed)
        mothers, fathers = masks[_parents(scores, selection, rng)]
        children = np.where(rng.random(masks.shape) < 0.5, mothers, fathers)
        masks = _repair(children ^ (rng.random(masks.shape) < 1 / width), size, rng)
        masks[0] = best


def _parents(scores: np.ndarray, selection: str, rng: np.random.Generator) -> np.ndarray:
    count = len(scores)
    if selection == "tournament":
        rivals = rng.integers(count, size=(2, count, _TOURNAMENT))
        return np.take_along_axis(rivals, scores[rivals].argmax(axis=2)[..., None], 2)[..., 0]
    chances = scores - min(scores.min(), 0) + 1e-30  # Even if every score is zero.
    return rng.choice(count, size=(2, count), p=chances / chances.sum())


def _repair(masks: np.ndarray, size: int | None, rng: np.random.Generator) -> np.ndarray:
    """Switch random units on or off until each mask keeps `size`, or at least one."""
    priority = masks + rng.random(masks.shape)
    if size is None:
        return masks | (priority == priority.max(axis=1, keepdims=True))
    return priority >= np.partition(priority, -size, axis=1)[:, [-size]]
