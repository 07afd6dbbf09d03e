"""The unit-pruning paper on the Semeion digits: its own protocol, then a sound one."""

import argparse
from pathlib import Path

import datasets
import keras
import numpy as np
import pandas as pd
from matplotlib import pyplot

import keras_iobox as iobox

PAPER_BY_CLASS = [92.31, 92.39, 92.13, 78.65, 91.21, 93.26, 97.80, 82.95, 84.70, 78.41]
PAPER_BADNESS = {"method": iobox.Badness(error="paper", remove="highest"), "refit": False}
PAPER_GENETIC = {
    "method": iobox.Genetic(fitness="accuracy", selection="proportional", free=True),
    "refit": False,
}
RECIPES = {
    "least_squares, 16 units": {"fraction": 0.5},
    "badness, 16 units": {"method": "badness", "fraction": 0.5},
    "genetic, 16 units": {"method": "genetic", "fraction": 0.5},
    "fraction=None": {},
    "paper's badness, 16 units": {**PAPER_BADNESS, "fraction": 0.5},
    "paper's genetic": PAPER_GENETIC,
}


def split(x, y, seed):
    """The paper's split: 70 random rows of each digit to train on, and the rest to test."""
    rng = np.random.default_rng(seed)
    train = np.zeros(len(y), bool)
    for digit in range(10):
        train[rng.choice(np.flatnonzero(y == digit), 70, replace=False)] = True
    return (x[train], y[train]), (x[~train], y[~train])


def fit(model, data, epochs, *callbacks):
    model.fit(*data, batch_size=20, epochs=epochs, callbacks=list(callbacks), verbose=0)


def baseline(train, seed):
    keras.utils.set_random_seed(seed)
    hidden = keras.layers.Dense(32, "relu", name="hidden")
    model = keras.Sequential([keras.Input((256,)), hidden, keras.layers.Dense(10, "softmax")])
    model.compile(keras.optimizers.SGD(0.03, momentum=0.5), "sparse_categorical_crossentropy")
    fit(model, train, 60)
    return model


def predict(model, x):
    return keras.ops.convert_to_numpy(model(x)).argmax(axis=1)


def accuracy(model, data):
    return 100 * np.mean(predict(model, data[0]) == data[1])


def prune(model, weights, data, **options):
    """Prune `weights` with no retraining."""
    model.set_weights(weights)
    fit(model, data, 0, stage := iobox.PruneHiddenUnits(data, **options))
    return stage.result


def retrain(model, data):
    """Twenty more epochs. A stage that removes nothing keeps the masked units dead."""
    fit(model, data, 20, iobox.PruneHiddenUnits(data, fraction=0, start_from_epoch=0))


def papers_protocol(x, y, figures):
    train, test = split(x, y, 0)
    model = baseline(train, 0)
    weights, predictions = model.get_weights(), {"32 units": predict(model, test[0])}
    hits = pd.Series(100 * (predictions["32 units"] == test[1])).groupby(test[1]).mean()
    table = pd.DataFrame({"ours": hits, "paper": PAPER_BY_CLASS})
    table.loc["total"] = accuracy(model, test), 88.47
    print("Table 1: test accuracy by digit", table.round(2).to_string(), "", sep="\n")

    methods = {
        "badness as in the paper": PAPER_BADNESS,
        "lowest badness, no refit": {"method": "badness", "refit": False},
        "least squares": {},
    }
    curves = {name: {} for name in methods}
    for name, options in methods.items():
        for removed in range(32):
            prune(model, weights, train, fraction=removed / 32, **options)
            curves[name][removed] = accuracy(model, test) / 100
    print("Accuracy by units removed, before retraining. The paper has a 10-point cliff at 17.")
    print(pd.DataFrame(curves).loc[[0, 11, 16, 17, 24]].round(3).to_string(), "\n")

    # The paper's best mask is the best on its test rows. That is done here, once, to compare.
    genetic = prune(model, weights, test, **PAPER_GENETIC)
    print(
        f"Genetic algorithm scored on the test rows: {len(genetic.layers['hidden'].removed)} "
        f"units removed, {accuracy(model, test):.2f}% (paper: 12 units, 90.75%)\n"
    )
    prune(model, weights, train, fraction=0.5)
    retrain(model, train)
    predictions["16 units, retrained"] = predict(model, test[0])

    figure, axes = pyplot.subplots(1, 3, figsize=(15, 4), layout="constrained")
    iobox.plots.accuracy_by_units_removed(curves, ax=axes[0]).set_title("Before retraining")
    iobox.plots.removed_units_histogram(genetic, ax=axes[1]).set_title("The genetic algorithm")
    iobox.plots.accuracy_by_class(test[1], predictions, ax=axes[2]).set_title("Test rows")
    figures.mkdir(parents=True, exist_ok=True)
    figure.savefig(figures / "semeion.png")


def sound_protocol(x, y, seeds):
    """Every choice is made on the training rows."""
    rows = []
    for seed in range(seeds):
        train, test = split(x, y, seed)
        model = baseline(train, seed)
        weights, unpruned = model.get_weights(), accuracy(model, test)
        rows.append(("unpruned", 0, unpruned, np.nan))
        for name, options in RECIPES.items():
            removed = prune(model, weights, train, seed=seed, **options).layers["hidden"].removed
            at_once = accuracy(model, test)
            retrain(model, train)
            rows.append((name, len(removed), at_once, accuracy(model, test)))
    table = pd.DataFrame(rows, columns=["", "units removed", "accuracy", "after 20 epochs"])
    print(f"Test rows untouched, {seeds} seeds")
    print(table.groupby("", sort=False).agg(["mean", "std"]).round(2).to_string())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", nargs="?", help="semeion.data; downloaded if left out")
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--figures", type=Path, default=Path("output"))
    arguments = parser.parse_args()
    x, y = datasets.semeion(arguments.path)
    papers_protocol(x, y, arguments.figures)
    sound_protocol(x, y, arguments.seeds)


if __name__ == "__main__":
    main()
