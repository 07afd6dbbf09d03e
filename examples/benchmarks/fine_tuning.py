"""Epoch time and accuracy of clustered, boxed and masked training, against plain and TFMOT.

Fashion-MNIST, 784-300-100-10, batch 128, Adam. Everything starts from the same weights, trained
for 8 epochs, and runs 4 more. An epoch's time is the mean of the last three, so it leaves out
set-up and compilation. TFMOT gets the better of two initializers, by validation accuracy, and the
faster of XLA on and off.
"""

import tempfile
import time

import numpy as np
import pandas as pd
from common import BACKENDS, datasets, dispatch, in_process, mlp

SEEDS, EPOCHS = range(3), 4


def train_dense(folder):
    import keras

    train, _, _ = datasets.fashion_mnist()
    for seed in SEEDS:
        keras.utils.set_random_seed(seed)
        (model := mlp(keras)).fit(*train, batch_size=128, epochs=8, verbose=0)
        np.savez(f"{folder}/{seed}.npz", *model.get_weights())


def start(keras, folder, seed):
    keras.utils.set_random_seed(seed)
    model = mlp(keras)
    model.set_weights(list(np.load(f"{folder}/{seed}.npz").values()))
    return model


def fine_tune(keras, model, data, callbacks=(), epochs=EPOCHS):
    train, validation, test = data
    ends = []
    clock = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: ends.append(time.perf_counter()))
    model.fit(*train, batch_size=128, epochs=epochs, callbacks=[*callbacks, clock], verbose=0)
    scores = (model.evaluate(*part, batch_size=1000, verbose=0)[1] for part in (validation, test))
    return dict(
        zip(("seconds", "validation", "test"), (np.diff(ends).mean(), *scores), strict=True)
    )


def ours(folder):
    import keras

    import keras_iobox as iobox

    data, now = datasets.fashion_mnist(), {"start_from_epoch": 0}
    recipes = {
        "4 clusters": lambda: [iobox.ClusterAfter(4, **now)],
        "boxed": lambda: [iobox.InOutBoxCallback(**now)],
        "plain": lambda: [],
        "masked": lambda: [iobox.PruneHiddenUnits(data[0], fraction=0.5, **now)],
        "16 clusters": lambda: [iobox.ClusterAfter(16, **now)],
    }
    return [
        {"run": name, **fine_tune(keras, start(keras, folder, seed), data, callbacks())}
        for seed in SEEDS
        for name, callbacks in recipes.items()
    ]


def tfmot(folder):
    import tf_keras as keras
    from tensorflow_model_optimization import clustering

    data, inits = datasets.fashion_mnist(), clustering.keras.CentroidInitialization

    def run(seed, clusters, init, xla, epochs=EPOCHS):
        model = clustering.keras.cluster_weights(start(keras, folder, seed), clusters, init)
        model.compile("adam", "sparse_categorical_crossentropy", ["accuracy"], jit_compile=xla)
        return {"run": f"{clusters} clusters", **fine_tune(keras, model, data, epochs=epochs)}

    rows = []
    for clusters in (4, 16):
        xla = min((False, True), key=lambda on: run(0, clusters, inits.LINEAR, on, 2)["seconds"])
        options = [
            [run(seed, clusters, init, xla) for seed in SEEDS]
            for init in (inits.LINEAR, inits.KMEANS_PLUS_PLUS)
        ]
        rows += max(options, key=lambda runs: sum(row["validation"] for row in runs))
    return rows


def main():
    with tempfile.TemporaryDirectory() as folder:
        in_process(train_dense, folder)
        runs = {backend: in_process(ours, folder, backend=backend) for backend in BACKENDS}
        runs["TFMOT"] = in_process(tfmot, folder, backend="tensorflow")
    rows = pd.concat({name: pd.DataFrame(found) for name, found in runs.items()}, names=["on", ""])
    table = rows.groupby(["on", "run"], sort=False).agg(
        seconds=("seconds", "median"), accuracy=("test", "mean"), sd=("test", "std")
    )
    seconds = table["seconds"]
    table["over plain"] = seconds.div(seconds.xs("plain", level="run"), level="on")
    table["TFMOT over this"] = seconds.rdiv(seconds["TFMOT"], level="run")
    print(table.round(4).to_string())


dispatch(main)
