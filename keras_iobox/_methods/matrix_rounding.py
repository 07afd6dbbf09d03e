"""Rounding a kernel by what it reads and by how the model reacts to what it gives.

An error E, (rows, columns), costs trace(E' H E G), where H is the Gram matrix of the kernel's
inputs and G that of the gradients at its outputs. So later rows make up for each row's error, and
later columns for each column's. What a row or column then still costs sets its step. The steps
differ by powers of two, which an `.iobox` file codes at no further cost.
"""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from keras_iobox._methods.grids import block_bits, grid_step, levels_of, rms
from keras_iobox._methods.rounding import BALANCE, Feedback, finest_step, round_rows

# Columns make up for each other in groups of up to this many. Wider ones gained nothing.
_WIDEST_GROUP = 1024
# A group's columns are rounded in this many passes, since one at a time would be slow.
_PASSES = 8
# Of the mean diagonal. A large error matters even in a direction that no gradient took.
_DAMPING = 0.4
# Past this many times the weights' mean square, a multiplier would wipe out a kernel, which costs
# more than gradients say. From there on it counts by its square root.
_TRUSTED_MULTIPLIER = 0.3


def column_groups(columns: int) -> list[slice]:
    return _slices(columns, math.ceil(columns / _WIDEST_GROUP))


def _slices(size: int, count: int) -> list[slice]:
    edges = np.unique(np.linspace(0, size, count + 1).astype(int))
    return list(itertools.starmap(slice, itertools.pairwise(edges)))


class Columns:
    """How a kernel's columns make up for each other, from G for each of their `column_groups`.

    Attributes:
        stiffness: What an error in each column costs, once later ones have made up for it. With
            no later ones, the mean would be 1.
        groups: For each group, its passes. Each is its columns, and the share that they take
            over of each earlier pass's errors, (earlier columns, columns).
    """

    def __init__(self, grams: Sequence[np.ndarray], samples: int) -> None:
        from scipy.linalg import cholesky, solve_triangular

        diagonal = np.concatenate([np.diagonal(gram) for gram in grams])
        self.stiffness = np.empty(len(diagonal))
        self.groups: list[list[tuple[np.ndarray, np.ndarray]]] = []
        for gram, group in zip(grams, column_groups(len(diagonal)), strict=True):
            order = np.argsort(diagonal[group], kind="stable")
            damping = _DAMPING * (1 + len(gram) / samples)
            damped = gram[order][:, order] / diagonal.mean()
            damped[np.diag_indices_from(damped)] += damping
            factor = cholesky(damped / (1 + damping), lower=True, check_finite=False)
            self.groups.append([])
            for own in reversed(_slices(len(gram), _PASSES)):
                columns, earlier = group.start + order[own], factor[own.stop :, own]
                shares = solve_triangular(factor[own, own], earlier.T, trans="T", lower=True).T
                self.stiffness[columns] = np.sum(factor[own, own] ** 2, axis=1)
                self.groups[-1].append((columns, shares))


def round_matrix(
    weights: np.ndarray, gram: np.ndarray, columns: Columns, multiplier: float
) -> tuple[np.ndarray, float]:
    """The rounded weights and their bits. `gram` is H, with a mean diagonal of 1."""
    trusted = _TRUSTED_MULTIPLIER * rms(weights) ** 2
    multiplier = min(multiplier, math.sqrt(multiplier * trusted))
    feedback = Feedback(weights, gram, multiplier)
    stiffness = np.diagonal(feedback.factor) ** 2, columns.stiffness
    step, by_row, by_column = _steps(*stiffness, multiplier, finest_step(weights))
    row_steps, column_steps = np.ldexp(np.float32(step), by_row), np.ldexp(np.float32(1), by_column)
    # In units of each row's step, `round_rows` can take all steps to be 1.
    factor = feedback.factor * row_steps[:, None]

    levels = np.empty(weights.shape, np.int16)
    for passes in columns.groups:
        errors = np.empty((len(weights), 0), np.float32)
        start, free = feedback.start(weights[:, np.concatenate([own for own, _ in passes])])
        start /= row_steps[:, None]
        for own, shares in passes:
            place = slice(errors.shape[1], errors.shape[1] + len(own))
            wanted = (start[:, place] + errors @ shares) / column_steps[own]
            levels[:, own] = found = levels_of(round_rows(factor, wanted, free[:, place]))
            made = np.multiply(found, column_steps[own], dtype=np.float32)
            errors = np.hstack([start[:, place] - made, errors])
    rounded = np.empty(weights.shape, np.float32)
    rounded[feedback.order] = levels * row_steps[:, None] * column_steps
    return rounded, block_bits(levels, by_row, by_column)


def _steps(
    rows: np.ndarray, columns: np.ndarray, multiplier: float, finest: float
) -> tuple[float, np.ndarray, np.ndarray]:
    """From their stiffness: the finest step, and how often each row and each column doubles it."""
    step, doublings = math.sqrt(BALANCE * multiplier), []
    for stiffness in (rows, columns):
        octaves = -np.log2(stiffness) / 2
        # Most lie near the median, so that gets just the step that suits it.
        own = np.rint(octaves - np.median(octaves)).astype(np.int32)
        step *= 2.0 ** (np.median(octaves) + own.min())
        doublings.append(own - own.min())
    while step < finest and (spread := max(doublings, key=np.max)).any():
        spread -= spread > 0
        step *= 2
    return grid_step(step, finest, math.inf), doublings[0], doublings[1]
