"""The In-and-Out Weight Box paper on the Glioma data: its own protocol, then a sound one."""

import argparse
from pathlib import Path

import datasets
import keras
import numpy as np
import pandas as pd
from matplotlib import pyplot
from sklearn.model_selection import train_test_split

import keras_iobox as iobox

COLUMNS = ["train accuracy", "train loss", "test accuracy", "test loss"]
PAPER = pd.DataFrame(
    {
        "OM": [0.8838, 0.3465, 0.6726, 0.8047],
        "IOWB": [0.8838, 0.3456, 0.7143, 0.7371],
        "OM-C": [0.8644, 0.3463, 0.5536, 0.9409],
        "IOWB-C": [0.8793, 0.3474, 0.6964, 0.7687],
        "IOW-FI": [0.8748, 0.3693, 0.7143, 0.7707],
    },
    COLUMNS,
).T
PAPER_TABLE_I = [0.53, 0.0494, 3.749e-3, 0.47, 0.0007, 3.159e-6, 0.00600964, 0.00462994]
TABLE_I = ["pi 1", "mean 1", "variance 1", "pi 2", "mean 2", "variance 2", "p1", "p2"]
PAPER_POSTERIOR = pd.DataFrame(
    {
        "paper's mean": [17.839, 0.121, -0.185, 0.07, 0.1],
        "paper's sd": [1.534, 0.019, 0.062, 0.013, 0.053],
    },
    ["switch_point", "mean_1", "mean_2", "sd_1", "sd_2"],
)
PAPER_MCMC = iobox.SwitchPoint(shared_variance=False, chains=2, draws=5000, tune=1000)
PHASE_STEPS = 500


def train(x, y, seed, phases, callbacks=()):
    """The paper's network, with each of its 500-step phases run as one Keras epoch."""
    keras.utils.set_random_seed(seed)
    options = {"kernel_initializer": "glorot_normal", "kernel_regularizer": "l2"}
    hidden = [keras.layers.Dense(units, "relu", **options) for units in (30, 20, 10)]
    model = keras.Sequential([keras.Input(x.shape[1:]), *hidden, keras.layers.Dense(1, "sigmoid")])
    model.compile(keras.optimizers.Adam(0.005), "binary_crossentropy", metrics=["accuracy"])
    repeated = np.tile(x, (PHASE_STEPS, 1)), np.tile(y, PHASE_STEPS)
    options = {"batch_size": len(x), "shuffle": False, "verbose": 0}
    model.fit(*repeated, epochs=phases, callbacks=list(callbacks), **options)
    return model


def compare_models(x, x_test, y, y_test, seed, **selection):
    """The original model (OM) and the boxed one (IOWB), each also with 20 clusters (-C),
    and the original model on the features that IOWB's weights select (IOW-FI)."""

    def clusters(epoch):
        return iobox.ClusterAfter(20, init="linear", start_from_epoch=epoch)

    box, second_box = (iobox.InOutBoxCallback(start_from_epoch=1) for _ in range(2))
    models = {
        "OM": train(x, y, seed, 2),
        "IOWB": train(x, y, seed, 2, [box]),
        "OM-C": train(x, y, seed, 3, [clusters(2)]),
        "IOWB-C": train(x, y, seed, 3, [second_box, clusters(2)]),
    }
    rows = {name: measure(model, x, x_test, y, y_test) for name, model in models.items()}
    select = iobox.IOWFI.from_model(models["IOWB"], box.result, **selection)
    x, x_test = x[:, select.indices], x_test[:, select.indices]
    rows["IOW-FI"] = measure(train(x, y, seed, 2), x, x_test, y, y_test)
    return pd.DataFrame(rows, COLUMNS).T, models, box.result, select


def measure(model, x, x_test, y, y_test):
    parts = ((x, y), (x_test, y_test))
    return [v for part in parts for v in model.evaluate(*part, batch_size=len(x), verbose=0)[::-1]]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", nargs="?", help="TCGA_InfoWithGrade.csv; downloaded if left out")
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--figures", type=Path, default=Path("output"))
    arguments = parser.parse_args()
    frame, y = datasets.glioma(arguments.path)
    x = frame.to_numpy()

    print("The paper's protocol: the last 168 rows, all of one class, are the test set.\n")
    split = train_test_split(x, y, test_size=0.2, shuffle=False)
    table, models, box, select = compare_models(
        *split, seed=0, feature_names=frame.columns, switch_point=PAPER_MCMC
    )
    groups = np.array([box.mixture.weights, box.mixture.means, np.square(box.mixture.sds)])
    ours = [*groups.T.ravel(), box.p1, box.p2]
    table_i = pd.DataFrame({"ours": ours, "paper": PAPER_TABLE_I}, TABLE_I)
    print("Table I", table_i.to_string(float_format="{:.3g}".format), "", sep="\n")
    both = pd.concat({"ours": table, "paper": PAPER}, axis=1).swaplevel(axis=1)[COLUMNS]
    print("Tables II and III", both.round(3).to_string(), "", sep="\n")
    print(f"{len(select.indices)} features (paper: 18): {', '.join(select.selected_names)}")
    print(select.posterior.summary().join(PAPER_POSTERIOR).round(3).to_string(), "\n")

    figure, axes = pyplot.subplots(2, 2, figsize=(11, 7), layout="constrained")
    iobox.plots.mixture(box, ax=axes.flat[0]).set_title("The mixture and the box")
    for ax, name in zip(axes.flat[1:], ("OM", "IOWB", "IOWB-C"), strict=True):
        model = models[name]
        iobox.plots.weight_histogram(model, layers=model.layers[0], ax=ax).set_title(f"W1, {name}")
    arguments.figures.mkdir(parents=True, exist_ok=True)
    figure.savefig(arguments.figures / "glioma_box.png")
    figure, axes = pyplot.subplot_mosaic("AB;AC", figsize=(12, 5), layout="constrained")
    iobox.plots.ranked_scores(select, ax=axes["A"])
    iobox.plots.mcmc_trace(select, ax=axes["B"])
    iobox.plots.mcmc_trace(select, parameter="mean_1", ax=axes["C"])
    figure.savefig(arguments.figures / "glioma_selection.png")

    print(f"Stratified splits, {arguments.seeds} seeds\n")
    runs, counts = {}, []
    for seed in range(arguments.seeds):
        split = train_test_split(x, y, test_size=0.2, stratify=y, random_state=seed)
        runs[seed], _, _, select = compare_models(*split, seed, switch_point=PAPER_MCMC)
        counts.append(len(select.indices))
    accuracy = pd.concat(runs)["test accuracy"].unstack()
    accuracy["IOWB - OM"] = accuracy["IOWB"] - accuracy["OM"]
    accuracy["IOWB-C - OM-C"] = accuracy["IOWB-C"] - accuracy["OM-C"]
    print("Test accuracy", accuracy.agg(["mean", "std"]).T.round(4).to_string(), sep="\n")
    print(f"Features selected: mean {np.mean(counts):.1f}, sd {pd.Series(counts).std():.1f}")


if __name__ == "__main__":
    main()
