"""The models and data of the file size benchmark, in Keras 3 or in the Keras 2 that TFMOT needs."""

import functools
import math
from dataclasses import dataclass

import numpy as np
from common import datasets, mlp


@dataclass(frozen=True)
class Workload:
    epochs: int
    batch_size: int
    widths: tuple
    # Each contender's sweep: our budgets, TFMOT's sparsity for each kernel, and narrower widths.
    max_bytes: tuple
    sparsities: tuple
    narrow_widths: tuple


WORKLOADS = {
    "mlp": Workload(
        epochs=10,
        batch_size=128,
        widths=(300, 100),
        max_bytes=(3300, 5500, 9000, 20000),
        sparsities=(
            (0.7, 0.6, 0.1),
            (0.85, 0.75, 0.3),
            (0.92, 0.85, 0.4),
            (0.95, 0.9, 0.5),
            (0.975, 0.95, 0.6),
        ),
        narrow_widths=((12, 24), (24, 32), (48, 48), (96, 64), (192, 100)),
    ),
    "cnn": Workload(
        epochs=10,
        batch_size=128,
        widths=(16, 32, 128),
        max_bytes=(1700, 3400, 7000),
        sparsities=((0, 0.3, 0.8, 0.2), (0, 0.5, 0.92, 0.4), (0, 0.7, 0.965, 0.55)),
        narrow_widths=((4, 6, 12), (8, 12, 16), (12, 16, 32), (16, 32, 48)),
    ),
    "tabular": Workload(
        epochs=40,
        batch_size=32,
        widths=(256, 64),
        max_bytes=(2000, 4000, 8000),
        sparsities=((0.92, 0.85, 0.5), (0.965, 0.92, 0.6), (0.985, 0.96, 0.7)),
        narrow_widths=((8, 32), (16, 32), (32, 32), (64, 64)),
    ),
}


@functools.cache
def data(name):
    """Training, validation and test rows."""
    if name == "mlp":
        return datasets.fashion_mnist()
    if name == "cnn":
        (x, y), validation, test = datasets.fashion_mnist((28, 28, 1))
        return (x[:20_000], y[:20_000]), validation, test
    from selection_problems import real

    x, x_test, y, y_test = real("Isolet", 0)
    return (x[240:], y[240:]), (x[:240], y[:240]), (x_test, y_test)


def build(keras, name, weights=None, widths=None):
    widths = widths or WORKLOADS[name].widths
    if name == "cnn":
        layers, stack = keras.layers, [keras.Input((28, 28, 1))]
        for filters, size in zip(widths[:2], (5, 3), strict=True):
            stack += [layers.Conv2D(filters, size, strides=2, use_bias=False)]
            stack += [layers.BatchNormalization(momentum=0.9), layers.ReLU()]
        stack += [layers.Flatten(), layers.Dense(widths[2], "relu"), layers.Dense(10, "softmax")]
        model = keras.Sequential(stack)
        model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
    else:
        model = mlp(keras, (784, *widths, 10) if name == "mlp" else (617, *widths, 26))
    if weights:
        model.set_weights(list(np.load(weights).values()))
    return model


def fit(model, name, epochs, callbacks=()):
    options = {"batch_size": WORKLOADS[name].batch_size, "callbacks": list(callbacks)}
    model.fit(*data(name)[0], epochs=epochs, verbose=0, **options)


def anneal(keras, model, name, epochs, rate, callbacks=()):
    """Train with Adam, at a learning rate that falls from `rate` to zero along a cosine."""
    steps = epochs * steps_per_epoch(name)
    optimizer = keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(rate, steps))
    model.compile(optimizer, "sparse_categorical_crossentropy", metrics=["accuracy"])
    fit(model, name, epochs, callbacks)


def steps_per_epoch(name):
    return math.ceil(len(data(name)[0][0]) / WORKLOADS[name].batch_size)


def accuracies(model, name):
    return {
        part: model.evaluate(*rows, batch_size=1000, verbose=0)[1]
        for part, rows in zip(("validation", "test"), data(name)[1:], strict=True)
    }
