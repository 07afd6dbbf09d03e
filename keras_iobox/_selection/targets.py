"""Labels and sample weights, as users hold them, turned into a target to train on."""

from typing import Any

import numpy as np

from keras_iobox._methods.design import standardize, standardize_sparse
from keras_iobox._methods.light_network import Target
from keras_iobox._selection.table import is_foreign_frame, plain_text, to_pandas

TASKS = ("auto", "classification", "regression")
# Whole numbers with more distinct values than this, and than the rows' square root, are amounts.
_MOST_CLASSES = 30
# The test of whether whole numbers are unordered: its rows, its smallest class, and its level.
_ROWS_TO_TEST, _FEWEST_ROWS_A_CLASS, _LEVEL = 5000, 5, 0.001
# So few levels lose little as classes, and one column may decide. For more, all must together.
_FEW_CLASSES = 4


def check_labels(y: Any, rows: int) -> np.ndarray:
    """`y` as a table with one row for each row of the data."""
    import pandas as pd

    if y is None:
        raise ValueError("Feature selection requires y to be passed, but the target y is None.")
    if isinstance(dtype := getattr(y, "dtype", None), pd.CategoricalDtype) and dtype.ordered:
        codes = pd.Categorical(y).codes
        y = np.where(codes < 0, np.nan, codes)
    y = to_pandas(y) if is_foreign_frame(y) else y
    table = y.toarray() if hasattr(y, "toarray") else np.asarray(y)
    if table.dtype.names:
        raise ValueError(
            f"`y` is a structured array with the fields {table.dtype.names}, as a survival target "
            "is, but classes or numbers are expected. Pass one field, such as whether the event "
            "came by a set time."
        )
    if table.ndim not in (1, 2) or len(table) != rows:
        raise ValueError(
            f"The data has {rows} rows, but `y` has the shape {table.shape}. "
            "Pass one label, or one row of labels, for each row."
        )
    frame = pd.DataFrame(table.reshape(rows, -1))
    if table.dtype.kind in "OUS":
        frame = frame.apply(plain_text)
    if (missing := np.flatnonzero(frame.isna().any(axis=1))).size:
        raise ValueError(
            f"`y` is missing (NaN or empty) in {missing.size} rows, first in row {missing[0]}. "
            "Drop those rows, or fill in their labels."
        )
    try:
        numbers = frame.to_numpy(float)
    except ValueError:
        return frame.to_numpy(str)
    if np.isinf(numbers).any():
        raise ValueError("`y` holds infinite values. Drop those rows, or make them finite.")
    return numbers


def check_weights(sample_weight: Any, rows: int) -> np.ndarray:
    weights = np.ones(rows) if sample_weight is None else np.asarray(sample_weight, float)
    if weights.shape != (rows,):
        raise ValueError(
            f"The data has {rows} rows, but `sample_weight` has the shape {weights.shape}. "
            "Pass one weight for each row."
        )
    if not np.isfinite(weights).all() or weights.min() < 0 or not weights.any():
        raise ValueError(
            "`sample_weight` must be finite and not negative, and the weights cannot be all zero. "
            f"Received values from {weights.min()} to {weights.max()}."
        )
    return weights


def make_target(labels: np.ndarray, weights: np.ndarray, task: str) -> tuple[Target, str]:
    """The target, and the task in words. `task` is "classification" or "regression".

    A rare class is weighted halfway to equality: not ignored, and not learned by heart.
    """
    if (labels == labels[0]).all():
        raise ValueError(
            f"`y` has only one class or value, {labels[0].squeeze()}, in its {len(labels)} "
            "sample(s), so no feature can matter. Pass rows whose labels differ."
        )
    is_text = labels.dtype.kind == "U"
    if task == "regression" and is_text:
        raise ValueError(f'task="regression" needs numbers, but `y` holds text: {labels[0, 0]!r}.')
    if task == "regression":
        columns, ranked = zip(*map(standardize, labels.T), strict=True)
        target = Target(np.column_stack(columns), "numbers", weights)
        return target, "regression on ranks" if any(ranked) else "regression"
    if not is_text and np.isin(labels, (0, 1)).all() and (labels.sum(axis=1) == 1).all():
        labels = labels.argmax(axis=1, keepdims=True)
    codes = [np.unique(column, return_inverse=True)[1] for column in labels.T]
    one_hot = [code[:, None] == np.arange(code.max() + 1) for code in codes]
    if len(codes) > 1:
        values = np.hstack([part[:, 1:] if part.shape[1] == 2 else part for part in one_hot])
        return Target(values.astype(np.float32), "labels", weights), "multi-label classification"
    balanced = weights / np.sqrt(np.bincount(codes[0], weights))[codes[0]]
    target = Target(one_hot[0].astype(np.float32), "classes", balanced / balanced.mean())
    return target, "classification"


def infer_task(y: Any, labels: np.ndarray, values: Any, rows: np.ndarray) -> str:
    """Numbers are ordered, unless their type or the table's `values` show that they are names."""
    if getattr(getattr(y, "dtype", None), "ordered", None) is False:
        return "classification"
    if labels.dtype.kind == "U" or (distinct := len(np.unique(labels[rows]))) <= 2:
        return "classification"
    is_whole = (labels[rows] == np.round(labels[rows])).all()
    if not is_whole or distinct > max(_MOST_CLASSES, len(rows) ** 0.5):
        return "regression"
    sample = values[rows[:_ROWS_TO_TEST]]
    if isinstance(sample, np.ndarray):
        matrix = np.column_stack([standardize(column)[0] for column in sample.T])
    else:
        matrix = standardize_sparse(sample, np.arange(sample.shape[1]), sample.shape[1]).matrix
    unordered = any(_breaks_the_order(matrix, y) for y in labels[rows[:_ROWS_TO_TEST]].T)
    return "classification" if unordered else "regression"


def _breaks_the_order(matrix: Any, y: np.ndarray) -> bool:
    """Whether standardized columns' class means stray from a trend more than they follow it.

    This splits the between-class sum of squares into a line's and the lack of fit.
    """
    from scipy.special import chdtri

    classes, counts = np.unique(y, return_counts=True)
    classes, counts = (part[counts >= _FEWEST_ROWS_A_CLASS] for part in (classes, counts))
    if len(classes) < 3 or not matrix.shape[1]:
        return False
    means = (matrix.T @ (y[:, None] == classes).astype(np.float32)) / counts
    means -= (means @ counts / counts.sum())[:, None]
    ranks = np.cumsum(counts) - counts / 2 - counts.sum() / 2
    trend = (means @ (counts * ranks)) ** 2 / (counts @ ranks**2)
    lack_of_fit, degrees = means**2 @ counts - trend, len(classes) - 2
    is_real = lack_of_fit > chdtri(degrees, _LEVEL / len(means))
    excess = is_real * (lack_of_fit - degrees)
    if len(classes) <= _FEW_CLASSES:
        return bool((excess > trend).any())
    return bool(excess.sum() > (trend - 1).sum(where=trend > chdtri(1, _LEVEL)))
