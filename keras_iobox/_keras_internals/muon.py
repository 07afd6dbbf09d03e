"""Muon (Jordan et al., 2024) for convolutions. Keras's own takes only matrices."""

import math
from collections.abc import Iterable
from typing import Any

import keras
from keras import ops

# The polynomial that drives a matrix's singular values towards one, and how often it is applied.
_COEFFICIENTS, _ITERATIONS = (3.4445, -4.775, 2.0315), 5
# A step's rms, over the learning rate. It is near Adam's, so that one rate suits both.
_STEP_RMS = 0.3
# The shorter side of a kernel's matrix: a depthwise kernel's is less, and more takes too long.
_NARROWEST, _WIDEST = 4, 256


class Muon(keras.optimizers.Adam):
    """Each of `kernels` steps equally far in every direction of its momentum. The rest get Adam."""

    def __init__(
        self, learning_rate: Any, kernels: Iterable[keras.Variable] = (), **options: Any
    ) -> None:
        super().__init__(learning_rate, **options)
        self._kernel_ids = frozenset(map(id, kernels))

    def update_step(self, gradient: Any, variable: Any, learning_rate: Any) -> None:
        index, shape = self._get_variable_index(variable), tuple(variable.shape)
        sides = (math.prod(shape[:-1]), *shape[-1:])
        is_chosen = id(self._trainable_variables[index]) in self._kernel_ids
        if not (is_chosen and _NARROWEST <= min(sides) <= _WIDEST):
            super().update_step(gradient, variable, learning_rate)
            return
        momentum = self._momentums[index]
        gradient = ops.cast(gradient, variable.dtype)
        self.assign(momentum, self.beta_1 * momentum + gradient)
        nesterov = ops.reshape(gradient + self.beta_1 * momentum, sides)
        length = ops.cast(learning_rate, variable.dtype) * _STEP_RMS * math.sqrt(max(sides))
        self.assign_sub(variable, length * ops.reshape(_orthogonalized(nesterov), shape))


def _orthogonalized(matrix: Any) -> Any:
    """By the Newton-Schulz iteration."""
    if matrix.shape[0] > matrix.shape[1]:
        return ops.transpose(_orthogonalized(ops.transpose(matrix)))
    a, b, c = _COEFFICIENTS
    matrix = matrix / (ops.sqrt(ops.sum(ops.square(matrix))) + 1e-12)
    for _ in range(_ITERATIONS):
        gram = ops.matmul(matrix, ops.transpose(matrix))
        matrix = a * matrix + ops.matmul(b * gram + c * ops.matmul(gram, gram), matrix)
    return matrix
