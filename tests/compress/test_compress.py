import functools

import keras
import numpy as np
import pandas as pd
import pytest
from helpers import assert_same_weights, blobs, compiled, kernel, mlp, once, predict
from keras import layers

import keras_iobox as iobox
from keras_iobox._compress import data as user_data
from keras_iobox._methods import rounding

X, Y = blobs(640)
TRAIN, VALIDATION = (X[:512], Y[:512]), (X[512:], Y[512:])


@functools.cache
def _weights():
    (model := mlp()).fit(*TRAIN, epochs=6, verbose=0)
    return model.get_weights()


def trained(**options):
    (model := mlp(**options)).set_weights(_weights())
    return model


def compress(model, train=TRAIN, **options):
    return iobox.compress(model, train, **{"validation_data": VALIDATION, "verbose": 0, **options})


def test_max_drop_gives_the_smallest_that_passes_and_leaves_the_model_alone(tmp_path, capsys):
    model = trained()
    result = compress(model, epochs=4, verbose=1)
    assert_same_weights(model.get_weights(), _weights())
    assert int(model.optimizer.iterations.numpy()) == 0
    assert result.baseline == model.evaluate(*VALIDATION, verbose=0)[1]
    assert (
        result.model.evaluate(*VALIDATION, verbose=0)[1] == result.score >= result.baseline - 0.01
    )
    iobox.save_compact(result.model, path := tmp_path / "m.iobox")
    trials = result.trials
    assert path.stat().st_size == result.bytes == trials["bytes"][trials["drop"] <= 0.01].min()
    assert result.bytes < trials["bytes"][0] / 6
    assert set(trials["method"]) == {"original", "rounded", "fine-tuned"}
    assert result.report.totals.loc[".iobox bytes", "after"] == result.bytes
    assert capsys.readouterr().out.count("parameters") == len(trials)
    assert len(iobox.plots.size_accuracy(result).collections) == 4


@once
def test_max_bytes_is_never_exceeded_and_an_impossible_one_gives_the_closest(tmp_path):
    frames = pd.DataFrame(X, index=np.arange(640)[::-1]), pd.Series(Y)
    result = compress(trained(), frames, validation_data=None, max_bytes=400, epochs=4)
    iobox.save_compact(result.model, path := tmp_path / "m.iobox")
    assert path.stat().st_size <= 400
    assert result.score == result.trials.query("bytes <= 400")["score"].max() > 0.9
    with pytest.raises(
        iobox.BudgetError, match=r"max_bytes=50\. The closest has \d+ bytes"
    ) as error:
        compress(trained(), max_bytes=50, epochs=1)
    assert error.value.closest.bytes == error.value.closest.trials["bytes"].min()


@once
def test_no_labels_no_training_and_frozen_layers_stay():
    model = keras.Sequential([keras.Input((12,)), *trained().layers])
    model.get_layer("first").trainable = False
    result = compress(model, X, validation_data=None, epochs=0)
    assert (result.monitor, result.skipped) == ("distance", {"first/kernel": "it is frozen"})
    before = predict(model, X)
    moved = np.sqrt(np.mean((predict(result.model, X) - before) ** 2) / before.var(axis=0).mean())
    assert 0.03 < moved < 0.13
    assert np.isin(kernel(result.model, "first"), kernel(model, "first")).all()
    assert "fine-tuned" not in set(result.trials["method"])


@once
def test_two_outputs_a_custom_loss_and_a_generator():
    def absolute(target, predicted):
        return keras.ops.mean(abs(target - predicted), axis=-1)

    inputs = keras.Input((12,))
    x = layers.ReLU()(layers.BatchNormalization(momentum=0.5)(layers.Dense(16)(inputs)))
    outputs = {"kind": layers.Dense(3, "softmax")(x), "size": layers.Dense(1)(x)}
    model, targets = keras.Model(inputs, outputs), {"kind": Y, "size": X[:, :1]}
    losses = {"kind": "sparse_categorical_crossentropy", "size": absolute}
    model.compile(keras.optimizers.Adam(0.01), losses, metrics={"kind": ["accuracy"]})
    model.fit(X, targets, epochs=3, verbose=0)
    parts = (slice(start, start + 64) for start in range(0, 640, 64))
    batches = ((X[part], {name: own[part] for name, own in targets.items()}) for part in parts)
    result = compress(model, batches, validation_data=(X, targets), max_bytes=1000, epochs=2)
    assert result.monitor == "loss"
    assert result.score == pytest.approx(result.model.evaluate(X, targets, verbose=0)[0], rel=1e-4)
    assert result.score == result.trials.query("bytes <= 1000")["score"].min()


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
    levels, step = rounding.round_with_feedback(weights, gram, 0.02, 8)
    plain = np.rint(weights / step) * step
    assert np.std(x @ (levels * step - weights)) < np.std(x @ (plain - weights)) / 3
    assert not levels[weights == 0].any()


@once
def test_held_out_rows_are_shuffled_and_streams_are_bounded(monkeypatch):
    rows = np.arange(100)
    data = user_data.prepare(({"a": rows}, rows, rows), None, {})
    assert sorted([*data.train[1], *data.validation[1]]) == list(rows)
    assert np.array_equal(data.validation[0]["a"], data.validation[2])
    assert (len(data.validation[1]), data.validation[1].min() < 20 < data.validation[1].max()) == (
        20,
        True,
    )

    def endless():
        while True:
            yield TRAIN

    assert user_data.prepare(endless(), VALIDATION, {"steps_per_epoch": 3}).steps == 3
    monkeypatch.setattr(user_data, "_MOST_BATCHES", 5)
    with pytest.raises(ValueError, match="steps_per_epoch"):
        user_data.prepare(endless(), VALIDATION, {})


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
        ({"train": X}, "`train_data` does not fit"),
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
