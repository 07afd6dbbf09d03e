"""The small network that feature selection trains.

It is written in NumPy because it narrows its input as it trains, which would make a Keras model
compile again each time. That also keeps sparse data sparse and the result the same on any backend.
"""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Literal

import numpy as np

WIDTHS = (64, 32)
_L2 = 3e-3
_INPUT_DROPOUT = 0.2  # Spreads the weights over columns that carry the same information.
# Adam's decays. The second is short, since a run has only hundreds of steps.
_BETA_1, _BETA_2, _EPSILON = 0.9, 0.98, 1e-7


@dataclass(frozen=True)
class Target:
    """What to predict: `values` is (rows, classes or labels or outputs), and `weights` (rows,)."""

    values: np.ndarray
    kind: Literal["classes", "labels", "numbers"]
    weights: np.ndarray

    def outputs(self) -> np.ndarray:
        """`values`, less the first of two classes, which says nothing that the second does not."""
        is_binary = self.kind == "classes" and self.values.shape[1] == 2
        return self.values[:, 1:] if is_binary else self.values


class LightNetwork:
    """Two ReLU layers trained by Adam. Inputs are dense or CSR, and `offsets` centres them."""

    def __init__(self, offsets: np.ndarray, target: Target, rng: np.random.Generator) -> None:
        self._offsets, self._target, self._rng = offsets.astype(np.float32), target, rng
        sizes = (len(offsets), *WIDTHS, target.values.shape[1])
        self._parameters = []
        for rows, columns in pairwise(sizes):
            glorot_sd = (2 / (rows + columns)) ** 0.5
            kernel = glorot_sd * rng.standard_normal((rows, columns), np.float32)
            self._parameters += [kernel, np.zeros(columns, np.float32)]
        self._first_moments = [np.zeros_like(parameter) for parameter in self._parameters]
        self._second_moments = [np.zeros_like(parameter) for parameter in self._parameters]
        # All inputs share one step size. With Adam's own, a strong input's large early gradients
        # would slow it down, and shrinkage would then take it before the noise.
        self._second_moments[0] = np.zeros(WIDTHS[0], np.float32)
        self._steps = 0

    @property
    def kernel(self) -> np.ndarray:
        """The first kernel, (inputs, units), which callers may change in place."""
        return self._parameters[0]

    def keep_inputs(self, keep: np.ndarray) -> None:
        self._offsets = self._offsets[keep]
        for arrays in (self._parameters, self._first_moments):
            arrays[0] = arrays[0][keep]

    def _forward(self, inputs: Any) -> list[np.ndarray]:
        w1, b1, w2, b2, w3, b3 = self._parameters
        first = np.maximum(inputs @ w1 + (b1 - self._offsets @ w1), 0)
        second = np.maximum(first @ w2 + b2, 0)
        outputs = second @ w3 + b3
        if self._target.kind == "classes":
            outputs = np.exp(outputs - outputs.max(axis=1, keepdims=True))
            outputs /= outputs.sum(axis=1, keepdims=True)
        elif self._target.kind == "labels":
            outputs = 0.5 + 0.5 * np.tanh(outputs / 2)
        return [first, second, outputs]

    def hidden(self, inputs: Any, active: np.ndarray) -> np.ndarray:
        """The last hidden layer's outputs, (rows, units), with only the `active` inputs given."""
        w1, b1, w2, b2, _, _ = self._parameters
        w1 = w1 * (active[:, None] * np.float32(1 - _INPUT_DROPOUT))
        first = np.maximum(inputs @ w1 + (b1 - self._offsets @ w1), 0)
        return np.maximum(first @ w2 + b2, 0)

    def gradients(self, inputs: Any, values: np.ndarray) -> list[np.ndarray]:
        """Of the mean cross-entropy or half squared error, plus the L2 penalty."""
        w1, _, w2, _, w3, _ = self._parameters
        first, second, outputs = self._forward(inputs)
        error3 = (outputs - values) / len(values)
        error2 = (error3 @ w3.T) * (second > 0)
        error1 = (error2 @ w2.T) * (first > 0)
        gradient = inputs.T @ error1 + 2 * _L2 * w1
        if self._offsets.any():
            gradient -= np.outer(self._offsets, error1.sum(axis=0))
        return [
            *(gradient, error1.sum(axis=0)),
            *(first.T @ error2 + 2 * _L2 * w2, error2.sum(axis=0)),
            *(second.T @ error3 + 2 * _L2 * w3, error3.sum(axis=0)),
        ]

    def step(self, inputs: Any, rows: np.ndarray, learning_rate: float) -> None:
        """One Adam update, w -= step_size * m / sqrt(v), on the target's `rows`.

        `inputs` holds those rows, and dropout overwrites it.
        """
        entries = inputs if isinstance(inputs, np.ndarray) else inputs.data
        entries *= self._rng.integers(256, size=entries.shape, dtype="u1") >= 256 * _INPUT_DROPOUT
        self._steps += 1
        step_size = learning_rate * (1 - _BETA_2**self._steps) ** 0.5 / (1 - _BETA_1**self._steps)
        gradients = self.gradients(inputs, self._target.values[rows])
        for parameter, gradient, first, second in zip(
            self._parameters, gradients, self._first_moments, self._second_moments, strict=True
        ):
            gradient += 1e-12  # Keeps dead units' moments out of the slow denormal range.
            first += (1 - _BETA_1) * (gradient - first)
            squared = gradient * gradient
            if parameter is self.kernel:
                squared = squared.mean(axis=0)
            second += (1 - _BETA_2) * (squared - second)
            parameter -= first * (step_size / (np.sqrt(second) + _EPSILON))
