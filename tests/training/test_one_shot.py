import keras
import numpy as np
import pytest
from helpers import array, assert_same_weights, blobs, distinct, fit, kernel, mlp, once, predict
from keras import layers

import keras_iobox as iobox

X, Y = blobs()


def uncompiled(model):
    return keras.Model(model.inputs[0], model.outputs[0])


def test_prune_units_gives_what_the_callback_and_surgery_give(capsys):
    model = mlp()
    before = model.get_weights()
    narrow = iobox.prune_units(uncompiled(model), X, fraction=0.5)
    assert_same_weights(model.get_weights(), before)
    printed = capsys.readouterr().out
    assert "20 of 40 units" in printed
    assert "skipped last: it is an output" in printed
    fit(model, iobox.PruneHiddenUnits(X, fraction=0.5), epochs=0)
    assert_same_weights(narrow.get_weights(), iobox.remove_dead_units(model).get_weights())
    assert (narrow.count_params(), narrow.compiled) == (13 * 12 + 13 * 8 + 9 * 3, False)


def test_cluster_weights_gives_what_the_callback_gives():
    model = mlp()
    before = model.get_weights()
    tied = iobox.cluster_weights(model, 6, verbose=0)
    assert_same_weights(model.get_weights(), before)
    fit(model, iobox.ClusterAfter(6), epochs=0)
    assert_same_weights(tied.get_weights(), model.get_weights())
    fit(tied, iobox.InOutBoxCallback())
    assert distinct(kernel(tied, "second")) == 6


@once
@pytest.mark.parametrize("kind", ["layer", "name", "predicate"])
def test_layers_are_chosen_in_the_original(kind):
    model = mlp()
    second = model.get_layer("second")
    choice = {"layer": [second], "name": "second", "predicate": lambda layer: layer is second}[kind]
    tied = iobox.cluster_weights(model, 4, layers=choice, verbose=0)
    assert [distinct(layer.kernel) for layer in tied.layers] == [288, 4, 48]
    narrow = iobox.prune_units(model, X, fraction=0.5, layers=choice, verbose=0)
    assert [layer.units for layer in narrow.layers] == [24, 8, 3]


@once
def test_a_subclassed_model_is_clustered():
    class Net(keras.Model):
        def __init__(self, **kwargs):
            super().__init__(**kwargs)
            self.hidden, self.head = layers.Dense(8), layers.Dense(2)

        def call(self, x):
            return self.head(self.hidden(x))

    (model := Net())(X)
    tied = iobox.cluster_weights(model, 3, verbose=0)
    assert (distinct(tied.hidden.kernel), distinct(model.hidden.kernel)) == (3, 96)


@pytest.mark.parametrize(
    ("layer", "scaled"),
    [
        (lambda: layers.Conv2DTranspose(8, 5), (8, 1)),
        (lambda: layers.DepthwiseConv2D(5), (8, 1)),
        (lambda: layers.DepthwiseConv2D(5, depth_multiplier=2), (8, 2)),
    ],
)
def test_per_channel_takes_the_output_channels(layer, scaled):
    model = keras.Sequential([keras.Input((6, 6, 8)), convolution := layer()])
    scales = np.logspace(-2, 2, np.prod(scaled)).reshape(scaled)
    convolution.kernel.assign(array(convolution.kernel) * scales)
    x = np.random.default_rng(0).normal(size=(8, 6, 6, 8)).astype("float32")
    tied = iobox.cluster_weights(model, 8, data=x, per_channel=True, verbose=0)
    before, after = (array(own(x)).reshape(-1, scales.size) for own in (model, tied))
    assert 0.02 < ((after - before).std(axis=0) / before.std(axis=0)).max() < 0.2


@once
def test_data_shows_which_small_rows_matter_and_without_it_a_warning_says_so():
    model, scales = mlp(), np.logspace(0, 3, 12, dtype="float32")
    model.layers[0].kernel.assign(kernel(model, "first") / scales[:, None])

    def damage(**options):
        tied = iobox.cluster_weights(model, verbose=0, **options)
        return abs(predict(tied, X * scales) - predict(model, X * scales)).mean()

    with pytest.warns(UserWarning, match="first/kernel.*`data=`"):
        blind = damage()
    assert damage(data=X * scales) < blind / 2


@once
@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: iobox.cluster_weights(mlp(), 1), "at least 2"),
        (lambda: iobox.cluster_weights(mlp(), data=X[:, :5]), r"`data` does not fit.*\(None, 12\)"),
        (lambda: iobox.cluster_weights(mlp(), layers="frist"), "not a layer"),
        (lambda: iobox.cluster_weights(keras.Sequential([layers.Dense(2)])), "not built"),
        (lambda: iobox.prune_units(mlp(), X[:, :5]), "does not fit"),
        (lambda: iobox.prune_units(uncompiled(mlp()), (X, Y), method="badness"), "compile"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()
