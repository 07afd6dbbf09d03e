import architectures as zoo
import keras
import numpy as np
import pytest
from helpers import BACKEND, array, assert_same_weights, blobs, compiled, fit, mlp, predict
from keras import layers

import keras_iobox as iobox
from keras_iobox._graph.units import Units


def assert_narrower_and_equal(model, x):
    before = model.get_weights()
    small = iobox.remove_dead_units(model)
    expected = predict(model, x)
    assert expected.std(axis=0).max() > 1e-3 * abs(expected).max()
    assert predict(small, x) == pytest.approx(expected, abs=1e-4 * float(abs(expected).max()))
    assert small.count_params() < model.count_params()
    assert_same_weights(model.get_weights(), before)
    return small


@pytest.mark.parametrize("seed", range(len(zoo.BLOCKS)))
def test_random_graphs_predict_the_same(seed):
    rng, names = np.random.default_rng(seed), list(zoo.BLOCKS)
    blocks = rng.permutation([names[seed], *rng.choice(names, 2)])
    model = zoo.silence(zoo.randomize(zoo.image_model(blocks, seed % 2), rng), rng)
    assert_narrower_and_equal(model, zoo.inputs_for(model, rng))


@pytest.mark.parametrize("name", zoo.BLOCKS)
def test_each_block_is_followed_or_pinned_with_a_reason(name):
    pinned = list(Units(zoo.image_model([name])).pinned.values())
    reason = {
        "spatial gate": "broadcasts it",
        "per-channel constant": "constant for each channel",
        "channel mean": "reduces across channels",
        "softmax": "may mix channels",
        "layer norm": "normalizes across channels",
        "lambda": "no rule describes it",
    }.get(name)
    assert pinned.pop() == "it is an output of the model"
    assert [reason in text for text in pinned] == [True] * bool(reason)


@pytest.mark.parametrize("build", [zoo.transformer, zoo.recurrent, zoo.other_ranks])
def test_other_architectures_predict_the_same_also_once_saved(build, tmp_path):
    rng = np.random.default_rng(0)
    model = zoo.silence(zoo.randomize(build(), rng), rng)
    small = assert_narrower_and_equal(model, x := zoo.inputs_for(model, rng))
    small.save(tmp_path / "m.keras")
    reopened = keras.models.load_model(tmp_path / "m.keras")
    assert predict(reopened, x) == pytest.approx(predict(small, x))


@pytest.mark.skipif(BACKEND == "tensorflow", reason="its CPU kernels lack channels_first")
def test_channels_first():
    first = {"data_format": "channels_first"}
    stack = [
        layers.Conv2D(8, 3, **first),
        layers.BatchNormalization(1),
        layers.Conv2D(6, 2, **first),
    ]
    stack += [layers.MaxPooling2D(**first), layers.Flatten(**first), layers.Dense(3)]
    rng = np.random.default_rng(0)
    model = zoo.randomize(keras.Sequential([keras.Input((3, 8, 8)), *stack]), rng)
    stack[2].kernel.assign(array(stack[2].kernel) * (np.arange(8) > 2)[:, None])
    stack[5].kernel.assign(array(stack[5].kernel) * np.tile(np.arange(6) != 1, 4)[:, None])
    small = assert_narrower_and_equal(model, zoo.inputs_for(model, rng))
    assert (small.layers[0].filters, small.layers[2].filters) == (5, 5)


@pytest.mark.parametrize("name", ["MobileNetV2", "ResNet50", "EfficientNetB0", "DenseNet121"])
@pytest.mark.slow
def test_keras_applications(name):
    if BACKEND == "jax":
        pytest.skip("JAX compiles each of their hundreds of eager operations")
    rng = np.random.default_rng(0)
    build = getattr(keras.applications, name)
    model = build(weights=None, input_shape=(64, 64, 3), classes=5, classifier_activation=None)
    x = zoo.inputs_for(zoo.silence(zoo.randomize(model, rng), rng, 0.3), rng) * 50
    for layer in model.layers:
        layer.momentum = 0.0
    model(keras.ops.convert_to_tensor(x), training=True)  # Takes BatchNorm statistics from x.
    assert assert_narrower_and_equal(model, x).count_params() < 0.7 * model.count_params()


@pytest.mark.parametrize("activation", ["sigmoid", "relu", "softplus"])
@pytest.mark.parametrize("use_bias", [True, False])
def test_a_constant_unit_is_folded_into_the_next_bias_if_there_is_one(activation, use_bias):
    stack = [
        layers.Dense(4, activation, bias_initializer="ones"),
        layers.Dense(3, use_bias=use_bias),
    ]
    model = keras.Sequential([keras.Input((12,)), *stack])
    stack[0].kernel.assign(array(stack[0].kernel) * [1, 0, 0, 1])
    small = iobox.remove_dead_units(model)
    assert small.layers[0].units == (2 if use_bias else 4)
    assert predict(small, blobs()[0]) == pytest.approx(predict(model, blobs()[0]), abs=1e-5)


