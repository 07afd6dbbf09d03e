"""`compress` on what people start from: frozen layers, adapters, and few labels or none."""

import sys
from types import SimpleNamespace

import keras
import numpy as np
import pytest
from compressing import TRAIN, VALIDATION, X, compress, trained
from helpers import array, distinct, kernel, once, predict
from keras import layers

import keras_iobox as iobox
from keras_iobox._compress import fine_tuning, retraining_search, rounding_search, tuning_search
from keras_iobox._compress.progress import Progress
from keras_iobox._keras_internals.lora import merge_lora
from keras_iobox._pruning.calibration import Calibration


def with_backbone():
    backbone = keras.Sequential(
        [
            keras.Input((12,)),
            layers.Dense(64, "relu", kernel_regularizer="l2", name="frozen"),
            layers.BatchNormalization(name="frozen_norm"),
        ],
        name="backbone",
    )
    backbone.trainable = False
    head = [layers.Dense(8, name="kept"), layers.BatchNormalization(name="kept_norm")]
    last = layers.Dense(3, "softmax", name="last")
    model = keras.Sequential([keras.Input((12,)), backbone, *head, last])
    model.compile(keras.optimizers.Adam(0.02), "sparse_categorical_crossentropy", metrics=["acc"])
    model.fit(*TRAIN, epochs=2, verbose=0)
    return model


def flags(model):
    return [layer.trainable for layer in model.layers], [w.trainable for w in model.weights]


def test_frozen_layers_shrink_and_come_back_frozen_and_those_left_out_stay(tmp_path):
    model = with_backbone()
    before, given = model.get_weights(), flags(model)
    options = {"layers": ["backbone", "last"], "monitor": "loss", "learning_rate": 0.01}
    result = compress(model, max_bytes=3300, epochs=1, **options)
    assert "fine-tuned" in set(result.trials["method"])
    small = result.model
    frozen = kernel(small.get_layer("backbone"), "frozen")
    assert distinct(frozen) < frozen.size / 4
    assert flags(small) == flags(model) == given
    assert all(map(np.array_equal, model.get_weights(), before, strict=True))
    norms = (own.get_layer("kept_norm").get_weights() for own in (model, small))
    assert all(map(np.array_equal, *norms, strict=True))
    assert result.baseline == pytest.approx(model.evaluate(*VALIDATION, verbose=0)[0], rel=1e-4)
    iobox.save_compact(small, tmp_path / "m.iobox")
    assert (tmp_path / "m.iobox").stat().st_size == result.bytes


@pytest.mark.parametrize(
    ("layer", "x"),
    [
        (lambda: layers.Dense(4), np.ones((2, 3), "f")),
        (lambda: layers.Conv1D(4, 2), np.ones((2, 3, 3), "f")),
        (lambda: layers.EinsumDense("ab,bcd->acd", (2, 2)), np.ones((2, 3), "f")),
        (lambda: layers.Embedding(3, 4), np.array([[0, 2]])),
    ],
)
def test_a_merged_adapter_gives_the_same_outputs_from_a_plain_layer(layer, x):
    (layer := layer())(x)
    config, count = layer.get_config(), len(layer.weights)
    layer.enable_lora(2, b_initializer="ones")
    adapted = array(layer(x))
    merge_lora(layer)
    assert array(layer(x)) == pytest.approx(adapted, abs=1e-5)
    assert (layer.get_config(), len(layer.trainable_weights)) == (config, count)


@once
def test_with_no_labels_it_fine_tunes_and_rounding_may_still_win():
    model = keras.Sequential([keras.Input((12,)), *trained().layers])
    result = compress(model, X[:512], validation_data=X[512:], max_bytes=330, epochs=1)
    assert result.notes == ()
    scores = result.trials.query("within_budget").groupby("method")["score"].min()
    assert result.score == scores["rounded"] < scores["fine-tuned"] < 1
    agree = predict(result.model, X).argmax(1) == predict(model, X).argmax(1)
    assert agree.mean() > 0.9


@once
def test_a_rate_that_would_destroy_the_model_is_lowered(monkeypatch):
    used, adam = [], fine_tuning._adam
    monkeypatch.setattr(fine_tuning, "peak_learning_rate", lambda *_: 2.0)
    monkeypatch.setattr(fine_tuning, "_adam", lambda *args: used.append(args[0]) or adam(*args))
    result = compress(trained(), max_bytes=500, epochs=2)
    assert 0.01 < used[0] < 0.5
    assert result.trials.query("method == 'fine-tuned'")["score"].max() > 0.8 * result.baseline


@once
@pytest.mark.parametrize(("many_steps", "rates", "last_epochs"), [(1, [1], 20), (999, [2, 1], 8)])
def test_a_run_of_many_steps_starts_gently_and_may_go_on_longer(
    many_steps, rates, last_epochs, monkeypatch
):
    def fit(tuner, model, peak, epochs, stage, augment):
        runs.append((peak, epochs))

    def search(tuner, widths, budget, rounded):
        settings, _ = tuning_search._best_settings(tuner, 0, 900, None)
        tuner.tune(0, 900, tuner.longer(0, settings))

    runs, searching = [], sys.modules["keras_iobox._compress.search"]
    monkeypatch.setattr(fine_tuning, "_MANY_STEPS", many_steps)
    monkeypatch.setattr(fine_tuning.FineTuner, "_peak", lambda *_: 2)
    monkeypatch.setattr(fine_tuning.FineTuner, "_fit", fit)
    monkeypatch.setattr(searching, "search_widths", search)
    monkeypatch.setattr(searching, "_is_out_of_reach", lambda *_: True)
    monkeypatch.setattr(sys.modules[iobox.compress.__module__], "_default_epochs", lambda *_: 2)
    compress(trained(), max_bytes=900, epochs=None)
    assert runs[:-1] == [(rate, 2) for rate in rates]
    assert runs[-1][1] == last_epochs


