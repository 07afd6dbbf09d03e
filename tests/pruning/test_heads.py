"""The heads of attention that is written out by hand."""

from pathlib import Path

import architectures as zoo
import keras
import numpy as np
import pytest
from helpers import array, predict
from keras import layers, ops

import keras_iobox as iobox

X = np.random.default_rng(0).normal(size=(64, 5, 16)).astype("float32")


class Separate(keras.Layer):
    """Its number of heads equals their width, and one attribute gives both of its widths."""

    def __init__(self, width=16, heads=4, **options):
        super().__init__(**options)
        self.width, self.heads, self.each = width, heads, width // heads
        self.query, self.key, self.value = (layers.Dense(width) for _ in range(3))
        self.out = layers.Dense(width, name="out")

    def split(self, x):
        return ops.reshape(x, (ops.shape(x)[0], -1, self.heads, self.each))

    def project(self, x):
        return [self.split(layer(x)) for layer in (self.query, self.key, self.value)]

    def adjust(self, scores):
        return scores / self.each**0.5

    def call(self, x):
        query, key, value = (ops.transpose(own, (0, 2, 1, 3)) for own in self.project(x))
        scores = self.adjust(ops.matmul(query, ops.swapaxes(key, 2, 3)))
        mixed = ops.einsum("bhqk,bhkd->bqhd", ops.softmax(scores), value)
        return x + self.out(ops.reshape(mixed, (ops.shape(x)[0], -1, self.width)))

    def get_config(self):
        return super().get_config() | {"width": self.width, "heads": self.heads}


class Fused(Separate):
    def __init__(self, **options):
        super().__init__(**options)
        self.query, self.key, self.value = layers.Dense(3 * self.width), None, None

    def project(self, x):
        return map(self.split, ops.split(self.query(x), 3, axis=-1))


class FusedByHead(Fused):
    def project(self, x):
        heads = ops.reshape(self.query(x), (ops.shape(x)[0], -1, self.heads, 3 * self.each))
        return ops.split(heads, 3, axis=-1)


class Grouped(Separate):
    key_heads = 2

    def __init__(self, **options):
        super().__init__(**options)
        self.groups = self.heads // self.key_heads
        self.query, self.key, self.value = (
            layers.EinsumDense("btm,hmd->bthd", (None, count, self.each), bias_axes="hd")
            for count in (self.heads, self.key_heads, self.key_heads)
        )

    def project(self, x):
        return self.query(x), *(ops.repeat(f(x), self.groups, 2) for f in (self.key, self.value))


class OneKey(Grouped):
    key_heads = 1


class SlopeForEachHead(Separate):
    def adjust(self, scores):
        slopes = ops.arange(self.heads, dtype="float32")[:, None, None]
        return scores - slopes * ops.arange(ops.shape(scores)[-1], dtype="float32")


class ScaledByItsWidth(Separate):
    def adjust(self, scores):
        return scores / self.width**0.5


class Talking(Separate):
    def adjust(self, scores):
        return scores + ops.mean(scores, axis=1, keepdims=True)


class OwnCache(Separate):
    def call(self, x, past=None):
        return super().call(x)


def model_with(kind):
    stack = [keras.Input((None, 16)), kind(name="block"), layers.Dense(8, "tanh"), layers.Dense(2)]
    return zoo.randomize(keras.Sequential(stack), np.random.default_rng(0))


def mask_half(model):
    model.compile("sgd", "mse", run_eagerly=True, jit_compile=False)
    stage = iobox.PruneHiddenUnits(X, fraction=0.5)
    model.fit(X, array(model(X)), epochs=0, callbacks=[stage], verbose=0)
    return stage.result


@pytest.mark.parametrize("kind", [Separate, Fused, FusedByHead, Grouped, OneKey])
def test_heads_go_and_the_block_loads_again(kind, tmp_path):
    mask_half(model := model_with(kind))
    iobox.save_compact(iobox.remove_dead_units(model), tmp_path / "m.iobox")
    small = iobox.load_compact(tmp_path / "m.iobox", {kind.__name__: kind})
    assert (small.layers[0].heads, small.layers[0].out.kernel.shape) == (2, (8, 16))
    assert predict(small, X[:, :3]) == pytest.approx(predict(model, X[:, :3]), abs=1e-5)


def test_heads_count_as_their_channels_and_go_again_from_the_narrow_block():
    budget = iobox.Budget(0.6, multiple_of=8)
    small = iobox.prune_units(model_with(Separate), X, fraction=budget, verbose=0)
    smaller = iobox.prune_units(small, X, fraction=0.5, verbose=0)
    assert [model.layers[0].query.units for model in (small, smaller)] == [8, 4]


@pytest.mark.parametrize("kind", [SlopeForEachHead, ScaledByItsWidth, Talking, OwnCache])
def test_heads_that_are_not_independent_stay_however_little_they_do(kind):
    model = model_with(kind)
    query = model.layers[0].query
    for weight in query.weights:
        weight.assign(array(weight) * 1e-6)
    assert f"block/{query.name}" in mask_half(model).skipped


def test_a_saved_model_with_fewer_heads_and_skipped_layers_opens_for_ever():
    model = iobox.load_compact(Path(__file__).with_name("heads.iobox"), {"Separate": Separate})
    skipped, narrow, _ = model.layers
    assert (len(skipped.weights), narrow.heads) == (1, 1)
    x = np.linspace(-1, 1, 80, dtype="float32").reshape(1, 5, 16)
    assert predict(model, x).ravel()[:3] == pytest.approx([-1.84204, -0.98624, -0.1304], abs=1e-4)
