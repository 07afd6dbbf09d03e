"""Reaching into a running `fit`."""

import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import keras
from keras.src.trainers.epoch_iterator import EpochIterator
from keras.src.trainers.trainer import model_supports_jit

from keras_iobox._keras_internals.data import numpy_iterator
from keras_iobox._keras_internals.layers import replaced


def _on_the_stack(kind: type) -> Iterator[Any]:
    """The objects of this class that the calling functions hold, innermost first.

    Keras tells a callback neither of the other callbacks nor of the data.
    """
    frame = inspect.currentframe()
    while frame is not None:
        yield from (value for value in frame.f_locals.values() if issubclass(type(value), kind))
        frame = frame.f_back


def calling_list(callback: keras.callbacks.Callback) -> keras.callbacks.CallbackList | None:
    """The list that is calling `callback`."""
    lists = _on_the_stack(keras.callbacks.CallbackList)
    return next((found for found in lists if callback in found.callbacks), None)


def training_batch() -> tuple[Any, Any, Any]:
    """The inputs, labels and sample weights of one batch of the `fit` that is calling."""
    epochs = next(_on_the_stack(EpochIterator), None)
    if epochs is None:
        raise RuntimeError("The keras_iobox callbacks only run inside `model.fit`.")
    try:
        batch = next(numpy_iterator(epochs.data_adapter))
    finally:
        epochs.reset()
    return keras.utils.unpack_x_y_sample_weight(batch)


def can_use_xla() -> bool:
    """False where Keras itself would not: with deterministic ops, or on Apple's GPUs."""
    return model_supports_jit(keras.Layer(name="any"))


def new_train_function(model: keras.Model) -> Callable[..., Any]:
    """An untraced train function. The model keeps its own."""
    step = model.train_step
    if keras.backend.backend() == "jax":
        step = functools.partial(step)  # JAX caches traces by the function's identity.
    with replaced(model, "train_function", None), replaced(model, "train_step", step):
        model.make_train_function(force=True)
        return model.train_function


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
                variable.constraint = constraint
            return function(*args)
        finally:
            for variable, constraint in own_constraints:
                variable.constraint = constraint

    vars(model)["train_function"] = step
