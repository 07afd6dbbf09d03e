import importlib.util
import re
import sys

import keras
import numpy as np
import pytest
from helpers import ROOT, array, assert_same_weights, blobs, fit, mlp, once, predict
from keras import layers

import keras_iobox as iobox
from keras_iobox._data import Batch
from keras_iobox._device import converter, flatbuffer
from keras_iobox._device.aware import unrounded_copy
from keras_iobox._device.corrections import calibrate
from keras_iobox._device.tflite_file import File

needs_runtimes = pytest.mark.skipif(
    not all(map(importlib.util.find_spec, ("ai_edge_litert", "onnxruntime", "tf2onnx"))),
    reason="needs the `export` extra",
)


def run(path, x):
    """As a user's own code would, with none of the package's."""
    if path.suffix == ".onnx":
        import onnxruntime

        session = onnxruntime.InferenceSession(path)
        return np.concatenate([session.run(None, {"input_0": row[None]})[0] for row in x])
    from ai_edge_litert.interpreter import Interpreter

    interpreter = Interpreter(str(path))
    interpreter.allocate_tensors()
    (given,), (made,) = interpreter.get_input_details(), interpreter.get_output_details()
    step, zero_point = given["quantization"]
    outputs = []
    for row in np.clip(np.rint(x / step) + zero_point, -128, 127).astype("int8") if step else x:
        interpreter.set_tensor(given["index"], row[None])
        interpreter.invoke()
        outputs.append(interpreter.get_tensor(made["index"])[0])
    step, zero_point = made["quantization"]
    return (np.array(outputs, "float32") - zero_point) * step


def error(found, expected):
    return np.sqrt(np.mean((found - expected) ** 2) / expected.var(axis=0).mean())


def kernels_in(path):
    file = File(path.read_bytes())
    dense = (own for own in file.graph.operators if file.kind(own) == "FULLY_CONNECTED")
    tensors = (file.graph.tensors[operator.inputs[1]] for operator in dense)
    return [
        np.frombuffer(bytes(file.model.buffers[own.buffer].data), file.dtype(own).lower())
        .reshape(own.shape)
        .T
        for own in tensors
    ]


@needs_runtimes
@pytest.mark.parametrize("name", ["model.tflite", pytest.param("model.onnx", marks=once)])
def test_the_file_computes_what_the_aware_model_does(network, images, tmp_path, name):
    aware = iobox.quantize_aware(network, images, weight_bits=3, verbose=0)
    record = iobox.export(aware, path := tmp_path / name)
    found = run(path, images)
    assert error(found, predict(aware, images)) < 0.1 < 0.3 < error(found, predict(network, images))
    assert (record.bytes, record.float_operations) == (path.stat().st_size, ())
    assert 0 < record.latency < 0.01


@once
@needs_runtimes
def test_the_record_of_a_float_model(tmp_path):
    fit(model := mlp())
    x, before = blobs()[0], model.get_weights()
    record = iobox.export(model, path := tmp_path / "model.tflite", x)
    assert_same_weights(model.get_weights(), before)
    assert error(run(path, x), predict(model, x)) == pytest.approx(record.error, abs=0.02)
    assert record.error > 0
    assert record.same_top_class > 0.95
    assert (record.rows, record.peak_activation_bytes, record.failed) == (64, 24 + 16, {})
    assert f"{record.bytes:,} bytes" in str(record)


@once
@needs_runtimes
def test_a_dead_channel_keeps_its_bias_in_a_loaded_model(tmp_path):
    model = keras.Sequential([keras.Input((12,)), layers.Dense(2)])
    kernel, _ = model.get_weights()
    model.set_weights([kernel * [1, 1e-9], np.array([0, 2.0])])
    iobox.quantize_aware(model, x := blobs()[0], verbose=0).save(tmp_path / "aware.keras")
    iobox.export(keras.saving.load_model(tmp_path / "aware.keras"), tmp_path / "model.tflite")
    assert run(tmp_path / "model.tflite", x)[:, 1] == pytest.approx(2, abs=0.05)


@once
@needs_runtimes
def test_the_file_holds_a_grid_and_float_weights_as_they_are(tmp_path):
    model = mlp()
    levels = np.random.default_rng(0).integers(-3, 4, (12, 24))
    model.get_layer("first").kernel.assign(levels * 0.07)
    aware = iobox.quantize_aware(model, blobs(), layers=["first", "last"], verbose=0)
    record = iobox.export(aware, path := tmp_path / "model.tflite")
    first, second, _ = kernels_in(path)
    assert np.array_equal(first, levels)
    assert np.array_equal(second, array(model.get_layer("second").kernel))
    assert record.float_operations == ("FULLY_CONNECTED",)


