"""Accuracy, size and latency of int8 files, beside the stock converter's. Needs the `export` extra.

Every accuracy is that of the file, run in its runtime. `resnet8` needs MLPerf Tiny's
`mlperf-tiny-resnet8.h5` in the folder IOBOX_DATA, and the pretrained networks need
`huggingface_hub` and `safetensors`. Run it on the TensorFlow backend.

Usage: device.py [resnet8] [mobilenet_v3] [efficientnet] [epoch_time]
"""

import sys
import tempfile
import time
from pathlib import Path

import device_models
import keras
from common import datasets
from device_peers import CALIBRATION_ROWS, convert, score

import keras_iobox as iobox


def report(name, path, x, y):
    print(f"RESULT {name}: {score(path, x, y)}")


def compare(load, folder, epochs):
    keras.utils.set_random_seed(0)
    model, (x, y), test = load()
    path, calibration = folder / "model.tflite", x[:CALIBRATION_ROWS]
    for name, rows in (("float", None), ("stock converter", calibration)):
        path.write_bytes(convert(model, rows))
        report(name, path, *test)
    for file in (path, path.with_suffix(".onnx")):
        try:
            print("RESULT", iobox.export(model, file, calibration))
            report(f"export to {file.suffix}", file, *test)
        except ValueError as error:
            print("RESULT", error)
            break
    if not epochs:
        return
    aware = iobox.quantize_aware(model, calibration)
    aware.fit(x, y, epochs=epochs, verbose=2)
    print(f"RESULT aware in Keras: {aware.evaluate(*test, verbose=0)[1]:.2%}")
    for file in (path, path.with_suffix(".onnx")):
        print("RESULT", iobox.export(aware, file))
        report(f"aware, {epochs} epochs, {file.suffix}", file, *test)


def epoch_time():
    """CPU seconds of a second epoch of ResNet-8, on 2,048 rows."""
    import tensorflow_model_optimization as tfmot
    import tf_keras

    model, (x, y), _ = device_models.resnet8()
    old = tf_keras.models.load_model(datasets.local_file("mlperf-tiny-resnet8.h5"), compile=False)
    theirs = tfmot.quantization.keras.quantize_model(old)
    theirs.compile("adam", "sparse_categorical_crossentropy")
    ours = iobox.quantize_aware(model, x[:CALIBRATION_ROWS], verbose=0)
    for name, trained in (("float", model), ("quantize_aware", ours), ("TFMOT", theirs)):
        trained.fit(x[:64], y[:64], verbose=0)
        start = time.process_time()
        trained.fit(x[:2048], y[:2048], verbose=0)
        print(f"RESULT {name}: {time.process_time() - start:.1f} s")


with tempfile.TemporaryDirectory() as scratch:
    parts = {
        "resnet8": lambda: compare(device_models.resnet8, Path(scratch), epochs=0),
        "mobilenet_v3": lambda: compare(device_models.mobilenet_v3, Path(scratch), epochs=3),
        "efficientnet": lambda: compare(device_models.efficientnet_b0, Path(scratch), epochs=3),
        "epoch_time": epoch_time,
    }
    for part in sys.argv[1:] or parts:
        parts[part]()
