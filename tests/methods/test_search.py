import itertools

import numpy as np
import pytest

from keras_iobox._methods.allocation import ModelSize, removal_path
from keras_iobox._methods.genetic import evolve


@pytest.mark.parametrize("selection", ["tournament", "proportional"])
@pytest.mark.parametrize("free", [False, True])
def test_genetic_algorithm_finds_a_planted_mask(selection, free):
    planted = np.arange(20) % 4 == 0

    def fitness(masks):
        return 2.0 ** (masks == planted).sum(axis=1)

    run = evolve(fitness, np.arange(20) < 5, 40, selection, free, np.random.default_rng(0))
    masks, history = zip(*itertools.islice(run, 40), strict=True)
    best = [generation.best_fitness for generation in history]
    assert (masks[-1] == planted).all()
    assert best == sorted(best)
    assert ({n for generation in history for n in generation.removed} != {15}) is free


def test_removal_goes_where_it_costs_least_for_the_size_saved():
    costs = [np.array([1.0, 5, 9]), np.array([2.0, 3, 4])]
    path = removal_path(costs, np.zeros(2, int), ModelSize.of_units([3, 3]), 1)
    assert [list(step) for step in path] == [[0, 0], [1, 0], [1, 1], [1, 2], [2, 2]]
    plain = ModelSize.of_units([3, 3])
    weighted = ModelSize(np.array([10.0, 1]), plain.sizes, plain.per_unit)
    assert list(list(removal_path(costs, np.zeros(2, int), weighted, 1))[2]) == [2, 0]


def test_widths_only_stop_at_multiples():
    path = removal_path([np.ones(20)], np.zeros(1, int), ModelSize.of_units([20]), 8)
    assert [20 - step[0] for step in path] == [20, 16, 8]
