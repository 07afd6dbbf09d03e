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
    assert "compile_config" not in zipfile.ZipFile(path).read("config.json").decode()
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


@once
def test_a_damaged_file_gives_the_true_cause(tmp_path):
    iobox.save_compact(mlp(), path := tmp_path / "m.keras")
    content = path.read_bytes()
    for length in (0, 3, len(content) // 2, len(content) - 1):
        path.write_bytes(content[:length])
        with pytest.raises(
            ValueError, match=f"m.keras is damaged: it is truncated, to {length:,} "
        ):
            iobox.load_compact(path)
    for position in range(len(content) // 4, len(content) * 3 // 4, 97):
        path.write_bytes(content[:position] + bytes(8) + content[position + 8 :])
        with pytest.raises(ValueError, match="is damaged"):
            iobox.load_compact(path)


@once
def test_another_kind_of_file_is_named_as_such(tmp_path):
    (path := tmp_path / "m.keras").write_text("<html>")
    with pytest.raises(ValueError, match=r"not a \.keras file.*<htm"):
        iobox.load_compact(path)
    h5py.File(path, "w").close()
    with pytest.raises(ValueError, match=r"rename it to end in `\.h5`"):
        iobox.load_compact(path)
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("notes.txt", "")
    with pytest.raises(ValueError, match=r"no config\.json"):
        iobox.load_compact(path)
