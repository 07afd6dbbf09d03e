"""Scoring a large model in less time gives the scores that the plain way gives."""

import keras
import numpy as np
import pytest
from helpers import once
from keras import layers, ops

import keras_iobox as iobox
from keras_iobox._compress import compress, metrics
from keras_iobox._compress.data import prepare
from keras_iobox._compress.references import Outputs
from keras_iobox._compress.rows import RelabelledRows, Rows
from keras_iobox._data import Batch

X = np.random.default_rng(0).normal(size=(200, 5)).astype("f4")


def classifier(**options):
    model = keras.Sequential([keras.Input((5,)), layers.Dense(3, "softmax", **options)])
    model.compile(loss="sparse_categorical_crossentropy", weighted_metrics=["accuracy"])
    return model


def test_one_run_for_all_draws_scores_as_a_run_for_each_does():
    model, rng = classifier(kernel_regularizer="l2"), np.random.default_rng(0)
    batches = [Batch(x, None, rng.random(len(x), "f4")) for x in (X[:8], X[8:14])]
    by_batch = [[b._replace(y=rng.integers(3, size=b.size)) for _ in range(3)] for b in batches]
    shared = RelabelledRows(by_batch, Outputs(model, batches).structure)
    plain = Rows([draws[draw] for draw in range(3) for draws in by_batch])
    found, expected = shared.evaluate(model), plain.evaluate(model)
    assert list(shared.sizes) == list(plain.sizes)
    assert found["accuracy"].value == pytest.approx(expected["accuracy"].value, abs=1e-6)
    np.testing.assert_allclose(found["loss"].batches, expected["loss"].batches, rtol=1e-4)


def test_a_model_with_add_loss_terms_is_run_for_each_draw():
    def may_run_once(**options):
        return Outputs(classifier(**options), [Batch(X[:4])]).decide_the_scores()

    assert may_run_once(kernel_regularizer="l2")
    assert not may_run_once(activity_regularizer="l2")


def test_a_model_with_its_own_predict_is_run_for_each_draw():
    class Scaled(keras.Sequential):
        def predict(self, x, **options):
            return super().predict(x / 255, **options)

    model = Scaled([keras.Input((5,)), layers.Dense(3)])
    assert not Outputs(model, [Batch(X[:4])]).decide_the_scores()


@once
def test_a_large_model_s_simulated_drop_is_near_the_divergence(monkeypatch):
    monkeypatch.setattr(metrics, "LARGE_MODEL", 0)
    monkeypatch.setattr(metrics, "_FEW_ROWS", 10**6)
    model, other = classifier(), classifier()
    kernel, bias = model.get_weights()
    other.set_weights([kernel, bias + np.float32([0.3, 0, 0])])
    data = prepare(model, (X, np.zeros(200, int)), (X, np.zeros(200, int)), {}, withhold=False)
    simulated = metrics.Metrics(model, data)._simulated
    drop = simulated.read(other)["loss"].value - simulated.readings["loss"].value
    p, q = (own.predict(X, verbose=0) for own in (model, other))
    assert simulated.rows.sizes.sum() > 15 * 190
    # One draw would have a standard error of 0.009.
    assert drop == pytest.approx(np.mean(np.sum(p * np.log(p / q), axis=1)), abs=0.004)


class MaskedMean(layers.Layer):
    def __init__(self, ignores_padding, **options):
        super().__init__(**options)
        self.ignores_padding = ignores_padding

    def call(self, rows, is_real):
        real = ops.cast(is_real, "float32")[..., None]
        count = ops.sum(real if self.ignores_padding else 1 + 0 * real, axis=1)
        return ops.sum(rows * real, axis=1) / count

    def get_config(self):
        return super().get_config() | {"ignores_padding": self.ignores_padding}


@once
@pytest.mark.parametrize(("ignores_padding", "lengths"), [(True, {4, 8, 12, 16}), (False, {40})])
def test_rows_lose_their_padding_only_if_that_changes_no_score(
    ignores_padding, lengths, monkeypatch
):
    rng, seen = np.random.default_rng(0), set()
    inputs = {name: keras.Input((None,), dtype="int32") for name in ("ids", "padding_mask")}
    pooled = MaskedMean(ignores_padding)(
        layers.Embedding(9, 4)(inputs["ids"]), inputs["padding_mask"]
    )
    model = keras.Model(inputs, layers.Dense(1)(100 * pooled))
    model.compile(loss="mse")
    mask = np.arange(40) < rng.integers(1, 17, (64, 1))
    x = {"ids": rng.integers(9, size=(64, 40), dtype="i4"), "padding_mask": mask.astype("i4")}
    rows = x, rng.normal(size=(64, 1)).astype("f4")

    class Stop(Exception):
        pass

    def search(model, data, calibration, trials, training):
        scored = trials.evaluator._metrics._validation.rows._batches
        seen.update(batch.x["ids"].shape[1] for batch in scored)
        raise Stop(trials.evaluator.guards[0].baseline)

    monkeypatch.setattr(compress, "LARGE_MODEL", 0)
    monkeypatch.setattr(compress, "search", search)
    with pytest.raises(Stop) as stop:
        iobox.compress(model, rows, validation_data=rows, epochs=0, verbose=0)
    assert seen == lengths
    assert stop.value.args[0] == pytest.approx(model.evaluate(*rows, verbose=0), rel=1e-5)