def test_death_spreads_backwards_and_one_unit_always_stays():
    model = mlp()
    model.layers[2].kernel.assign(np.zeros((16, 3)))
    model.layers[1].kernel.assign(np.eye(24, 16))
    assert [layer.units for layer in iobox.remove_dead_units(model).layers] == [1, 1, 3]


def test_settings_carry_over_and_the_copy_trains_alone():
    def own_activation(x):
        return keras.ops.softmax(x)

    def own_loss(y, p):
        return keras.losses.sparse_categorical_crossentropy(y, p)

    options = {
        "kernel_regularizer": "l2",
        "activity_regularizer": "l1",
        "bias_constraint": "non_neg",
    }
    stack = [
        layers.Normalization(name="scale"),
        layers.Dense(6, name="a", trainable=False, dtype="mixed_float16"),
    ]
    stack += [layers.Dense(6, name="b", **options)]
    stack += [layers.Dense(3, own_activation, name="c")]
    stack[0].adapt(blobs()[0] * 3)
    model = keras.Sequential([keras.Input((12,), name="in"), *stack], name="net")
    compiled(model, keras.optimizers.SGD(0.125), own_loss)
    stack[3].kernel.assign(array(stack[3].kernel) * (np.arange(6) > 1)[:, None])
    small, before = iobox.remove_dead_units(model), model.get_weights()
    assert predict(small, blobs()[0]) == pytest.approx(predict(model, blobs()[0]), abs=2e-3)
    for old, new in zip(model.layers, small.layers, strict=True):
        assert {**old.get_config(), "units": 0} == {**new.get_config(), "units": 0}
    assert (small.name, small.loss, small.layers[2].units) == ("net", own_loss, 4)
    assert small.optimizer is not model.optimizer
    assert small.optimizer.get_config() == model.optimizer.get_config()
    losses = fit(small, epochs=3).history["loss"]
    assert losses[-1] < losses[0]
    assert_same_weights(model.get_weights(), before)


def test_a_custom_layer_blocks_removal_until_it_has_a_rule():
    class Scale(layers.Layer):
        def build(self, shape):
            self.gamma = self.add_weight(shape[-1:], "random_normal")

        def call(self, x):
            return x * self.gamma

    def scale_rule(layer, flow):
        slots = flow.input(axis=-1)
        flow.carry(layer.gamma, slots)
        flow.output(slots, axis=-1)

    model = keras.Sequential([keras.Input((12,)), layers.Dense(6), Scale(), layers.Dense(3)])
    model.layers[2].kernel.assign(array(model.layers[2].kernel) * (np.arange(6) > 1)[:, None])
    assert iobox.remove_dead_units(model).layers[0].units == 6
    iobox.register_rule(Scale, scale_rule)
    assert assert_narrower_and_equal(model, blobs()[0]).layers[0].units == 4


class Task(keras.Model):
    """A Functional subclass in the manner of KerasHub, which holds a layer outside its graph."""

    def __init__(self, **options):
        inputs, hidden = keras.Input((3,)), layers.Dense(4)
        super().__init__(inputs, layers.Dense(2)(hidden(inputs)), **options)
        self.unused = layers.Dropout(0.5)

    def get_config(self):
        return {"name": self.name}


class Preprocessing(Task):
    def predict(self, x, **options):
        return super().predict(x / 255, **options)


@pytest.mark.parametrize("kind", [Task, Preprocessing])
def test_a_functional_subclass_keeps_its_predictions(kind):
    model, x = kind(), np.ones((2, 3), "float32")
    model.layers[2].kernel.assign(np.eye(4, 2) + np.eye(4, 2, -1))
    small = iobox.remove_dead_units(model)
    assert small.count_params() == 20
    assert small.predict(x, verbose=0) == pytest.approx(model.predict(x, verbose=0), abs=1e-6)


class OwnLoss(Task):
    def compute_loss(self, x, y, y_pred, sample_weight=None, training=True):
        return 7 + keras.ops.mean(y_pred * 0)


def test_a_functional_subclass_keeps_its_loss():
    (model := OwnLoss()).compile("sgd")
    x = np.ones((2, 3), "float32")
    assert iobox.remove_dead_units(model).evaluate(x, x[:, :2], verbose=0) == 7


