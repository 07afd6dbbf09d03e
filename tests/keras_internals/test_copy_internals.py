"""These fail when Keras changes the undocumented behaviour that the package leans on."""

import keras
import numpy as np
import pytest
from helpers import array, mlp
from keras import layers

from keras_iobox._keras_internals import copies


class Scale(keras.Layer):
    def __init__(self, factor):
        super().__init__()
        self.factor = factor

    def build(self, shape):
        self.drawn, self.default = self.add_weight((2,), "he_normal"), self.add_weight((2,))
        self.ones = self.add_weight(shape=(2,), initializer="ones")


def again(layer):
    return keras.layers.deserialize(keras.layers.serialize(layer))


def test_a_layer_holds_the_functions_that_it_was_given():
    def own(x):
        return x

    found = copies.custom_objects([layers.Dense(2, own), Scale(2)])
    assert (found["own"], found["Scale"], "Dense" in found) == (own, Scale, False)


def test_an_edited_config_keeps_the_constructors_arguments():
    with copies.edited_config(layer := Scale(2), lambda config: config | {"extra": 1}):
        config = keras.layers.serialize(layer)["config"]
    assert (config["factor"], config["extra"]) == (2, 1)
    assert "extra" not in layer.get_config()


def test_a_model_can_be_serialized_uncompiled():
    with copies.serialized_uncompiled(model := mlp()):
        assert not again(model).compiled
    assert again(model).compiled


def test_an_unbuilt_config_takes_narrower_inputs():
    (layer := layers.Bidirectional(layers.GRU(2))).build((None, 3, 5))
    (twin := layers.Bidirectional.from_config(copies.unbuilt_config(layer))).build((None, 3, 4))
    assert twin.weights[0].shape == twin.weights[3].shape == (4, 6)


@pytest.mark.parametrize(
    ("layer", "non_zeros"),
    [
        (lambda: layers.SeparableConv1D(2, 1), 0),
        (lambda: layers.Bidirectional(layers.GRU(2)), 0),
        (lambda: layers.MultiHeadAttention(2, 2), 0),
        (lambda: Scale(2), 2),
    ],
)
def test_nothing_is_drawn_and_the_config_stays(layer, non_zeros):
    layer, shape = layer(), (None, 3, 4)
    initializer = layer.get_config().get("kernel_initializer")
    with copies.zeros_for_random_weights():
        layer.build(*[shape] * (2 if isinstance(layer, layers.MultiHeadAttention) else 1))
    assert layer.weights
    assert sum(map(np.count_nonzero, layer.get_weights())) == non_zeros
    assert layer.get_config().get("kernel_initializer") == initializer


def test_a_copy_draws_the_same_noise():
    layer, twin = layers.Dropout(0.5, seed=1), layers.Dropout(0.5, seed=2)
    x = np.ones((1, 64), "float32")
    copies.copy_seeds(layer, twin)
    assert np.array_equal(array(layer(x, training=True)), array(twin(x, training=True)))


@pytest.mark.parametrize(
    "layer",
    [
        layers.Normalization,
        layers.IntegerLookup,
        lambda: layers.IntegerLookup(output_mode="tf_idf"),
    ],
)
def test_a_copy_has_what_adapt_found(layer):
    x = np.array([[3, 4], [3, 9], [5, 3]])
    (layer := layer()).adapt(x)
    twin = again(layer)
    twin.set_weights(layer.get_weights())
    copies.copy_adapted_state(layer, twin)
    assert array(twin(x)) == pytest.approx(array(layer(x)))


def test_a_fresh_metric_has_its_own_sums():
    (metric := keras.metrics.Mean()).update_state([2.0])
    (twin := copies.fresh_metric(metric)).update_state([6.0])
    assert (float(metric.result()), float(twin.result())) == (2, 6)
    twin.reset_state()
    assert (float(metric.result()), float(twin.result())) == (2, 0)


def test_what_a_models_own_compile_keeps():
    model, twin = mlp(), mlp()
    model.critic, model.margin = keras.optimizers.SGD(), 3
    copies.copy_compile_attributes(model, twin, lambda optimizer: "fresh")
    assert (twin.critic, twin.margin) == ("fresh", 3)
    assert twin.optimizer != "fresh"
