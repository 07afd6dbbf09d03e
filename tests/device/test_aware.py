from pathlib import Path

import keras
import numpy as np
import pytest
from helpers import array, assert_same_weights, blobs, distinct, fit, mlp, once, predict
from keras import layers

import keras_iobox as iobox
from keras_iobox._device.layers import RoundActivations, RoundWeights
from keras_iobox._graph.layers import parts
from keras_iobox._graph.probes import weight_gradients


def error(found, expected):
    return np.sqrt(np.mean((found - expected) ** 2) / expected.var(axis=0).mean())


def inner(aware, name):
    return next(own for own in parts(aware) if own.name == name and hasattr(own, "kernel"))


def wrapped(kernel, bias, normalization=None, bits=8):
    layer = RoundWeights(layers.Dense(len(bias)), normalization, bits)
    layer.build((None, len(kernel)))
    layer.layer.set_weights([np.array(kernel), np.array(bias)])
    return layer


def test_weights_are_rounded_by_channel_with_the_normalization_folded_in():
    normalization = layers.BatchNormalization(epsilon=0)
    layer = wrapped([[0.7, -0.14], [0.26, 0.05]], [1.0, 0.0], normalization, bits=4)
    normalization.set_weights(np.array([[4, -1], [0.5, 0.1], [0.9, 0], [4, 1]]))
    levels, steps, bias_levels = map(array, layer.integers(0.01))
    assert levels.tolist()[0] == [7, 7]
    assert levels[1, 0] == 3
    assert steps == pytest.approx([0.2, 0.02])
    assert bias_levels.tolist() == [350, 500]


@pytest.mark.parametrize("grid", [[[3, -1], [5, 0]], [[7, -12], [100, 0]]])
def test_a_kernel_on_a_grid_keeps_its_levels(grid):
    levels, steps, _ = wrapped(np.multiply(grid, 0.1), [0.0, 0.0]).integers(1.0)
    assert array(levels).tolist() == grid
    assert array(steps) == pytest.approx([0.1, 0.1])


def test_activations_are_rounded_to_a_range_that_follows_training():
    layer = RoundActivations(lowest=-2.0)
    x = np.array([[-5.0, 0.014, 0.016, 10.0]], "float32")
    layer.build(x.shape)
    layer.range.assign([-1.0, 1.55])
    assert array(layer(x)[0])[0] == pytest.approx([-1, 0.01, 0.02, 1.55], abs=1e-6)
    assert array(layer(x, training=True)[1]) == pytest.approx([-1, 1.55])
    assert array(layer(3 * x, training=True)[1]) == pytest.approx([-1.4, 2.395])
    assert array(layer(x)[1])[0] == -2


def test_every_kind_of_layer_is_quantized_trained_and_saved(network, images, tmp_path, capsys):
    network.compile(keras.optimizers.SGD(0.2), {"head": "mse"}, jit_compile=False)
    before = network.get_weights()
    aware = iobox.quantize_aware(network, images)
    images = images[:48]  # As many as calibrate, since JAX compiles each operation for each shape.
    expected = predict(network, images)
    counted, compared = capsys.readouterr().out.splitlines()
    assert counted == f"{network.name}: 8 layers with 8-bit weights"
    assert "before training, outputs are off by 0." in compared
    assert float(aware.optimizer.learning_rate) == pytest.approx(0.02)
    outputs = predict(aware, images)
    assert 0 < error(outputs, expected) < 0.15
    assert distinct(outputs) < outputs.size * 0.8

    untrained = [array(weight) for weight in aware.trainable_weights]
    losses = aware.fit(images, expected + 1, batch_size=24, epochs=3, verbose=0).history["loss"]
    assert losses[-1] < losses[0] * 0.7
    for old, weight in zip(untrained, aware.trainable_weights, strict=True):
        assert (old != array(weight)).any(), weight.path
    assert_same_weights(network.get_weights(), before)

    aware.save(tmp_path / "aware.keras")
    loaded = keras.saving.load_model(tmp_path / "aware.keras")
    assert np.array_equal(predict(loaded, images), predict(aware, images))
    assert len(loaded.trainable_weights) == len(untrained)


