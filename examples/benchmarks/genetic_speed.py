"""Masks scored each second by the genetic algorithm, against PyGAD's Keras recipe and NumPy.

All score masks of the first hidden layer by accuracy on the same rows. Our figure is for a whole
search through `prune_units`: the extra masks of a long search over its extra time, so it includes
selection, crossover and mutation. The peers are only timed on scoring.
"""

import numpy as np
import pandas as pd
from common import datasets, mlp, timed

import keras  # isort: skip
import pygad.kerasga

import keras_iobox as iobox


def ours(model, x, y, fitness, generations):
    def search(count):
        method = iobox.Genetic(fitness=fitness, generations=count)
        options = {"method": method, "fraction": 0.5, "layers": model.layers[0], "verbose": 0}
        return timed(iobox.prune_units, model, (x, y), **options)[0]

    search(2)
    return generations * iobox.Genetic().population / (search(generations + 2) - search(2))


def with_pygad(model, x, y, masks):
    for mask in masks:
        weights = model.get_weights()
        weights[2] *= mask[:, None]
        solution = np.concatenate([part.ravel() for part in weights])
        scores = pygad.kerasga.predict(model, solution, x, batch_size=len(x))
        yield np.mean(scores.argmax(axis=1) == y)


def with_numpy(model, x, y, masks):
    weights = model.get_weights()
    for mask in masks:
        hidden = np.maximum(x @ weights[0] + weights[1], 0) * mask
        for kernel, bias in zip(weights[2:-2:2], weights[3:-2:2], strict=True):
            hidden = np.maximum(hidden @ kernel + bias, 0)
        yield np.mean((hidden @ weights[-2] + weights[-1]).argmax(axis=1) == y)


def main():
    rng, rows = np.random.default_rng(0), {}
    cases = {
        "Semeion, 700 rows": (datasets.semeion(), 700, (256, 32, 10), 1500),
        "Fashion-MNIST, 4,000 rows": (datasets.fashion_mnist()[0], 4000, (784, 300, 100, 10), 40),
    }
    for name, ((x, y), count, widths, generations) in cases.items():
        some = rng.choice(len(x), count, replace=False)
        x, y = x[some], y[some]
        (model := mlp(keras, widths)).fit(x, y, epochs=5, verbose=0)
        masks = rng.random((5 * generations, widths[1])) < 0.5
        row = {
            "PyGAD": 20 / min(timed(list, with_pygad(model, x, y, masks[:20]))[0] for _ in "12"),
            "NumPy": len(masks) / timed(list, with_numpy(model, x, y, masks))[0],
        }
        for fitness, count in (("accuracy", min(generations, 100)), ("residual", generations)):
            row[fitness] = speed = ours(model, x, y, fitness, count)
            row |= {f"{fitness} over {peer}": speed / row[peer] for peer in ("PyGAD", "NumPy")}
        rows[name] = row
    print(f"Masks a second, on {keras.backend.backend()}")
    print(pd.DataFrame(rows).round(1).to_string())


main()
