"""One job of unit pruning: checked when it is set up, and carried out on the weights of later."""

import functools
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import keras
import numpy as np

from keras_iobox._data import Batch, to_numpy
from keras_iobox._graph.blocks import has_own_code
from keras_iobox._graph.branches import branches_by_group
from keras_iobox._graph.equivalence import remember_inputs
from keras_iobox._graph.layers import LayerChoice
from keras_iobox._graph.memory import free_memory
from keras_iobox._graph.probes import inference
from keras_iobox._graph.running import all_time_steps_at_once, sparing_memory
from keras_iobox._graph.trial import pin_what_fails
from keras_iobox._graph.units import Group, Units
from keras_iobox._methods.genetic import Generation
from keras_iobox._methods.least_squares import InputStatistics, costs_along, greedy_order
from keras_iobox._pruning import genetic_search
from keras_iobox._pruning.accuracy import MaskedAccuracy, class_labels
from keras_iobox._pruning.badness import measure_badness, objective
from keras_iobox._pruning.budget import Allocator
from keras_iobox._pruning.calibration import Calibration, distance
from keras_iobox._pruning.eligible import eligible_groups
from keras_iobox._pruning.refit import Changes, masked, refitted
from keras_iobox._pruning.settings import Badness, Budget, Genetic
from keras_iobox._pruning.statistics import Measurements, RowWeights
from keras_iobox._pruning.tolerance import allowed_distance


@dataclass(frozen=True)
class Recipe:
    """What to prune and how. A `method` of None is greedy least squares.

    With `data_is_raw`, a KerasHub task's data has yet to pass through its preprocessor. With
    `spares_frozen`, a layer with no trainable weight keeps its own units.
    """

    method: Badness | Genetic | None
    budget: Budget
    layers: LayerChoice
    refit: bool
    seed: int | None
    data_is_raw: bool = False
    spares_frozen: bool = False


@dataclass
class Choice:
    """The units to remove, as a mask over all units, and what was learned on the way."""

    removed: np.ndarray
    badness: np.ndarray | None = None
    history: dict[str, tuple[Generation, ...]] = field(default_factory=dict)
    distance: float | None = None


@dataclass(frozen=True)
class Ranking:
    """Each group's living units in the order to remove them, and what each removal costs."""

    unit_count: int
    groups: list[Group]
    statistics: list[list[InputStatistics]]
    orders: list[np.ndarray]
    costs: list[np.ndarray]
    badness: np.ndarray | None

    def first(self, counts: np.ndarray) -> np.ndarray:
        """A mask over all units, of the first `counts` of each group."""
        removed = np.zeros(self.unit_count, bool)
        for group, order, count in zip(self.groups, self.orders, counts, strict=True):
            removed[group.units[order[:count]]] = True
        return removed


class Removal(NamedTuple):
    """A mask of the units to remove, the parameters left, and the distance to expect."""

    units: np.ndarray
    parameters: float
    distance: float