def test_a_file_of_the_first_release_opens_whole():
    """Saved with Keras 3.12. Users have such files, so never write this one again."""
    aware = keras.saving.load_model(Path(__file__).with_name("aware.keras"))
    weights = aware.get_weights()
    assert (len(aware.layers), len(weights)) == (17, 15)
    assert sum(np.abs(weight).sum() for weight in weights) == pytest.approx(67.49187)
    x = 2 * np.sin(np.arange(24, dtype="float32") ** 2).reshape(3, 4, 2)
    assert (256 * predict(aware, x)).tolist() == [[56, 128, 72], [28, 77, 150], [26, 26, 204]]


def test_only_an_untrained_normalization_takes_batch_statistics():
    x, _ = blobs()
    stack = [layers.Dense(4), layers.BatchNormalization(), layers.Dense(4)]
    model = keras.Sequential([keras.Input((12,)), *stack, last := layers.BatchNormalization()])
    last.moving_mean.assign(np.ones(4))
    aware = iobox.quantize_aware(model, x, verbose=0)
    aware(x, training=True)
    new, trained = (own for own in parts(aware) if isinstance(own, layers.BatchNormalization))
    assert array(new.moving_mean).all()
    assert array(trained.moving_mean).tolist() == [1] * 4


@once
def test_a_normalization_does_not_amplify_updates():
    stack = [layers.Dense(2), normalization := layers.BatchNormalization(epsilon=1e-6)]
    model, x = keras.Sequential([keras.Input((12,)), *stack]), blobs()[0]
    model.weights[0].assign(array(model.weights[0]) * [0.002, 2])
    normalization.set_weights(np.array([[1, 1], [0, 0], [0.001, 1], [3e-6, 4]]))
    aware = iobox.quantize_aware(model, x, verbose=0)
    (wrapper,) = (own for own in aware.layers if isinstance(own, RoundWeights))
    assert array(wrapper.folded()[0]) == pytest.approx([1, 0.5])  # They were 500 and 0.5.
    assert error(predict(aware, x), predict(model, x)) < 0.05


def test_zeros_and_shared_values_are_made_and_kept():
    model = mlp()
    fit(model, iobox.PruneWeights(0.5, layers="first", verbose=0))
    aware = iobox.quantize_aware(model, blobs(), weight_bits=4, verbose=0)
    cluster = iobox.ClusterAfter(4, layers=["first", "second"], start_from_epoch=1, verbose=0)
    assert fit(aware, cluster).history["accuracy"][-1] > 0.9
    pruned = array(model.get_layer("first").kernel) == 0
    assert pruned.mean() == 0.5
    assert not array(inner(aware, "first").kernel)[pruned].any()
    assert distinct(inner(aware, "second").kernel) == 4


