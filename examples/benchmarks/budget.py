"""Whether `compress` keeps its default budget on new rows, by the number of validation rows.

Each of 10 seeds draws its own training and validation rows, trains a model and compresses it with
the defaults. The drop is then measured on 20,000 rows that played no part. The budget is a
point of accuracy. Results are kept in `output/budget`.

Usage: budget.py [mixture] [fashion]
"""

import json
import sys
import warnings
from pathlib import Path

import keras
import numpy as np
import pandas as pd
from common import datasets, mlp

import keras_iobox as iobox

SEEDS, VALIDATION_ROWS, NEW_ROWS = range(10), (50, 500, 5000), 20_000
FOLDER = Path("output/budget")


def mixture(rng, rows):
    """Four classes of two overlapping Gaussians each, and a model that hardly overfits."""
    centres, y = np.random.default_rng(99).normal(size=(4, 2, 12)), rng.integers(4, size=rows)
    x = centres[y, rng.integers(2, size=rows)] + rng.normal(size=(rows, 12))
    return x.astype("float32"), y, mlp(keras, (12, 64, 4))


def fashion(rng, rows):
    """Few rows of Fashion-MNIST, and a model that overfits them."""
    x, y = datasets.fashion_mnist()[0]
    chosen = rng.permutation(len(x))[:rows]
    return x[chosen], y[chosen], mlp(keras, (784, 64, 10))


# With the number of training rows.
WORKLOADS = {"mixture": (mixture, 1000), "fashion": (fashion, 4000)}


def run(name, seed, validation_rows):
    keras.utils.set_random_seed(seed)
    make, training_rows = WORKLOADS[name]
    borders = np.cumsum([training_rows, NEW_ROWS, max(VALIDATION_ROWS)])
    x, y, model = make(np.random.default_rng(seed), borders[-1])
    train, new, (x_val, y_val) = zip(
        np.split(x, borders[:2]), np.split(y, borders[:2]), strict=True
    )
    model.fit(*train, epochs=30, verbose=0)
    validation = x_val[:validation_rows], y_val[:validation_rows]
    with warnings.catch_warnings(action="ignore"):
        result = iobox.compress(model, train, validation_data=validation, verbose=0)
    before, after = (
        m.evaluate(*new, batch_size=4000, verbose=0, return_dict=True)[result.monitor]
        for m in (model, result.model)
    )
    drop = before - after
    return {
        "points": 100 * drop,
        "covered": bool(result.interval[0] <= drop <= result.interval[1]),
        "bytes": result.bytes,
        "original": int(result.trials["bytes"][0]),
    }


def kept(name, seed, validation_rows):
    if not (path := FOLDER / f"{name}-{seed}-{validation_rows}.json").exists():
        path.write_text(json.dumps(run(name, seed, validation_rows)))
    return {"workload": name, "validation rows": validation_rows, **json.loads(path.read_text())}


def main():
    FOLDER.mkdir(parents=True, exist_ok=True)
    names = [name for name in sys.argv if name in WORKLOADS] or WORKLOADS
    runs = [kept(name, seed, rows) for name in names for rows in VALIDATION_ROWS for seed in SEEDS]
    columns = {"points": ["mean", "max"], "covered": "sum", "bytes": "mean", "original": "mean"}
    print(pd.DataFrame(runs).groupby(["workload", "validation rows"]).agg(columns).round(2))


if __name__ == "__main__":
    main()
