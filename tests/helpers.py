"""Small models and data that many tests share."""

import functools
import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import keras
import numpy as np
import pytest
from keras import layers

BACKEND = keras.backend.backend()
KERAS = tuple(map(int, keras.version().split(".")[:2]))
# For scripts in a process of their own. The `test` extra does not bring JAX.
QUICKEST = "jax" if find_spec("jax") else "tensorflow"
ROOT = Path(__file__).parent.parent
# For what does not depend on the backend, or starts processes of its own.
once = pytest.mark.skipif(BACKEND != "tensorflow", reason="runs on the default backend only")


@functools.cache
def blobs(rows=256, features=12, classes=3):
    rng = np.random.default_rng(0)
    y = rng.integers(classes, size=rows)
    x = rng.normal(size=(classes, features))[y] + rng.normal(size=(rows, features))
    return x.astype("float32"), y.astype("int32")


def compiled(model, optimizer=None, loss="sparse_categorical_crossentropy", **options):
    metrics = ["accuracy"] if "crossentropy" in str(loss) else []
    model.compile(optimizer or keras.optimizers.Adam(0.01), loss, metrics=metrics, **options)
    return model


def mlp(optimizer=None, first=None, second=None, **options):
    model = keras.Sequential(
        [
            keras.Input((12,)),
            layers.Dense(24, activation="relu", name="first", **first or {}),
            layers.Dense(16, activation="relu", name="second", **second or {}),
            layers.Dense(3, activation="softmax", name="last"),
        ]
    )
    return compiled(model, optimizer, **options)


def fit(model, *callbacks, epochs=4, **options):
    options = {"batch_size": 64, "verbose": 0, **options}
    return model.fit(*blobs(), epochs=epochs, callbacks=list(callbacks), **options)


def array(tensor):
    return keras.ops.convert_to_numpy(tensor)


def kernel(model, name):
    return array(model.get_layer(name).kernel)


def distinct(values):
    return len(np.unique(array(values)))


def dead_rows(values):
    return np.flatnonzero(~array(values).any(axis=1)).tolist()


def predict(model, x):
    x = keras.tree.map_structure(keras.ops.convert_to_tensor, x)
    return np.concatenate([array(t).reshape(len(t), -1) for t in keras.tree.flatten(model(x))], 1)


def assert_same_weights(these, those):
    assert len(these) == len(those)
    for this, that in zip(these, those, strict=True):
        assert this.dtype == that.dtype
        assert this.tobytes() == that.tobytes()


def python(*arguments, cwd=None, **environment):
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        capture_output=True,
        text=True,
        cwd=cwd,
        timeout=400,
        env={**os.environ, **environment},
    )
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


def data_file(name):
    path = Path(os.environ.get("IOBOX_DATA", "."), name)
    if not path.exists():
        pytest.skip(f"needs {name} in the folder IOBOX_DATA")
    return path