class Pruner:
    """Ranks the units of `groups`, and gives the weights that do without some. It changes none.

    Attributes:
        branches: By a group's number, the residual branch that goes with the last of its units.
        skipped: Why each other chosen layer keeps its width.
    """

    def __init__(self, model: keras.Model, data: Any, recipe: Recipe) -> None:
        self._recipe = recipe
        self._rng = np.random.default_rng(recipe.seed)
        withhold = recipe.budget.fraction is None
        options = {"raw": recipe.data_is_raw, "trim": not _needs_labels(recipe.method)}
        read_data = functools.cache(
            lambda: Calibration(model, data, withhold, self._rng, "data", **options)
        )
        self.units = Units(model)
        needs_data = has_own_code(model) and self.units.probe is None
        if needs_data or self.units.groups_in_code():
            remember_inputs(model, read_data().batches[0].x)
        if needs_data:
            self.units = Units(model)
        pin_what_fails(self.units)
        self.groups, self.skipped = eligible_groups(self.units, recipe.layers, recipe.spares_frozen)
        self._calibration = read_data()
        self._batches = self._calibration.batches
        # Only a refit can make a branch the same constant in training and in inference.
        may_go = recipe.refit and not isinstance(recipe.method, Genetic)
        branches = branches_by_group(self.units, self.groups) if may_go else {}
        self.branches = {i: own for i, own in branches.items() if own.reader.kernel.trainable}
        self._allocator = Allocator(
            recipe.budget, self.units, self.groups, self._batches[0].x, self.branches
        )
        self._row_weights: RowWeights = {}
        self._check_labels()

    def _check_labels(self) -> None:
        method = self._recipe.method
        if isinstance(method, Genetic) and method.fitness != "residual":
            for batch in self._batches:
                class_labels(self.units, batch)
        error = _badness_error(method)
        if error is None:
            return
        try:
            if self._batches[0].y is None:
                raise ValueError("it has none")
            with inference():
                for batch in (self._batches[0], *self._calibration.gaps):
                    if not np.isfinite(to_numpy(objective(self.units, batch, error))):
                        raise ValueError("they give a loss that is not finite; look for gaps (NaN)")
        except Exception as cause:  # Each backend has its own exceptions.
            raise ValueError(
                "Badness needs `data=(x, y)` with the labels that `fit` gets, and the labels "
                f"of `data` do not fit the model: {cause}"
            ) from cause

    def rank(self) -> Ranking:
        units, method = self.units, self._recipe.method
        alive = units.alive()
        groups = [replace(group, units=group.units[alive[group.units]]) for group in self.groups]
        error = _badness_error(method)
        with sparing_memory(units.model), all_time_steps_at_once(units.model):
            measured = Measurements(units, groups, self._calibration, self._rng)
            badness = measure_badness(units, groups, self._batches, error) if error else None
        self._row_weights = measured.row_weights
        free_memory(units.model)
        ranking = Ranking(units.count, groups, [], [], [], badness)
        for group in groups:
            own = measured.statistics(group, self._recipe.refit)
            if isinstance(method, Badness) and badness is not None:
                sign = 1 if method.remove == "lowest" else -1
                order = np.argsort(sign * badness[group.units], kind="stable")
                costs = costs_along(own, order)
            else:
                order, costs = greedy_order(own)
            ranking.orders.append(order)
            ranking.costs.append(costs)
            if isinstance(method, Genetic):  # They are large, and nothing else needs them later.
                ranking.statistics.append(own)
            del own
        free_memory(units.model)
        return ranking

    @functools.cached_property
    def _unpruned(self) -> list[np.ndarray]:
        return self._calibration.outputs(self._calibration.withheld)

    def distance(self, changes: Changes) -> float:
        """How far `changes` would move the outputs on the withheld rows."""
        changed = self._calibration.outputs(self._calibration.withheld, list(changes.values()))
        return distance(self._unpruned, changed)

    def removals_keeping(self, shares: np.ndarray) -> list[Removal]:
        """Those that keep each of `shares` of the parameters that can go."""
        ranking, removals = self.rank(), []
        steps, sizes = self._allocator.removals_keeping(ranking.costs, shares)
        for counts, size in zip(steps, sizes, strict=True):
            pairs = zip(ranking.costs, counts, strict=True)
            error = sum(float(costs[:count].sum()) for costs, count in pairs)
            removals.append(Removal(ranking.first(counts), size, max(error, 0) ** 0.5))
        return removals

    def choose(self, verbose: int, labelled: Batch | None = None) -> Choice:
        """`labelled` rows, if there are any, show how accurate the model is."""
        method, ranking = self._recipe.method, self.rank()
        most = allowed_distance(self._recipe.budget, self._calibration, labelled)
        first = ranking.first

        @functools.cache
        def distance_at(removed: bytes) -> float:
            return self.distance(self.changes(np.frombuffer(removed, bool)))

        def close_enough(removed: np.ndarray) -> bool:
            return distance_at(removed.tobytes()) <= most

        counts = self._allocator.allocate(ranking.costs, lambda counts: close_enough(first(counts)))
        choice = Choice(first(counts), ranking.badness)
        if isinstance(method, Genetic):
            # Keeping a unit is charged what the dearest one cost that the greedy choice gave up.
            pairs = zip(ranking.costs, counts, strict=True)
            dearest = max(own[:count].max(initial=0) for own, count in pairs)
            multiplier = dearest if method.free else 0.0
            for group, own in zip(ranking.groups, ranking.statistics, strict=True):
                with all_time_steps_at_once(self.units.model):
                    self._evolve(choice, group, own, multiplier, verbose)
            if self._unpruned and not method.free and not close_enough(choice.removed):
                choice.removed = first(counts)
        if self._unpruned:
            choice.distance = distance_at(choice.removed.tobytes())
        return choice

    def _evolve(
        self,
        choice: Choice,
        group: Group,
        statistics: list[InputStatistics],
        multiplier: float,
        verbose: int,
    ) -> None:
        method = self._recipe.method
        assert isinstance(method, Genetic)
        greedy = ~choice.removed[group.units]
        choice.removed[group.units] = False
        fitness = genetic_search.residual_fitness(statistics, multiplier)
        if method.fitness != "residual":
            others = list(masked(self.units, choice.removed).values())
            fitness = MaskedAccuracy(self.units, group, self._batches, others)
        if choice.badness is not None:
            fitness = genetic_search.with_badness(fitness, choice.badness[group.units])
        keep, history = genetic_search.search(fitness, greedy, method, self._rng, verbose)
        choice.removed[group.units], choice.history[group.name] = ~keep, history

    def changes(self, removed: np.ndarray, refit: bool = True) -> Changes:
        """New weights in which the `removed` units are dead. Without `refit`, only masks."""
        branches = self.branches.values()
        gone = removed | ~self.units.alive() if branches else removed
        emptied = [own for own in branches if gone[self.units.of[own.reader.slots]].all()]
        if not (refit and self._recipe.refit):
            return masked(self.units, removed, emptied)
        changes = refitted(self.units, removed, self._batches, self._row_weights, emptied)
        free_memory(self.units.model)
        return changes


def _needs_labels(method: Badness | Genetic | None) -> bool:
    return isinstance(method, Badness) or (method is not None and method.fitness != "residual")


def _badness_error(method: Badness | Genetic | None) -> str | None:
    if isinstance(method, Badness):
        return method.error
    return "loss" if method is not None and method.fitness == "accuracy+badness" else None