@once
@pytest.mark.parametrize(("training_loss", "augments"), [(1e-6, True), (1e3, False)])
def test_the_longest_run_takes_up_unused_bytes_and_is_augmented_if_it_would_overfit(
    training_loss, augments, monkeypatch
):
    def fit(tuner, model, peak, epochs, stage, augment):
        runs.append((stage.bits_per_weight, peak, augment))
        for variable in model.trainable_weights:  # Far fewer bytes than it may take.
            variable.assign(np.where(array(variable) > 0.4, 0.5, 0))
        return training_loss

    def search(tuner, widths, budget, rounded):
        tuner.tune(0, 600, settings := tuner.first_settings())
        tuner.tune(0, 600, tuner.longer(0, settings))

    runs, searching = [], sys.modules["keras_iobox._compress.search"]
    monkeypatch.setattr(fine_tuning, "_MANY_STEPS", 1)
    monkeypatch.setattr(fine_tuning.FineTuner, "_peak", lambda *_: 2)
    monkeypatch.setattr(fine_tuning.FineTuner, "_fit", fit)
    monkeypatch.setattr(searching, "search_widths", search)
    monkeypatch.setattr(searching, "_is_out_of_reach", lambda *_: True)
    compress(trained(), max_bytes=600, epochs=None)
    (first_bits, *first), (last_bits, *last) = runs
    assert first == [1, False] and last == [2 if augments else 1, augments]
    assert last_bits > 1.1 * first_bits


@once
def test_the_bar_shows_the_share_of_the_expected_time(monkeypatch):
    clock, shown = iter([0, 2, 8]), []
    monkeypatch.setattr("time.monotonic", lambda: next(clock))
    monkeypatch.setattr(keras.utils.Progbar, "update", lambda self, done: shown.append(done))
    progress = Progress(is_shown=True)
    progress.expect(trials=2, epochs=3)
    progress.finished("trial")  # 2 of 10 s, while an epoch counts as a trial.
    progress.finished("epoch")  # 8 of 22 s.
    progress.close()
    assert shown == [20, 36, 100]


def test_a_model_that_is_frozen_as_a_whole_is_fine_tuned_too():
    model = trained(epochs=0)
    model.trainable = False
    result = compress(model, max_bytes=600, epochs=3, learning_rate=0.02, monitor="loss")
    assert result.score < 0.8 * result.baseline
    assert not any(own.trainable for own in (result.model, *result.model.weights))


@once
@pytest.mark.slow
@pytest.mark.parametrize("budget", [{"max_bytes": 900}, {}])
def test_at_a_low_rate_and_few_rows_it_retrains_in_floats_and_then_rounds(budget, monkeypatch):
    started_from, retrain = [], fine_tuning.FineTuner.retrain
    monkeypatch.setattr(fine_tuning, "_WEIGHTS_A_ROW", 0)
    monkeypatch.setattr(fine_tuning, "peak_learning_rate", lambda *_: 1.0)
    monkeypatch.setattr(retraining_search, "MOST_RUNS", 2)
    monkeypatch.setattr(rounding_search, "_THOROUGH_HALVINGS", 2)

    def spy(tuner, model, rate):
        started_from.append(model.evaluate(*VALIDATION, verbose=0)[0])
        return retrain(tuner, model, rate)

    monkeypatch.setattr(fine_tuning.FineTuner, "retrain", spy)
    result = compress(trained(epochs=1), epochs=3, learning_rate=0.02, monitor="loss", **budget)
    assert "fine-tuned" not in set(result.trials["method"])
    assert result.score < 0.9 * result.baseline
    assert result.bytes < result.trials["bytes"][0] / 3
    if not budget:  # The second run starts from the first one's model.
        assert started_from[1] < 0.9 * started_from[0]


@pytest.mark.parametrize("dtype", ["float32", "int32"])
def test_few_images_are_joined_by_shifted_copies_to_narrow_and_round_by(dtype):
    model = keras.Sequential([keras.Input((32, 32, 1)), layers.Conv2D(2, 3)])
    ramps = np.tile(np.arange(32 * 32, dtype=dtype).reshape(32, 32, 1), (64, 1, 1, 1))
    calibration = Calibration(model, ramps, False, np.random.default_rng(0))
    search = retraining_search.RetrainingSearch(
        None, SimpleNamespace(train=ramps), calibration, None, 1
    )
    search._with_more_images(SimpleNamespace(model=model))
    images = np.concatenate([batch.x for batch in search._calibration.batches])
    shifts = np.stack(divmod(images[:, 16, 16, 0], 32), axis=1) - 16
    assert len(images) == 3 * 64
    assert 64 <= (shifts == 0).all(axis=1).sum() < 160
    assert abs(shifts).max() <= 2
