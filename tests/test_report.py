import zlib

import keras
import numpy as np
import pytest
from helpers import blobs, fit, mlp
from keras import layers

import keras_iobox as iobox


def test_counts_by_hand_and_metrics_of_a_reloaded_model(tmp_path):
    before, model = mlp(), mlp()
    fit(model, iobox.PruneHiddenUnits(blobs(), fraction=0.5), iobox.ClusterAfter(4))
    small = iobox.remove_dead_units(model)
    iobox.save_compact(small, path := tmp_path / "m.keras")
    reloaded = keras.models.load_model(path)
    x, y = blobs()
    report = iobox.compare(before, reloaded, ((x[i::2], y[i::2]) for i in range(2)))
    totals = report.totals
    assert list(totals.loc["parameters"]) == pytest.approx([763, 287, 763 / 287])
    assert totals.loc["non-zeros", "before"] == 720
    assert list(totals.loc["FLOPs"][:2]) == [1440, 528]
    assert totals.loc["bytes", "after"] == pytest.approx(path.stat().st_size, rel=0.02)
    assert totals.loc["accuracy", "after"] == pytest.approx(small.evaluate(x, y, verbose=0)[1])
    assert list(report.layers.loc["first", "distinct values"]) == [288, 4]
    assert "1,440" in str(report)
    assert not reloaded.compiled


@pytest.mark.parametrize(
    ("apply", "shape", "multiplications"),
    [
        (lambda x: layers.Conv2D(4, 3, strides=2)(x), (9, 9, 2), 16 * 9 * 2 * 4),
        (lambda x: layers.Conv2DTranspose(4, 3, strides=2)(x), (3, 3, 2), 9 * 9 * 2 * 4),
        (lambda x: layers.SeparableConv1D(4, 3)(x), (7, 2), 5 * (3 * 2 + 2 * 4)),
        (lambda x: layers.Bidirectional(layers.LSTM(3))(x), (5, 2), 2 * 5 * (2 + 3) * 12),
        (lambda x: layers.TimeDistributed(layers.Dense(3))(x), (5, 2), 5 * 6),
        (lambda x: layers.EinsumDense("abc,cde->abde", (5, 2, 3))(x), (5, 4), 5 * 24),
        (lambda x: layers.MultiHeadAttention(2, 3)(x, x), (5, 4), 4 * 5 * 24 + 2 * 25 * 6),
        (lambda x: (dense := layers.Dense(2))(dense(x)), (2,), 8),
        (lambda x: layers.Embedding(9, 4)(x), (5,), 0),
    ],
)
def test_flops_by_hand(apply, shape, multiplications):
    model = keras.Model(x := keras.Input(shape), apply(x))
    assert iobox.compare(model, model).totals.loc["FLOPs", "after"] == 2 * multiplications


def test_flops_of_an_open_shape_come_from_the_data():
    model = keras.Sequential([keras.Input((None, 2)), layers.Dense(3)])
    model.compile(loss="mse")
    assert np.isnan(iobox.compare(model, model).totals.loc["FLOPs", "after"])
    data = np.ones((4, 5, 2)), np.ones((4, 5, 3))
    assert iobox.compare(model, model, data).totals.loc["FLOPs", "after"] == 60


def test_different_architectures_and_names_that_look_like_html():
    other = keras.Sequential([keras.Input((12,)), layers.Dense(3, name="a->b")])
    report = iobox.compare(mlp(), other)
    assert list(report.layers.index) == ["first", "second", "last", "a->b"]
    assert "a-&gt;b" in report._repr_html_()
    assert "a->b" not in report._repr_html_()


def test_a_large_layers_bytes_come_close_to_deflating_all_of_it():
    model = keras.Sequential([keras.Input((700,)), layers.Dense(700, use_bias=False, name="wide")])
    kernel = np.random.default_rng(0).integers(-3, 4, (700, 700)).astype("float32")
    kernel[350:] = 0
    model.set_weights([kernel])
    found = iobox.compare(model, model).layers.loc["wide", ("bytes", "after")]
    assert found == pytest.approx(len(zlib.compress(kernel.tobytes())), rel=0.03)


def test_a_large_model_s_keras_file_is_estimated_within_a_few_percent(monkeypatch, tmp_path):
    model = keras.Sequential([keras.Input((600,)), keras.layers.Dense(600)])
    iobox.save_compact(model, path := tmp_path / "m.keras")
    monkeypatch.setattr("keras_iobox._report._MOST_DEFLATED", 1000)
    estimate = iobox.compare(model, model).totals.loc["bytes", "after"]
    assert estimate != path.stat().st_size == pytest.approx(estimate, rel=0.02)
