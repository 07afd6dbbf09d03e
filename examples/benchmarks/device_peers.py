"""Two small networks trained on Fashion-MNIST, and the int8 files that other tools make of them.

The peers are the stock converter, TFMOT's quantization-aware training on tf_keras, and QKeras-v3.
Each, and `quantize_aware`, starts from the same float weights. Those that train get the same rows
and epochs, at each of `RATES`, and the file that does best on the validation rows counts. Models
and files are kept in the folder IOBOX_CACHE. Run it on the TensorFlow backend, with the `export`
extra and `qkeras-v3`.

Usage: device_peers.py [ds_cnn] [mobilenet_v2]
"""

import functools
import os
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import keras
import numpy as np
from common import datasets

import exported  # isort: skip

CACHE = Path(os.environ.get("IOBOX_CACHE", Path(tempfile.gettempdir(), "iobox-benchmarks")))
TRAINING_ROWS, VALIDATION_ROWS, CALIBRATION_ROWS = 12_000, 2000, 1000
FLOAT_EPOCHS, TUNING_EPOCHS, BATCH_SIZE = 10, 2, 64
FLOAT_RATE, RATES = 5e-3, (1e-4, 1e-3)  # Peaks of Adam's cosine decay.
_MOMENTUM = 0.9  # The usual 0.99 or 0.999 would not settle in so few steps.


class Score(NamedTuple):
    accuracy: float
    bytes: int
    microseconds: float

    def __str__(self):
        return f"{self.accuracy:.2%}, {self.bytes:,} bytes, {self.microseconds:.0f} us"


def ds_cnn(keras):
    """The layers of MLPerf Tiny's keyword spotter, in Keras 3 or tf_keras."""
    layers = keras.layers
    convolutions = [layers.Conv2D(64, (10, 4), strides=2, padding="same")]
    for _ in range(4):
        convolutions += [layers.DepthwiseConv2D(3, padding="same"), layers.Conv2D(64, 1)]
    x = images = keras.Input((28, 28, 1))
    for convolution in convolutions:
        x = layers.ReLU()(layers.BatchNormalization()(convolution(x)))
    x = layers.Flatten()(layers.AveragePooling2D(14)(x))
    return keras.Model(images, layers.Dense(10, "softmax")(x), name="ds_cnn")


def mobilenet_v2(keras):
    return keras.applications.MobileNetV2((32, 32, 1), alpha=0.35, weights=None, classes=10)


NETWORKS = {"ds_cnn": ds_cnn, "mobilenet_v2": mobilenet_v2}


@functools.cache
def rows(network):
    """(x, y) for training, validation and test."""
    margin = 2 if network == "mobilenet_v2" else 0  # It takes no image below 32x32.
    parts = datasets.fashion_mnist((28, 28, 1))
    return tuple(
        (np.pad(x[:count], [(0, 0), (margin, margin), (margin, margin), (0, 0)]), y[:count])
        for (x, y), count in zip(parts, (TRAINING_ROWS, VALIDATION_ROWS, None), strict=True)
    )


def _built(network, keras):
    model = NETWORKS[network](keras)
    for layer in model.layers:
        if isinstance(layer, keras.layers.BatchNormalization):
            layer.momentum = _MOMENTUM
    return model


