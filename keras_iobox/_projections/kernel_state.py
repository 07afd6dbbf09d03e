"""The projections of one kernel during a fit, chained in their order."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_iobox._data import to_numpy
from keras_iobox._methods.device import Tensor, compiled
from keras_iobox._projections import plan
from keras_iobox._projections.constraints import Constraint, keeping_ties
from keras_iobox._projections.mask import Mask
from keras_iobox._projections.projection import Projection


class KernelState:
    """A variable, its projections, and their states on the device. It keeps the plan up to date.

    Only `values`, `add`, `prune`, `restart` and `finish` bring the kernel to the host.
    """

    def __init__(self, variable: keras.Variable, projections: Iterable[Projection] = ()) -> None:
        self.variable = variable
        self._states: dict[Projection, Any] = {}
        self._tied_constraint: Constraint | None = None
        self._replace({})
        for projection in projections:
            self.add(projection)

    @property
    def projections(self) -> list[Projection]:
        return list(self._states)

    @property
    def is_tied(self) -> bool:
        return any(projection.shares_values for projection in self._states)

    @property
    def weights(self) -> Tensor:
        return _tensor(self.variable)

    def values(self) -> np.ndarray:
        return to_numpy(self.variable)

    def find[Kind: Projection](self, kind: type[Kind]) -> Kind | None:
        return next((found for found in self._states if isinstance(found, kind)), None)

    def add(self, projection: Projection, state: Any = None) -> None:
        """Put `projection` in the place of any other of its kind. The weights stay as they are."""
        if projection.shares_values:
            self.untie()
            self._tied_constraint = keeping_ties(self.variable)
        others = {
            old: own for old, own in self._states.items() if type(old) is not type(projection)
        }
        state = projection.init(self.values()) if state is None else state
        self._replace(others | {projection: state})

    def prune(self, pruned: np.ndarray, **pattern: Any) -> None:
        """Set more weights to zero for good. `pattern` are the fields of `Mask` that give one."""
        mask = (self.find(Mask) or Mask(pruned)).with_more(pruned)
        self.add(replace(mask, **pattern))
        self.write(ops.where(mask.pruned, ops.zeros((), self.variable.dtype), self.weights), True)

    def untie(self) -> None:
        self._replace({old: own for old, own in self._states.items() if not old.shares_values})
        self._tied_constraint = None

    def _replace(self, states: dict[Projection, Any]) -> None:
        self._states = dict(sorted(states.items(), key=lambda item: item[0].order))
        plan.write(self.variable, self._states)

    def write(self, weights: Tensor, prunes: bool = False) -> None:
        """Assign a stage's `weights`, projected. With `prunes`, a tied kernel keeps their zeros."""
        weights = ops.convert_to_tensor(weights)
        for projection, state in self._states.items() if prunes else ():
            self._states[projection] = projection.after_pruning(state, weights)
        self.variable.assign(self._projected(weights, self._states))

    def assign(self, weights: Tensor) -> None:
        """Like `write`, for weights that the projections outside the train function allow."""
        self.variable.assign(self._projected(weights, self._of_every_step()))

    def update(self, is_ending: bool) -> None:
        """Catch up with some free steps of training."""
        weights = trained = self.weights
        for projection, state in self._states.items():
            if not projection.in_every_step:
                self._states[projection], weights = projection.update(state, weights, is_ending)
        if weights is not trained:
            self.assign(weights)

    def project(self, variable: keras.Variable) -> None:
        """Make everything hold exactly in `variable`: the kernel, or its moving average."""
        if self._states:
            variable.assign(
                _without_negative_zeros(self._projected(_tensor(variable), self._states))
            )

    def restart(self) -> None:
        """Take in the weights of an earlier epoch, which may be assigned differently."""
        for projection in self.projections:
            if not projection.in_every_step:
                self.add(projection)

    def finish(self) -> None:
        """Make everything hold in the final weights, which may be those of an earlier epoch."""
        if self._states:
            values = self.values()
            broken = [p for p in self._states if p.in_every_step or p.left_in(values) is None]
            if broken or self._tied_constraint is not None:
                values = to_numpy(self._projected(self.weights, broken))
            self.variable.assign(values + 0)  # -0.0 + 0 is 0.0.

    def step_constraint(self) -> Constraint | None:
        """What the train function applies after each step, in place of the user's constraint."""
        steps = [(projection, self._states[projection]) for projection in self._of_every_step()]
        own = self.variable.constraint

        def project(weights: Tensor) -> Tensor:
            for projection, state in steps:
                weights = projection.project(state, weights)
            return weights

        def constrain(weights: Tensor) -> Tensor:
            weights = project(ops.convert_to_tensor(weights))
            # A constraint on norms should not count weights that are about to be zeroed.
            return weights if own is None else project(own(weights))

        return constrain if steps else None

    def _of_every_step(self) -> list[Projection]:
        return [projection for projection in self._states if projection.in_every_step]

    def _projected(self, weights: Tensor, projections: Iterable[Projection]) -> Tensor:
        """Training does not keep the user's constraint for tied weights, so it is applied here."""
        projections = list(projections)
        for projection in projections:
            if not projection.in_every_step:
                weights = projection.project(self._states[projection], weights)
        weights = ops.cast(weights, self.variable.dtype)
        if self._tied_constraint is not None:
            weights = self._tied_constraint(weights)
        for projection in projections:
            if projection.in_every_step:
                weights = projection.project(self._states[projection], weights)
        return weights


def _tensor(variable: keras.Variable) -> Tensor:
    """Only PyTorch records gradients outside a train function, and stopping them takes time."""
    is_torch = keras.backend.backend() == "torch"
    return ops.stop_gradient(variable) if is_torch else variable.value


@compiled
def _without_negative_zeros(weights: Tensor) -> Tensor:
    """A file stores -0.0 apart from 0.0."""
    return ops.where(weights == 0, ops.zeros((), weights.dtype), weights)