@once
@needs_runtimes
def test_it_beats_the_stock_converter_on_uneven_channels(uneven, tmp_path):
    model, x = uneven("relu")
    stock = converter.stock(model, 0, [[row[None]] for row in x])
    (tmp_path / "stock.tflite").write_bytes(flatbuffer.for_a_device(stock))
    assert iobox.export(model, tmp_path / "ours.tflite", x).method == "corrected"
    ours, theirs = (run(tmp_path / f"{name}.tflite", x) for name in ("ours", "stock"))
    assert error(ours, predict(model, x)) < error(theirs, predict(model, x)) / 2


@once
@needs_runtimes
def test_a_ruined_model_names_the_layer_and_leaves_the_old_file(uneven, tmp_path):
    model, x = uneven("gelu")  # Channels cannot be evened out through this.
    (path := tmp_path / "model.tflite").write_bytes(b"old")
    with pytest.raises(ValueError, match=r"departs at the layer 'wide.*quantize_aware"):
        iobox.export(model, path, x)
    assert [own.read_bytes() for own in tmp_path.iterdir()] == [b"old"]


@once
@needs_runtimes
def test_a_small_target_beside_a_large_one_is_not_wiped_out_in_silence(tmp_path):
    model, x = keras.Sequential([keras.Input((12,)), layers.Dense(2)]), blobs()[0]
    kernel, bias = model.get_weights()
    kernel /= (x @ kernel).std(axis=0)
    model.set_weights([kernel * [1000, 1], bias])
    with pytest.raises(ValueError, match="differ widely in scale"):
        iobox.export(model, tmp_path / "model.tflite", x)
    model.set_weights([kernel * [40, 1], bias])
    with pytest.warns(UserWarning, match="can cost points of accuracy"):
        iobox.export(model, tmp_path / "model.tflite", x)


@once
@needs_runtimes
def test_a_hard_sigmoid_at_the_output_stays_below_one(images, tmp_path):
    stack = [layers.Conv2D(2, 1, activation="hard_sigmoid")]
    aware = unrounded_copy(keras.Sequential([keras.Input((6, 6, 3)), *stack]), Batch(images)).model
    calibrate(aware, [Batch(10 * images)])
    iobox.export(aware, path := tmp_path / "model.tflite", 10 * images)
    assert run(path, 10 * images).max() == pytest.approx(1)


@once
@needs_runtimes
def test_an_onnx_file_keeps_the_bias_of_a_dense_layer_after_a_reshape(images, tmp_path):
    head = layers.Dense(2, bias_initializer="ones")
    stack = [layers.Conv2D(4, 6), layers.Flatten(), head, layers.BatchNormalization()]
    stack += [layers.ReLU(), layers.BatchNormalization(), layers.Dense(2, bias_initializer="ones")]
    model = keras.Sequential([keras.Input((6, 6, 3)), *stack])
    aware = iobox.quantize_aware(model, images, verbose=0)
    assert iobox.export(aware, path := tmp_path / "model.onnx").float_operations == ()
    assert error(run(path, images), predict(aware, images)) < 0.05


@once
@needs_runtimes
def test_a_file_that_departs_from_its_aware_model_is_refused(tmp_path, monkeypatch):
    set_kernel_steps = flatbuffer.set_kernel_steps

    def with_a_fault(content, steps):
        return set_kernel_steps(content, [steps[0], steps[1] / 3, steps[2]])

    monkeypatch.setattr(flatbuffer, "set_kernel_steps", with_a_fault)
    with pytest.raises(ValueError, match="departs at the layer 'second'"):
        iobox.export(iobox.quantize_aware(mlp(), blobs()), tmp_path / "model.tflite")


class Scale(keras.Layer):
    def build(self, shape):
        self.scale = self.add_weight(shape=shape[-1:], initializer="uniform")

    def call(self, x):
        return x * self.scale


@needs_runtimes
def test_named_inputs_and_outputs_and_a_layer_with_its_own_weights(tmp_path):
    inputs = {"z": keras.Input((4,), name="z"), "a": keras.Input((8,), name="a")}
    x = layers.Concatenate()([Scale()(inputs["z"]) * 20, inputs["a"]])
    model = keras.Model(inputs, {"y": layers.Dense(2)(x), "b": layers.Dense(3)(x)})
    data = {"z": blobs()[0][:, :4], "a": blobs()[0][:, 4:]}
    record = iobox.export(model, tmp_path / "model.onnx", data)
    assert record.error < 0.1
    assert record.failed == {}


