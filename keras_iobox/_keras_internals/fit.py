"""Reaching into a running `fit`."""

import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import keras

from keras_iobox._keras_internals.data import numpy_iterator
from keras_iobox._keras_internals.layers import replaced


def _callers_locals() -> Iterator[dict[str, Any]]:
    frame = inspect.currentframe()
    while frame is not None:
        yield frame.f_locals
        frame = frame.f_back


def calling_list(callback: keras.callbacks.Callback) -> keras.callbacks.CallbackList | None:
    """The list that is calling `callback`: Keras offers no route to sibling callbacks."""
    for names in _callers_locals():
        caller = names.get("self")
        if isinstance(caller, keras.callbacks.CallbackList) and callback in caller.callbacks:
            return caller
    return None


def training_batch() -> tuple[Any, Any, Any]:
    """The inputs, labels and sample weights of one batch of the `fit` that is calling."""
    for names in _callers_locals():
        if "epoch_iterator" in names:
            try:
                batch = next(numpy_iterator(names["epoch_iterator"].data_adapter))
            finally:
                names["epoch_iterator"].reset()
            return keras.utils.unpack_x_y_sample_weight(batch)
    raise RuntimeError("The keras_iobox callbacks only run inside `model.fit`.")


def training_inputs() -> Any:
    return training_batch()[0]


def new_train_function(model: keras.Model) -> Callable[..., Any]:
    """An untraced train function. The model keeps its own."""
    step = model.train_step
    if keras.backend.backend() == "jax":
        step = functools.partial(step)  # JAX caches traces by the function's identity.
    with replaced(model, "train_function", None), replaced(model, "train_step", step):
        model.make_train_function(force=True)
        return model.train_function


class _AsConstraint(keras.constraints.Constraint):
    """Keras 3.12 takes no plain function as a variable's constraint."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    def __call__(self, weights: Any) -> Any:
        return self._function(weights)


def run_next_step_with(
    model: keras.Model,
    function: Callable[..., Any],
    constraints: list[tuple[keras.Variable, Callable[..., Any]]],
) -> None:
    """Have `fit` take one step with `function`, under `constraints`.

    Both are taken back within that step, because Keras calls no hook after an exception.
    """
    own_function = model.train_function

    def step(*args: Any) -> Any:
        vars(model)["train_function"] = own_function
        own_constraints = [(variable, variable.constraint) for variable, _ in constraints]
        try:
            for variable, constraint in constraints:
                variable.constraint = _AsConstraint(constraint)
            return function(*args)
        finally:
            for variable, constraint in own_constraints:
                variable.constraint = constraint

    vars(model)["train_function"] = step
