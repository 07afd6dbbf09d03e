"""Units inside custom blocks and subclassed models."""

import importlib
import pickle
import threading
from pathlib import Path

import architectures as zoo
import custom_blocks as blocks
import keras
import numpy as np
import pytest
from helpers import BACKEND, array, predict
from keras import layers, ops

import keras_iobox as iobox
from keras_iobox._graph.units import Units
from keras_iobox._pruning import refit

STEPS = np.random.default_rng(0).normal(size=(64, 6, 4)).astype("float32")
TOKENS = np.random.default_rng(0).integers(1, 20, size=(64, 5)).astype("int32")


def on_steps(*stack):
    return zoo.randomize(keras.Sequential([keras.Input((6, 4)), *stack]), np.random.default_rng(0))


def mask_half(model, x, **options):
    model.compile("sgd", "mse", run_eagerly=True, jit_compile=False)
    stage = iobox.PruneHiddenUnits(x, fraction=0.5, **options)
    model.fit(x, array(model(x)), epochs=0, callbacks=[stage], verbose=0)
    return stage.result


def test_a_transformer_block_loses_heads_and_units_and_keeps_its_mask_and_dropout(tmp_path):
    mask_half(model := blocks.text_model(), TOKENS)
    iobox.remove_dead_units(model).save(tmp_path / "m.keras")
    small = keras.models.load_model(tmp_path / "m.keras")
    block = small.layers[2]
    assert isinstance(block, blocks.Transformer)
    assert (block.attention.num_heads, block.mlp.layers[0].units) == (2, 8)
    assert block.mlp.layers[0].output.shape[-1] == 8
    padded = np.pad(TOKENS, ((0, 0), (0, 3)))
    assert predict(small, padded) == pytest.approx(predict(model, TOKENS), abs=1e-5)
    assert abs(array(small(TOKENS, training=True) - small(TOKENS))).mean() > 0.01


def test_gated_units_go_in_pairs_and_again_from_the_narrow_model():
    small = iobox.prune_units(on_steps(blocks.Gated()), STEPS, fraction=0.5, verbose=0)
    smaller = iobox.prune_units(small, STEPS, fraction=0.5, verbose=0)
    unpickled = pickle.loads(pickle.dumps(smaller.layers[0]))
    for block, widths in ((small.layers[0], [4, 4, 6]), (unpickled, [2, 2, 4])):
        assert [layer.units for layer in (*block.parts.values(), block.both)] == widths
    assert predict(unpickled, STEPS) == pytest.approx(predict(smaller, STEPS))


def test_a_subclassed_model_is_pruned_as_its_functional_twin_is_and_then_trains():
    (model := blocks.Subclassed())(STEPS)
    zoo.randomize(model, np.random.default_rng(0)).compile("adam", "mse", run_eagerly=True)
    inner, pool = model.body.layers
    stack = [model.stem.conv, model.stem.norm, layers.ReLU(), inner.conv, inner.norm, layers.ReLU()]
    flat = keras.Sequential([keras.Input((6, 4)), *stack, pool, model.hidden, model.out])
    small, expected = (iobox.prune_units(m, STEPS, fraction=0.5, verbose=0) for m in (model, flat))
    assert (small.stem.conv.filters, small.count_params()) == (4, expected.count_params())
    assert predict(small, STEPS) == pytest.approx(predict(expected, STEPS), abs=1e-4)
    losses = [small.train_on_batch(STEPS, np.ones((64, 3))) for _ in range(2)]
    assert losses[1] < losses[0]


def test_a_saved_narrow_model_opens_for_ever():
    model = iobox.load_compact(Path(blocks.__file__).with_name("narrowed.iobox"))
    attending, gated, subclassed = model.layers
    assert (attending.attention.num_heads, gated.both.units, subclassed.hidden.units) == (1, 6, 4)
    x = np.linspace(-1, 1, 24, dtype="float32").reshape(1, 6, 4)
    assert predict(model, x).ravel() == pytest.approx([0.24257, -1.14109, -0.39201], abs=1e-4)


class TwoParts(keras.Layer):
    """`between` is code that the units of "first" pass through. Those of "second" pass none."""

    def __init__(self, **options):
        super().__init__(**options)
        self.first, self.back = layers.Dense(8, "tanh", name="first"), layers.Dense(4)
        self.second, self.out = layers.Dense(8, "tanh", name="second"), layers.Dense(4)

    def call(self, x, training=None):
        # So faint that no output would show a mistake.
        x = x + 1e-5 * self.back(self.between(self.first(x), training))
        return self.out(self.second(x))


class ReadsTheWidth(TwoParts):
    def between(self, x, training):
        return x / x.shape[-1]


class FixesTheWidth(TwoParts):
    def between(self, x, training):
        return ops.reshape(x, (-1, 6, 8))


class MixesInTraining(TwoParts):
    def between(self, x, training):
        return 1e5 * (x - ops.mean(x, -1, keepdims=True)) if training else x


