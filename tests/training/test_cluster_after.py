import keras
import numpy as np
import pytest
from helpers import QUICKEST, array, blobs, compiled, distinct, fit, kernel, mlp, once, python
from keras import layers

import keras_iobox as iobox


def groups(values):
    """Each weight's first equal, which names its group whatever the group's value."""
    _, first, inverse = np.unique(values, return_index=True, return_inverse=True)
    return first[inverse].ravel().tolist()


def test_fine_tuning_wins_back_what_clustering_lost():
    model = mlp()
    fit(model, epochs=3)
    trained = model.get_weights()
    fit(model, iobox.ClusterAfter(2), epochs=0)
    clustered_loss = model.evaluate(*blobs(), verbose=0)[0]
    model.set_weights(trained)
    fit(model, iobox.ClusterAfter(2, start_from_epoch=0), epochs=12)
    assert model.evaluate(*blobs(), verbose=0)[0] < 0.6 * clustered_loss
    assert [distinct(layer.kernel) for layer in model.layers] == [2, 2, 2]
    assert distinct(model.layers[0].bias) > 2


@once
def test_centroids_learn_to_the_end_and_weights_regroup_until_the_last_steps():
    model, seen = mlp(), []
    watch = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda *_: seen.append(kernel(model, "second"))
    )
    fit(model, watch, iobox.ClusterAfter(4, start_from_epoch=0), epochs=8)
    assert groups(seen[0]) != groups(seen[4])
    assert groups(seen[-2]) == groups(seen[-1])
    assert abs(seen[-2] - seen[-1]).min() > 0


class Custom(layers.Layer):
    def build(self, shape):
        self.w = self.add_weight((shape[-1], 6), "glorot_uniform")

    def call(self, x):
        return keras.ops.matmul(x, self.w)


def test_every_kind_of_kernel_is_clustered_and_nothing_else():
    tokens = keras.Input((6,), dtype="int32")
    x = layers.Embedding(10, 8)(tokens)
    x = layers.MultiHeadAttention(2, 4)(x, x)
    x = layers.Bidirectional(layers.GRU(4, return_sequences=True))(layers.PReLU()(x))
    x = layers.SeparableConv1D(6, 3)(layers.DepthwiseConv1D(2)(layers.Conv1DTranspose(6, 2)(x)))
    x = keras.Sequential([layers.Conv1D(4, 2), layers.Flatten(), Custom()])(x)
    model = compiled(keras.Model(tokens, x), loss="mse")
    rng, cluster = np.random.default_rng(0), iobox.ClusterAfter(4, start_from_epoch=0)
    data = rng.integers(10, size=(32, 6)), rng.normal(size=(32, 6))
    model.fit(*data, batch_size=16, callbacks=[cluster], verbose=0)
    assert len(cluster.result.kernels) == 15
    for weight in model.weights:
        if weight.name == "alpha" or weight.path.endswith("value/bias"):
            assert distinct(weight) > 4
        elif weight.name != "bias":
            assert distinct(weight) <= 4


def test_per_channel():
    fit(model := mlp(), iobox.ClusterAfter(3, per_channel=True))
    assert max(map(distinct, kernel(model, "second").T)) == 3
    assert distinct(kernel(model, "second")) > 40


def test_zeros_stay_and_count_as_one_value_and_groups_survive_any_later_stage():
    model = mlp()
    zeros = np.random.default_rng(0).random((24, 16)) < 0.5
    model.layers[1].kernel.assign(np.where(zeros, 0, kernel(model, "second")))
    fit(model, iobox.ClusterAfter(5))
    before = kernel(model, "second")
    assert distinct(before) == 5
    for stage in (iobox.ClusterAfter(8), iobox.InOutBoxCallback()):
        fit(model, stage)
        assert ((kernel(model, "second") == 0) == zeros).all()
        assert groups(kernel(model, "second")) == groups(before)
    assert not np.array_equal(kernel(model, "second"), before)


@pytest.mark.parametrize("initializer", ["zeros", "identity", "ones"])
def test_a_kernel_that_starts_blank_still_trains(initializer):
    model = mlp(second={"kernel_initializer": initializer, "bias_initializer": "ones"})
    fit(model, iobox.ClusterAfter(4, start_from_epoch=0), epochs=10)
    assert distinct(kernel(model, "second")) == 4
    assert model.evaluate(*blobs(), verbose=0)[1] > 0.6


def test_frozen_kernels_are_skipped_and_reported():
    model = mlp(first={"trainable": False})
    before = kernel(model, "first")
    fit(model, cluster := iobox.ClusterAfter(4))
    assert cluster.result.skipped == {"first/kernel": "it is frozen"}
    assert np.array_equal(kernel(model, "first"), before)


@pytest.mark.parametrize(
    "constraint",
    [keras.constraints.NonNeg(), keras.constraints.MaxNorm(0.7), iobox.InOutBox(0.4, 0.05)],
)
def test_the_users_constraint_holds_with_the_clusters(constraint):
    model = mlp(second={"kernel_constraint": constraint})
    fit(model, iobox.ClusterAfter(4), epochs=8)
    weights = kernel(model, "second")
    assert distinct(weights) <= 4
    assert array(constraint(keras.ops.array(weights))) == pytest.approx(weights, abs=1e-4)
    assert model.layers[1].kernel.constraint is constraint


@once
def test_tfmots_initializers_are_used_and_leave_tf_keras_alone():
    script = """
import os, numpy as np, keras, keras_iobox as iobox
for init in ("linear", "density", "kmeans++"):
    model = keras.Sequential([keras.Input((9,)), keras.layers.Dense(1)])
    model.layers[0].kernel.assign(np.float32([1, 1.1, 1.2, 1.3, 3.2, 4, 5.1, 6.9, 7])[:, None])
    model.compile("sgd", "mse")
    stage = iobox.ClusterAfter(4, init=init)
    model.fit(np.ones((2, 9)), np.ones(2), epochs=0, callbacks=[stage], verbose=0)
    values = np.unique(model.get_weights()[0])
    assert 2 <= len(values) <= 4
    assert init != "linear" or values.tolist() == [1, 3, 5, 7]
import tensorflow as tf
print(tf.keras.Model is keras.Model, os.environ.get("TF_USE_LEGACY_KERAS"))
"""
    assert python("-c", script, KERAS_BACKEND=QUICKEST).split() == ["True", "None"]
