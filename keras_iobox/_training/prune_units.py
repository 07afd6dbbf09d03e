"""The stage that masks hidden units."""

import math
from dataclasses import replace
from typing import Any, Literal

import numpy as np

from keras_iobox._arguments import check_choice, check_integer
from keras_iobox._graph.layers import Kernel, LayerChoice
from keras_iobox._projections.constraints import constrained
from keras_iobox._pruning.pruner import Pruner, Recipe
from keras_iobox._pruning.refit import masks
from keras_iobox._pruning.settings import Badness, Budget, Genetic
from keras_iobox._training.callback import StageCallback
from keras_iobox._training.results import LayerUnits, PruningResult
from keras_iobox._training.state import FitState
from keras_iobox._training.workers import from_chief

_METHODS: dict[str, Badness | Genetic | None] = {
    "least_squares": None,
    "badness": Badness(),
    "genetic": Genetic(),
}


class PruneHiddenUnits(StageCallback[PruningResult]):
    """Masks hidden units, filters and attention heads; `remove_dead_units` then cuts them out.

    A unit is masked by zeroing the weights that read it, which stay zero for the rest of the fit.

    Args:
        data: Calibration data in any form that `fit` takes. A random sample of it is used. Only
            badness and the accuracy fitnesses need labels.
        method: `"least_squares"` drops the units that the others rebuild best. `"badness"` and
            `"genetic"` follow the pruning paper; `Badness(...)` and `Genetic(...)` have settings.
        fraction: The share of each layer's units to remove, or a `Budget`. With None, as many as
            keep the outputs within `Budget().distance`, and well within a regressor's own error.
        layers: The layers whose units to remove: layers, names or a predicate. By default, all
            for which that is provably safe; `result.skipped` says why the others are not.
        start_from_epoch: When to prune. By default the stages spread over the fit.
        refit: Solve the layers that read the removed units again, by least squares.
        seed: For the sample of `data` and for the search.
        verbose: Print a line, and a progress bar for a long search. `"auto"` follows `fit`.

    Example:

    ```python
    model.fit(x, y, epochs=20, callbacks=[iobox.PruneHiddenUnits(x, fraction=0.5)])
    small = iobox.remove_dead_units(model)
    ```
    """

    order = 20

    def __init__(
        self,
        data: Any,
        *,
        method: Literal["least_squares", "badness", "genetic"]
        | Badness
        | Genetic = "least_squares",
        fraction: float | Budget | None = None,
        layers: LayerChoice = None,
        start_from_epoch: int | None = None,
        refit: bool = True,
        seed: int | None = 0,
        verbose: int | str = "auto",
    ) -> None:
        super().__init__(layers, start_from_epoch, verbose)
        if not isinstance(method, Badness | Genetic):
            check_choice("method", method, _METHODS)
        check_choice("refit", refit, (False, True))
        if seed is not None:
            check_integer("seed", seed, 0)
        settings = _METHODS[method] if isinstance(method, str) else method
        budget = fraction if isinstance(fraction, Budget) else Budget(fraction)
        if isinstance(settings, Genetic) and settings.free and budget != Budget():
            raise ValueError(
                "Genetic(free=True) chooses the number of units itself, so `fraction` must be "
                f"None. Received: fraction={fraction!r}"
            )
        self.data = data
        self._recipe = Recipe(settings, budget, self.layers, refit, seed, data_is_raw=True)

    @property
    def settings(self) -> tuple[Any, ...]:
        return self._recipe.method, self._recipe.budget, self._recipe.refit

    def prepare(self, fit: FitState) -> list[Kernel]:
        budget = self._recipe.budget
        budget = replace(budget, multiple_of=math.lcm(budget.multiple_of, fit.input_multiple))
        self._pruner = Pruner(fit.model, self.data, replace(self._recipe, budget=budget))
        self._batch = fit.batch
        readers = {id(reader.kernel) for group in self._pruner.groups for reader in group.readers}
        chosen = fit.chosen_kernels(self.layers)
        return [k for k in fit.kernels if k in chosen or id(k.variable) in readers]

    def apply(self, fit: FitState) -> PruningResult:
        pruner, units = self._pruner, self._pruner.units
        del self._pruner  # It holds the sample of data.
        choice = pruner.choose(self.verbosity, self._batch)
        choice.removed = from_chief(choice.removed)
        changes = pruner.changes(choice.removed)
        for reader, mask in masks(units, choice.removed).items():
            if state := fit.state_of(reader.kernel):
                state.prune(mask)
        for variable, values in changes.values():
            values = from_chief(values)
            if variable.trainable:
                values = constrained(variable, values)
            state = fit.state_of(variable)
            (state.write if state else variable.assign)(values)

        dead, layers = choice.removed | ~units.alive(), {}
        for producer in dict.fromkeys(p for group in pruner.groups for p in group.producers):
            own = units.of[producer.slots]
            layers[units.path(producer)] = LayerUnits(
                width=len(own),
                removed=tuple(np.flatnonzero(dead[own]).tolist()),
                badness=None if choice.badness is None else tuple(choice.badness[own].tolist()),
            )
        return PruningResult(
            layers=layers, distance=choice.distance, history=choice.history, skipped=pruner.skipped
        )
