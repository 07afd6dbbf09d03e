"""What `save_compact` and `load_compact` do for either format."""

import errno
import os
import shutil
import tempfile
import time
import zipfile
from contextlib import contextmanager
from types import SimpleNamespace

import keras
import numpy as np
import pytest
from helpers import assert_same_weights, mlp, once
from keras import layers

import keras_iobox as iobox
from keras_iobox._files import storage
from keras_iobox._files.compact import file_size

either_suffix = pytest.mark.parametrize("suffix", [".iobox", ".keras"])


class Pair(keras.Model):
    """Two networks, as in a GAN. One has the name that Keras gives to a model's optimizer."""

    def __init__(self, **options):
        super().__init__(**options)
        self.first, self.block = layers.Dense(8), Block()

    def call(self, x):
        return self.block(self.first(x))


class Block(keras.Layer):
    def __init__(self, **options):
        super().__init__(**options)
        self.optimizer = layers.Dense(4, bias_initializer="random_normal")

    def build(self, shape):
        self.optimizer.build(shape)

    def call(self, x):
        return self.optimizer(x)


@pytest.fixture
def pair():
    (model := Pair())(np.ones((1, 3), "float32"))
    return model


@either_suffix
def test_a_layer_named_optimizer_is_kept(pair, suffix, tmp_path):
    iobox.save_compact(pair, path := tmp_path / f"m{suffix}")
    loaded = iobox.load_compact(path, {"Pair": Pair, "Block": Block})
    assert_same_weights(loaded.get_weights(), pair.get_weights())


@either_suffix
def test_optimizers_are_dropped_wherever_they_are_held(pair, suffix, tmp_path):
    without = file_size(pair, suffix)
    optimizers = [keras.optimizers.Adam() for _ in range(4)]
    optimizers[3] = keras.optimizers.LossScaleOptimizer(optimizers[3])
    for optimizer in optimizers:
        optimizer.build(pair.weights)
    pair.g_optimizer, pair.others = optimizers[0], {"critic": optimizers[1]}
    pair.block.inner_loop, pair.block.spares = optimizers[2], [optimizers[3]]
    assert file_size(pair, suffix) == without

    # Keras's own files still get their state.
    pair.g_optimizer.iterations.assign(7)
    pair.save_weights(tmp_path / "m.weights.h5")
    pair.g_optimizer.iterations.assign(0)
    pair.load_weights(tmp_path / "m.weights.h5")
    assert int(pair.g_optimizer.iterations.numpy()) == 7


@once
def test_file_size_is_the_size_of_a_file_saved_later(tmp_path):
    model = mlp()
    sizes = {suffix: file_size(model, suffix) for suffix in (".iobox", ".keras")}
    iobox.save_compact(model, earlier := tmp_path / "earlier.keras")
    time.sleep(1)  # Keras and HDF5 both know the time to the second.
    for suffix, size in sizes.items():
        iobox.save_compact(model, path := tmp_path / f"m{suffix}")
        assert path.stat().st_size == size
    with zipfile.ZipFile(earlier) as first, zipfile.ZipFile(tmp_path / "m.keras") as second:
        assert first.read("model.weights.h5") == second.read("model.weights.h5")


@contextmanager
def disk_that_fills_at(size):
    """A write fails once its file would pass `size` bytes."""
    resource = pytest.importorskip("resource")
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@once
@either_suffix
@pytest.mark.parametrize("room", [0, 12_000])
def test_a_full_disk_raises_and_leaves_the_old_file(suffix, room, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    model = keras.Sequential([keras.Input((12,)), layers.Dense(200), layers.Dense(4)])
    iobox.save_compact(model, path := tmp_path / f"m{suffix}")
    old = path.read_bytes()
    jobs = [
        lambda: iobox.save_compact(model, path),
        lambda: file_size(model, suffix),
        lambda: storage.write(str(path), bytes(20_000)),
    ]
    if suffix == ".iobox":
        jobs.append(lambda: iobox.load_compact(path))
    for job in jobs:
        with pytest.raises(OSError, match="ree some space") as caught, disk_that_fills_at(room):
            job()
        assert caught.value.errno == errno.EFBIG
        assert str(tmp_path) in str(caught.value)
    assert [file for file in tmp_path.rglob("*") if file.is_file()] == [path]
    assert path.read_bytes() == old


@once
def test_weights_that_cannot_fit_are_not_handed_to_hdf5(monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: SimpleNamespace(free=3000))
    with pytest.raises(OSError, match=r"No space left.*TMPDIR"):
        file_size(mlp(), ".keras")


@once
@either_suffix
def test_a_remote_path_is_written_replaced_and_read(suffix, tmp_path):
    from tensorflow.io import gfile

    folder = f"ram://{tmp_path.name}"
    path = f"{folder}/m{suffix}"
    gfile.makedirs(folder)
    with pytest.raises(FileNotFoundError, match=path):
        iobox.load_compact(path)
    for model in (mlp(), mlp()):
        iobox.save_compact(model, path)
        assert_same_weights(iobox.load_compact(path).get_weights(), model.get_weights())
    assert gfile.listdir(folder) == [f"m{suffix}"]

    with gfile.GFile(path, "rb") as file:
        start = file.read(100)
    gfile.remove(path)
    with gfile.GFile(path, "wb") as file:
        file.write(start)
    with pytest.raises(ValueError, match=f"{path} is damaged.*truncated"):
        iobox.load_compact(path)


@once
@pytest.mark.skipif(os.name != "posix", reason="needs links, modes and pipes")
def test_links_modes_and_pipes_stay_what_they_are(tmp_path):
    model = mlp()
    (real := tmp_path / "real").touch(mode=0o600)
    (link := tmp_path / ".iobox").symlink_to(real)
    iobox.save_compact(model, link)
    assert link.is_symlink()
    assert real.stat().st_mode & 0o777 == 0o600

    os.mkfifo(pipe := tmp_path / "pipe.iobox")
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        iobox.save_compact(model, pipe)
        assert reader.read() == real.read_bytes() != b""


@once
def test_bad_arguments(tmp_path):
    with pytest.raises(ValueError, match=r"must end in.*keras"):
        iobox.save_compact(mlp(), tmp_path / "m.h5")
    with pytest.raises(TypeError, match="must be a string"):
        iobox.load_compact(None)
    with pytest.raises(FileNotFoundError, match="Create it first"):
        iobox.save_compact(mlp(), tmp_path / "missing" / "m.keras")
    with pytest.raises(ValueError, match="not built"):
        iobox.save_compact(keras.Sequential([layers.Dense(2)]), tmp_path / "m.keras")
    for name in ("m.iobox", "m.keras", "m.h5"):
        with pytest.raises(FileNotFoundError, match=name):
            iobox.load_compact(tmp_path / name)
    assert not list(tmp_path.iterdir())
