"""Whole jobs, as users do them, through the public names alone."""

import os

import keras
import numpy as np
import pytest
from helpers import BACKEND, ROOT, blobs, compiled, distinct, mlp, once, predict, python
from keras import layers

import keras_iobox as iobox

pytestmark = pytest.mark.slow


def reopened(model, path):
    iobox.save_compact(model, path)
    return iobox.load_compact(path)


def test_select_box_compress_export_and_open_as_one_model(tmp_path, monkeypatch):
    x, y = blobs(512)
    x = np.hstack([x[:, :6], np.random.default_rng(0).normal(size=(512, 20))]).astype("float32")
    (select := iobox.IOWFI(5)).adapt(x, y)
    stack = [keras.Input((26,)), select, layers.Dense(16, "relu"), layers.Dense(3, "softmax")]
    model = compiled(keras.Sequential(stack))
    model.fit(x, y, epochs=6, callbacks=[iobox.InOutBoxCallback()], verbose=0)
    result = iobox.compress(model, (x, y), validation_data=(x, y), epochs=0, verbose=0)
    loaded = reopened(result.model, tmp_path / "m.iobox")
    assert list(loaded.layers[0].indices) == list(select.indices)
    assert np.array_equal(loaded.layers[0].scores, select.scores)
    assert np.mean(predict(loaded, x).argmax(1) == y) >= result.baseline - 0.01
    if BACKEND == "tensorflow":
        pytest.importorskip("ai_edge_litert")
        monkeypatch.syspath_prepend(ROOT / "examples")
        from exported import litert

        exported = litert(loaded, tmp_path / "m.tflite")
        assert exported(x[0]) == pytest.approx(predict(loaded, x[:1])[0], abs=1e-5)


def test_a_compressed_model_opens_where_this_package_is_missing(tmp_path):
    x, y = blobs()
    (model := mlp()).fit(x, y, epochs=3, verbose=0)
    result = iobox.compress(model, (x, y), validation_data=(x, y), epochs=0, verbose=0)
    iobox.save_compact(result.model, tmp_path / "m.keras")
    np.savez(tmp_path / "rows.npz", x=x, y=y)
    script = """
import sys; sys.modules["keras_iobox"] = None
import keras, numpy as np
x, y = np.load("rows.npz").values()
print(np.mean(keras.models.load_model("m.keras").predict(x, verbose=0).argmax(1) == y))"""
    assert float(python("-c", script, cwd=tmp_path)) == result.score >= result.baseline - 0.01


def test_a_forecaster_on_an_endless_pipeline(tmp_path):
    import tensorflow as tf

    series = np.sin(np.arange(260, dtype="float32") / 3)
    windows = np.lib.stride_tricks.sliding_window_view(series, 5)[..., None]
    x, y = windows[:, :-1], windows[:, -1]
    pipeline = tf.data.Dataset.from_tensor_slices((x, y)).shuffle(256).batch(32).repeat()
    stack = [layers.Bidirectional(layers.GRU(6)), layers.Dense(12, "relu"), layers.Dense(1)]
    model = compiled(keras.Sequential([keras.Input((4, 1)), *stack]), loss="mse")
    stages = [iobox.PruneHiddenUnits(pipeline, fraction=0.5), iobox.PruneWeights(0.5)]
    stages += [iobox.ClusterAfter(8)]
    model.fit(pipeline, epochs=10, steps_per_epoch=8, callbacks=stages, verbose=0, shuffle=False)
    small = reopened(iobox.remove_dead_units(model), tmp_path / "m.iobox")
    assert small.layers[1].units <= 6
    assert distinct(small.layers[0].backward_layer.cell.recurrent_kernel) <= 8
    assert np.mean((predict(small, x) - y) ** 2) < 0.05
    if BACKEND != "jax":  # Each width costs JAX several compilations of the recurrent loop.
        options = {"validation_data": (x, y), "steps_per_epoch": 8, "verbose": 0}
        result = iobox.compress(model, pipeline, max_drop=0.01, epochs=0, **options)
        assert result.monitor == "loss"
        assert np.mean((predict(result.model, x) - y) ** 2) <= result.baseline + 0.0101