@once
@needs_runtimes
@pytest.mark.parametrize(
    ("reader", "suffix"),
    [
        (lambda: layers.GlobalAveragePooling1D(), "onnx"),
        (lambda: layers.LSTM(4), "tflite"),  # The converter's own calibration crashes on this.
    ],
)
def test_masked_tokens(reader, suffix, tmp_path):
    stack = [layers.Embedding(4, 4, mask_zero=True), layers.Dense(4), reader(), layers.Dense(2)]
    model = keras.Sequential([keras.Input((5,), dtype="int32"), *stack])
    tokens = np.random.default_rng(0).integers(4, size=(256, 5))
    tokens[:, 0] = 1
    assert iobox.export(model, tmp_path / f"model.{suffix}", tokens).error < 0.1


@once
@needs_runtimes
def test_augmentation_is_left_out(images, tmp_path):
    stack = [layers.RandomFlip(), layers.Conv2D(2, 3)]
    aware = iobox.quantize_aware(keras.Sequential([keras.Input((6, 6, 3)), *stack]), images)
    assert iobox.export(aware, tmp_path / "model.tflite").error < 0.02


@once
@needs_runtimes
def test_bad_arguments_are_refused(tmp_path):
    x, _ = blobs()
    fixed = keras.Sequential([keras.Input((12,), batch_size=8), layers.Dense(2)])
    exotic = keras.Sequential([keras.Input((12,)), layers.Dense(2), layers.Lambda(keras.ops.cosh)])
    for model, name, data, message in [
        (mlp(), "model.h5", x, "must end in"),
        (mlp(), "nowhere/model.onnx", x, "does not exist"),
        (mlp(), "model.tflite", None, "needs `data`"),
        (mlp(), "model.tflite", x[:3], "has 3 rows"),
        (exotic, "model.tflite", x, "no form of .*Cosh"),
        (fixed, "model.tflite", x, "batches of 8"),
    ]:
        with pytest.raises((ValueError, FileNotFoundError), match=message):
            iobox.export(model, tmp_path / name, data)
    assert not list(tmp_path.iterdir())


def test_a_missing_runtime_gives_the_install_command(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(ImportError, match=r'onnxruntime.*pip install "\.\[export\]"'):
        iobox.export(mlp(), tmp_path / "model.onnx", blobs())


@once
@needs_runtimes
@pytest.mark.slow
def test_the_guide_runs(tmp_path, monkeypatch, capsys):
    """Its block is marked `py`, since the `python` ones also run where no runtime is installed."""
    monkeypatch.chdir(tmp_path)
    page = (ROOT / "docs" / "ship-to-a-device.md").read_text()
    exec(re.search(r"```py\n(.*?)```", page, re.DOTALL)[1], {})
    assert capsys.readouterr().out.count("in float: nothing") == 2
    assert (tmp_path / "aware.onnx").stat().st_size > 5760


@once
@needs_runtimes
@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_a_lookup_compares_no_ids_and_still_counts_negative_ones_from_the_end(dtype, tmp_path):
    stack = [layers.Embedding(9, 4), layers.Flatten(), layers.Dense(3)]
    model = keras.Sequential([keras.Input((2,), dtype=dtype), *stack])
    ids = np.random.default_rng(0).integers(9, size=(64, 2), dtype=dtype)
    iobox.export(iobox.quantize_aware(model, ids, verbose=0), path := tmp_path / "m.tflite")
    file = File(path.read_bytes())
    assert not {"LESS", "SELECT", "SELECT_V2"} & set(map(file.kind, file.graph.operators))
    negative, positive, other = run(path, np.array([[-1, -9], [8, 0], [0, 8]], dtype))
    assert np.array_equal(negative, positive) and not np.array_equal(positive, other)


@once
@needs_runtimes
def test_onnx_weights_cannot_saturate_on_a_processor_without_vnni(tmp_path):
    import onnx

    large = keras.initializers.RandomUniform(0.8, 1)
    stack = [layers.Conv2D(8, 1, kernel_initializer=large), layers.Flatten(), layers.Dense(2)]
    model = keras.Sequential([keras.Input((2, 2, 8)), *stack])
    x = np.random.default_rng(0).random((64, 2, 2, 8), "float32")
    iobox.export(aware := iobox.quantize_aware(model, x, verbose=0), path := tmp_path / "m.onnx")
    assert error(run(path, x), predict(aware, x)) < 0.05
    # Other processors run either form rightly, so the file itself is checked too.
    tensors = map(onnx.numpy_helper.to_array, onnx.load(path).graph.initializer)
    assert [own.dtype for own in tensors if own.size == 64] == [np.uint8, np.uint8]
