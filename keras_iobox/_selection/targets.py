"""Labels and sample weights, as users hold them, turned into a target to train on."""

from typing import Any

import numpy as np

from keras_iobox._methods.light_network import Target
from keras_iobox._selection.table import plain_text

TASKS = ("auto", "classification", "regression")
# Whole numbers with more distinct values than this, and than the rows' square root, are amounts.
_MOST_CLASSES = 30


def check_labels(y: Any, rows: int) -> np.ndarray:
    """`y` as a table with one row for each row of the data."""
    import pandas as pd

    if y is None:
        raise ValueError("Feature selection requires y to be passed, but the target y is None.")
    table = y.toarray() if hasattr(y, "toarray") else np.asarray(y)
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


def make_target(labels: np.ndarray, weights: np.ndarray, task: str) -> Target:
    """A rare class is weighted halfway to equality: not ignored, and not learned by heart."""
    if (labels == labels[0]).all():
        raise ValueError(
            f"`y` has only one class or value, {labels[0].squeeze()}, in its {len(labels)} "
            "sample(s), so no feature can matter. Pass rows whose labels differ."
        )
    is_text = labels.dtype.kind == "U"
    if task == "regression" and is_text:
        raise ValueError(f'task="regression" needs numbers, but `y` holds text: {labels[0, 0]!r}.')
    if task == "regression" or (task == "auto" and not is_text and _are_amounts(labels)):
        centred = labels - labels.mean(axis=0)
        values = (centred / np.maximum(centred.std(axis=0), 1e-300)).clip(-5, 5)
        return Target(values.astype(np.float32), "numbers", weights)
    if not is_text and np.isin(labels, (0, 1)).all() and (labels.sum(axis=1) == 1).all():
        labels = labels.argmax(axis=1, keepdims=True)
    codes = [np.unique(column, return_inverse=True)[1] for column in labels.T]
    one_hot = [code[:, None] == np.arange(code.max() + 1) for code in codes]
    if len(codes) > 1:
        values = np.hstack([part[:, 1:] if part.shape[1] == 2 else part for part in one_hot])
        return Target(values.astype(np.float32), "labels", weights)
    balanced = weights / np.sqrt(np.bincount(codes[0], weights))[codes[0]]
    return Target(one_hot[0].astype(np.float32), "classes", balanced)


def _are_amounts(labels: np.ndarray) -> bool:
    distinct = len(np.unique(labels))
    whole = (labels == np.round(labels)).all()
    return distinct > 2 and (not whole or distinct > max(_MOST_CLASSES, len(labels) ** 0.5))