def test_units_are_removed_through_a_gate_and_a_normalization(images):
    stack = [layers.Conv2D(8, 3, name="wide"), layers.BatchNormalization()]
    stack += [layers.Activation("silu"), layers.Rescaling(0.5), layers.Conv2D(4, 1)]
    stack += [layers.BatchNormalization(gamma_initializer=keras.initializers.Constant(5))]
    stack += [layers.Conv2D(1, 1)]
    model = keras.Sequential([keras.Input((6, 6, 3)), *stack])
    for layer in stack[0], stack[4]:  # Each filter gets a twin, so that half can go at no cost.
        layer.kernel.assign(np.tile(array(layer.kernel)[..., : layer.filters // 2], 2))
    stack[1].moving_mean.assign(np.tile([0.1, 0.2, 0.3, 0.4], 2))
    aware = iobox.quantize_aware(model, images, verbose=0)
    narrow = iobox.prune_units(aware, images, fraction=0.5, verbose=0)
    wrapper = narrow.get_layer("wide_int8")
    assert sorted(array(wrapper.normalization.moving_mean)) == pytest.approx([0.1, 0.2, 0.3, 0.4])
    assert error(predict(narrow, images), predict(model, images)) < 0.1


def test_kernels_have_gradients_in_inference():
    """Pruning and clustering weigh a kernel's channels by these."""
    layer, x = wrapped([[0.3], [0.52]], [0.0]), np.array([[1.0, 2.0]], "float32")
    inputs = keras.ops.convert_to_tensor(x), keras.ops.convert_to_tensor([0.0, 2.0])
    (slopes,) = weight_gradients([layer.layer.kernel], lambda: keras.ops.sum(layer(*inputs)))
    slopes = keras.ops.convert_to_numpy(slopes)
    assert slopes.tolist() == [[1], [2]]


class Gated(keras.Model):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.shared, self.folded = layers.Dense(4), layers.BatchNormalization()
        self.stepwise = layers.TimeDistributed(layers.Dense(4, "sigmoid"))
        self.late = layers.BatchNormalization(moving_mean_initializer="ones")

    def call(self, x):
        a, b = (self.folded(self.shared(x[key])) for key in "ab")
        mixed = (1 - self.stepwise(a)) * -b
        return self.late(keras.ops.reshape(mixed, (keras.ops.shape(mixed)[0], -1)))


@once
@pytest.mark.filterwarnings("error:When providing")
def test_everyday_idioms_leave_nothing_in_float(capsys):
    x = dict(zip("ab", blobs()[0].reshape(2, -1, 2, 6), strict=True))
    expected = predict(model := Gated(), x)
    aware = iobox.quantize_aware(model, x)
    assert "skipped" not in capsys.readouterr().out
    assert aware.get_layer(f"{model.shared.name}_int8").normalization is not None
    assert error(predict(aware, x), expected) < 0.1


@once
def test_uneven_channels_are_evened_out_through_a_gate(images):
    stack = [layers.Conv2D(8, 1, activation="hard_silu"), layers.DepthwiseConv2D(3)]
    model = keras.Sequential([keras.Input((6, 6, 3)), *stack])
    weights = model.get_weights()
    weights[0][..., 0] *= 1000
    weights[2][:, :, 0] /= 1000
    model.set_weights(weights)
    aware = iobox.quantize_aware(model, images, verbose=0)
    assert error(predict(aware, images), predict(model, images)) < 0.1


@once
def test_what_stays_in_float_is_listed(capsys):
    stack = [layers.Dense(8, name="in"), layers.LayerNormalization(name="norm")]
    model = keras.Sequential([keras.Input((12,)), *stack, layers.Dense(4, name="out")])
    x, _ = blobs()
    aware = iobox.quantize_aware(model, x, layers=["in", "norm"])
    printed = capsys.readouterr().out
    assert "skipped norm: this LayerNormalization has no int8 form" in printed
    assert "skipped out: `layers` leaves it out" in printed
    assert distinct(predict(aware, x)) > 256


class Subclassed(keras.Model):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.dense = layers.Dense(8)

    def call(self, x):
        return keras.ops.tanh(self.dense(x))


class OwnStep(Subclassed):
    def train_step(self, *arguments):
        return super().train_step(*arguments)


class Forgetful(keras.Layer):
    def __init__(self, factor=1, **kwargs):
        super().__init__(**kwargs)
        self.factor = factor

    def build(self, shape):
        self.scale = self.add_weight(shape=(), initializer="ones")

    def call(self, x):
        return x * self.scale * self.factor

    def get_config(self):
        return {"name": self.name}


@once
def test_a_subclassed_model_is_followed():
    x, _ = blobs()
    expected = predict(model := Subclassed(), x)
    found = predict(iobox.quantize_aware(model, x, verbose=0), x)
    assert error(found, expected) < 0.05
    assert found * 128 == pytest.approx(np.rint(found * 128), abs=1e-4)


@once
def test_what_cannot_be_done_is_refused():
    x, _ = blobs()
    (own_step := OwnStep())(x)
    forgetful = keras.Sequential([keras.Input((12,)), layers.Dense(2), Forgetful(3)])
    for model, data, options, message in [
        (mlp(), x, {"weight_bits": 1}, "`weight_bits` must be one of"),
        (mlp(), x, {"layers": "frist"}, "not a layer"),
        (mlp(), x, {"layers": lambda layer: False}, "No layer with weights"),
        (mlp(), x[:, :5], {}, "`data` does not fit"),
        (iobox.quantize_aware(mlp(), x), x, {}, "already"),
        (own_step, x, {}, "its own `train_step`"),
        (forgetful, x, {}, "gives other outputs"),
    ]:
        with pytest.raises(ValueError, match=message):
            iobox.quantize_aware(model, data, **options)
