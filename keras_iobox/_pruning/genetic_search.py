"""Running the genetic algorithm on one group of units."""

import itertools
import time
from collections.abc import Callable

import keras
import numpy as np

from keras_iobox._methods.genetic import Generation, evolve
from keras_iobox._methods.least_squares import InputStatistics, residuals
from keras_iobox._pruning.settings import Genetic

_BADNESS_WEIGHT = 0.1  # Small, so that it mostly decides between masks of like accuracy.
_LONG_SEARCH_SECONDS = 2  # A shorter search shows no progress bar.

type Fitness = Callable[[np.ndarray], np.ndarray]


def residual_fitness(statistics: list[InputStatistics], multiplier: float) -> Fitness:
    """-(residual + multiplier * units kept), with a Lagrange multiplier for the width."""
    return lambda masks: -residuals(statistics, masks) - multiplier * masks.sum(axis=1)


def with_badness(fitness: Fitness, badness: np.ndarray) -> Fitness:
    ranks = badness.argsort().argsort() / len(badness)
    return lambda masks: fitness(masks) + _BADNESS_WEIGHT * (masks @ ranks) / masks.sum(axis=1)


def search(
    fitness: Fitness, first: np.ndarray, settings: Genetic, rng: np.random.Generator, verbose: int
) -> tuple[np.ndarray, tuple[Generation, ...]]:
    """The best mask of units to keep, and the generations that led to it."""
    generations = evolve(
        fitness, first, settings.population, settings.selection, settings.free, rng
    )
    bar = keras.utils.Progbar(settings.generations, verbose=verbose, unit_name="generation")
    started, steps = time.monotonic(), []
    for step in itertools.islice(generations, settings.generations):
        steps.append(step)
        if verbose and time.monotonic() - started > _LONG_SEARCH_SECONDS:
            bar.update(len(steps))
    return steps[-1][0], tuple(generation for _, generation in steps)
