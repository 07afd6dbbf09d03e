"""The budgets, the search and its result."""

import keras
import numpy as np
import pandas as pd
import pytest
from compressing import TRAIN, VALIDATION, X, Y, compress, trained
from helpers import assert_same_weights, compiled, distinct, kernel, once, predict
from keras import layers

import keras_iobox as iobox
from keras_iobox._compress import result as results
from keras_iobox._compress.trainer import Trainer
from keras_iobox._methods import rounding


def test_max_drop_gives_the_smallest_that_passes_and_leaves_the_model_alone(tmp_path, capsys):
    model = trained()
    result = compress(model, epochs=4, verbose=2)
    assert_same_weights(model.get_weights(), trained().get_weights())
    assert int(model.optimizer.iterations.numpy()) == 0
    assert result.baseline == model.evaluate(*VALIDATION, verbose=0)[1]
    assert (
        result.model.evaluate(*VALIDATION, verbose=0)[1] == result.score >= result.baseline - 0.01
    )
    iobox.save_compact(result.model, path := tmp_path / "m.iobox")
    trials = result.trials
    assert (
        path.stat().st_size == result.bytes <= 1.02 * trials.query("within_budget")["bytes"].min()
    )
    assert result.interval[0] < result.drop < min(result.interval[1], 0.01)
    assert list(result.metrics.index) == ["accuracy", "loss"]
    assert result.bytes < trials["bytes"][0] / 6
    assert set(trials["method"]) == {"original", "rounded", "fine-tuned"}
    assert result.report.totals.loc[".iobox bytes", "after"] == result.bytes
    assert capsys.readouterr().out.count("parameters") == len(trials)
    assert len(iobox.plots.size_accuracy(result).collections) == 4


@once
def test_max_bytes_is_never_exceeded(tmp_path):
    frames = pd.DataFrame(X, index=np.arange(640)[::-1]), pd.Series(Y)
    result = compress(trained(), frames, validation_data=None, max_bytes=400, epochs=2)
    iobox.save_compact(result.model, path := tmp_path / "m.iobox")
    assert path.stat().st_size <= 400
    assert (result.score > 0.9, result.notes) == (True, ())


@once
def test_an_impossible_max_bytes_gives_the_closest_and_a_ruinous_one_says_what_it_cost():
    stack = [layers.Dense(24), layers.UnitNormalization(), layers.Dense(3, "softmax")]
    model = compiled(keras.Sequential([keras.Input((12,)), *stack]))
    model.fit(*TRAIN, epochs=4, verbose=0)
    with pytest.raises(iobox.BudgetError, match=r"max_bytes=50\. The closest has \d+ b") as error:
        compress(model, max_bytes=50, epochs=0)
    closest = error.value.closest
    assert closest.bytes <= 1.02 * closest.trials["bytes"].min()
    with pytest.warns(UserWarning, match=r"gave up much .* accuracy went from 0\.9\d* to 0\.[2-7]"):
        compress(model, max_bytes=closest.bytes, epochs=0)


@once
def test_no_labels_no_training_and_layers_that_are_left_out_stay():
    model = keras.Sequential([keras.Input((12,)), *trained().layers])
    others = [layer.name for layer in model.layers[1:]]
    result = compress(model, X, validation_data=None, epochs=0, layers=others)
    assert result.monitor == "distance"
    assert result.skipped == {"first/kernel": "it is not in `layers`"}
    before = predict(model, X)
    moved = np.sqrt(np.mean((predict(result.model, X) - before) ** 2) / before.var(axis=0).mean())
    assert 0.03 < moved < 0.13
    assert np.array_equal(kernel(result.model, "first"), kernel(model, "first"))
    assert "fine-tuned" not in set(result.trials["method"])


@once
def test_rounding_and_narrowing_each_do_their_part():
    model = trained()
    result = compress(model, epochs=0)
    assert result.model.count_params() < 0.8 * model.count_params()
    first = kernel(result.model, "first")
    assert distinct(first) < first.size / 4
    assert result.bytes < 4 * result.model.count_params() / 2


@once
def test_fine_tuning_learns_what_the_original_had_not():
    model = trained(epochs=0)
    result = compress(model, max_bytes=500, epochs=6)
    assert result.baseline < 0.6
    assert result.trials.query("method == 'rounded'")["score"].max() < 0.75
    assert result.score > 0.9


