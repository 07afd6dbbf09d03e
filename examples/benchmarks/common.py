"""What the benchmarks share. Run each one from the repository root, with nothing else running."""

import csv
import ctypes
import gc
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))
import datasets

__all__ = ["datasets"]  # The examples' module, which this one puts within reach.
BACKENDS = ("tensorflow", "jax", "torch")
_MARK = "RESULT "


def timed(function, *args, **kwargs):
    """Seconds taken, and the function's result."""
    start = time.perf_counter()
    result = function(*args, **kwargs)
    return time.perf_counter() - start, result


def measured(function, *args, **kwargs):
    """Seconds, megabytes by which the process grew at its peak, and the result. Linux only."""

    def megabytes(field):
        return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1e3

    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # Or memory freed earlier would hide the growth.
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before = megabytes("VmRSS")
    seconds, result = timed(function, *args, **kwargs)
    return seconds, megabytes("VmHWM") - before, result


def in_process(function, *args, backend="jax", python=sys.executable):
    """Call a function of the running script in a fresh process. Arguments and result are JSON."""
    command = [python, sys.argv[0], "--call", function.__name__, json.dumps(args)]
    environment = {**os.environ, "KERAS_BACKEND": backend, "TF_CPP_MIN_LOG_LEVEL": "3"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(done.stderr[-4000:])
    return json.loads(done.stdout.rpartition(_MARK)[2])


def dispatch(main):
    """Run `main`, or the function that `in_process` asked for."""
    if sys.argv[1:2] == ["--call"]:
        result = main.__globals__[sys.argv[2]](*json.loads(sys.argv[3]))
        print(_MARK + json.dumps(result, default=float))
    else:
        main()


def mlp(keras, widths=(784, 300, 100, 10)):
    """A compiled classifier, in Keras 3 or in the Keras 2 that TFMOT needs."""
    hidden = [keras.layers.Dense(units, activation="relu") for units in widths[1:-1]]
    last = keras.layers.Dense(widths[-1], activation="softmax")
    model = keras.Sequential([keras.Input(widths[:1]), *hidden, last])
    model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
    return model


def sentences(part, rows=None):
    """SST-2's texts and labels, from `sst2-train.tsv`, `sst2-dev.tsv` or `sst2-test.tsv`."""
    import pandas as pd

    path = datasets.local_file(f"sst2-{part}.tsv")
    table = pd.read_csv(path, sep="\t", header=None, quoting=csv.QUOTE_NONE, nrows=rows)
    return list(table[0]), table[1].to_numpy()


def print_accuracies(original, result, x, y):
    """Of the original, and of the file that `compress` made, once saved and loaded."""
    import keras_iobox as iobox

    with tempfile.TemporaryDirectory() as folder:
        result.save(path := Path(folder, f"model{result.target.suffix}"))
        for name, model in (("original", original), ("compressed", iobox.load_compact(path))):
            hits = model.predict(x, verbose=0).argmax(axis=1) == y
            print(f"{name}: test accuracy {hits.mean():.4f}")
