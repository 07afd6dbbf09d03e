"""Running the projections of every step inside Keras's train function."""

from collections.abc import Callable
from typing import Any

from keras_iobox._keras_internals.fit import new_train_function, run_next_step_with
from keras_iobox._projections.projection import Projection
from keras_iobox._training.state import FitState


class TrainFunction:
    """A train function with constraints of ours, which is lent to the model one step at a time."""

    def __init__(self, fit: FitState) -> None:
        self._fit = fit
        self._traced: list[Projection] = []
        self._function: Callable[..., Any] | None = None

    def refresh(self) -> None:
        """Make a new one if a projection has changed, since its state is a constant in there."""
        states = self._fit.states
        current = [own for state in states for own in state.projections if own.in_every_step]
        if current != self._traced:
            constraints = ((state.variable, state.step_constraint()) for state in states)
            self._constraints = [(variable, own) for variable, own in constraints if own]
            self._function, self._traced = new_train_function(self._fit.model), current

    def lend(self) -> None:
        if self._function is not None:
            run_next_step_with(self._fit.model, self._function, self._constraints)
