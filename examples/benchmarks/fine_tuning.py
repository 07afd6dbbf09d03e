"""Epoch time and accuracy of clustered, boxed and masked training, against plain and TFMOT.

Fashion-MNIST, 784-300-100-10, batch 128, Adam. Everything starts from the same weights, trained
for 8 epochs, and runs 4 more. An epoch's time is the mean of the last three, which leaves out
set-up and compilation, and the better of two runs. TFMOT gets the faster of XLA on and off, and
for accuracy the better of two initializers on validation rows.

`clusters` times only plain and clustered epochs, in turns, and takes each epoch's best of six runs.

Usage: fine_tuning.py speed | clusters | accuracy [tensorflow] [jax] [torch] [TFMOT]
"""

import sys
import tempfile
import time

import numpy as np
import pandas as pd
from common import BACKENDS, datasets, dispatch, in_process, mlp

SEEDS, EPOCHS = range(3), 4


def train_dense(folder, seeds):
    import keras

    train, _, _ = datasets.fashion_mnist()
    for seed in seeds:
        keras.utils.set_random_seed(seed)
        (model := mlp(keras)).fit(*train, batch_size=128, epochs=8, verbose=0)
        np.savez(f"{folder}/{seed}.npz", *model.get_weights())


def start(keras, folder, seed):
    keras.utils.set_random_seed(seed)
    model = mlp(keras)
    model.set_weights(list(np.load(f"{folder}/{seed}.npz").values()))
    return model


def fine_tune(keras, model, data, xla, callbacks=(), epochs=EPOCHS):
    train, validation, test = data
    ends = []
    clock = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: ends.append(time.perf_counter()))
    model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"], jit_compile=xla)
    model.fit(*train, batch_size=128, epochs=epochs, callbacks=[*callbacks, clock], verbose=0)
    return {
        "seconds": np.diff(ends).mean(),
        "epochs": np.diff(ends).tolist(),
        "validation": model.evaluate(*validation, batch_size=1000, verbose=0)[1],
        "test": model.evaluate(*test, batch_size=1000, verbose=0)[1],
    }


def ours(folder, seeds, names, xla):
    import keras

    import keras_iobox as iobox

    data, now = datasets.fashion_mnist(), {"start_from_epoch": 0}
    recipes = {
        "plain": lambda: [],
        "4 clusters": lambda: [iobox.ClusterAfter(4, **now)],
        "16 clusters": lambda: [iobox.ClusterAfter(16, **now)],
        "boxed": lambda: [iobox.InOutBoxCallback(**now)],
        "masked": lambda: [iobox.PruneHiddenUnits(data[0], fraction=0.5, **now)],
    }
    return [
        {"run": name, **fine_tune(keras, start(keras, folder, seed), data, xla, recipes[name]())}
        for seed in seeds
        for name in names
    ]


def tfmot(folder, seeds, clusters, settings, epochs):
    """A list of runs for each setting, which is an initializer and whether to use XLA."""
    import tf_keras as keras
    from tensorflow_model_optimization import clustering

    data = datasets.fashion_mnist()

    def run(seed, init, xla):
        init = clustering.keras.CentroidInitialization[init]
        model = clustering.keras.cluster_weights(start(keras, folder, seed), clusters, init)
        return {"run": f"{clusters} clusters", **fine_tune(keras, model, data, xla, epochs=epochs)}

    return [[run(seed, *setting) for seed in seeds] for setting in settings]


def speed(folder):
    in_process(train_dense, folder, [0])
    names, table = ["plain", "16 clusters", "boxed", "masked"], {}
    for backend, xla in (*((backend, "auto") for backend in BACKENDS), ("tensorflow", True)):
        runs = pd.DataFrame(in_process(ours, folder, [0, 0], names, xla, backend=backend))
        seconds = runs.groupby("run", sort=False)["seconds"].min()
        table[backend + " with XLA" * (xla is True)] = seconds
    settings = [("LINEAR", False), ("LINEAR", True)]
    runs = in_process(tfmot, folder, [0], 16, settings, 3, backend="tensorflow")
    peer, table = min(run["seconds"] for (run,) in runs), pd.DataFrame(table).T
    ratios = table[names[1:]].div(table["plain"], axis=0).add_suffix(" / plain")
    # TFMOT runs on TensorFlow alone, so a ratio on another backend would compare backends.
    ratios["TFMOT / clustered"] = peer / table["16 clusters"].filter(like="tensorflow")
    print(f"TFMOT: {peer:.2f} s an epoch", table.round(2), ratios.round(2).to_string(), sep="\n")


def clusters(folder):
    in_process(train_dense, folder, [0])
    for backend in BACKENDS:
        runs = in_process(ours, folder, [0] * 6, ["plain", "16 clusters"], "auto", backend=backend)
        epochs = pd.DataFrame([run["epochs"] for run in runs], [run["run"] for run in runs])
        seconds = epochs.groupby(level=0).min().mean(axis=1)
        ratio = seconds["16 clusters"] / seconds["plain"]
        print(f"{backend}: plain {seconds['plain']:.2f} s, clustered {ratio:.2f}x", flush=True)


def accuracy(folder, contenders):
    in_process(train_dense, folder, list(SEEDS))
    names, runs = ["plain", "4 clusters", "16 clusters"], {}
    for backend in set(contenders) & set(BACKENDS):
        runs[backend] = in_process(ours, folder, list(SEEDS), names, "auto", backend=backend)
    for clusters in (4, 16) if "TFMOT" in contenders else ():
        arguments = list(SEEDS), clusters, [("LINEAR", False), ("KMEANS_PLUS_PLUS", False)], EPOCHS
        options = in_process(tfmot, folder, *arguments, backend="tensorflow")
        best = max(options, key=lambda rows: sum(row["validation"] for row in rows))
        runs.setdefault("TFMOT", []).extend(best)
    rows = pd.concat({name: pd.DataFrame(found) for name, found in runs.items()}, names=["on", ""])
    print(rows.groupby(["on", "run"], sort=False)["test"].agg(["mean", "std"]).round(4))


def main():
    with tempfile.TemporaryDirectory() as folder:
        if sys.argv[1:2] == ["accuracy"]:
            accuracy(folder, sys.argv[2:] or [*BACKENDS, "TFMOT"])
        elif sys.argv[1:] == ["clusters"]:
            clusters(folder)
        else:
            speed(folder)


dispatch(main)
