"""What `compress` guards by default, judged on rows that it never saw."""

import keras
import numpy as np
import pytest
from compressing import compress
from helpers import compiled, once, predict
from keras import layers, ops

from keras_iobox._compress.rows import Rows
from keras_iobox._data import Batch, rebatch
from keras_iobox._methods.estimation import Measured, combine, measure

pytestmark = pytest.mark.slow


def mixture(rows, seed):
    rng, centres = np.random.default_rng(seed), np.random.default_rng(99).normal(size=(4, 2, 12))
    y = rng.integers(4, size=rows)
    return (centres[y, rng.integers(2, size=rows)] + rng.normal(size=(rows, 12))).astype("f4"), y


def network(outputs, activation=None, first=()):
    stack = [*first, layers.Dense(24, "relu"), layers.Dense(outputs, activation)]
    return keras.Sequential([keras.Input((12,)), *stack])


def run(model, make, rows=1500, validation_rows=1000, **options):
    """Train and compress. Gives the result, and both models' metrics on new rows."""
    model.fit(*(train := make(rows, 0)), epochs=10, batch_size=128, verbose=0)
    options = {"validation_data": make(validation_rows, 1), "epochs": 0, **options}
    result = compress(model, train, **options)
    new = {"batch_size": 20_000, "verbose": 0, "return_dict": True}
    return result, *(m.evaluate(*make(20_000, 2), **new) for m in (model, result.model))


def rare(rows, seed):
    rng = np.random.default_rng(seed)
    y, x = (rng.random(rows) < 0.008).astype("f4"), rng.normal(size=(rows, 12)).astype("f4")
    x[:, :6] += 1.8 * y[:, None] * rng.choice([-1, 1], (rows, 1))
    return x, y


@once
def test_a_rare_class_survives_though_only_accuracy_is_compiled():
    from sklearn.metrics import roc_auc_score

    model = compiled(network(1, "sigmoid"), loss="binary_crossentropy")
    result, _, _ = run(model, rare, 6000, max_drop=0.01)
    x, y = rare(20_000, 2)
    before, after = (roc_auc_score(y, predict(m, x)) for m in (model, result.model))
    assert after > before - 0.02 > 0.9
    assert result.bytes < result.trials["bytes"][0] / 2


def two_heads(rows, seed):
    x, y = mixture(rows, seed)
    noise = np.random.default_rng(seed).normal(size=rows)
    return x, {"kind": y, "price": (100 * (x[:, 0] + 0.3 * noise)).astype("f4")}


def two_headed(losses):
    inputs = keras.Input((12,))
    price = layers.Rescaling(100.0, name="price")(network(1)(inputs))
    kind = layers.Softmax(name="kind")(network(4)(inputs))
    model = keras.Model(inputs, {"kind": kind, "price": price})
    model.compile(keras.optimizers.Adam(0.01), losses, metrics={"kind": ["accuracy"]})
    return model


@once
@pytest.mark.parametrize("budget", [{}, {"max_bytes": 750, "epochs": 3}])
def test_a_head_with_a_small_loss_counts_beside_one_with_a_large_loss(budget):
    model = two_headed({"kind": "sparse_categorical_crossentropy", "price": "mse"})
    result, before, after = run(model, two_heads, **budget)
    assert after["kind_accuracy"] > before["kind_accuracy"] - 0.03 > 0.8
    assert after["price_loss"] < 1.15 * before["price_loss"]
    assert set(result.metrics.index) == set(before)


@once
def test_an_output_with_no_loss_stays_close():
    model = two_headed({"kind": "sparse_categorical_crossentropy"})
    result, _, _ = run(model, two_heads)
    x = mixture(5000, 2)[0]
    before, after = (m.predict(x, 5000, verbose=0)["price"] for m in (model, result.model))
    assert 0 < np.sqrt(np.mean((after - before) ** 2)) < 0.12 * before.std()
    assert "price_distance" in result.metrics.index


def line(rows, seed):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(rows, 12)).astype("f4")
    return x, (x[:, :1] - x[:, 1:2] + 0.2 * rng.normal(size=(rows, 1))).astype("f4")


@once
@pytest.mark.parametrize("zero", [1000.0, -0.05])
def test_the_zero_of_a_loss_does_not_matter(zero):
    model = compiled(network(1), loss=lambda y, p: ops.mean((y - p) ** 2, axis=-1) + zero)
    result, before, after = run(model, line)
    error = before["loss"] - zero
    assert result.metrics.loc["loss", "allowed"] == pytest.approx(0.05 * error, rel=0.2)
    assert after["loss"] - zero < 1.1 * error
    assert result.bytes < result.trials["bytes"][0] / 3


@once
def test_a_likelihood_is_measured_against_the_best_constant_not_the_mean_output():
    def gaussian(y, p):
        return 0.5 * ((y[:, 0] - p[:, 0]) / ops.exp(p[:, 1])) ** 2 + p[:, 1]

    result, before, after = run(compiled(network(2), loss=gaussian), line)
    constant = 0.5 + np.log(line(1000, 1)[1].std())
    assert result.metrics.loc["loss", "gain"] == pytest.approx(constant - result.baseline, abs=0.1)
    assert after["loss"] < before["loss"] + 0.15


@pytest.mark.parametrize("seed", [0, pytest.param(1, marks=once)])
def test_fifty_validation_rows_are_not_fitted(seed):
    def make(rows, part):
        return mixture(rows, [seed, part])

    result, before, after = run(compiled(network(4, "softmax")), make, 1000, 50)
    assert before["accuracy"] - after["accuracy"] < 0.015
    assert result.interval[1] < 0.02
    assert result.bytes < result.trials["bytes"][0] / 3


@once
def test_a_year_column_and_offset_outputs_compress_like_centred_ones():
    def make(rows, seed):
        x, y = line(rows, seed)
        x[:, 0] = 5 * x[:, 0] + 2015
        return x, y + 2000

    model = network(1, first=[layers.BatchNormalization(momentum=0.5)])
    model.layers[-1].bias.assign([2000.0])
    result, before, after = run(compiled(model, loss="mse"), make)
    assert after["loss"] < 1.1 * before["loss"] < 0.3
    assert result.bytes < result.trials["bytes"][0] / 3


def test_each_batch_has_its_own_value():
    model = keras.Sequential([keras.Input((1,)), layers.Identity()])
    model.compile(loss="mae", steps_per_execution=2)
    rows = Rows(rebatch([Batch(np.array([[1.0], [3], [5], [7], [9]], "f4"), np.zeros((5, 1)))], 2))
    value, batches = rows.evaluate(model)["loss"]
    assert (value, list(batches)) == (5, pytest.approx([2, 6, 9]))


@once
def test_estimates_by_hand():
    # Two draws of two batches of 4 rows. The batches' means over the draws are 1 and 3.
    found = measure(2.0, np.array([0.0, 2, 2, 4]), np.full(4, 4), draws=2)
    assert found == pytest.approx((2, 1, 32 / 3))
    # A prior of 1 +- 0.8 meets a measurement of 0 +- 0.8, and then one of 0 +- 0.008.
    simulated, validation = Measured(1, 0, 0), Measured(0, 0, 64)
    assert combine(validation, 100, simulated, 0) == pytest.approx((0.5, 0.8 / 2**0.5))
    assert combine(validation, 10**6, simulated, 0) == pytest.approx((0, 0.008), abs=2e-4)
    # A simulation that saw nothing does not overrule a clear drop.
    assert combine(Measured(10, 0, 36), 100, Measured(0, 0, 0), 0).mean > 9.8
