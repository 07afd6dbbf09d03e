"""`compress` takes the models and data that `fit` takes."""

import threading

import keras
import numpy as np
import pytest
from compressing import TRAIN, VALIDATION, X, Y, compress, trained
from helpers import BACKEND, assert_same_weights, compiled, mlp, once, predict
from keras import layers, ops

import keras_iobox as iobox
from keras_iobox._compress import sources, tuning_search
from keras_iobox._compress.data import prepare
from keras_iobox._compress.rounding_search import RoundingSearch
from keras_iobox._data import concatenate, stream

QUICK = {"epochs": 1, "max_drop": 0.1}


@pytest.fixture(autouse=True)
def short_search(monkeypatch):
    """A few trials of each kind show that an input is taken; the best size is not at issue."""
    monkeypatch.setattr(tuning_search, "MOST_SIZES", 2)
    monkeypatch.setattr(RoundingSearch, "thoroughly", RoundingSearch.roughly)


def assert_tuned_and_smaller(result):
    assert result.notes == ()
    assert "fine-tuned" in set(result.trials["method"])
    assert result.bytes < 0.8 * result.trials["bytes"][0]


@once
@pytest.mark.parametrize("as_dataset", [False, True])
def test_text_goes_in_and_the_vocabulary_stays(as_dataset, tmp_path):
    import tensorflow as tf

    rng = np.random.default_rng(0)
    x = np.array([" ".join(f"w{n + 12 * k}" for n in rng.integers(14, size=6)) for k in Y], object)
    (words := layers.TextVectorization(output_sequence_length=6)).adapt(x)
    stack = [words, layers.Embedding(42, 32), layers.GlobalAveragePooling1D()]
    model = keras.Sequential([keras.Input((), dtype="string"), *stack, layers.Dense(3, "softmax")])
    compiled(model).fit(x, Y, epochs=3, verbose=0)
    data = tf.data.Dataset.from_tensor_slices((x, Y)).batch(32) if as_dataset else (x, Y)
    result = compress(model, data, validation_data=data if as_dataset else None, **QUICK)
    assert_tuned_and_smaller(result)
    iobox.save_compact(result.model, tmp_path / "m.iobox")
    loaded = iobox.load_compact(tmp_path / "m.iobox")
    assert np.mean(loaded.predict(x, verbose=0).argmax(1) == Y) > 0.9


@pytest.mark.skipif(BACKEND == "jax", reason="each width compiles the recurrent loop anew")
def test_a_stateful_rnn_is_judged_in_order_and_keeps_its_state():
    series = np.sin(np.arange(8)[:, None] + np.arange(81) / 3).astype("f4")
    x = np.concatenate([series[:, t : t + 2, None] for t in range(0, 80, 2)])
    y = np.concatenate([series[:, t + 2] for t in range(0, 80, 2)])
    rnn = layers.SimpleRNN(12, stateful=True)
    model = keras.Sequential([keras.Input(batch_shape=(8, 2, 1)), rnn, layers.Dense(1)])
    compiled(model, loss="mse").fit(x, y, batch_size=8, epochs=4, shuffle=False, verbose=0)
    state = ops.convert_to_numpy(rnn.states[0]).copy()
    result = compress(model, (x, y), validation_data=None, epochs=1, max_drop=0.02)
    assert_tuned_and_smaller(result)
    assert np.array_equal(ops.convert_to_numpy(rnn.states[0]), state)
    rnn.reset_state()
    assert model.evaluate(x[256:], y[256:], 8, verbose=0) == pytest.approx(result.baseline, 1e-3)


