"""Make a residual CNN faster, export it to LiteRT and ONNX, and check outputs and latency.

Needs the `export` extra and the TensorFlow backend.
"""

import argparse
import tempfile
from pathlib import Path

import datasets
import exported
import keras
import networks
import numpy as np

import keras_iobox as iobox


def train(model, data, epochs, rate):
    steps = epochs * len(data[0]) // 128
    optimizer = keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(rate, steps))
    model.compile(optimizer, model.loss, metrics=["accuracy"])
    model.fit(*data, batch_size=128, epochs=epochs, verbose=2)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=20_000, help="training rows to use")
    rows = parser.parse_args().rows
    (x, y), _, (x_test, y_test) = datasets.fashion_mnist((28, 28, 1))
    data, test = (x[:rows], y[:rows]), (x_test[:rows], y_test[:rows])

    keras.utils.set_random_seed(0)
    train(original := networks.residual_cnn(), data, 4, 5e-3)

    budget = iobox.Budget(0.7, of="flops", multiple_of=8)
    train(small := iobox.prune_units(original, data, fraction=budget), data, 2, 3e-3)
    print(iobox.compare(original, small, test), "\n")

    images = test[0][:500]
    with tempfile.TemporaryDirectory() as folder:
        for runtime, suffix in ((exported.litert, "tflite"), (exported.onnx, "onnx")):
            for name, model in (("original", original), ("small", small)):
                run = runtime(model, Path(folder, f"{name}.{suffix}"))
                expected = model.predict(images, verbose=0)
                np.testing.assert_allclose([run(image) for image in images], expected, atol=1e-3)
                latency = exported.microseconds(run, images)
                print(f"{name}.{suffix}: the same outputs as Keras, in {latency:.0f} us an image")


if __name__ == "__main__":
    main()
