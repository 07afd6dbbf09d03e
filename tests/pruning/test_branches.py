"""Removing whole residual branches."""

import architectures as zoo
import keras
import numpy as np
import pytest
from helpers import array, predict
from keras import layers

import keras_iobox as iobox

X = np.random.default_rng(0).normal(size=(128, 5, 6)).astype("float32")


def convolutions(x, name):
    hidden = layers.Conv1D(8, 3, padding="same", activation="relu")(x)
    last = layers.Conv1D(6, 1, use_bias=False, name=name)
    norm = layers.BatchNormalization(momentum=0.0)
    return layers.Add()([x, norm(last(hidden))]), norm


def attention(x, name):
    last = layers.MultiHeadAttention(2, 4, name=name)
    return x + layers.Dropout(0.1)(last(x, x)), last


@pytest.mark.parametrize("block", [convolutions, attention])
def test_a_branch_that_does_little_goes_and_leaves_its_mean(block, tmp_path):
    x, faint = block(inputs := keras.Input((5, 6)), "faint")
    model = zoo.randomize(keras.Model(inputs, block(x, "strong")[0]), np.random.default_rng(0))
    scale = faint.gamma if block is convolutions else faint.output_dense.kernel
    scale.assign(array(scale) * 1e-3)
    model(X, training=True)
    small = iobox.prune_units(model, X, fraction=iobox.Budget(0.5, of="flops"), verbose=0)
    names = [layer.name for layer in small.layers]
    assert ("faint" in names, "strong" in names) == (False, True)
    assert small.count_params() == model.count_params() // 2
    small.save(tmp_path / "m.keras")
    loaded = keras.models.load_model(tmp_path / "m.keras")
    assert predict(loaded, X) == pytest.approx(predict(model, X), abs=0.02)


def test_a_branch_that_is_another_constant_in_training_stays():
    x, norm = convolutions(inputs := keras.Input((5, 6)), "last")
    model = keras.Model(inputs, x)
    model.get_layer("last").kernel.assign(np.zeros((1, 8, 6)))
    assert iobox.remove_dead_units(model).count_params() == 0
    norm.moving_mean.assign(np.ones(6))
    assert iobox.remove_dead_units(model).get_layer("last").kernel.shape == (1, 1, 6)


def test_a_head_counts_as_its_channels_toward_a_multiple():
    inputs = keras.Input((5, 6))
    model = keras.Model(inputs, layers.MultiHeadAttention(8, 4, name="heads")(inputs, inputs))
    small = iobox.prune_units(model, X, fraction=iobox.Budget(0.7, multiple_of=8), verbose=0)
    assert small.get_layer("heads").num_heads == 2


@keras.saving.register_keras_serializable("tests")
class PreNorm(keras.Layer):
    """One Dropout serves both branches, and the config asks the layers for their widths."""

    def __init__(self, heads=2, hidden=8, **options):
        super().__init__(**options)
        self.attention, self.dropout = layers.MultiHeadAttention(heads, 4), layers.Dropout(0.1)
        self.norms = [layers.LayerNormalization(), layers.LayerNormalization()]
        self.up, self.down = layers.Dense(hidden, "gelu"), layers.Dense(6)

    def call(self, x):
        normalized = self.norms[0](x)
        x = x + self.dropout(self.attention(query=normalized, value=normalized))
        return x + 0.5 * self.dropout(self.down(self.up(self.norms[1](x))))

    def get_config(self):
        return super().get_config() | {"heads": self.attention.num_heads, "hidden": self.up.units}


def two_blocks(kind=PreNorm):
    """The first one's attention does next to nothing, and the second one's feed-forward half."""
    model = keras.Sequential([keras.Input((None, 6)), kind(), kind()])
    first, second = zoo.randomize(model, np.random.default_rng(0)).layers
    for kernel in (first.attention.output_dense.kernel, second.down.kernel):
        kernel.assign(array(kernel) * 1e-3)
    return model


def test_a_branch_inside_a_block_goes_with_its_normalization(tmp_path):
    model = two_blocks()
    small = iobox.prune_units(model, X, fraction=iobox.Budget(0.49, of="flops"), verbose=0)
    assert small.count_params() == model.count_params() // 2 + 2 * 6
    small.save(tmp_path / "m.keras")
    loaded = keras.models.load_model(tmp_path / "m.keras")
    assert predict(loaded, X[:, :3]) == pytest.approx(predict(model, X[:, :3]), abs=0.02)
    with pytest.raises(ValueError, match="removed as a whole"):
        loaded.layers[0].attention(X, X, return_attention_scores=True)

    smaller = iobox.prune_units(loaded, X, fraction=0.5, verbose=0)
    assert (smaller.layers[0].up.units, smaller.layers[1].attention.num_heads) == (4, 1)
    smaller.compile("sgd", "mse", run_eagerly=True)
    before = [array(weight).copy() for weight in smaller.layers[0].attention.weights]
    smaller.train_on_batch(X, X)
    assert not np.allclose(before, [array(smaller.layers[0].attention.bias)])


def test_a_branch_whose_layer_the_code_looks_into_keeps_one_unit():
    class Prying(PreNorm):
        def call(self, x):
            return super().call(x)[..., : self.down.kernel.shape[1]]

    model = two_blocks(Prying)
    with pytest.warns(UserWarning, match="still run.*AttributeError"):
        small = iobox.prune_units(model, X, fraction=iobox.Budget(0.49, of="flops"), verbose=0)
    assert small.layers[1].down.kernel.shape == (1, 6)
    assert predict(small, X) == pytest.approx(predict(model, X), abs=0.02)


def test_a_block_that_scales_its_branch_by_a_weight_of_its_own_is_followed():
    class Scaled(keras.Layer):
        def build(self, shape):
            self.scale = self.add_weight((6,), "ones")
            self.up, self.down = layers.Conv1D(8, 3, padding="same"), layers.Dense(6)
            self.norm = layers.BatchNormalization(momentum=0.0)

        def call(self, x):
            return x + self.scale * self.norm(self.down(keras.ops.gelu(self.up(x))))

    model = keras.Sequential([keras.Input((5, 6)), faint := Scaled(), Scaled()])
    model(X, training=True)
    faint.scale.assign(np.full(6, 1e-3))
    small = iobox.prune_units(model, X, fraction=iobox.Budget(0.5, of="flops"), verbose=0)
    assert [len(block.up.weights) for block in small.layers] == [0, 2]
    for training in (False, True):
        expected = array(model(X, training=training))
        assert array(small(X, training=training)) == pytest.approx(expected, abs=0.02)