@once
def test_gaps_are_fine_where_the_model_and_the_loss_handle_them():
    def masked(y, p):
        known = ~ops.isnan(y)
        return ops.mean(ops.where(known, ops.where(known, y, 0.0) - p, 0.0) ** 2, axis=-1)

    x, y = X.copy(), X[:, :2].copy()
    x[::5, 11], y[::7, 0] = np.nan, np.nan
    inputs = keras.Input((12,))
    model = keras.Model(inputs, layers.Dense(2)(layers.Dense(24, "relu")(inputs[:, :11])))
    compiled(model, loss=masked).fit(x, y, epochs=5, verbose=0)
    assert_tuned_and_smaller(compress(model, (x, y), validation_data=None, **QUICK))
    with pytest.raises(ValueError, match="loss on `train_data` is nan"):
        compress(compiled(model, loss="mse"), (x, y), validation_data=(X, X[:, :2]))


class Scaled(keras.Sequential):
    def predict(self, x, **options):
        return super().predict(x / 255, **options)


@once
def test_distance_is_that_of_the_models_own_predict():
    model = Scaled([keras.Input((12,)), *trained().layers])
    result = compress(model, 255 * X, validation_data=255 * X, epochs=0)
    before, after = (m.predict(255 * X, verbose=0) for m in (model, result.model))
    real = np.sqrt(np.mean((after - before) ** 2) / before.var(axis=0).mean())
    assert 0.02 < real == pytest.approx(result.score, rel=0.15)


class Residual(keras.Layer):
    def __init__(self, inner, **options):
        super().__init__(**options)
        self.inner = layers.deserialize(inner) if isinstance(inner, dict) else inner

    def call(self, x):
        return x + self.inner(x)

    def get_config(self):
        return {**super().get_config(), "inner": self.inner}


class Doubled(keras.Layer):
    def __init__(self, units):
        super().__init__()
        self.dense = layers.Dense(units, "relu")

    def call(self, x):
        return 2 * self.dense(x)


def test_layers_that_hold_shared_layers_or_take_no_kwargs(tmp_path):
    shared = layers.Dense(16, "tanh")
    stack = [Doubled(16), shared, Residual(shared), layers.Dense(3, "softmax")]
    model = compiled(keras.Sequential([keras.Input((12,)), *stack]))
    model.fit(*TRAIN, epochs=2, verbose=0)
    before = [ops.convert_to_numpy(v).copy() for v in (*model.weights, *model.metrics_variables)]
    result = compress(model, **QUICK)
    assert_tuned_and_smaller(result)
    after = [ops.convert_to_numpy(v) for v in (*model.weights, *model.metrics_variables)]
    assert_same_weights(after, before)
    assert result.model.layers[2].inner is result.model.layers[1] is not shared
    iobox.save_compact(result.model, tmp_path / "m.iobox")
    loaded = iobox.load_compact(tmp_path / "m.iobox", {"Doubled": Doubled, "Residual": Residual})
    assert np.array_equal(predict(loaded, X), predict(result.model, X))


@once
def test_what_cannot_be_copied_is_refused_with_its_cause():
    base = layers.Dense(12)

    class Global(keras.Layer):
        def __init__(self, **options):
            super().__init__(**options)
            self.base = base

        def call(self, x):
            return self.base(x)

    class Forgetful(layers.Dense):
        factor = 1.0

        def call(self, x):
            return self.factor * super().call(x)

    class Opaque(layers.Dense):
        def __init__(self, widths, **options):
            super().__init__(len(widths), **options)

    (forgetful := Forgetful(12)).factor = 3.0
    cases = {
        "very same": Global(),
        "leaves out a setting": forgetful,
        "from its config": Opaque("a"),
    }
    for cause, layer in cases.items():
        model = compiled(keras.Sequential([keras.Input((12,)), layer, layers.Dense(3, "softmax")]))
        before = model.get_weights()
        with pytest.raises(ValueError, match=cause):
            compress(model)
        assert_same_weights(model.get_weights(), before)


