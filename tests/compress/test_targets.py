"""`compress` for each kind of file."""

import importlib.util
import itertools
import subprocess
import sys
import time

import keras
import numpy as np
import pytest
from compressing import TRAIN, VALIDATION, compress, trained
from helpers import ROOT, assert_same_weights, compiled, once, predict
from keras import layers

import keras_iobox as iobox
from keras_iobox._compress import (
    device_search,
    device_widths,
    integer_formats,
    stopwatch,
)
from keras_iobox._compress.device_widths import Limits, RankedUnits, WidthSearch
from keras_iobox._compress.target import Costs
from keras_iobox._device import vela
from keras_iobox._device.ranges import channel_ranges, set_ranges
from keras_iobox._methods.allocation import cheapest_within

needs_runtimes = pytest.mark.skipif(
    not all(map(importlib.util.find_spec, ("ai_edge_litert", "onnxruntime", "tf2onnx"))),
    reason="needs the `export` extra",
)
needs_vela = pytest.mark.skipif(
    not importlib.util.find_spec("ethosu"), reason="needs the `ethos-u` extra"
)


def wide(*widths, epochs=3):
    hidden = [layers.Dense(width, "relu") for width in widths]
    model = compiled(keras.Sequential([keras.Input((12,)), *hidden, layers.Dense(3, "softmax")]))
    model.fit(*TRAIN, epochs=epochs, verbose=0)
    return model


def widths_of(model):
    return [layer.units for layer in model.layers[:-1]]


def outputs_of(path, x):
    """As a user's own code would find them, with none of the package's."""
    exported = {}
    exec((ROOT / "examples" / "exported.py").read_text(), exported)
    run = exported["open_onnx" if path.suffix == ".onnx" else "open_litert"](path)
    return np.array([run(row) for row in x])


def accuracy_of(path):
    return np.mean(outputs_of(path, VALIDATION[0]).argmax(1) == VALIDATION[1])


def test_the_choice_of_options_is_the_best_where_only_every_second_one_saves():
    errors = [np.array([0, 1, 2, 9.0]), np.array([0, 2, 5, 6.0]), np.array([0, 4.0])]
    costs = np.array([[8, 8, 4, 4], [9, 7, 5, 3], [6, 1, 1, 1]])
    choices = np.array(list(itertools.product(range(4), range(4), range(2))))
    totals = sum(own[choices[:, group]] for group, own in enumerate(errors))
    for limit in range(8, 24):

        def excess(choices, limit=limit):
            return np.maximum(costs[np.arange(3), choices].sum(axis=1) - limit, 0)

        found = cheapest_within(errors, excess)
        assert totals[(choices == found).all(axis=1)] == totals[excess(choices) == 0].min()
    assert list(cheapest_within(errors, lambda choices: np.ones(len(choices)))) == [3, 3, 1]


@once
def test_widths_follow_the_cost_that_the_budget_names_and_the_runtime_s_blocks():
    def estimate(models):
        """A runtime that pads the first layer to sixteens, and runs the second for nothing."""
        return [
            Costs(model.count_params(), 10 + 16 * np.ceil(widths_of(model)[0] / 16))
            for model in models
        ]

    ranked = RankedUnits(wide(48, 24, epochs=1), TRAIN[0])
    search = WidthSearch(ranked, TRAIN[0][:1], estimate, None)

    def within(*limits):
        kept, fits = search.within(Limits(*limits))
        return list(kept.values()), fits

    assert within(np.inf, 55) == ([32, 24], True)
    assert within(210, np.inf) == ([8, 8], True)
    assert within(np.inf, 20) == ([1, 1], False)


def test_a_slow_spell_of_the_machine_does_not_change_a_ratio(monkeypatch):
    clock = [0.0]

    def taking(seconds):
        def run():
            clock[0] += seconds * (1 if 0.1 < clock[0] < 0.15 else 5)

        return run

    for name in ("perf_counter", "process_time"):
        monkeypatch.setattr(time, name, lambda: clock[0])
    assert stopwatch.time_in_turns([taking(3e-4), taking(1e-4)]) == pytest.approx([3e-4, 1e-4])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": "tflite"}, "`target` must be one of .*'litert'"),
        ({"min_speedup": 0.5}, "`min_speedup` must be a number from 1"),
        ({"min_speedup": 2, "max_drop": 0.1}, "Pass either `max_drop`, or"),
    ],
)
def test_bad_targets_and_speeds_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        compress(trained(), **options)