class LeavesKeras(TwoParts):
    def between(self, x, training):
        backend = {"tensorflow": "tensorflow", "jax": "jax.numpy", "torch": "torch"}[BACKEND]
        return importlib.import_module(backend).sin(x)


class ReadsTheWidthOfRealRows(TwoParts):
    def between(self, x, training):
        return 1e5 * x / x.shape[-1] if x.shape[1] == 6 else x


class Penalized(TwoParts):
    def between(self, x, training):
        self.add_loss(ops.mean(x))
        return x


class ForgetsTheWidth(TwoParts):
    """Its config gives the number of units as it is now, and its constructor splits by that."""

    def __init__(self, total=16, **options):
        super().__init__(**options)
        self.spare = self.add_weight((total,), "zeros")

    def between(self, x, training):
        return x

    def get_config(self):
        return super().get_config() | {"total": 2 * self.first.units}


@pytest.mark.parametrize(
    ("kind", "reason"),
    [
        (ReadsTheWidth, "differs by"),
        (FixesTheWidth, "a narrower copy fails"),
        (MixesInTraining, "in training"),
        (LeavesKeras, "cannot be followed"),
        (Penalized, "reduces across channels"),
        (ForgetsTheWidth, "would not load again"),
    ],
)
def test_units_that_a_block_counts_on_stay_and_its_others_go(kind, reason):
    result = mask_half(on_steps(kind(name="block")), STEPS)
    assert reason in result.skipped["block/first"]
    assert list(result.layers) == ["block/second"]


def test_a_block_is_followed_past_a_layer_that_also_returns_none():
    class WithoutCache(keras.Layer):
        def call(self, x):
            return x, None

    class Unpacking(TwoParts):
        def build(self, shape):
            self.inner = WithoutCache()

        def between(self, x, training):
            return 2 * self.inner(x)[0]

    assert len(Units(on_steps(Unpacking())).groups) == 2


def test_a_path_that_only_real_rows_take_is_tried_too():
    model = keras.Sequential([keras.Input((None, 4)), ReadsTheWidthOfRealRows(name="block")])
    assert "differs by" in mask_half(model, STEPS).skipped["block/first"]


def test_a_block_that_is_not_registered_loads_with_custom_objects(tmp_path):
    model = on_steps(block := ReadsTheWidth())
    small = iobox.prune_units(model, STEPS, fraction=0.5, layers=[block.second], verbose=0)
    iobox.save_compact(small, tmp_path / "m.iobox")
    loaded = iobox.load_compact(tmp_path / "m.iobox", {"ReadsTheWidth": ReadsTheWidth})
    assert loaded.layers[0].second.units == 4
    assert predict(loaded, STEPS) == pytest.approx(predict(small, STEPS))


def test_dead_units_that_a_block_counts_on_stay_with_a_warning():
    model = on_steps(block := ReadsTheWidth())
    for layer in (block.back, block.out):
        layer.kernel.assign(array(layer.kernel) * (np.arange(8) > 1)[:, None])
    with pytest.warns(UserWarning, match="first: the code around it needs its full width"):
        small = iobox.remove_dead_units(model)
    assert (small.layers[0].first.units, small.layers[0].second.units) == (8, 6)


class Autoencoder(keras.Model):
    def __init__(self, **options):
        super().__init__(**options)
        self.mean, self.variance = layers.Dense(4, name="mean"), layers.Dense(4)
        self.decoder = keras.Sequential([layers.Dense(8, name="up"), layers.Dense(4)], name="out")

    def call(self, x):
        mean, _ = self.mean(x), self.variance(x)
        return self.decoder(mean)

    def train_step(self, *arguments):
        raise NotImplementedError("It would add the variances to the means.")


def test_a_train_step_may_use_what_call_does_not():
    (model := Autoencoder())(STEPS)
    units = Units(model)
    assert "otherwise in training" in units.pinned["mean"]
    assert [group.name for group in units.groups] == ["out/up"]


def test_a_model_that_rejects_made_up_inputs_is_followed_on_its_data():
    class Picky(blocks.Subclassed):
        def get_build_config(self):
            return None

        @classmethod
        def from_config(cls, config):
            (model := cls(**config))(STEPS)
            return model

    (model := Picky())(STEPS)
    with pytest.warns(UserWarning, match="rejects made-up inputs"):
        assert iobox.remove_dead_units(model).count_params() == model.count_params()
    assert iobox.prune_units(model, STEPS, fraction=0.5, verbose=0).hidden.units == 4


def test_following_a_block_leaves_it_as_it_was():
    class Keeping(TwoParts):
        def between(self, x, training):
            self.kept = x
            return x

    model = on_steps(block := Keeping())
    assert len(Units(model).groups) == 2
    assert not isinstance(block.kept, keras.KerasTensor)
    assert not hasattr(block.first, "output")


def test_a_refit_that_is_interrupted_leaves_no_thread(monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    monkeypatch.setattr(refit, "_solve", interrupt)
    before = threading.active_count()
    with pytest.raises(KeyboardInterrupt):
        mask_half(on_steps(blocks.Gated()), STEPS)
    assert threading.active_count() == before
