"""The models and data of the file size benchmark, in Keras 3 or in the Keras 2 that TFMOT needs."""

import functools
from dataclasses import dataclass

import numpy as np
from common import datasets, mlp


@dataclass(frozen=True)
class Workload:
    epochs: int
    batch_size: int
    # Our budgets, and TFMOT's sparsity for each kernel.
    max_bytes: tuple
    sparsities: tuple


WORKLOADS = {
    "mlp": Workload(
        10,
        128,
        (2000, 3300, 5500, 9000),
        ((0.92, 0.85, 0.4), (0.95, 0.9, 0.5), (0.975, 0.95, 0.6), (0.987, 0.975, 0.75)),
    ),
    "cnn": Workload(
        10,
        128,
        (1100, 1700, 3400),
        ((0, 0.5, 0.92, 0.4), (0, 0.7, 0.965, 0.55), (0.2, 0.85, 0.985, 0.7)),
    ),
    "tabular": Workload(
        40,
        32,
        (1300, 2000, 4000, 8000),
        ((0.92, 0.85, 0.5), (0.965, 0.92, 0.6), (0.985, 0.96, 0.7), (0.994, 0.98, 0.8)),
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


def build(keras, name, weights=None):
    if name == "cnn":
        layers, stack = keras.layers, [keras.Input((28, 28, 1))]
        for filters, size in ((16, 5), (32, 3)):
            stack += [layers.Conv2D(filters, size, strides=2, use_bias=False)]
            stack += [layers.BatchNormalization(momentum=0.9), layers.ReLU()]
        stack += [layers.Flatten(), layers.Dense(128, "relu"), layers.Dense(10, "softmax")]
        model = keras.Sequential(stack)
        model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
    else:
        model = mlp(keras, (784, 300, 100, 10) if name == "mlp" else (617, 256, 64, 26))
    if weights:
        model.set_weights(list(np.load(weights).values()))
    return model


def fit(model, name, epochs, callbacks=()):
    options = {"batch_size": WORKLOADS[name].batch_size, "callbacks": list(callbacks)}
    model.fit(*data(name)[0], epochs=epochs, verbose=0, **options)


def accuracies(model, name):
    return {
        part: model.evaluate(*rows, batch_size=1000, verbose=0)[1]
        for part, rows in zip(("validation", "test"), data(name)[1:], strict=True)
    }
