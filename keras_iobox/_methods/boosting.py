"""Boosted trees on what a smooth model leaves unexplained: steps, and interactions of any shape."""

import numpy as np

from keras_iobox._methods.design import Design
from keras_iobox._methods.light_network import Target

_MOST_FEATURES, _MOST_OUTPUTS = 90, 4
# Trees serve until there are this many times as many features, or the error falls to this share.
_GROWTH, _FALL = 1.25, 0.98
_TREES = {"max_iter": 15, "learning_rate": 0.2, "max_leaf_nodes": 8, "early_stopping": False}
_BINS = 64


def is_affordable(features: int, target: Target) -> bool:
    """Each output needs trees of its own, at many numbers of features."""
    return features <= _MOST_FEATURES and target.outputs().shape[1] <= _MOST_OUTPUTS


def boosted(
    predictions: np.ndarray,
    sizes: np.ndarray,
    order: np.ndarray,
    design: Design,
    target: Target,
    train: np.ndarray,
) -> np.ndarray:
    """`predictions`, (sizes, rows, outputs), plus trees that are fitted to their errors on `train`.

    For each size, the trees see no more than that many of the first features in `order`.
    """
    from threadpoolctl import threadpool_limits

    design = design.columns(np.isin(design.features, order))
    x, places = _binned(design.dense()), np.argsort(order)[design.features]
    outputs, weights = target.outputs()[train], target.weights[train]
    corrections, last_size, last_error = np.zeros_like(predictions), 0, np.inf
    # For fits this small, threads mostly wait, and on a busy machine they wait very long.
    with threadpool_limits(1, "openmp"):
        for index, size in enumerate(sizes):
            seen, residuals = x[:, places < size], outputs - predictions[index, train]
            error = (weights @ residuals**2).sum()
            if seen.size and (size >= _GROWTH * last_size or error <= _FALL * last_error):
                corrections[index:] = _by_trees(seen, train, residuals, weights)
                last_size, last_error = size, error
    return predictions + corrections


def _by_trees(x: np.ndarray, train: np.ndarray, y: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Predictions for all rows of `x`. `y` and `weights` belong to its rows `train`."""
    from sklearn.ensemble import HistGradientBoostingRegressor

    trees = HistGradientBoostingRegressor(**_TREES, random_state=0)
    return np.column_stack([trees.fit(x[train], output, weights).predict(x) for output in y.T])


def _binned(x: np.ndarray) -> np.ndarray:
    """Each value's quantile, which every fit would otherwise spend most of its time on."""
    from scipy.stats import rankdata

    return rankdata(x, axis=0) * _BINS // len(x)
