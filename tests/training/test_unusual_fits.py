import keras
import numpy as np
import pytest
from helpers import blobs, compiled, distinct, fit, kernel, mlp, once, predict
from keras import layers

import keras_iobox as iobox

X, Y = blobs()


class Autoencoder(keras.Model):
    """As on keras.io, it has a `train_step` and no `call`."""

    def __init__(self, encoder):
        super().__init__()
        self.encoder = encoder
        self.decoder = keras.Sequential([keras.Input((4,)), layers.Dense(12)])
        self.compile("sgd")

    def train_step(self, x):
        import tensorflow as tf

        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((self.decoder(self.encoder(x)) - x) ** 2)
        self.optimizer.apply(tape.gradient(loss, self.weights), self.weights)
        return {"loss": loss}


@once
def test_a_model_with_no_call():
    stack = [keras.Input((12,)), layers.Dense(8, name="first"), layers.Dense(4)]
    model, box = Autoencoder(keras.Sequential(stack, name="encoder")), iobox.InOutBoxCallback()
    model.fit(X, callbacks=[box, iobox.ClusterAfter(4)], verbose=0)
    assert list(box.result.kernels) == ["encoder/first/kernel"]
    assert distinct(model.decoder.weights[0]) == 4

    model = Autoencoder(layers.Dense(4))
    with pytest.raises(ValueError, match="Call that layer on a batch"):
        model.fit(X, callbacks=[box], verbose=0)
    model.encoder(X)
    with pytest.raises(ValueError, match="Name those with `layers=`"):
        model.fit(X, callbacks=[box], verbose=0)


def test_the_advice_on_lora_works(tmp_path):
    model = mlp()
    for layer in model.layers:
        layer.enable_lora(2)
        layer.lora_kernel_b.assign(np.full(layer.lora_kernel_b.shape, 0.1, "float32"))
    with pytest.raises(ValueError, match=r"`save_weights`.*without LoRA.*`load_weights`"):
        fit(compiled(model), iobox.ClusterAfter(4), epochs=0)
    model.save_weights(tmp_path / "m.weights.h5")
    (merged := mlp()).load_weights(tmp_path / "m.weights.h5")
    assert predict(merged, X) == pytest.approx(predict(model, X), abs=1e-5)
    fit(merged, iobox.ClusterAfter(4), epochs=0)
    assert distinct(kernel(merged, "first")) == 4


@once
def test_looking_at_the_training_data_takes_no_batch_from_it():
    import scipy.sparse

    stack = [keras.Input((12,)), layers.Dense(8), layers.Dense(1)]
    model = compiled(keras.Sequential(stack), loss="mse", run_eagerly=True)
    batches = ((scipy.sparse.csr_matrix(X[:32]), X[:32, 0]) for _ in range(4))
    stages = [iobox.PruneHiddenUnits(X, start_from_epoch=0), iobox.ClusterAfter(4)]
    model.fit(batches, callbacks=stages, verbose=0, shuffle=False)
    assert int(model.optimizer.iterations.numpy()) == 4
    assert stages[0].result.distance <= 0.08


@pytest.mark.parametrize("dtype", ["bfloat16", pytest.param("float64", marks=once)])
def test_kernels_of_other_precisions(dtype):
    model = mlp(keras.optimizers.SGD(0.05), first={"dtype": dtype}, second={"dtype": dtype})
    first = [iobox.InOutBoxCallback(), iobox.PruneWeights(0.5, layers="first")]
    last = [iobox.ClusterAfter(4, layers="first"), iobox.RateAware(2, layers="second")]
    fit(model, *first, *last, epochs=7)
    values = [kernel(model, name).astype(float) for name in ("first", "second")]
    assert (len(np.unique(values[0])), (values[0] == 0).mean().round(1)) == (4, 0.5)
    assert 2 < len(np.unique(values[1])) < 12
