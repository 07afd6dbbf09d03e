"""Accuracy, size and latency of int8 files, beside the stock converter's. Needs the `export` extra.

Every accuracy is that of the file, run in its runtime. `resnet8` needs MLPerf Tiny's
`mlperf-tiny-resnet8.h5` in the folder IOBOX_DATA, and `mobilenet_v3` needs `huggingface_hub` and
`safetensors`. Run it on the TensorFlow backend.

Usage: device.py [resnet8] [mobilenet_v3] [epoch_time]
"""

import sys
import tempfile
import time
from pathlib import Path

import device_models
import keras
import numpy as np
import tensorflow as tf
from common import datasets

import keras_iobox as iobox

import exported  # isort: skip

CALIBRATION_ROWS = 1000


def convert(model, path, calibration=None):
    """The converter as its own guide uses it: full int8, or float with no calibration rows."""
    signature = [keras.InputSpec(shape=(1, *model.input_shape[1:]), dtype="float32")]
    model.export(path.parent / "saved", input_signature=signature, verbose=False)
    converter = tf.lite.TFLiteConverter.from_saved_model(str(path.parent / "saved"))
    if calibration is not None:
        converter.optimizations = [tf.lite.Optimize.DEFAULT]
        converter.representative_dataset = lambda: ([row[None]] for row in calibration)
        converter.target_spec.supported_ops = [tf.lite.OpsSet.TFLITE_BUILTINS_INT8]
        converter.inference_input_type = converter.inference_output_type = tf.int8
    path.write_bytes(converter.convert())


def report(name, path, x, y):
    run = exported.open_onnx(path) if path.suffix == ".onnx" else exported.open_litert(path)
    accuracy = np.mean([run(row).argmax() for row in x] == y)
    latency = exported.microseconds(run, x[:1000])
    print(f"RESULT {name}: {accuracy:.2%}, {path.stat().st_size:,} bytes, {latency:.0f} us")


def compare(load, folder, epochs):
    keras.utils.set_random_seed(0)
    model, (x, y), test = load()
    path, calibration = folder / "model.tflite", x[:CALIBRATION_ROWS]
    for name, rows in (("float", None), ("stock converter", calibration)):
        convert(model, path, rows)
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
        "epoch_time": epoch_time,
    }
    for part in sys.argv[1:] or parts:
        parts[part]()