def with_constant_units(units, value, inputs=12):
    """A layer whose first half of the units always gives relu(value)."""
    layer = layers.Dense(units, "relu", bias_initializer=keras.initializers.Constant(value))
    layer.build((None, inputs))
    layer.kernel.assign(array(layer.kernel) * (np.arange(units) >= units // 2))
    return layer


@pytest.mark.parametrize(
    ("between", "value", "width"),
    [
        (lambda x: layers.Dropout(0.5)(x, training=True), 3.0, 8),
        (layers.Dropout(0.01), 3.0, 8),
        (layers.Dropout(0.5), -1.0, 4),
        (layers.GaussianNoise(0.1), -1.0, 8),
        (layers.BatchNormalization(), 3.0, 8),
        (layers.BatchNormalization(), -1.0, 4),
    ],
)
def test_a_unit_that_is_constant_only_in_inference_stays(between, value, width):
    inputs = keras.Input((12,))
    model = keras.Model(inputs, layers.Dense(3)(between(with_constant_units(8, value)(inputs))))
    assert iobox.remove_dead_units(model).layers[1].units == width


def test_a_constant_unit_under_a_mask_stays():
    tokens = keras.Input((6,), dtype="int32")
    embedded = layers.Embedding(20, 8, mask_zero=True)(tokens)
    gated = layers.Multiply()([with_constant_units(8, 2.0, 8)(embedded) for _ in range(2)])
    model, x = keras.Model(tokens, layers.Dense(3)(gated)), np.array([[3, 4, 5, 6, 0, 0]])
    assert predict(iobox.remove_dead_units(model), x) == pytest.approx(predict(model, x), abs=1e-5)


def test_a_constant_unit_stays_under_a_mask_that_random_inputs_do_not_set():
    masked = layers.Masking(-9.0)(steps := keras.Input((2, 8)))
    gated = layers.Multiply()([with_constant_units(8, 2.0, 8)(masked) for _ in range(2)])
    model, x = keras.Model(steps, layers.Dense(3)(gated)), np.full((1, 2, 8), -9, "float32")
    assert predict(iobox.remove_dead_units(model), x) == pytest.approx(predict(model, x), abs=1e-5)


@pytest.mark.skipif(
    "renorm" not in layers.BatchNormalization().get_config(), reason="this Keras has no renorm"
)
def test_a_constant_is_not_moved_into_the_statistics_of_renorm():
    norm = layers.BatchNormalization(renorm=True, momentum=0.0, renorm_momentum=0.0)
    stack = [with_constant_units(8, 3.0), layers.Dense(6, use_bias=False), norm, layers.Dense(3)]
    model, x = keras.Sequential([keras.Input((12,)), *stack]), blobs()[0]
    model(x, training=True)
    small = iobox.remove_dead_units(model)
    assert array(small(x, training=True)) == pytest.approx(array(model(x, training=True)), abs=1e-4)


def test_a_copy_that_predicts_otherwise_is_an_error():
    class Centre(layers.Layer):
        def call(self, x):
            return x - keras.ops.mean(x, axis=-1, keepdims=True)

    iobox.register_rule(Centre, lambda layer, flow: flow.output(flow.input()))
    model = keras.Sequential([keras.Input((12,)), layers.Dense(6), Centre(), layers.Dense(3)])
    model.layers[2].kernel.assign(array(model.layers[2].kernel) * (np.arange(6) > 2)[:, None])
    with pytest.raises(ValueError, match=r"in inference, output 0 differs by \d+.*register_rule"):
        iobox.remove_dead_units(model)


class Above(keras.Metric):
    """Its config has no `level`."""

    def __init__(self, level=0.0):
        super().__init__(name="above")
        self.level, self.mean = level, keras.metrics.Mean()

    def update_state(self, y_true, y_pred, sample_weight=None):
        self.mean.update_state(keras.ops.cast(y_pred > self.level, "float32"))

    def result(self):
        return self.mean.result()


def test_the_copy_has_metrics_of_its_own():
    (x, y), model = blobs(), keras.Sequential([keras.Input((12,)), layers.Dense(1, "sigmoid")])
    model.compile(loss="mse", metrics=[keras.metrics.AUC(), keras.metrics.Recall(0.3), Above(0.7)])
    small = iobox.remove_dead_units(model)
    expected = model.evaluate(x[:99], y[:99] == 1, verbose=0)
    model.evaluate(-x, y == 1, verbose=0)
    states = [array(variable).copy() for variable in model.metrics_variables]
    assert small.evaluate(x[:99], y[:99] == 1, verbose=0) == pytest.approx(expected)
    assert_same_weights(list(map(array, model.metrics_variables)), states)
