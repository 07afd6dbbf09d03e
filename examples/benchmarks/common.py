"""What the benchmarks share. Run each one from the repository root, with nothing else running."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))
import datasets

__all__ = ["BACKENDS", "datasets", "dispatch", "in_process", "mlp", "timed"]
BACKENDS = ("tensorflow", "jax", "torch")
_MARK = "RESULT "


def timed(function, *args, **kwargs):
    """Seconds taken, and the function's result."""
    start = time.perf_counter()
    result = function(*args, **kwargs)
    return time.perf_counter() - start, result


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
