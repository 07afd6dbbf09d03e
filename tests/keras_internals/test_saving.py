"""These fail when Keras changes the undocumented behaviour that the package leans on."""

import warnings
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import h5py
import keras
import numpy as np
import pytest

from keras_iobox._keras_internals import saving
from keras_iobox._keras_internals.saving import (
    ASSETS,
    CONFIG,
    METADATA,
    WEIGHTS,
    known_copy,
    limited_variables,
    load_without_optimizers,
    one_copy_each,
    optimizers_left_out,
    remember_copy,
    write_model_folder,
)


def test_a_variable_is_counted_once_and_refused_before_it_is_allocated():
    def never(shape, dtype):
        pytest.fail("It was allocated.")

    with limited_variables(100, MemoryError):
        keras.Variable("zeros", (3, 5), "float16")
        keras.Variable(np.zeros(5, "float32"))
        with keras.name_scope("outer"):
            (layer := keras.layers.Dense(2, name="dense")).build((None, 3))
        with pytest.raises(ValueError, match=r"(?i)negative"):
            keras.Variable(never, (-1000,))
        with pytest.raises(MemoryError, match=f"^{30 + 20 + 32 + 40}$"):
            keras.Variable(never, (10,))
        with pytest.raises(MemoryError):  # Keras may have swallowed the first error.
            keras.Variable(never, ())
    assert layer.kernel.path == "outer/dense/kernel"


def test_the_limit_is_for_one_thread_and_ends_with_its_block():
    with limited_variables(10, MemoryError), ThreadPoolExecutor() as pool:
        pool.submit(keras.Variable, "zeros", (100,)).result()
    keras.Variable("zeros", (100,))


def test_a_limit_that_does_not_work_says_so(monkeypatch):
    monkeypatch.setattr(saving._CountingScopes, "__iter__", list.__iter__)
    with pytest.warns(UserWarning, match="cannot be checked"), limited_variables(10, MemoryError):
        pass


def test_a_layer_is_deserialized_once_however_often_it_is_serialized():
    def copy(layer):
        return keras.layers.deserialize(keras.layers.serialize(layer))

    first, second = keras.layers.Dense(2), keras.layers.Dense(2)
    with one_copy_each([first, second]):
        assert copy(first) is copy(first) is known_copy(first) is not first
        remember_copy(second, second)
        assert copy(second) is second


class SelfCompiling(keras.Model):
    """Like a KerasHub task, it has an optimizer from the start, and an asset."""

    def __init__(self, **options):
        super().__init__(**options)
        self.dense, self.note = keras.layers.Dense(1), ""
        self.dense.build((None, 2))
        self.built = True
        self.compile("adam", "mse")

    def save_assets(self, folder):
        Path(folder, "note.txt").write_text(self.note)

    def load_assets(self, folder):
        self.note = Path(folder, "note.txt").read_text()


def test_a_save_with_no_optimizer_loads_in_silence_from_a_folder_with_its_assets(tmp_path):
    model = SelfCompiling()
    model.note = "kept"
    with optimizers_left_out(model):
        model.save(tmp_path / "m.keras")
    folder = tmp_path / "folder"
    with zipfile.ZipFile(tmp_path / "m.keras") as archive:
        assert set(archive.namelist()) == {CONFIG, METADATA, WEIGHTS, f"{ASSETS}/note.txt"}
        archive.extract(f"{ASSETS}/note.txt", folder)
        write_model_folder(folder, archive.read(CONFIG), archive.read(WEIGHTS))
    with h5py.File(folder / WEIGHTS) as weights:
        assert len(weights["optimizer/vars"]) == 0

    known = {"SelfCompiling": SelfCompiling}
    with pytest.warns(UserWarning, match="optimizer"):
        keras.saving.load_model(folder, known, compile=False)
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        assert load_without_optimizers(folder, custom_objects=known).note == "kept"
