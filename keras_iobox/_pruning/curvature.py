"""How strongly the outputs react to a change, from the gradients of random sums of them.

For signs v drawn evenly from {-1, 1} and the outputs' Jacobian J, the gradient g of v . outputs
has E[g g'] = J'J. That is the Gauss-Newton matrix of the squared change of the outputs.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np

from keras_iobox._data import Batch, to_numpy, to_tensors
from keras_iobox._graph.probes import inference, weight_gradients
from keras_iobox._pruning.calibration import as_table, float_outputs, spread

# Added to probabilities, so that the slope of the square root or logarithm is finite at zero.
_ROOT_FLOOR, _LOG_FLOOR = 1e-8, 1e-30


def random_projection(
    run: Callable[[], Any],
    reference: list[np.ndarray],
    rng: np.random.Generator,
    log_probabilities: bool = False,
) -> Any:
    """A random sum of the outputs of `run`, each over the spread of its `reference` table.

    Probabilities count by their square roots, whose distance is KL divergence to second order.
    That is ruled by the rows on which the model is unsure; with `log_probabilities`, all count.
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
        scale = spread(usual) * np.sqrt(signs[0].size)
        total += keras.ops.sum(keras.ops.multiply(output, signs)) / float(scale)
    return total


def mean_squared_gradients(
    model: keras.Model,
    variables: Sequence[keras.Variable],
    draws: Sequence[Any],
    reference: list[np.ndarray] | None = None,
    log_probabilities: bool = False,
) -> list[np.ndarray]:
    """The diagonal of J'J for one example, in the shape of each of `variables`.

    Args:
        draws: A batch of inputs for each `random_projection`. A batch may be given repeatedly.
        reference: Usual outputs of the model. By default, those for the first batch.
    """
    if not variables:
        return []
    if reference is None:
        with inference():
            outputs = float_outputs(model(to_tensors(draws[0])))
        reference = [as_table(to_numpy(output)) for output in outputs]
    rng = np.random.default_rng(0)
    sums = [np.zeros(variable.shape, np.float32) for variable in variables]
    examples = 0
    for inputs in draws:
        run = functools.partial(model, to_tensors(inputs))
        objective = functools.partial(random_projection, run, reference, rng, log_probabilities)
        for total, gradient in zip(sums, weight_gradients(variables, objective), strict=True):
            total += np.nan_to_num(np.square(gradient), posinf=0)
        examples += Batch(inputs).size
    return [total / examples for total in sums]
