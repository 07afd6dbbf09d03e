"""`compress` to a device's budget. Needs the `ethos-u` extra, and `tflite-micro` for its column.

Every figure is that of the saved file, on rows that `compress` did not see. ResNet-8 needs MLPerf
Tiny's two files in the folder IOBOX_DATA, and each of its runs takes about 25 CPU minutes on
TensorFlow with TF_ENABLE_ONEDNN_OPTS=1. Files are kept in `output/`, and a run whose file is there
is only measured again.

Usage: device_budget.py [--epochs N] [resnet8 resnet8_ethos_u resnet8_2x ds_cnn mobilenet_v2]
"""

import argparse
import functools
import importlib.util
import time
from pathlib import Path

import device_models
import device_peers
import keras
import numpy as np
from common import datasets

import keras_iobox as iobox
from keras_iobox._compress.stopwatch import time_in_turns
from keras_iobox._device import vela
from keras_iobox._device.runtimes import LiteRT

import exported  # isort: skip

FOLDER = Path("output")
NPU = ["--accelerator-config", "ethos-u55-128"]
VALIDATION_ROWS, MICRO_ROWS = 2000, 1000


class FlipsAndShifts(keras.utils.PyDataset):
    def __init__(self, x, y, batch_size=64, most_shift=2):
        super().__init__()
        self.y, self.batch_size = y, batch_size
        padded = np.pad(x, [(0, 0), *[(most_shift, most_shift)] * 2, (0, 0)], "reflect")
        self.windows = np.lib.stride_tricks.sliding_window_view(padded, x.shape[1:3], (1, 2))
        self.rng = np.random.default_rng(0)
        self.on_epoch_end()

    def on_epoch_end(self):
        self.order = self.rng.permutation(len(self.y))

    def __len__(self):
        return len(self.y) // self.batch_size

    def __getitem__(self, index):
        rows = self.order[index * self.batch_size :][: self.batch_size]
        down, right = self.rng.integers(self.windows.shape[1], size=(2, len(rows)))
        images = self.windows[rows, down, right].transpose(0, 2, 3, 1).astype("float32")
        images[::2] = images[::2, :, ::-1]
        return images, self.y[rows]


def cifar10():
    if path := datasets.local_file("cifar10.npz"):
        x, y, x_test, y_test = map(np.load(path).get, ("x_train", "y_train", "x_test", "y_test"))
    else:
        (x, y), (x_test, y_test) = keras.datasets.cifar10.load_data()
    x_test, y_test = x_test.astype("float32"), y_test.ravel()
    parts = slice(VALIDATION_ROWS), slice(VALIDATION_ROWS, None)
    return FlipsAndShifts(x, y.ravel()), *((x_test[rows], y_test[rows]) for rows in parts)


def in_micro(path, x):
    """The top classes that TFLite Micro gives."""
    from tflite_micro.python.tflite_micro.runtime import Interpreter

    interpreter = Interpreter.from_file(str(path), arena_size=2**20)
    levels = interpreter.get_input_details(0)["quantization_parameters"]
    classes = []
    for row in np.rint(x / levels["scales"][0]) + levels["zero_points"][0]:
        interpreter.set_input(row[None].clip(-128, 127).astype("int8"), 0)
        interpreter.invoke()
        classes.append(interpreter.get_output(0).argmax())
    return np.array(classes)


def report(name, path, reference, x, y):
    run = exported.open_litert(path)
    hits = np.array([run(row).argmax() for row in x]) == y
    runtimes = [LiteRT(own.read_bytes()) for own in (reference, path)]
    for runtime in runtimes:
        runtime([x[:1]])
    before, after = time_in_turns([runtime.repeat for runtime in runtimes])
    npu = vela.estimate(path.read_bytes(), NPU)
    line = (
        f"RESULT {name}: {hits.mean():.2%}, {path.stat().st_size:,} bytes, {1e6 * after:.1f} us "
        f"({before / after:.2f}x); Vela: {npu.flash:,} bytes of flash, {npu.sram:,} of SRAM, "
        f"{1e6 * npu.latency:.0f} us"
    )
    if importlib.util.find_spec("tflite_micro"):
        micro = np.mean(in_micro(path, x[:MICRO_ROWS]) == y[:MICRO_ROWS])
        line += (
            f"; on {MICRO_ROWS:,} rows: Micro {micro:.1%}, LiteRT {hits[:MICRO_ROWS].mean():.1%}"
        )
    print(line, flush=True)


def compare(name, model, data, reference, **budget):
    train, validation, test = data
    path = FOLDER / f"{name}-{budget['epochs'] or 'default'}.tflite"
    if not path.exists():
        keras.utils.set_random_seed(0)
        start = time.process_time()
        result = iobox.compress(model, train, validation_data=validation, verbose=2, **budget)
        result.save(path)
        iobox.save_compact(result.model, path.with_suffix(".keras"))
        print(f"RESULT {name}: {(time.process_time() - start) / 60:.1f} CPU minutes")
    report("reference", reference, reference, *test)
    report(name, path, reference, *test)


def resnet8(name, epochs, share, **budget):
    """`share` is of the reference file's bytes, or for the NPU of its flash."""
    reference = Path(datasets.local_file("mlperf-tiny-resnet8-int8.tflite"))
    size = reference.stat().st_size
    if budget["target"] == "ethos-u":
        size = vela.estimate(reference.read_bytes(), NPU).flash
    budget |= {"max_bytes": int(share * size), "epochs": epochs or 30}
    model = device_models.resnet8()[0]
    compare(name, model, cifar10(), reference, **budget)


def small_network(name, epochs):
    """Half the bytes of TFMOT's int8 file, and 1.5 times the speed. All else is the default."""
    reference = device_peers.peer_file(name, "tfmot")
    budget = {"target": "litert", "max_bytes": reference.stat().st_size // 2, "min_speedup": 1.5}
    model, data = device_peers.trained(name), device_peers.rows(name)
    compare(name, model, data, reference, epochs=epochs, **budget)


RUNS = {
    "ds_cnn": small_network,
    "mobilenet_v2": small_network,
    "resnet8": functools.partial(resnet8, target="litert", share=1 / 2, min_speedup=1.5),
    "resnet8_ethos_u": functools.partial(resnet8, target="ethos-u", share=1 / 4),
    "resnet8_2x": functools.partial(resnet8, target="litert", share=1 / 2, min_speedup=2),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="*", default=list(RUNS))
    parser.add_argument("--epochs", type=int)
    arguments = parser.parse_args()
    FOLDER.mkdir(exist_ok=True)
    for run in arguments.runs:
        RUNS[run](run, arguments.epochs)
