"""How strongly the outputs react to a change, from the gradients of random sums of them.

For signs v drawn evenly from {-1, 1} and the outputs' Jacobian J, the gradient g of v . outputs
has E[g g'] = J'J. That is the Gauss-Newton matrix of the squared change of the outputs.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import numpy as np

from keras_iobox._data import Batch, to_numpy, to_tensors
from keras_iobox._graph.probes import inference, weight_gradients
from keras_iobox._pruning.calibration import as_table, float_outputs, spread

# Added to probabilities, so that the slope of the square root or logarithm is finite at zero.
_ROOT_FLOOR, _LOG_FLOOR = 1e-8, 1e-30
# The square of a larger gradient would overflow. It is left out, as one that is NaN is.
_LARGEST_GRADIENT = 1e18


def random_projection(
    run: Callable[[], Any],
    reference: list[np.ndarray],
    rng: np.random.Generator,
    log_probabilities: bool = False,
    gaussian: bool = False,
) -> Any:
    """A random sum of the outputs of `run`, each over the spread of its `reference` table.

    Probabilities count by their square roots, whose distance is KL divergence to second order.
    That is ruled by the rows on which the model is unsure; with `log_probabilities`, all count.
    With `gaussian` factors in place of signs, two opposite logits hardly ever cancel.
    """
    total = 0.0
    for output, usual in zip(float_outputs(run()), reference, strict=True):
        output = keras.ops.cast(output, "float32")
        are_probabilities = usual.min() >= 0 and usual.max() <= 1
        if are_probabilities and log_probabilities:
            output, usual = keras.ops.log(output + _LOG_FLOOR), np.log(usual + _LOG_FLOOR)
        elif are_probabilities:
            output, usual = keras.ops.sqrt(keras.ops.relu(output) + _ROOT_FLOOR), np.sqrt(usual)
        signs = rng.choice(np.array([-1, 1], np.float32), tuple(output.shape))
        if gaussian:
            signs = rng.standard_normal(signs.shape, np.float32)
        scale = spread(usual) * np.sqrt(signs[0].size)
        total += keras.ops.sum(keras.ops.multiply(output, signs)) / float(scale)
    return total


def random_gradients(
    model: keras.Model,
    variables: Sequence[keras.Variable],
    draws: Sequence[Any],
    reference: list[np.ndarray] | None = None,
    log_probabilities: bool = False,
) -> Iterator[tuple[int, np.ndarray]]:
    """Draw by draw, each variable's index and gradient g. Summed, g g' is J'J for one example.

    Args:
        draws: A batch of inputs for each `random_projection`. A batch may be given repeatedly.
        reference: Usual outputs of the model. By default, those for the first batch.
    """
    if not variables:
        return
    if reference is None:
        with inference():
            outputs = float_outputs(model(to_tensors(draws[0])))
        reference = [as_table(to_numpy(output)) for output in outputs]
    rng = np.random.default_rng(0)
    scale = sum(Batch(inputs).size for inputs in draws) ** -0.5
    for inputs in draws:
        run = functools.partial(model, to_tensors(inputs))
        objective = functools.partial(random_projection, run, reference, rng, log_probabilities)
        found = weight_gradients(variables, objective)
        for index in range(len(variables)):  # Each is let go as soon as it has been used.
            gradient = to_numpy(found.pop(0)) * scale
            if not max(gradient.max(initial=0), -gradient.min(initial=0)) < _LARGEST_GRADIENT:
                gradient = np.where(np.abs(gradient) < _LARGEST_GRADIENT, gradient, 0)
            yield index, gradient


def mean_squared_gradients(
    model: keras.Model, variables: Sequence[keras.Variable], *args: Any, **options: Any
) -> list[np.ndarray]:
    """The diagonal of J'J, in the shape of each variable. The arguments are `random_gradients`'."""
    sums = [np.zeros(variable.shape, np.float32) for variable in variables]
    for index, gradient in random_gradients(model, variables, *args, **options):
        sums[index] += np.square(gradient)
    return sums
