"""The data sets and planted problems of the feature selection benchmarks.

The `.mat` files are the scikit-feature collection's (Li et al., Arizona State University), read
from the folder `IOBOX_DATA`.
"""

import functools

import numpy as np
from common import datasets
from scipy.io import loadmat
from sklearn.datasets import make_friedman1
from sklearn.ensemble import ExtraTreesClassifier, ExtraTreesRegressor
from sklearn.model_selection import train_test_split

REAL = {"madelon": 20, "Isolet": 50, "PCMAC": 50, "COIL20": 50, "colon": 50, "Fashion-MNIST": 50}
PLANTED = {"XOR": 300, "four XOR pairs": 100, "ring": 200, "linear": 500, "Friedman": 400}
# The columns of madelon that are its 5 informative ones or their 15 linear combinations.
MADELON = [28, 48, 64, 105, 128, 153, 241, 281, 318, 336, 338, 378, 433, 442, 451, 453, 455, 472]
MADELON += [475, 493]


@functools.cache
def _load(name):
    if name == "Fashion-MNIST":
        (x, y), _, _ = datasets.fashion_mnist()
        return x[:8000], y[:8000]
    if (path := datasets.local_file(f"{name}.mat")) is None:
        raise SystemExit(f"Put {name}.mat in the folder that IOBOX_DATA names.")
    table = loadmat(path)
    return table["X"].astype("float32"), np.unique(table["Y"].ravel(), return_inverse=True)[1]


def real(name, seed):
    """Training and test rows. Only colon, with its 62 rows, is split anew for each seed."""
    x, y = _load(name)
    return train_test_split(x, y, stratify=y, random_state=seed if name == "colon" else 0)


def planted(name, seed):
    """Rows, targets, and the columns that matter. Five percent of class labels are flipped."""
    if name == "madelon":
        x, _, y, _ = real(name, 0)
        return x, y, MADELON
    rng, width = np.random.default_rng(seed), PLANTED[name]
    x = rng.normal(size=(2000, width))
    if name == "Friedman":
        (x, y), count = make_friedman1(2000, width, noise=1, random_state=seed), 5
    else:
        margin, count = {
            "XOR": (x[:, 0] * x[:, 1], 2),
            "four XOR pairs": ((x[:, :4] * x[:, 4:8]).sum(axis=1), 8),
            "ring": ((x[:, :4] ** 2).sum(axis=1) - 3.36, 4),
            "linear": (x[:, :10] @ np.linspace(0.3, 1, 10), 10),
        }[name]
        y = ((margin > 0) ^ (rng.random(2000) < 0.05)).astype(int)
    order = rng.permutation(width)
    return x[:, order].astype("float32"), y, np.flatnonzero(order < count).tolist()


def is_regression(y):
    return y.dtype.kind == "f"


def forest(y, trees=200, seed=0, **options):
    kind = ExtraTreesRegressor if is_regression(y) else ExtraTreesClassifier
    return kind(trees, random_state=seed, **options)


def held_out_score(columns, x, x_test, y, y_test, seed=0, trees=200):
    return forest(y, trees, seed).fit(x[:, columns], y).score(x_test[:, columns], y_test)


def f1(chosen, truth):
    return 2 * len(set(chosen) & set(truth)) / (len(chosen) + len(truth))
