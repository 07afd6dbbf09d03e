"""Seconds and peak extra memory of every public job, at three sizes on each backend.

The models are untrained MLPs of about 0.25, 2.5 and 25 million weights, whose labels are their own
predictions. Callbacks run in a `fit` of 12 steps; the row `fit` is that alone. Feature selection
gets 1,000, 10,000 and 100,000 rows of 100 columns. Unit pruning narrows one layer, and `compress`
fine-tunes for one epoch. The other plots draw results whose size does not depend on the model.
Imports are left out. Needs Linux.

Usage: scaling.py [tensorflow] [jax] [torch]
"""

import importlib
import sys
import tempfile

import numpy as np
import pandas as pd
from common import BACKENDS, dispatch, in_process, measured, mlp

SIZES = {"0.25M": (290, 3, 1000), "2.5M": (645, 6, 10_000), "25M": (1440, 12, 100_000)}
IMPORTS = ["arviz_stats.base", "matplotlib.pyplot", "sklearn.mixture", "tensorflow"]
IMPORTS += ["tensorflow_probability.substrates.numpy.mcmc"]


def jobs(width, depth, rows, folder):
    import keras

    import keras_iobox as iobox

    rng = np.random.default_rng(0)
    model, x = mlp(keras, (width,) * (depth + 1) + (10,)), rng.standard_normal((768, width), "f")
    dense = [weight * 2**0.5 for weight in model.get_weights()]
    model.set_weights(dense)
    y = model.predict(x, 256, verbose=0).argmax(axis=1)
    model.compile(keras.optimizers.Adam(1e-5), model.loss, metrics=["accuracy"])

    def fit(*callbacks):
        model.set_weights(dense)
        model.fit(x[:96], y[:96], 32, 4, verbose=0, callbacks=list(callbacks))

    fit()
    yield "fit", fit
    yield "InOutBoxCallback", lambda: fit(iobox.InOutBoxCallback())
    yield "InOutBox", lambda: [iobox.InOutBox(0.02, 0.01)(w.value) for w in model.weights]
    yield "PruneWeights", lambda: fit(iobox.PruneWeights(0.8))
    yield "RateAware", lambda: fit(iobox.RateAware())
    for method in ("badness", "genetic", "least_squares"):
        stage = iobox.PruneHiddenUnits((x, y), method=method, fraction=0.3, layers=model.layers[1])
        yield f"PruneHiddenUnits, {method}", lambda stage=stage: fit(stage)
    yield "remove_dead_units", lambda: iobox.remove_dead_units(model)
    yield "ClusterAfter", lambda: fit(iobox.ClusterAfter(16))
    for suffix in (".keras", ".iobox"):
        yield f"save_compact {suffix}", lambda s=suffix: iobox.save_compact(model, f"{folder}/m{s}")
        yield f"load_compact {suffix}", lambda s=suffix: iobox.load_compact(f"{folder}/m{s}")
    yield "compare", lambda: iobox.compare(model, model, (x, y))
    yield "plots.weight_histogram", lambda: iobox.plots.weight_histogram(model)
    model.set_weights(dense)
    yield "compress", lambda: iobox.compress(model, (x, y), epochs=1, verbose=0)

    table = rng.standard_normal((rows, 100), "f")
    labels = table[:, :5].sum(axis=1) > 0
    select = iobox.IOWFI()
    yield "IOWFI", lambda: select.adapt(table, labels)
    yield "Posterior.summary", lambda: select.posterior.summary()
    yield "plots.ranked_scores", lambda: iobox.plots.ranked_scores(select)
    yield "IOWFISelector", lambda: iobox.IOWFISelector(5, random_state=0).fit(table, labels)


def run(sizes):
    for module in IMPORTS:
        importlib.import_module(module)
    found = {}
    for size in sizes:
        with tempfile.TemporaryDirectory() as folder:
            for name, job in jobs(*SIZES[size], folder):
                cell = "{:.1f} s, {:.0f} MB".format(*measured(job)[:2])
                found.setdefault(size, {})[name] = cell
    return found


def main():
    for backend in sys.argv[1:] or BACKENDS:
        table = pd.DataFrame(in_process(run, list(SIZES), backend=backend))
        print(backend, table.to_string(), sep="\n", flush=True)


dispatch(main)
