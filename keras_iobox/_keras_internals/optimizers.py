"""The state that optimizers keep for each variable."""

from typing import Any

import keras


def leaf_optimizers(optimizer: Any) -> list[keras.optimizers.Optimizer]:
    """The optimizers behind loss scaling and `MultiOptimizer`."""
    optimizer = getattr(optimizer, "inner_optimizer", optimizer)
    return [] if optimizer is None else list(getattr(optimizer, "optimizers", [optimizer]))


def moving_averages(model: keras.Model) -> list[tuple[keras.Variable, keras.Variable]]:
    """Each variable that has an EMA copy, with that copy."""
    return [
        (variable, average)
        for optimizer in leaf_optimizers(getattr(model, "optimizer", None))
        if optimizer.use_ema and optimizer.built
        for variable, average in zip(
            optimizer._trainable_variables, optimizer._model_variables_moving_average, strict=True
        )
        if average is not None
    ]


def squared_gradients(model: keras.Model, variable: keras.Variable) -> keras.Variable | None:
    """The running squares by whose root Adam and its kin divide the steps of `variable`."""
    for optimizer in leaf_optimizers(model.optimizer):
        squares = getattr(optimizer, "_velocities", None) or getattr(optimizer, "_accumulators", [])
        for own, square in zip(optimizer._trainable_variables, squares, strict=False):
            if own is variable:
                return square
    return None
