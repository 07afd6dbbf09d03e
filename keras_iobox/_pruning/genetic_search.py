"""Running the genetic algorithm on one group of units."""

import itertools
import time
from collections.abc import Callable

import keras
import numpy as np

from keras_iobox._methods.genetic import Generation, evolve
from keras_iobox._methods.least_squares import View, residuals
from keras_iobox._pruning.settings import Genetic

_BADNESS_WEIGHT = 0.1
_LONG_SEARCH_SECONDS = 2

Fitness = Callable[[np.ndarray], np.ndarray]


def residual_fitness(views: list[View], price: float) -> Fitness:
    """Minus the residual, and minus `price` for each unit kept."""
    return lambda masks: -residuals(views, masks) - price * masks.sum(axis=1)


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
