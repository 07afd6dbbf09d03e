"""The order of the search, on stand-ins for the models."""

import math
from types import SimpleNamespace

import pytest

from keras_iobox._compress import rounding_search
from keras_iobox._compress.budgets import QualityBudget, SizeBudget
from keras_iobox._compress.rounding_search import RoundingSearch
from keras_iobox._compress.tuning_search import search_learning_rates, search_sizes


def trial(size, risk, within_budget):
    finding = SimpleNamespace(risk=risk, spent=risk)
    return SimpleNamespace(bytes=size, worst=finding, riskiest=finding, within_budget=within_budget)


class Widths(list):
    """The size of each width's file. A model is its size and the error that it was rounded with."""

    builds = 0

    def narrowest_within(self, distance):
        return 2

    def for_size(self, size, bits_per_weight):
        return 0 if bits_per_weight < 1 else 3

    def build(self, index):
        self.builds += 1
        return SimpleNamespace(index=index, size=self[index], error=0)


class Tuner:
    """Risk is 1 at 100 bytes, with the best scale of the learning rate."""

    def __init__(self, best_scale):
        self.best_scale, self.runs = best_scale, []

    def size_beside_kernels(self, index):
        return 90 if index == 0 else 10

    def tune(self, index, size, scale):
        self.runs.append((index, size, scale))
        risk = 100 / size + abs(math.log2(scale / self.best_scale))
        return trial(size, risk, risk <= 1)


@pytest.mark.parametrize(("best", "scales"), [(4, [1, 2, 4]), (1, [1, 2, 0.5])])
def test_three_learning_rates_at_a_width_with_room_and_the_best_at_a_narrower_one(best, scales):
    search_learning_rates(tuner := Tuner(best), Widths(range(5)), SizeBudget(100))
    assert tuner.runs == [*((1, 100, scale) for scale in scales), (3, 100, best)]


def test_sizes_halve_and_then_close_in_at_the_rate_that_the_first_picked():
    search_sizes(tuner := Tuner(2), Widths(range(5)), trial(750, 0.5, True))
    _, sizes, scales = zip(*tuner.runs, strict=True)
    assert (sizes[:4], scales) == ((300, 300, 150, 75), (1, 2, 2, 2, 2, 2))
    assert sizes[-1] == pytest.approx(100, rel=0.1)


@pytest.mark.parametrize(
    ("parameters", "visited"), [(10**6, [2, 1, 3, 4]), (10**3, [2, 1, 0, 3, 4, 5, 6, 7])]
)
def test_rounding_walks_while_it_gains_and_builds_no_width_twice(parameters, visited, monkeypatch):
    def rounder(model, *others):
        return SimpleNamespace(count=1, round=lambda error: setattr(model, "error", error))

    def add(method, model, margin):
        tried.append((model.index, model.error))
        return trial(model.size * (1 - model.error), model.error / 0.1, model.error <= 0.1)

    monkeypatch.setattr(rounding_search, "Rounder", rounder)
    for name in ("usable_kernels", "vectors"):
        monkeypatch.setattr(rounding_search, name, lambda model: [])
    tried, widths = [], Widths([900, 800, 700, 600, 650, 500, 600, 700, 100])
    original = SimpleNamespace(parameters=parameters)
    trials = SimpleNamespace(budget=QualityBudget(), original=original, add=add)
    search = RoundingSearch(widths, None, trials)
    search.thoroughly()
    assert list(dict.fromkeys(index for index, _ in tried)) == visited
    assert 0.07 < search.error <= 0.1

    search.error = tried[0][1]
    search.roughly()  # All that it asks for is known.
    assert widths.builds == len(visited)
