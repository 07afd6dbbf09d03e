"""Rounding trained weights so that the loss in accuracy is least for the bits, with no training.

`curvature` is the outputs' squared error for a unit squared change of a weight. The Lagrange
`multiplier` is the squared error that one nat of file size is worth.
"""

import math

import numpy as np

from keras_iobox._methods.grids import grid_step, level_bits, levels_of, rms

# At many bits a weight, error and size balance where curvature * step^2 = 6 * multiplier.
BALANCE = 6
# At few bits most weights round to zero, and a wider step may be better. So these factors on the
# squared step are tried, on a sample of about this many columns.
_WIDER_STEPS, _TRIED_COLUMNS = (1, 2, 4, 8, 16), 64
# The prior's strength, in units of multiplier / rms^2.
_PRIOR = 0.25
# This share of the mean diagonal is added to the Gram matrix, as in GPTQ, so that it factors.
_DAMPING = 0.01
# Rows whose errors are passed on in one matrix product, and columns that are in memory at once.
_BLOCK, _COLUMNS_AT_ONCE = 128, 4096
# Steps from zero to the largest weight. A file's grid holds 4,096 levels.
_MOST_LEVELS = 2000


def _step(weights: np.ndarray, curvature: float, multiplier: float, widest: float) -> float:
    scale = rms(weights) or 1.0
    best = math.sqrt(BALANCE * multiplier / curvature) if curvature > 0 else math.inf
    return grid_step(best, finest_step(weights), widest * scale)


def finest_step(weights: np.ndarray) -> float:
    return max(float(weights.max()), -float(weights.min()), 1e-17) / _MOST_LEVELS


def round_plainly(
    weights: np.ndarray, curvature: float, multiplier: float, widest: float
) -> tuple[np.ndarray, float]:
    """Levels and their step, which is at most `widest` times the weights' rms."""
    step = _step(weights, curvature, multiplier, widest)
    return levels_of(weights / step), step


def needs_floats(weights: np.ndarray, curvature: float, multiplier: float) -> bool:
    """Whether no grid is fine enough, as when a mean of 2,015 stands beside means of 0.1."""
    return curvature * finest_step(weights) ** 2 > BALANCE * multiplier


def round_as_floats(weights: np.ndarray, curvature: np.ndarray, multiplier: float) -> np.ndarray:
    """Each weight to the power of two below its own best step, which clears its lowest bits."""
    best = np.sqrt(
        BALANCE * multiplier / np.maximum(curvature, 1e-3 * curvature.mean(), dtype=float)
    )
    steps = 2.0 ** np.floor(np.log2(best))
    return (np.rint(weights / steps) * steps + 0.0).astype(weights.dtype)


def round_variances(
    variances: np.ndarray, relative_curvature: float, multiplier: float
) -> np.ndarray:
    """To a few significant bits, since small variances need fine steps and must stay above zero."""
    bits = np.clip(
        math.ceil(0.5 * math.log2(1 + relative_curvature / (BALANCE * multiplier))), 2, 23
    )
    mantissas, exponents = np.frexp(variances)
    return np.ldexp(np.rint(mantissas * 2**bits), exponents - bits).astype(variances.dtype)


class Feedback:
    """Rounds a matrix, (rows, columns), in which a column's error e costs e' gram e.

    Rows are rounded one by one, and the later ones make up for each error, as in GPTQ. A Gaussian
    prior stands in for the weights' bits: it shrinks the directions that the inputs never take.
    Zeros stay zero.

    Attributes:
        order: The rows, from the one that is rounded last.
        factor: The lower Cholesky factor of the Gram matrix and the prior, in that order.
    """

    def __init__(self, weights: np.ndarray, gram: np.ndarray, multiplier: float) -> None:
        from scipy.linalg import cholesky

        self._weights, self._multiplier = weights, multiplier
        self.order = np.argsort(np.diagonal(gram), kind="stable")
        self._prior = _PRIOR * multiplier / rms(weights) ** 2
        hessian = gram[self.order][:, self.order].astype("f4", copy=False)
        damping = _DAMPING * np.diagonal(hessian).mean()
        hessian[np.diag_indices_from(hessian)] += self._prior + damping
        # It is symmetric, and its transpose is in the order that LAPACK factors in place.
        self.factor = cholesky(hessian.T, lower=True, overwrite_a=True, check_finite=False)

    @property
    def stiffness(self) -> float:
        """What a row's squared error costs on average, once later rows have made up for it."""
        return float(np.mean(np.diagonal(self.factor) ** 2))

    def best_step(self, widest: float) -> float:
        """Where error plus priced bits is least, up to `widest` times the weights' rms."""
        multipliers = (factor * self._multiplier for factor in _WIDER_STEPS)
        steps = sorted({_step(self._weights, self.stiffness, own, widest) for own in multipliers})
        sample = self._weights[:, :: math.ceil(self._weights.shape[1] / _TRIED_COLUMNS)]
        start, free = self.start(sample)
        side_by_side = np.hstack([start / step for step in steps])
        all_levels = round_rows(self.factor, side_by_side, np.tile(free, len(steps)))
        costs = []
        for step, levels in zip(steps, np.hsplit(all_levels, len(steps)), strict=True):
            with_prior = np.sum(np.square(self.factor.T @ (start - step * levels)), dtype=float)
            error = with_prior - self._prior * np.sum(np.square(step * levels), dtype=float)
            nats = math.log(2) * level_bits(levels_of(levels))
            costs.append(error + self._multiplier * nats)
        return steps[np.argmin(costs)]

    def levels(self, step: float) -> np.ndarray:
        levels = np.empty(self._weights.shape, np.int16)
        for first in range(0, self._weights.shape[1], _COLUMNS_AT_ONCE):
            columns = slice(first, first + _COLUMNS_AT_ONCE)
            start, free = self.start(self._weights[:, columns])
            levels[self.order, columns] = levels_of(round_rows(self.factor, start / step, free))
        return levels

    def start(self, columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """In the order of the factor: the weights after the prior, and which are not zero."""
        from scipy.linalg import cho_solve

        weights = columns[self.order].astype("f4", copy=False)
        shrinkage = cho_solve((self.factor, True), weights, check_finite=False)
        return np.ascontiguousarray(weights - self._prior * shrinkage), weights != 0


def round_rows(factor: np.ndarray, start: np.ndarray, free: np.ndarray) -> np.ndarray:
    """`start` is in units of the step. The last row, whose inputs are largest, goes first."""
    levels, errors = np.zeros_like(start), np.zeros_like(start)
    for end in range(len(start), 0, -_BLOCK):
        begin = max(end - _BLOCK, 0)
        # shares[i, j] is the part of row (begin + j)'s error that row (begin + i) makes up for.
        shares = (factor[begin:, begin:end] / np.diagonal(factor)[begin:end]).T
        block = start[begin:end] + shares[:, end - begin :] @ errors[end:]
        for own, row in reversed(list(enumerate(range(begin, end)))):
            wanted = block[own] + shares[own, own + 1 : end - begin] @ errors[row + 1 : end]
            levels[row] = np.rint(wanted) * free[row]
            errors[row] = start[row] - levels[row]
    return levels