def test_a_missing_runtime_names_its_extra(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(ImportError, match=r"pip install .*\[export\]"):
        compress(trained(), target="onnx")
    with pytest.raises(ImportError, match=r"pip install .*\[ethos-u\]"):
        compress(trained(), target="ethos-u")


@once
def test_a_keras_file_meets_its_bytes_and_is_saved_as_it_was_scored(tmp_path):
    iobox.save_compact(model := trained(), path := tmp_path / "m.keras")
    limit = path.stat().st_size - 1000
    result = compress(model, target="keras", max_bytes=limit, epochs=0)
    expected = predict(result.model, VALIDATION[0])
    result.model.set_weights([0 * weights for weights in result.model.get_weights()])
    result.save(path)
    assert path.stat().st_size == result.bytes <= limit and result.latency is None
    np.testing.assert_array_equal(predict(keras.saving.load_model(path), VALIDATION[0]), expected)
    with pytest.raises(ValueError, match=r"target 'keras', so `path` must end in '\.keras'"):
        result.save(tmp_path / "m.iobox")
    assert list(tmp_path.iterdir()) == [path]


@once
@needs_runtimes
def test_an_int8_file_meets_bytes_and_speed_and_its_score_is_its_own(monkeypatch, tmp_path):
    monkeypatch.setattr(stopwatch, "_SECONDS", 0.02)
    monkeypatch.setattr(device_widths, "_PROBES_FOR_LATENCY", 2)
    model = wide(384, 384, epochs=1)
    before = model.get_weights()
    result = compress(model, target="litert", max_bytes=20_000, min_speedup=1.2, epochs=4)
    result.save(path := tmp_path / "m.tflite")
    assert path.stat().st_size == result.bytes <= 20_000
    assert result.speedup >= 1.2 and result.score == accuracy_of(path) > 0.85
    assert all(width % 8 == 0 for width in widths_of(result.model))
    assert {"original", "narrowed", "retrained"} <= set(result.trials["method"])
    assert result.report.totals.loc["latency, ms", "ratio"] == pytest.approx(result.speedup)
    drawn = iobox.plots.size_accuracy(result, cost="ram").collections
    assert drawn[0].get_offsets()[0, 0] == 768 > result.ram
    assert_same_weights(model.get_weights(), before)


@once
@needs_runtimes
def test_max_drop_is_the_file_s_with_no_labels_too(monkeypatch, tmp_path):
    monkeypatch.setattr(device_search, "_UNTRAINED_SIZES", 2)
    monkeypatch.setattr(device_search, "_TRAINED_SIZES", 1)
    model, x = wide(128), VALIDATION[0]
    result = compress(model, TRAIN[0], validation_data=x, target="onnx", max_drop=0.1, epochs=1)
    result.save(path := tmp_path / "m.onnx")
    expected = predict(model, x)
    distance = np.sqrt(np.mean((outputs_of(path, x) - expected) ** 2) / expected.var(0).mean())
    assert distance == pytest.approx(result.score, rel=0.3) and result.score <= 0.1
    assert result.bytes < 0.8 * result.trials["bytes"][0]
    assert "retrained" in set(result.trials["method"])


@once
@needs_runtimes
def test_training_keeps_zeros_and_one_that_does_harm_is_not_kept(monkeypatch):
    model = wide(128)
    kernel = model.layers[0].kernel
    kernel.assign(kernel * (np.arange(12) > 5)[:, None])
    runs, add = [], iobox._compress.trials.Trials.add
    monkeypatch.setattr(
        iobox._compress.trials.Trials, "add", lambda *args: runs.append(args[2]) or add(*args)
    )
    result = compress(model, target="litert", max_bytes=3000, epochs=1, learning_rate=30)
    assert result.model is runs[1] and result.trials["spent"][2] > result.trials["spent"][1]
    trained_kernel = runs[2].get_weights()[0]
    assert not trained_kernel[:6].any() and abs(trained_kernel).max() > 10


@once
@needs_runtimes
def test_what_cannot_be_met_or_exported_is_an_error_before_training(monkeypatch, tmp_path):
    model = trained()
    monkeypatch.setattr(keras.Model, "fit", lambda *args, **options: pytest.fail("It trained."))
    with pytest.raises(iobox.BudgetError, match=r"min_speedup=50\. The closest has") as error:
        compress(model, target="litert", min_speedup=50)
    error.value.closest.save(path := tmp_path / "m.tflite")
    assert error.value.closest.score == accuracy_of(path)

    stack = [layers.Dense(4, "gelu"), layers.Dense(3, "softmax")]
    with pytest.raises(ValueError, match="cannot be exported for the target 'onnx'"):
        compress(compiled(keras.Sequential([keras.Input((12,)), *stack])), target="onnx")


@once
@needs_vela
@pytest.mark.slow
def test_flash_for_an_npu_is_what_vela_reports(monkeypatch, tmp_path):
    monkeypatch.setattr(device_search, "_ROUNDING_HALVINGS", 4)
    npu = ["--accelerator-config", "ethos-u55-64"]
    target = iobox.Target("ethos-u", vela_arguments=npu)
    result = compress(wide(96, 96), target=target, max_bytes=5500, epochs=3)
    result.save(path := tmp_path / "m.tflite")
    command = [sys.executable, "-m", "ethosu.vela", path, "--output-dir", tmp_path, *npu]
    said = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert f" {result.bytes / 1024:.2f} KiB" in said.partition("Flash used")[2].splitlines()[0]
    assert result.trials["bytes"][1:].between(4000, 5500).all() and len(result.trials) > 2
    assert result.bytes < 0.7 * result.model.count_params()
    assert result.score == accuracy_of(path) > 0.85


@once
@needs_runtimes
def test_a_model_whose_file_falls_short_of_it_is_trained_for_int8(monkeypatch, tmp_path):
    def far_too_wide(aware, rows):
        set_ranges({layer: 200 * own for layer, own in channel_ranges(aware, rows).items()})

    monkeypatch.setattr(integer_formats, "calibrate", far_too_wide)
    result = compress(trained(), target="litert", max_bytes=10_000, epochs=1)
    result.save(path := tmp_path / "m.tflite")
    assert list(result.trials["method"]) == ["original", "aware"] and result.report is not None
    assert result.score == accuracy_of(path) > result.trials["score"][0] + 0.1


@once
@needs_vela
def test_flash_includes_the_weights_that_stay_on_the_cpu(tmp_path):
    stack = [layers.Embedding(500, 8), layers.Flatten(), layers.Dense(3)]
    model = keras.Sequential([keras.Input((4,), dtype="int32"), *stack])
    ids = np.random.default_rng(0).integers(500, size=(64, 4))
    iobox.export(iobox.quantize_aware(model, ids, verbose=0), path := tmp_path / "m.tflite")
    found = vela.estimate(path.read_bytes(), [])
    assert found.cpu_operations > 0 and 500 * 8 < found.flash < path.stat().st_size


@once
def test_a_residual_branch_goes_as_a_whole_if_its_layers_are_what_takes_time():
    inputs = keras.Input((12,))
    x = layers.Dense(8, "relu")(layers.Reshape((1, 1, 12))(inputs))
    x = x + layers.BatchNormalization()(layers.Dense(8)(layers.Dense(16, "relu")(x)))
    model = compiled(keras.Model(inputs, layers.Dense(3, "softmax")(layers.Flatten()(x))))
    model.fit(*TRAIN, verbose=0)

    def dense_layers(model):
        return sum(isinstance(layer, layers.Dense) for layer in model.layers)

    def estimate(models):
        return [Costs(model.count_params(), dense_layers(model)) for model in models]

    ranked = RankedUnits(model, TRAIN[0])
    kept, fits = WidthSearch(ranked, TRAIN[0][:1], estimate, None).within(Limits(np.inf, 3), True)
    assert fits and dense_layers(ranked.build(kept)) == 2
