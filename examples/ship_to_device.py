"""Ship a Fashion-MNIST CNN as int8 files: as it is, and narrower with 4-bit weights.

Needs the `export` extra. Runs on any backend.
"""

import argparse
from pathlib import Path

import datasets
import exported
import keras
import networks
import numpy as np

import keras_iobox as iobox


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=8_000, help="training rows to use")
    rows = parser.parse_args().rows
    (x, y), _, (x_test, y_test) = datasets.fashion_mnist((28, 28, 1))
    x, y = x[:rows], y[:rows]
    (folder := Path("output")).mkdir(exist_ok=True)

    def ship(model, name, data=None):
        print(iobox.export(model, path := folder / name, data))
        run = exported.open_onnx(path) if path.suffix == ".onnx" else exported.open_litert(path)
        in_file = np.mean([run(image).argmax() for image in x_test] == y_test)
        in_keras = model.evaluate(x_test, y_test, verbose=0)[1]
        print(f"  test accuracy: {in_file:.1%} in the file, {in_keras:.1%} in Keras\n")

    keras.utils.set_random_seed(0)
    model = networks.plain_cnn()
    model.fit(x, y, epochs=3, verbose=2)
    ship(model, "plain.tflite", x[:1000])

    # Units go first: rounding comes last, so that it sees the network that will be shipped.
    half = iobox.Budget(0.5, of="flops", multiple_of=8)
    narrow = iobox.prune_units(model, x[:1000], fraction=half)
    aware = iobox.quantize_aware(narrow, x[:1000], weight_bits=4)
    aware.fit(x, y, epochs=2, verbose=2)
    ship(aware, "small.tflite")
    ship(aware, "small.onnx")


if __name__ == "__main__":
    main()
