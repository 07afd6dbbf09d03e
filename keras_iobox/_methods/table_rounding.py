"""Rounding an embedding table: fine steps for the rows in frequent use, wide ones for the others.

The steps differ by powers of two, which an `.iobox` file codes at no further cost.
"""

import math

import numpy as np

from keras_iobox._methods.grids import grid_step, level_bits, rms
from keras_iobox._methods.rounding import BALANCE, Feedback, finest_step

# A token's curvature grows with this power of its count, as common words say less than rare ones.
_COUNT_POWER = 0.75
# The usual count to expect of a token that the data lacks, and the range of factors on it.
_UNSEEN_COUNT, _UNSEEN_FACTORS = 0.3, (1 / 8, 6)
# Counts are predicted up to this, with this ridge, in tables with that many rows for each column.
_COMMON_COUNT, _RIDGE, _ROWS_A_COLUMN = 3, 3, 8
# With fewer weights, a step of their own would cost more than it saves.
_FEWEST_WEIGHTS_A_STEP = 512
# A table may be most of a file, whose size should not jump with its step.
_STEP_BITS = 6


def expected_counts(table: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """The counts of lookups, plus what to expect by chance on new data.

    A row that resembles those in use is likelier to turn up, as "dreadful" is in film reviews and
    "1873" is not. A ridge regression of the counts on the rows tells which these are.
    """
    if counts.all() or len(table) < _ROWS_A_COLUMN * table.shape[1]:
        return counts + _UNSEEN_COUNT
    rows = table - table.mean(axis=0)
    rows /= np.sqrt(np.einsum("ij,ij->i", rows, rows))[:, None] + np.finfo("f4").tiny
    use = np.minimum(counts, _COMMON_COUNT).astype("f4")
    gram = rows.T @ rows + _RIDGE * np.eye(table.shape[1], dtype="f4")
    predicted = use.mean() + rows @ np.linalg.solve(gram, (use - use.mean()) @ rows)
    usual = np.maximum(predicted[counts == 0], 0).mean() or 1.0
    return counts + _UNSEEN_COUNT * np.clip(predicted / usual, *_UNSEEN_FACTORS)


def row_curvatures(measured: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Each row's, from what a few batches have `measured` and its `expected_counts`.

    What most rows have in common, as they do in an output head, stays. The rest goes by the counts.
    """
    common = min(np.median(measured), measured.mean())
    shares = counts**_COUNT_POWER
    return common + (measured.mean() - common) * shares / shares.mean()


def round_table(
    table: np.ndarray, gram: np.ndarray, curvatures: np.ndarray, multiplier: float, widest: float
) -> tuple[np.ndarray, float]:
    """The rounded table and its bits. An error e in a row costs its curvature times e' gram e."""
    rounded, bits = np.zeros_like(table), 0.0
    # Half of the rows or more may be alike, so the median one gets just the step that suits it.
    usual, finest = float(np.median(curvatures)), finest_step(table)
    stiffness = Feedback(table.T, gram, multiplier=0).stiffness
    best = math.sqrt(BALANCE * multiplier / usual / stiffness)
    unit = grid_step(best, finest, widest * rms(table), _STEP_BITS)
    # Where the finest grid is too coarse for the usual row, it may be so for the others as well.
    octaves = np.log2(usual / curvatures) / 2 + min(math.log2(best / finest), 0)
    doublings = np.rint(octaves).clip(math.ceil(math.log2(finest / unit)))
    for own, rows in _groups(doublings, table.shape[1]):
        if (columns := table[rows].T).any():
            feedback = Feedback(columns, gram, multiplier / float(curvatures[rows].mean()))
            levels = feedback.levels(step := math.ldexp(unit, own))
            rounded[rows] = np.multiply(levels.T, step, dtype=np.float32)
            bits += level_bits(levels)
    return rounded, bits


def _groups(doublings: np.ndarray, columns: int) -> list[tuple[int, np.ndarray]]:
    """Each number of doublings and its rows. Small groups share the finest of their steps."""
    groups: list[tuple[int, np.ndarray]] = []
    for own in np.unique(doublings):
        rows = np.flatnonzero(doublings == own)
        if groups and (len(groups[-1][1]) + len(rows)) * columns < _FEWEST_WEIGHTS_A_STEP:
            own, finer_rows = groups.pop()
            rows = np.append(finer_rows, rows)
        groups.append((int(own), rows))
    return groups