@pytest.mark.parametrize("change", ["int8", "LoRA"])
def test_inside_attention_lora_is_merged_and_quantized_layers_are_left_alone(change):
    attention, inputs = layers.MultiHeadAttention(2, 4), keras.Input((3, 4))
    hidden = layers.Dense(16, "relu")(inputs)
    model = keras.Model(inputs, layers.Dense(40)(attention(hidden, hidden)))
    for dense in (attention.query_dense, attention.value_dense):
        dense.quantize("int8") if change == "int8" else dense.enable_lora(2, b_initializer="ones")
    x = X.reshape(-1, 3, 4)
    before = predict(model, x)
    assert predict(iobox.remove_dead_units(model), x) == pytest.approx(before, abs=1e-5)
    if BACKEND == "tensorflow":
        result = compress(model, x, validation_data=None, epochs=0)
        assert any("query" in name for name in result.skipped) == (change == "int8")
        assert not any("lora" in weight.name for weight in result.model.weights)
        assert 0 < np.std(predict(result.model, x) - before) < 0.13 * before.std()


class Parallel(keras.utils.PyDataset):
    def __len__(self):
        return 16

    def __getitem__(self, index):
        return TRAIN[0][index::16], TRAIN[1][index::16]


@once
def test_no_thread_of_a_dataset_is_left_running():
    model, before = trained(), set(threading.enumerate())
    data = {"train": Parallel(workers=2), "validation_data": Parallel(workers=2)}
    assert_tuned_and_smaller(compress(model, **data, epochs=1, max_bytes=500))
    assert set(threading.enumerate()) <= before


@once
def test_batches_of_several_lengths():
    lengths = [2, 2, 2, 3, 4] * 4
    batches = [(X[i::20].reshape(-1, 4, 3)[:, :n], Y[i::20]) for i, n in enumerate(lengths)]
    stack = [
        layers.Dense(64, "relu"),
        layers.GlobalAveragePooling1D(),
        layers.UnitNormalization(),
        layers.Dense(3, "softmax"),
    ]
    model = compiled(keras.Sequential([keras.Input((None, 3)), *stack]))
    model.fit(X.reshape(-1, 4, 3), Y, epochs=3, verbose=0)
    assert_tuned_and_smaller(
        compress(model, (b for b in batches), validation_data=(b for b in batches), epochs=1)
    )


@once
@pytest.mark.parametrize("as_dataset", [False, True])
def test_withheld_rows_are_never_trained_on(as_dataset):
    import tensorflow as tf

    train = (
        tf.data.Dataset.from_tensor_slices(TRAIN).shuffle(512).batch(32) if as_dataset else TRAIN
    )
    data = prepare(mlp(), train, VALIDATION, {}, withhold=True)
    trained_on = {x for _ in range(3) for x in concatenate(stream(data.train)[0]).x[:, 0]}
    withheld = set(data.withheld[0].x[:, 0])
    assert (len(withheld), len(trained_on), withheld & trained_on) == (128, 384, set())
    assert prepare(mlp(), train, (np.tile(X, (7, 1)), np.tile(Y, 7)), {}, True).withheld == []


@once
def test_an_endless_dataset_of_few_rows_keeps_some_to_train_on():
    import tensorflow as tf

    train = tf.data.Dataset.from_tensor_slices((X[:40], Y[:40])).repeat().batch(32)
    data = prepare(mlp(), train, VALIDATION, {"steps_per_epoch": 50}, withhold=True)
    assert len(set(concatenate(stream(data.train)[0]).x[:, 0])) == 30


@once
def test_validation_rows_are_shuffled_and_streams_are_bounded(monkeypatch):
    rows = np.arange(100)
    data = prepare(mlp(), (X[:100], rows, rows), None, {}, withhold=False)
    (validation,) = data.validation
    assert sorted([*data.train[1], *validation.y]) == list(rows)
    assert np.array_equal(validation.x, X[validation.sample_weight])
    assert validation.size == 20 > validation.y.min() < 20 < validation.y.max()

    def endless():
        while True:
            yield TRAIN

    assert prepare(mlp(), endless(), VALIDATION, {"steps_per_epoch": 3}, False).steps == 3
    monkeypatch.setattr(sources, "_MOST_BATCHES", 5)
    with pytest.raises(ValueError, match="steps_per_epoch"):
        prepare(mlp(), endless(), VALIDATION, {}, False)