class OwnStep(keras.Model):
    """Its training step doubles the batch with a noisy copy."""

    def __init__(self, **options):
        super().__init__(**options)
        self.hidden, self.last = layers.Dense(32, "relu"), layers.Dense(3, "softmax")

    def build(self, shape):
        self.hidden.build(shape)
        self.last.build((None, 32))

    def call(self, x):
        return self.last(self.hidden(x))

    def train_step(self, *state_and_data):
        *state, (x, y) = state_and_data
        both = keras.ops.concatenate([x, 1.1 * x]), keras.ops.concatenate([y, y])
        return super().train_step(*state, both)


def test_a_subclassed_model_with_its_own_train_step(tmp_path):
    x, y = blobs()
    model = compiled(OwnStep())
    stages = [iobox.InOutBoxCallback(), iobox.PruneWeights(0.5), iobox.ClusterAfter(8)]
    model.fit(x, y, epochs=5, callbacks=stages, verbose=0)
    assert distinct(model.hidden.kernel) <= 8
    result = iobox.compress(model, (x, y), max_bytes=450, epochs=2, verbose=0)
    iobox.save_compact(result.model, tmp_path / "m.iobox")
    loaded = iobox.load_compact(tmp_path / "m.iobox", {"OwnStep": OwnStep})
    assert np.mean(predict(loaded, x).argmax(1) == y) > 0.9
    assert "fine-tuned" in set(result.trials["method"])


def test_a_keras_hub_backbone_clusters_saves_and_quantizes(tmp_path):
    hub = pytest.importorskip("keras_hub")
    model = hub.models.DistilBertBackbone(50, 1, 2, 16, 32, max_sequence_length=8)
    x = {"token_ids": np.arange(32).reshape(4, 8), "padding_mask": np.ones((4, 8), "int32")}
    before = predict(model, x)
    model.compile("sgd", "mse")
    model.fit(x, before.reshape(4, 8, 16), epochs=0, callbacks=[stage := iobox.ClusterAfter(32)])
    assert (len(stage.result.kernels), stage.result.skipped) == (8, {})
    loaded = reopened(model, tmp_path / "m.iobox")
    assert np.array_equal(predict(loaded, x), predict(model, x))
    loaded.quantize("int8")
    assert 0 < np.std(predict(loaded, x) - before) < 0.1 * before.std()


@pytest.mark.parametrize("change", ["quantized", "LoRA"])
def test_a_quantized_or_lora_model_is_refused_but_saved_right(change, tmp_path):
    model, (x, y) = mlp(), blobs()
    for layer in model.layers:
        layer.quantize("int8") if change == "quantized" else layer.enable_lora(2)
    if change == "LoRA":
        compiled(model).fit(x, y, verbose=0)
    else:
        with pytest.raises(ValueError, match=change):
            iobox.compress(model, (x, y))
    with pytest.raises(ValueError, match=change):
        model.fit(x, y, callbacks=[iobox.PruneWeights(0.5)], verbose=0)
    loaded = reopened(model, tmp_path / "m.iobox")
    assert predict(loaded, x) == pytest.approx(predict(model, x), abs=1e-5)


@once
def test_a_model_that_tfmot_clustered_keeps_its_values(tmp_path):
    script = """
import numpy as np, tensorflow_model_optimization as tfmot, tf_keras as keras
model = keras.Sequential([keras.layers.Dense(40, "relu", input_shape=(30,)), keras.layers.Dense(2)])
model = tfmot.clustering.keras.strip_clustering(tfmot.clustering.keras.cluster_weights(model, 8))
model.save("old.h5")
np.savez("weights.npz", *model.get_weights())"""
    python("-c", script, cwd=tmp_path)
    model = keras.models.load_model(tmp_path / "old.h5", compile=False)
    loaded = reopened(model, tmp_path / "m.iobox")
    for ours, theirs in zip(
        loaded.get_weights(), np.load(tmp_path / "weights.npz").values(), strict=True
    ):
        assert ours.tobytes() == theirs.tobytes()
    assert os.path.getsize(tmp_path / "m.iobox") < 1280 * 3 / 8 + 450
