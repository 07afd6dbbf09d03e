"""Ship a Fashion-MNIST CNN as int8 files: as it is, with 4-bit weights, and to a budget.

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
    (x, y), validation, (x_test, y_test) = datasets.fashion_mnist((28, 28, 1))
    x, y = x[:rows], y[:rows]
    (folder := Path("output")).mkdir(exist_ok=True)

    def score(model, path):
        run = exported.open_onnx(path) if path.suffix == ".onnx" else exported.open_litert(path)
        in_file = np.mean([run(image).argmax() for image in x_test] == y_test)
        in_keras = model.evaluate(x_test, y_test, verbose=0)[1]
        print(f"  test accuracy: {in_file:.1%} in the file, {in_keras:.1%} in Keras\n")

    keras.utils.set_random_seed(0)
    model = networks.plain_cnn()
    model.fit(x, y, epochs=3, verbose=2)
    plain = iobox.export(model, folder / "plain.tflite", x[:1000])
    print(plain)
    score(model, folder / "plain.tflite")

    aware = iobox.quantize_aware(model, x[:1000], weight_bits=4)
    aware.fit(x, y, epochs=1, verbose=2)
    print(iobox.export(aware, folder / "aware.onnx"))
    score(aware, folder / "aware.onnx")

    budget = {"max_bytes": plain.bytes // 4, "min_speedup": 1.5}
    result = iobox.compress(
        model, (x, y), validation_data=validation, target="litert", epochs=3, **budget
    )
    result.save(folder / "small.tflite")
    print(result.trials.to_string())
    score(result.model, folder / "small.tflite")


if __name__ == "__main__":
    main()
