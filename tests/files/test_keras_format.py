import io
import zipfile

import h5py
import keras
import numpy as np
import pytest
from helpers import assert_same_weights, fit, mlp, once, python

import keras_iobox as iobox


@pytest.mark.filterwarnings("error::UserWarning")
def test_the_file_is_exact_small_and_has_no_optimizer(tmp_path):
    fit(model := mlp(), iobox.ClusterAfter(4))
    model.save(stock := tmp_path / "stock.keras")
    iobox.save_compact(model, path := tmp_path / "m.keras")
    assert_same_weights(keras.models.load_model(path).get_weights(), model.get_weights())
    assert path.stat().st_size < stock.stat().st_size / 8
    with h5py.File(io.BytesIO(zipfile.ZipFile(path).read("model.weights.h5"))) as weights:
        assert "optimizer" not in weights
    assert model.compiled


@once
def test_a_huge_sparse_model_opens_in_keras_without_this_package(tmp_path):
    model = keras.Sequential([keras.Input((4500,)), keras.layers.Dense(4500, None, False, "zeros")])
    model.layers[0].kernel.assign(np.eye(4500, dtype="float32"))
    iobox.save_compact(model, path := tmp_path / "m.keras")
    assert path.stat().st_size < 200_000
    script = f"""
import sys; sys.modules["keras_iobox"] = None
import keras; print(keras.models.load_model({str(path)!r}).get_weights()[0].trace())"""
    assert float(python("-c", script)) == 4500


def test_a_failed_save_leaves_the_old_file_and_no_litter(tmp_path):
    class Unsavable(keras.layers.Dense):
        def save_own_variables(self, store):
            raise OSError("disk full")

    (path := tmp_path / "m.keras").write_text("old")
    with pytest.raises(OSError, match="disk full"):
        iobox.save_compact(keras.Sequential([keras.Input((2,)), Unsavable(2)]), path)
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [("m.keras", "old")]


def test_bad_arguments(tmp_path):
    with pytest.raises(ValueError, match=r"must end in.*keras"):
        iobox.save_compact(mlp(), tmp_path / "m.h5")
    with pytest.raises(FileNotFoundError, match="Create it first"):
        iobox.save_compact(mlp(), tmp_path / "missing" / "m.keras")
    with pytest.raises(ValueError, match="not built"):
        iobox.save_compact(keras.Sequential([keras.layers.Dense(2)]), tmp_path / "m.keras")
