"""Rounding trained weights so that the loss in accuracy is least for the bits, with no training.

`curvature` is the outputs' squared error for a unit squared change of a weight. The Lagrange
`multiplier` is the squared error that one nat of file size is worth.
"""

import math

import numpy as np

from keras_iobox._methods.grids import grid_step, levels_of, rms

# At many bits a weight, error and size balance where curvature * step^2 = 6 * multiplier.
_BALANCE = 6
# With feedback, most rows round to zero and steps twice as wide do as well for the rest.
_FEEDBACK_FACTOR = 4
# The prior's strength, in units of multiplier / rms^2.
_PRIOR = 0.25
# This share of the mean diagonal is added to the Gram matrix, as in GPTQ, so that it factors.
_DAMPING = 0.01
# Rows whose errors are passed on in one matrix product.
_BLOCK = 128
# Steps from zero to the largest weight. A file's grid holds 4,096 levels.
_MOST_LEVELS = 2000


def _step(weights: np.ndarray, curvature: float, multiplier: float, widest: float) -> float:
    scale = rms(weights) or 1.0
    best = math.sqrt(_BALANCE * multiplier / curvature) if curvature > 0 else math.inf
    finest = max(float(np.abs(weights).max()) / _MOST_LEVELS, 1e-20)
    return grid_step(best, finest, widest * scale)


def round_plainly(
    weights: np.ndarray, curvature: float, multiplier: float, widest: float
) -> tuple[np.ndarray, float]:
    """Levels and their step, which is at most `widest` times the weights' rms."""
    step = _step(weights, curvature, multiplier, widest)
    return levels_of(weights / step), step


def needs_floats(weights: np.ndarray, curvature: float, multiplier: float) -> bool:
    """Whether no grid is fine enough, as when a mean of 2,015 stands beside means of 0.1."""
    finest = float(np.abs(weights).max()) / _MOST_LEVELS
    return curvature * finest**2 > _BALANCE * multiplier


def round_as_floats(weights: np.ndarray, curvature: np.ndarray, multiplier: float) -> np.ndarray:
    """Each weight to the power of two below its own best step, which clears its lowest bits."""
    best = np.sqrt(
        _BALANCE * multiplier / np.maximum(curvature, 1e-3 * curvature.mean(), dtype=float)
    )
    steps = 2.0 ** np.floor(np.log2(best))
    return (np.rint(weights / steps) * steps + 0.0).astype(weights.dtype)


def round_variances(
    variances: np.ndarray, relative_curvature: float, multiplier: float
) -> np.ndarray:
    """To a few significant bits, since small variances need fine steps and must stay above zero."""
    bits = np.clip(
        math.ceil(0.5 * math.log2(1 + relative_curvature / (_BALANCE * multiplier))), 2, 23
    )
    mantissas, exponents = np.frexp(variances)
    return np.ldexp(np.rint(mantissas * 2**bits), exponents - bits).astype(variances.dtype)


def round_with_feedback(
    weights: np.ndarray, gram: np.ndarray, multiplier: float, widest: float
) -> tuple[np.ndarray, float]:
    """Levels and a step for a matrix in which a column's error e costs e' gram e.

    Rows are rounded one by one, and the later ones make up for each error, as in GPTQ. A Gaussian
    prior stands in for the weights' bits: it shrinks the directions that the inputs never take.
    Zeros stay zero.
    """
    from scipy.linalg import cho_solve, cholesky

    order = np.argsort(np.diagonal(gram), kind="stable")
    hessian, start = gram[np.ix_(order, order)].astype("f4"), weights[order].astype("f4")
    free, prior = start != 0, _PRIOR * multiplier / rms(weights) ** 2
    hessian[np.diag_indices_from(hessian)] += prior + _DAMPING * np.diagonal(hessian).mean()
    factor = cholesky(hessian, lower=True, overwrite_a=True)
    start -= prior * cho_solve((factor, True), start)
    stiffness = np.diagonal(factor) ** 2
    factor /= np.sqrt(stiffness)
    step = _step(weights, float(np.median(stiffness)), _FEEDBACK_FACTOR * multiplier, widest)
    start /= step
    levels, errors = np.zeros_like(start), np.zeros_like(start)
    for end in range(len(start), 0, -_BLOCK):
        begin = max(end - _BLOCK, 0)
        block = start[begin:end] + factor[end:, begin:end].T @ errors[end:]
        for row in reversed(range(begin, end)):
            wanted = block[row - begin] + factor[row + 1 : end, row] @ errors[row + 1 : end]
            levels[row] = np.rint(wanted) * free[row]
            errors[row] = start[row] - levels[row]
    return levels_of(levels[np.argsort(order)]), step
