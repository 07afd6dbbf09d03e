"""The order of the search, on stand-ins for the models."""

import math
import operator
from types import SimpleNamespace

import pytest

from keras_iobox._compress import huge_rounding_search, rounded_width
from keras_iobox._compress.budgets import QualityBudget, SizeBudget
from keras_iobox._compress.fine_tuning import Settings
from keras_iobox._compress.target import Format
from keras_iobox._compress.tuning_search import search_sizes, search_widths


def trial(size, risk, within_budget):
    finding = SimpleNamespace(risk=risk, spent=risk)
    return SimpleNamespace(bytes=size, worst=finding, riskiest=finding, within_budget=within_budget)


class Widths(list):
    """The size of each width's file. A model is its size and the error that it was rounded with."""

    builds, model = 0, None

    def narrowest_within(self, distance):
        return 2

    def for_size(self, size, bits_per_weight):
        return 0 if bits_per_weight < 1 else 3

    def build(self, index):
        self.builds += 1
        return SimpleNamespace(index=index, size=self[index], error=0)


class Tuner:
    """Risk is 1 at 100 bytes with the `best` settings, and 1 more for each field that differs."""

    has_many_steps = False

    def __init__(self, best, may_train_longer=False):
        self.best, self.may_train_longer, self.runs = best, may_train_longer, []

    def size_beside_kernels(self, index):
        return 90 if index == 0 else 10

    def first_settings(self):
        return Settings()

    def promising_changes(self):
        return [{"rate_factor": 0.5}, {"augment": True}]

    def longer(self, index, settings):
        return settings._replace(epochs_factor=4) if self.may_train_longer else None

    def tune(self, index, size, settings):
        self.runs.append((index, size, settings))
        risk = 100 / size + sum(map(operator.ne, settings, self.best, strict=True))
        return trial(size, risk, True if self.may_train_longer else risk <= 1)


@pytest.mark.parametrize("rate", [1, 0.5])
def test_each_change_is_tried_at_a_width_with_room_and_the_best_at_a_narrower_one(rate):
    search_widths(
        tuner := Tuner(Settings(rate)), Widths(range(5)), SizeBudget(100), trial(100, 0.5, True)
    )
    wide = [(1, 100, own) for own in (Settings(), Settings(0.5), Settings(rate, True))]
    assert tuner.runs == [*wide, (3, 100, Settings(rate))]


def test_long_runs_try_no_narrower_model():
    (tuner := Tuner(Settings())).has_many_steps = True
    search_widths(tuner, Widths(range(5)), SizeBudget(100), trial(100, 0.5, True))
    assert {index for index, _, _ in tuner.runs} == {1}


@pytest.mark.parametrize(("size", "epochs_factor"), [(100, 4), (1000, 1)])
def test_a_model_that_has_lost_much_gets_a_longer_run(size, epochs_factor):
    tuner = Tuner(Settings(1, True), may_train_longer=True)
    search_widths(tuner, Widths(range(5)), SizeBudget(size), trial(100, 0.5, True))
    assert tuner.runs[-1][2] == Settings(1, True, epochs_factor)


@pytest.mark.parametrize(("rounding_spent", "epochs_factor"), [(2, 4), (0.5, 1)])
def test_a_size_that_rounding_cannot_bear_gets_a_longer_run_though_little_is_lost(
    rounding_spent, epochs_factor
):
    (tuner := Tuner(Settings(1, True), may_train_longer=True)).has_many_steps = True
    search_widths(tuner, Widths(range(5)), SizeBudget(1000), trial(1000, rounding_spent, True))
    assert tuner.runs[-1][2].epochs_factor == epochs_factor


def test_sizes_halve_and_then_close_in_with_the_settings_that_the_first_picked():
    search_sizes(tuner := Tuner(Settings(0.5)), Widths(range(5)), trial(750, 0.5, True))
    _, sizes, settings = zip(*tuner.runs, strict=True)
    assert (sizes[:5], settings[3:]) == ((300, 300, 300, 150, 75), (Settings(0.5),) * 4)
    assert sizes[-1] == pytest.approx(100, rel=0.1)


