"""Rounding an embedding table: fine steps for the rows in frequent use, wide ones for the others.

The steps differ by powers of two, which an `.iobox` file codes at no further cost.
"""

import math

import numpy as np

from keras_iobox._methods.grids import level_bits
from keras_iobox._methods.rounding import Feedback, finest_step

# A token's curvature grows with this power of its count, since common words say less than rare
# ones. A token that the data lacks has that count.
_COUNT_POWER, _UNSEEN_COUNT = 0.75, 0.3
# With fewer weights, a step of their own would cost more than it saves.
_FEWEST_WEIGHTS_A_STEP = 512


def row_curvatures(measured: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Each row's, from what a few batches have `measured` and the `counts` of many lookups.

    What most rows have in common, as they do in an output head, stays. The rest goes by the counts.
    """
    common = min(np.median(measured), measured.mean())
    shares = (counts + _UNSEEN_COUNT) ** _COUNT_POWER
    return common + (measured.mean() - common) * shares / shares.mean()


def round_table(
    table: np.ndarray, gram: np.ndarray, curvatures: np.ndarray, multiplier: float, widest: float
) -> tuple[np.ndarray, float]:
    """The rounded table and its bits. An error e in a row costs its curvature times e' gram e."""
    rounded, steps = np.zeros_like(table), np.zeros((len(table), 1), np.float32)
    bits, first, finest = 0.0, None, finest_step(table)
    # The largest group gets just the step that suits it.
    for rows in sorted(_rows_by_step(curvatures, table.shape[1]), key=len, reverse=True):
        if not (columns := table[rows].T).any():
            continue
        feedback = Feedback(columns, gram, multiplier / float(curvatures[rows].mean()))
        best = feedback.best_step(widest)
        first = first or best
        doublings = max(round(math.log2(best / first)), math.ceil(math.log2(finest / first)))
        steps[rows] = step = math.ldexp(first, doublings)
        rounded[rows] = (levels := feedback.levels(step)).T
        bits += level_bits(levels)
    rounded *= steps
    return rounded, bits


def _rows_by_step(curvatures: np.ndarray, columns: int) -> list[np.ndarray]:
    """Groups of rows whose best steps lie about a factor of two apart, the finest first."""
    octaves = np.rint(np.log2(curvatures / curvatures.min()) / 2)
    groups: list[np.ndarray] = []
    for octave in np.unique(octaves)[::-1]:
        rows = np.flatnonzero(octaves == octave)
        is_too_small = bool(groups) and len(groups[-1]) * columns < _FEWEST_WEIGHTS_A_STEP
        groups.append(np.append(groups.pop(), rows) if is_too_small else rows)
    return groups
