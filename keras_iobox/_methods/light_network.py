"""The small network that feature selection trains.

It is written in NumPy because it narrows its input as it trains, which would make a Keras model
compile again each time. That also keeps sparse data sparse and the result the same on any backend.
"""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

WIDTHS = (64, 32)
_L2 = 3e-3
_INPUT_DROPOUT = 0.2


@dataclass(frozen=True)
class Target:
    """What to predict: `values` has a column for each class, label or output."""

    values: np.ndarray
    kind: Literal["classes", "labels", "numbers"]
    weights: np.ndarray


class LightNetwork:
    """Two ReLU layers trained by Adam. Inputs are dense or CSR, and `offsets` centres them."""

    def __init__(self, offsets: np.ndarray, target: Target, rng: np.random.Generator) -> None:
        self._offsets, self._target, self._rng = offsets.astype(np.float32), target, rng
        sizes = (len(offsets), *WIDTHS, target.values.shape[1])
        self._parameters = []
        for rows, columns in zip(sizes, sizes[1:], strict=False):  # noqa: RUF007
            kernel = (
                rng.standard_normal((rows, columns), np.float32) * (2 / (rows + columns)) ** 0.5
            )
            self._parameters += [kernel, np.zeros(columns, np.float32)]
        self._means = [np.zeros_like(parameter) for parameter in self._parameters]
        self._squares = [np.zeros_like(parameter) for parameter in self._parameters]
        # All inputs share one step size. With Adam's own, a strong input's large early gradients
        # would slow it down, and shrinkage would then take it before the noise.
        self._squares[0] = np.zeros(WIDTHS[0], np.float32)
        self._steps = 0

    @property
    def kernel(self) -> np.ndarray:
        """The first kernel, which callers may change in place."""
        return self._parameters[0]

    def keep_inputs(self, keep: np.ndarray) -> None:
        self._offsets = self._offsets[keep]
        for arrays in (self._parameters, self._means):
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

    def predict(self, inputs: Any) -> np.ndarray:
        return self._forward(inputs)[-1]

    def gradients(self, inputs: Any, values: np.ndarray) -> list[np.ndarray]:
        """Of the mean cross-entropy or half squared error, plus the L2 penalty."""
        w1, _, w2, _, w3, _ = self._parameters
        first, second, outputs = self._forward(inputs)
        error3 = (outputs - values) / len(values)
        error2 = (error3 @ w3.T) * (second > 0)
        error1 = (error2 @ w2.T) * (first > 0)
        slope = inputs.T @ error1 + 2 * _L2 * w1
        if self._offsets.any():
            slope -= np.outer(self._offsets, error1.sum(axis=0))
        return [
            *(slope, error1.sum(axis=0)),
            *(first.T @ error2 + 2 * _L2 * w2, error2.sum(axis=0)),
            *(second.T @ error3 + 2 * _L2 * w3, error3.sum(axis=0)),
        ]

    def step(self, inputs: Any, rows: np.ndarray, rate: float) -> None:
        """One update on `inputs`, a batch of its own that holds the target's `rows`."""
        entries = inputs if isinstance(inputs, np.ndarray) else inputs.data
        draws = np.frombuffer(self._rng.bytes(entries.size), np.uint8).reshape(entries.shape)
        entries *= draws >= 256 * _INPUT_DROPOUT
        self._steps += 1
        rate *= (1 - 0.98**self._steps) ** 0.5 / (1 - 0.9**self._steps)
        slopes = self.gradients(inputs, self._target.values[rows])
        for parameter, slope, mean, square in zip(
            self._parameters, slopes, self._means, self._squares, strict=True
        ):
            slope += 1e-12  # Keeps dead units' moments out of the slow denormal range.
            mean += 0.1 * (slope - mean)
            squared = slope * slope
            square += 0.02 * ((squared.mean(axis=0) if slope is slopes[0] else squared) - square)
            parameter -= mean * (rate / (np.sqrt(square) + 1e-7))
