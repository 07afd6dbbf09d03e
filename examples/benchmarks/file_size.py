"""Whole-file bytes at equal test accuracy: `compress` against its peers.

The contenders start from one dense model and train it for as many epochs again. So does the dense
baseline, and the narrow networks get both shares.
Each setting's bytes and accuracies are averaged over 3 seeds. A curve joins the settings that no
smaller one beats on validation rows, and is read at a test accuracy by interpolating log bytes.
NNCodec needs NumPy 1: set NNCODEC_PYTHON to the Python of an environment that has it.
Results are kept in `output/size`; empty it to measure again.

Usage: file_size.py [mlp] [cnn] [tabular] [--peers-only]
"""

import json
import lzma
import os
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import size_workloads as workloads
from common import dispatch, in_process, timed
from size_peers import narrow_int8, nncodec, tfmot

SEEDS, FOLDER = range(3), Path("output/size")
DENSE_RATES = (1e-3, 5e-3)


def train_dense(name, seed, path):
    """Save the contenders' starting point, and train on from it to get the baseline."""
    import keras

    keras.utils.set_random_seed(seed)
    epochs, rows = workloads.WORKLOADS[name].epochs, []
    workloads.fit(model := workloads.build(keras, name), name, epochs)
    np.savez(path, *model.get_weights())
    for rate in DENSE_RATES:
        workloads.anneal(keras, model := workloads.build(keras, name, path), name, epochs, rate)
        row = {"setting": f"rate {rate}", "bytes": 4 * model.count_params()}
        rows.append(row | workloads.accuracies(model, name))
    return rows


def through_nncodec(name, path):
    import keras

    model, rows = workloads.build(keras, name), []
    architecture = len(lzma.compress(model.to_json().encode()))
    with tempfile.TemporaryDirectory() as folder:
        coded = in_process(nncodec, path, folder, python=os.environ["NNCODEC_PYTHON"])
        for setting, size, decoded in coded:
            model.set_weights(list(np.load(decoded).values()))
            rows.append({"setting": setting, "bytes": size + architecture})
            rows[-1] |= workloads.accuracies(model, name)
    return rows


def ours(name, seed, dense, budget):
    import keras

    import keras_iobox as iobox

    keras.utils.set_random_seed(seed)
    model, workload = workloads.build(keras, name, dense), workloads.WORKLOADS[name]
    train, validation, _ = workloads.data(name)
    options = {"epochs": workload.epochs, "batch_size": workload.batch_size, "verbose": 0, **budget}
    seconds, result = timed(iobox.compress, model, train, validation_data=validation, **options)
    with tempfile.TemporaryDirectory() as folder:
        iobox.save_compact(result.model, path := Path(folder, "model.iobox"))
        loaded, size = iobox.load_compact(path), path.stat().st_size
    loaded.compile(loss="sparse_categorical_crossentropy", metrics=["accuracy"])
    row = {"setting": str(budget), "bytes": size, "seconds": seconds}
    return [row | workloads.accuracies(loaded, name)]


def kept(key, function, *args, backend="jax"):
    if not (path := FOLDER / f"{key}.json").exists():
        path.write_text(json.dumps(in_process(function, *args, backend=backend)))
    return pd.DataFrame(json.loads(path.read_text()))


def runs(name, seed):
    """Each contender's name, with a table of some of its settings."""
    workload, key = workloads.WORKLOADS[name], f"{name}-{seed}"
    dense = f"{FOLDER}/{key}.npz"
    yield "dense", kept(key, train_dense, name, seed, dense)
    yield "narrow, int8", kept(f"{key}-narrow", narrow_int8, name, seed)
    if name == "mlp":
        yield "NNCodec", kept(f"{key}-nncodec", through_nncodec, name, dense)
    for index, sparsities in enumerate(workload.sparsities):
        pruned, arguments = f"{FOLDER}/{key}-{index}.npz", (name, seed, dense, sparsities)
        yield "TFMOT", kept(f"{key}-tfmot{index}", tfmot, *arguments, pruned, backend="tensorflow")
        if name == "mlp":
            coded = kept(f"{key}-nncodec{index}", through_nncodec, name, pruned)
            yield "TFMOT pruning, NNCodec", coded.assign(setting=coded["setting"] + f", {index}")
    if "--peers-only" in sys.argv:
        return
    for size in workload.max_bytes:
        yield "compress", kept(f"{key}-{size}", ours, name, seed, dense, {"max_bytes": size})
    for drop in (0.003, 0.01, 0.02) if name == "mlp" else ():
        budget = {"max_drop": drop, "epochs": 0}
        rounded = kept(f"{key}-{drop}", ours, name, seed, dense, budget, backend="torch")
        yield "compress, epochs=0", rounded


def frontier(points):
    points = points.sort_values("bytes")
    return points[points["validation"] > points["validation"].cummax().shift(fill_value=0)]


def bytes_at(curve, accuracy):
    """NaN where the curve does not cover `accuracy`."""
    best = curve[curve["test"] >= curve["test"].cummax()]
    return np.exp(np.interp(accuracy, best["test"], np.log(best["bytes"]), np.nan, np.nan))


def plot(curves, dense, path):
    import matplotlib.pyplot as plt

    _, ax = plt.subplots(figsize=(7, 4), layout="constrained")
    for contender, curve in curves.items():
        ax.plot(curve["bytes"] / 1000, 100 * curve["test"], "o-", label=contender, markersize=4)
    ax.axhline(100 * dense, color="grey", linestyle=":", label="dense model")
    ax.set(xscale="log", xlabel="File size (KB)", ylabel="Test accuracy (%)")
    ax.set_ylim(100 * dense - 4, 100 * dense + 1)
    ax.xaxis.set_major_formatter("{x:g}")
    ax.set_xticks([2, 5, 10, 20, 50, 100])
    ax.legend(loc="upper left", fontsize="small", ncols=3)
    plt.savefig(path, dpi=110)


def main():
    FOLDER.mkdir(parents=True, exist_ok=True)
    for name in [name for name in sys.argv if name in workloads.WORKLOADS] or workloads.WORKLOADS:
        rows = pd.concat(t.assign(contender=who) for seed in SEEDS for who, t in runs(name, seed))
        means = rows.groupby(["contender", "setting"], sort=False).mean()
        curves = {who: frontier(points) for who, points in means.groupby("contender", sort=False)}
        dense = curves.pop("dense")["test"].iloc[-1]
        shown = pd.concat(curves.values()).query(f"test > {dense - 0.06}")
        print(f"== {name}: dense test accuracy {dense:.4f}", shown.round(4).to_string(), sep="\n")
        sizes = {
            f"{drop} points down": {
                who: bytes_at(c, dense - drop / 100) for who, c in curves.items()
            }
            for drop in (0, 0.5, 1, 1.5, 2)
        }
        print(pd.DataFrame(sizes).round().to_string(), flush=True)
        plot(curves, dense, FOLDER / f"{name}.png")


dispatch(main)
