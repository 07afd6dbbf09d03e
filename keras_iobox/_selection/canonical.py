"""One form for a table, whatever the order of its rows and columns and however rows repeat."""

from dataclasses import dataclass
from typing import Any

import numpy as np

# Equal rows are copies if chance would give a row a twin less often than this.
_CHANCE_OF_A_TWIN = 0.01
# Each round tells apart more of the columns that hold the same values in other rows.
_HASH_ROUNDS = 3
# Rows that fill this share of all possible ones, and never repeat, have been tallied.
_TALLIED = 0.25
_MOST_ROWS_FROM_A_TALLY = 50_000


@dataclass(frozen=True)
class Canonical:
    """Positions in the table, in an order that depends on their content alone.

    Attributes:
        rows: The rows to use. The first of several copies stands for them all. Only the rows of
            a contingency table repeat.
        weights: For each of `rows`, the total weight of its copies, with a mean of 1.
        columns: All the columns. Equal ones go by their names.
    """

    rows: np.ndarray
    weights: np.ndarray
    columns: np.ndarray


def canonical(values: Any, labels: np.ndarray, weights: np.ndarray, names: Any) -> Canonical:
    """`values` is (rows, columns), and `labels` (rows, outputs)."""
    import pandas as pd

    rows = np.flatnonzero(weights)
    hashes = _hash_values(values)
    label_keys = pd.util.hash_pandas_object(pd.DataFrame(labels), index=False).to_numpy()
    row_keys = hashes @ _hash(np.arange(1, values.shape[1] + 1))
    first = _first_copies(values, rows, row_keys[rows], label_keys[rows])
    totals = np.bincount(rows[first], weights[rows], len(weights))
    is_tally = _is_tally(values, rows, weights[rows], row_keys[rows], label_keys[rows])
    rows = np.flatnonzero(totals)

    # Sums of integers wrap around exactly, so their order does not matter.
    column_keys = np.ones(values.shape[1], np.uint64)
    for _ in range(_HASH_ROUNDS):
        row_keys = _hash(hashes @ column_keys + label_keys) * (totals > 0)
        column_keys = _hash(hashes.T @ row_keys)
    rows = rows[np.lexsort((totals[rows], row_keys[rows]))]
    columns = np.lexsort((np.array(list(map(str, names))), column_keys))
    if is_tally:
        scale = min(_MOST_ROWS_FROM_A_TALLY / totals.sum(), 1)
        rows = rows.repeat(np.ceil(scale * totals[rows]).astype(int))
        return Canonical(rows, np.ones(len(rows)), columns)
    return Canonical(rows, totals[rows] / totals[rows].mean(), columns)


def _hash(numbers: np.ndarray) -> np.ndarray:
    """64 mixed bits for each number. Zero stays zero, so sparse and dense tables agree."""
    import pandas as pd

    return pd.util.hash_array(numbers)


def _hash_values(values: Any) -> Any:
    if not isinstance(values, np.ndarray):
        return type(values)((_hash(values.data), values.indices, values.indptr), values.shape)
    hashes = np.empty(values.shape, np.uint64, order="F")
    for index, column in enumerate(values.T):
        # Adding zero clears the sign of -0.0, and NaN has several bit patterns.
        hashes[:, index] = _hash(np.where(np.isnan(column), np.inf, column.astype(float) + 0.0))
    return hashes


def _first_copies(
    values: Any, rows: np.ndarray, row_keys: np.ndarray, label_keys: np.ndarray
) -> np.ndarray:
    """For each of `rows`, the index in `rows` of its first copy.

    Equal rows are separate observations if their labels differ, or if the table has so few
    possible rows that they are bound to meet, as with a handful of yes-or-no columns.
    """
    _, firsts, twins = np.unique(row_keys, return_index=True, return_inverse=True)
    first, itself = firsts[twins], np.arange(len(rows))
    if len(firsts) == len(rows) or not _has_entropy(values[rows], len(rows) / _CHANCE_OF_A_TWIN):
        return itself
    disagree = np.bincount(twins, label_keys != label_keys[first]) > 0
    return np.where(disagree[twins], itself, first)


def _is_tally(
    values: Any, rows: np.ndarray, weights: np.ndarray, row_keys: np.ndarray, label_keys: np.ndarray
) -> bool:
    """Whether this is a contingency table: each possible row once, with its count as its weight."""
    if weights.max() <= 1 or (weights != np.round(weights)).any():
        return False
    never_repeat = len(np.unique(row_keys + label_keys)) == len(rows)
    possible_rows = len(rows) / _TALLIED / len(np.unique(label_keys))
    return never_repeat and not _has_entropy(values[rows], possible_rows)


def _has_entropy(values: Any, possible_rows: float) -> bool:
    """Whether the columns' entropies add up to log(`possible_rows`)."""
    from scipy.stats import entropy

    if not isinstance(values, np.ndarray):
        values = values.tocsc()
        columns = np.split(values.data, values.indptr[1:-1])
    else:
        columns = list(values.T)
    total = 0.0
    for stored in columns:
        counts = np.unique(stored, return_counts=True)[1]
        total += entropy(np.append(counts, values.shape[0] - len(stored)))
        if total >= np.log(possible_rows):
            return True
    return False
