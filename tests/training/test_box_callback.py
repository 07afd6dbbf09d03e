import keras
import numpy as np
import pytest
from helpers import array, blobs, compiled, fit, kernel, mlp, once
from keras import layers

import keras_iobox as iobox


def in_gap(weights, box):
    return int(((abs(weights) > box.p2) & (abs(weights) < box.p1)).sum())


def test_the_gap_is_empty_after_every_step_from_the_start_epoch():
    model, box, counts = mlp(), iobox.InOutBoxCallback(start_from_epoch=2), []

    class Watch(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            counts.append(box.result and in_gap(kernel(self.model, "first"), box.result))

    fit(model, box, Watch())
    assert counts == [None] * 8 + [0] * 8
    assert list(box.result.kernels) == ["first/kernel"]
    assert box.result.p1 > box.result.p2 > 0


@pytest.mark.parametrize("regularized", ["no", "kernel", "optimizer"])
def test_only_an_unregularized_kernel_is_shrunk(regularized):
    first = {"kernel_regularizer": "l2"} if regularized == "kernel" else {}
    model = mlp(keras.optimizers.AdamW() if regularized == "optimizer" else None, first)
    fit(model, box := iobox.InOutBoxCallback(), epochs=8)
    assert (box.result.kernels["first/kernel"].shrinkage > 0) is (regularized == "no")


@once
def test_the_light_phase_sends_small_weights_toward_zero():
    model = mlp()
    fit(model, iobox.InOutBoxCallback(start_from_epoch=4))
    weights = kernel(model, "first")
    assert np.median(abs(weights)) < 0.3 * weights.std()  # It is .67 for a Gaussian.


def test_zero_inner_prunes_the_inner_group_once():
    model, box = mlp(), iobox.InOutBoxCallback(zero_inner=True, start_from_epoch=3)
    fit(model, box, epochs=10)
    inner = box.result.kernels["first/kernel"].inner_share
    assert 0.2 < inner == pytest.approx(np.mean(kernel(model, "first") == 0))


def test_default_layers_are_those_that_read_an_input_in_any_kind_of_model():
    class Towers(keras.Model):
        def __init__(self):
            super().__init__()
            self.head = layers.Dense(3, activation="softmax", name="head")
            self.wide, self.norm = layers.Dense(8, name="wide"), layers.BatchNormalization()
            self.deep = layers.LSTM(4, name="deep")

        def call(self, x):
            towers = [self.wide(self.norm(x)), self.deep(keras.ops.reshape(x, (-1, 4, 3)))]
            return self.head(keras.ops.concatenate(towers, axis=1))

    fit(compiled(Towers()), box := iobox.InOutBoxCallback(), epochs=2)
    assert set(box.result.kernels) == {"wide/kernel", "deep/lstm_cell/kernel"}
    with pytest.raises(AttributeError, match=r"result\.kernels"):
        _ = box.result.p1


@pytest.mark.parametrize("choose", ["last", ["last"], lambda layer: layer.units == 3, None])
def test_layers_takes_names_layers_or_a_predicate(choose):
    model = mlp()
    box = iobox.InOutBoxCallback(layers=choose or model.layers[2], start_from_epoch=0)
    fit(model, box, epochs=0)
    assert list(box.result.kernels) == ["last/kernel"]


def test_the_constraint_works_and_is_saved_like_any_other(tmp_path):
    model = mlp(first={"kernel_constraint": iobox.InOutBox(0.25, 0.125)})
    fit(model, epochs=1)
    model.save(tmp_path / "m.keras")
    box = keras.models.load_model(tmp_path / "m.keras").layers[0].kernel.constraint
    assert in_gap(kernel(model, "first"), box) == 0
    assert array(box(np.float32([-0.2, 0.15, 0.1, 3]))) == pytest.approx([-0.25, 0.125, 0.1, 3])


def test_a_model_without_an_input_layer_is_built_from_the_data():
    model = compiled(keras.Sequential([layers.Dense(8), layers.Dense(3, activation="softmax")]))
    x, y = blobs()
    batches = ((x[i : i + 64], y[i : i + 64]) for _ in range(2) for i in range(0, 256, 64))
    box = iobox.InOutBoxCallback()
    model.fit(batches, steps_per_epoch=4, epochs=2, callbacks=[box], verbose=0, shuffle=False)
    assert in_gap(array(model.layers[0].kernel), box.result) == 0
    assert int(array(model.optimizer.iterations)) == 8