def train(model, network, epochs, rate, keras=keras):
    keras.utils.set_random_seed(0)
    x, y = rows(network)[0]
    decay = keras.optimizers.schedules.CosineDecay(rate, epochs * -(-len(x) // BATCH_SIZE))
    model.compile(keras.optimizers.Adam(decay), "sparse_categorical_crossentropy")
    model.fit(x, y, batch_size=BATCH_SIZE, epochs=epochs, verbose=2)


def trained(network):
    """The float model, compiled with a fresh Adam."""
    path = CACHE / f"{network}.keras"
    if not path.exists():
        keras.utils.set_random_seed(0)
        model = _built(network, keras)
        train(model, network, FLOAT_EPOCHS, FLOAT_RATE)
        CACHE.mkdir(parents=True, exist_ok=True)
        model.save(path)
    model = keras.saving.load_model(path, compile=False)
    model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
    return model


def convert(model, calibration=None):
    """The converter as its own guide uses it: full int8, or float with no calibration rows."""
    import tensorflow as tf

    example = tf.TensorSpec((1, *model.input_shape[1:]))
    function = tf.function(lambda x: model(x, training=False)).get_concrete_function(example)
    converter = tf.lite.TFLiteConverter.from_concrete_functions([function])
    if calibration is not None:
        converter.optimizations = [tf.lite.Optimize.DEFAULT]
        converter.representative_dataset = lambda: ([row[None]] for row in calibration)
        converter.target_spec.supported_ops = [tf.lite.OpsSet.TFLITE_BUILTINS_INT8]
        converter.inference_input_type = converter.inference_output_type = tf.int8
    return converter.convert()


def _int8(model, network):
    return convert(model, rows(network)[0][0][:CALIBRATION_ROWS])


def _tfmot(network, rate):
    import tensorflow_model_optimization as tfmot
    import tf_keras

    model = _built(network, tf_keras)
    model.set_weights(trained(network).get_weights())
    aware = tfmot.quantization.keras.quantize_model(model)
    train(aware, network, TUNING_EPOCHS, rate, tf_keras)
    return _int8(aware, network)


def _qkeras(network, rate):
    """8-bit kernels with a step for each channel.

    QKeras writes no `.tflite`, and its activations' steps are powers of two that the converter
    does not read. So its rounded kernels go into stock layers, which the converter calibrates.
    """
    import qkeras

    def quantized(layer):
        config, kind = layer.get_config(), type(layer).__name__
        if kind not in ("Conv2D", "DepthwiseConv2D", "Dense"):
            return type(layer).from_config(config)
        is_depthwise = kind == "DepthwiseConv2D"
        axis = layer.kernel.ndim - (2 if is_depthwise else 1)
        quantizer = qkeras.quantized_linear(8, alpha="auto", scale_axis=axis)
        config["depthwise_quantizer" if is_depthwise else "kernel_quantizer"] = quantizer
        config.pop("quantization_config", None)
        return getattr(qkeras, f"Q{kind}")(**config)

    model = trained(network)
    aware = keras.models.clone_model(model, clone_function=quantized)
    aware.set_weights(model.get_weights())
    train(aware, network, TUNING_EPOCHS, rate)
    model.set_weights(aware.get_weights())
    for layer, twin in zip(model.layers, aware.layers, strict=True):
        if hasattr(twin, "get_quantizers"):
            layer.kernel.assign(twin.get_quantizers()[0](layer.kernel.value))
    return _int8(model, network)


def _aware(network, rate):
    import keras_iobox as iobox

    aware = iobox.quantize_aware(trained(network), rows(network)[0][0][:CALIBRATION_ROWS])
    train(aware, network, TUNING_EPOCHS, rate)
    with tempfile.TemporaryDirectory() as folder:
        return Path(iobox.export(aware, Path(folder, "model.tflite")).path).read_bytes()


# Each makes a file from the network's name and a learning rate, for which None is no training.
PEERS = {
    "float": (lambda network, rate: convert(trained(network)), [None]),
    "stock": (lambda network, rate: _int8(trained(network), network), [None]),
    "tfmot": (_tfmot, RATES),
    "qkeras": (_qkeras, RATES),
    "quantize_aware": (_aware, RATES),
}


def peer_file(network, peer):
    """The path of the peer's best `.tflite`."""
    make, rates = PEERS[peer]
    paths = [CACHE / f"{network}-{peer}-{rate or 0}.tflite" for rate in rates]
    for path, rate in zip(paths, rates, strict=True):
        if not path.exists():
            path.write_bytes(make(network, rate))
    return max(paths, key=lambda path: score(path, *rows(network)[1]).accuracy)


def score(path, x, y):
    """Run a `.tflite` or `.onnx` file on the rows, one at a time."""
    run = exported.open_onnx(path) if path.suffix == ".onnx" else exported.open_litert(path)
    accuracy = np.mean([run(row).argmax() for row in x] == y)
    return Score(float(accuracy), path.stat().st_size, exported.microseconds(run, x[:1000]))


if __name__ == "__main__":
    for network in sys.argv[1:] or NETWORKS:
        for peer in PEERS:
            path = peer_file(network, peer)
            print(f"RESULT {path.stem}: {score(path, *rows(network)[2])}")