@once
def test_a_trifle_is_not_worth_any_quality_and_the_result_says_why():
    frozen = [layers.Dense(200, "relu", trainable=False) for _ in range(2)]
    model = compiled(keras.Sequential([keras.Input((12,)), *frozen, layers.Dense(3, "softmax")]))
    model.fit(*TRAIN, verbose=0)
    with pytest.warns(UserWarning, match=r"saved only .* 9\d% of the weights .* `layers`") as given:
        result = compress(model, layers=model.layers[-1])
    assert result.notes == (str(given[-1].message),)
    assert predict(result.model, X) == pytest.approx(predict(model, X), abs=1e-5)


@once
def test_among_files_of_one_size_the_most_faithful_is_kept():
    stack = [layers.Dense(40, trainable=False), layers.LayerNormalization(trainable=False)]
    model = compiled(keras.Sequential([keras.Input((12,)), *stack, layers.Dense(3, "softmax")]))
    model.fit(*TRAIN, verbose=0)
    result = compress(model, epochs=0, max_drop=0.2, layers=model.layers[-1])
    passed = result.trials.query("within_budget").sort_values("bytes")
    assert passed["bytes"].iloc[0] < result.bytes <= 1.02 * passed["bytes"].iloc[0]
    kept = passed[passed["bytes"] == result.bytes]
    assert kept["spent"].min() < passed["spent"].iloc[0] / 2


@once
@pytest.mark.parametrize("error", [KeyboardInterrupt(), MemoryError("full")])
def test_an_interruption_or_a_failure_keeps_the_best_so_far(error, monkeypatch):
    def fail(*args, **options):
        raise error

    monkeypatch.setattr(Trainer, "fit", fail)
    monkeypatch.setattr(results, "side_by_side", fail)
    with pytest.warns(UserWarning, match=type(error).__name__):
        result = compress(trained())
    assert (len(result.notes), result.report) == (2, None)
    assert result.bytes < result.trials["bytes"][0] / 3
    assert result.model.evaluate(*VALIDATION, verbose=0)[1] == result.score


@once
def test_a_metric_that_points_down_and_a_penalty_that_must_not_hide_a_worse_fit():
    model = trained(second={"kernel_regularizer": keras.regularizers.L2(0.1)})
    plain = compiled(keras.Sequential([keras.Input((12,)), *trained().layers]))
    result = compress(model, monitor="val_loss", max_drop=0.02, epochs=0)
    after = keras.losses.sparse_categorical_crossentropy(Y[512:], predict(result.model, X[512:]))
    assert np.mean(after) <= plain.evaluate(*VALIDATION, verbose=0)[0] + 0.0201
    assert result.bytes < result.trials["bytes"][0] / 3


@once
def test_feedback_beats_plain_rounding_on_correlated_inputs_and_keeps_zeros():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(500, 150)).cumsum(axis=1)
    weights, gram = rng.normal(size=(150, 20)) * (rng.random((150, 20)) > 0.02), x.T @ x / 500
    feedback = rounding.Feedback(weights, gram, 0.02)
    levels = feedback.levels(step := feedback.best_step(8))
    plain = np.rint(weights / step) * step
    assert np.std(x @ (levels * step - weights)) < np.std(x @ (plain - weights)) / 3
    assert not levels[weights == 0].any()


@once
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_drop": 0.01, "max_bytes": 900}, "either"),
        ({"max_drop": -1}, "max_drop"),
        ({"max_bytes": 9.5}, "integer"),
        ({"monitor": "auc"}, r"compiled metrics.*accuracy"),
        ({"epoch": 3}, "unknown argument 'epoch'"),
        ({"train": (X, Y[:9])}, "same number of rows"),
        ({"train": (X[:, :5], Y)}, "`train_data` does not fit"),
        ({"train": (X, X)}, "`train_data` does not fit"),
        ({"train": (np.where(X > 4, np.nan, X), Y)}, "gaps"),
        ({"validation_data": (X[:, :5], Y)}, "`validation_data` does not fit"),
        ({"validation_data": X}, "no labels"),
        ({"train": iter([TRAIN]), "validation_data": None}, "Pass `validation_data=`"),
    ],
)
def test_bad_input_is_an_error_before_any_training(options, message, monkeypatch):
    model = trained()
    monkeypatch.setattr(type(model), "fit", None)
    with pytest.raises((ValueError, TypeError), match=message):
        compress(model, **options)