def rounding_on_stand_ins(monkeypatch, budget, parameters):
    """A search, its widths, and a list of each width and error that it has scored."""

    def rounder(model, *others):
        return SimpleNamespace(count=1, round=lambda error: setattr(model, "error", error))

    def size(model):
        return model.size * (1 - model.error)

    def add(method, model, margin, file, will_change):
        tried.append((model.index, model.error))
        passes = budget.fits(size(model)) if isinstance(budget, SizeBudget) else model.error <= 0.1
        return SimpleNamespace(
            **vars(trial(size(model), model.error / 0.1, passes)), **vars(original)
        )

    monkeypatch.setattr(rounded_width, "Rounder", rounder)
    for name in ("usable_kernels", "vectors"):
        monkeypatch.setattr(rounded_width, name, lambda model: [])
    tried, widths = [], Widths([900, 800, 700, 600, 650, 500, 600, 700, 100])
    original = SimpleNamespace(parameters=parameters)
    trials = SimpleNamespace(budget=budget, original=original, add=add, size=size)
    trials.target = Format(None)
    return huge_rounding_search.rounding_search(widths, None, trials), widths, tried


@pytest.mark.parametrize(
    ("parameters", "visited"), [(10**6, [2, 1, 3, 4]), (10**3, [2, 1, 0, 3, 4, 5, 6, 7])]
)
def test_rounding_walks_while_it_gains_and_builds_no_width_twice(parameters, visited, monkeypatch):
    search, widths, tried = rounding_on_stand_ins(monkeypatch, QualityBudget(), parameters)
    search.thoroughly()
    assert list(dict.fromkeys(index for index, _ in tried)) == visited
    assert 0.07 < search.error <= 0.1

    search.error = tried[0][1]
    search.roughly()  # All that it asks for is known.
    assert widths.builds == len(visited)


def test_a_large_model_keeps_its_width_and_gets_few_trials(monkeypatch):
    search, _, tried = rounding_on_stand_ins(monkeypatch, QualityBudget(), 10**7)
    search.thoroughly()
    assert [index for index, _ in tried] == [0] * 4
    assert search.error == pytest.approx(0.08)


def test_for_a_size_only_the_file_that_just_fits_is_scored(monkeypatch):
    search, _, tried = rounding_on_stand_ins(monkeypatch, SizeBudget(540), 10**6)
    search.roughly()
    assert tried == [(3, 0.16)]


@pytest.mark.parametrize("most", [3e6, 2e7, 6e7])
def test_a_large_model_fills_a_size_in_few_roundings(most):
    def size_at(error):
        asked.append(error)
        return 1e6 + 5e7 / 16 * math.log2(1 + 30 / error)

    asked = []
    error = huge_rounding_search._error_for_size(size_at, most, 0.01, 5 * 10**7)
    assert len(asked) <= 6
    assert 0.985 * most <= size_at(error) <= most


@pytest.mark.parametrize(
    ("beside", "per_bit", "most_files"), [(0, 1, 1), (9e6, 1, 2), (1e5, 3, 3), (1e5, 0.7, 3)]
)
def test_a_large_model_writes_files_only_to_check_its_estimate(beside, per_bit, most_files):
    def bits(error):
        return 5e7 / 2 * math.log2(1 + 30 / error)

    def write(error):
        sizes.append(beside + per_bit * bits(error) / 8)
        return SimpleNamespace(costs=SimpleNamespace(bytes=sizes[-1]))

    sizes, scored = [], []
    width = SimpleNamespace(bits=bits, model=lambda error: error, stop_rounding=lambda: None)
    width.trial = lambda error, file: scored.append(file.costs.bytes)
    trials = SimpleNamespace(budget=SizeBudget(1e7), write=write)
    trials.original, trials.target = SimpleNamespace(parameters=5 * 10**7), Format(None)
    huge_rounding_search.rounding_search(None, None, trials)._fill(width, 1e7)
    assert len(sizes) <= most_files
    assert scored == [pytest.approx(0.9925e7, abs=0.0075e7)]


def test_a_size_that_the_grids_jump_over_ends_the_search_soon():
    def size_at(error):
        asked.append(error)
        return 5e7 / 16 * math.log2(1 + 30 / error) * (1.1 if error < 1 else 0.9)

    asked = []
    error = huge_rounding_search._error_for_size(size_at, 1.55e7, 0.01, 5 * 10**7)
    assert len(asked) <= 8
    assert 1 <= error < 1.07


def test_a_size_out_of_reach_ends_at_the_smallest_file():
    error = huge_rounding_search._error_for_size(lambda error: 500 + 1 / error, 100, 0.01, 1000)
    assert 1 / error < 0.01
