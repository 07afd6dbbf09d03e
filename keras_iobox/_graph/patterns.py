"""Keeping the recorded m:n patterns whole when rows of their kernels go."""

import numpy as np

from keras_iobox._projections.mask import Mask


def rows_to_keep(mask: Mask, alive: np.ndarray) -> np.ndarray:
    """The `alive` rows of a kernel, and those dead ones that its pattern cannot do without.

    When a row goes, the later ones move up into other groups of n. That is harmless if whole
    groups go: groups of the rows that were alive when the pattern was made, or else of all rows.
    """
    if mask.pattern is None:
        return alive
    m, n = mask.pattern
    every_row = np.ones(len(alive), bool)
    counted = every_row if mask.pattern_inputs is None else mask.pattern_inputs
    for kept in (alive, _whole_groups(alive, counted, n)):
        # Hardware takes only full groups, so a short last one must not be of our making.
        leaves_no_new_gap = kept.sum() % n in (0, counted.sum() % n)
        if leaves_no_new_gap and _largest_count(~mask.pruned[..., kept, :], n) <= n - m:
            return kept
    return _whole_groups(alive, every_row, n)


def _whole_groups(alive: np.ndarray, counted: np.ndarray, n: int) -> np.ndarray:
    """`alive`, and every `counted` row that shares a group of n counted rows with one of them."""
    rows = np.flatnonzero(counted)
    groups = np.arange(len(rows)) // n
    kept = alive.copy()
    kept[rows] = np.isin(groups, groups[alive[rows]])
    return kept


def _largest_count(flags: np.ndarray, n: int) -> int:
    """The most True entries in any column of a group of n rows. The last group may be short."""
    starts = np.arange(0, flags.shape[-2], n)
    return np.add.reduceat(flags, starts, axis=-2, dtype=np.int32).max()
