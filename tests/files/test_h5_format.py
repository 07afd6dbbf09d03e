"""Models that TFMOT made under Keras 2 open here, and predict what they did there."""

import keras
import numpy as np
import pytest
from helpers import mlp, once, predict

import keras_iobox as iobox
from keras_iobox._methods import centroids

pytestmark = [once, pytest.mark.filterwarnings("ignore:You are saving your model as an HDF5")]


@pytest.fixture(scope="module")
def old():
    """Keras 2, and TFMOT imported in the way that leaves `tf.keras` alone."""
    centroids._tfmot_clustering()
    return pytest.importorskip("tf_keras")


def convolutions(old, rank):
    def layer(name):
        return getattr(old.layers, name.format(rank))

    return [
        layer("DepthwiseConv{}D")(3, padding="same", depth_multiplier=2),
        layer("SeparableConv{}D")(5, 3, strides=2, padding="same", activation="tanh"),
        layer("Conv{}DTranspose")(3, 3, strides=2, padding="same"),
    ]


def flat(old, shape):
    return old.Sequential([old.Input(shape), *convolutions(old, len(shape) - 1)])


def nested(old, shape):
    """A frozen Functional model that is called twice, and Sequential ones, at two depths."""
    start = old.Input(shape)
    base = old.Model(start, old.layers.BatchNormalization()(flat(old, shape)(start)))
    base.trainable = False
    head = old.Sequential(convolutions(old, len(shape) - 1))
    inputs = old.Input(shape)
    hidden = base(inputs, training=False)
    again = base(old.layers.Add()([hidden, inputs]))
    return old.Model(inputs, [head(again), hidden])


def transfer(old, shape):
    """A partly frozen Functional model inside a Sequential one."""
    start = old.Input(shape)
    frozen = old.layers.BatchNormalization(trainable=False)(start)
    causal = old.layers.SeparableConv1D(3, 3, padding="causal", dilation_rate=2)(frozen)
    base = old.Model(start, old.layers.BatchNormalization()(causal))
    head = [old.layers.GlobalAveragePooling1D(keepdims=True), old.layers.SpatialDropout1D(0.1)]
    return old.Sequential([old.Input(shape), base, *head])


def wrapped(old, shape):
    frames = old.layers.TimeDistributed(old.layers.SeparableConv1D(2, 3))
    scaled = old.layers.TimeDistributed(old.layers.BatchNormalization())
    rows = old.layers.Reshape((shape[0], -1))
    return old.Sequential([old.Input(shape), frames, scaled, rows, old.layers.LSTM(2)])


@pytest.mark.parametrize(
    ("build", "shape"),
    [
        (flat, (8, 3)),
        (flat, (6, 6, 3)),
        (nested, (8, 3)),
        (nested, (6, 6, 3)),
        (transfer, (8, 3)),
        (wrapped, (2, 6, 3)),
    ],
)
def test_a_pruned_model_comes_over(old, build, shape, tmp_path):
    from tensorflow_model_optimization.sparsity import keras as sparsity

    rng = np.random.default_rng(0)
    model = build(old, shape)
    if build is flat and len(shape) == 3:  # TFMOT has no rule for some of the other layers.
        model = sparsity.strip_pruning(sparsity.prune_low_magnitude(model))
    for weight in model.weights:
        weight.assign(rng.random(weight.shape) * (rng.random(weight.shape) < 0.5))
    model.save(tmp_path / "old.h5")
    saved = (tmp_path / "old.h5").read_bytes()

    iobox.save_compact(iobox.load_compact(tmp_path / "old.h5"), tmp_path / "m.keras")
    x = rng.normal(size=(2, *shape)).astype("float32")
    expected = np.hstack([np.reshape(output, (2, -1)) for output in keras.tree.flatten(model(x))])
    opened = keras.models.load_model(tmp_path / "m.keras")
    assert predict(opened, x) == pytest.approx(expected, rel=1e-4, abs=1e-4)
    assert (tmp_path / "old.h5").read_bytes() == saved


def test_what_would_not_come_over_right_is_refused(old, tmp_path):
    from tensorflow_model_optimization.sparsity import keras as sparsity

    inputs = old.Input((3,))
    for outputs, advice in [
        (old.layers.Dense(3, "hard_sigmoid")(inputs), "slope"),
        (inputs + 1, "load_weights"),
        (sparsity.prune_low_magnitude(old.layers.Dense(3))(inputs), "strip_pruning"),
    ]:
        old.Model(inputs, outputs).save(tmp_path / "old.h5")
        with pytest.raises(ValueError, match=advice):
            iobox.load_compact(tmp_path / "old.h5")


def test_a_file_that_holds_no_model_gets_a_message(tmp_path):
    mlp().save_weights(path := tmp_path / "m.weights.h5")
    with pytest.raises(ValueError, match="only weights"):
        iobox.load_compact(path)
    path.write_bytes(path.read_bytes()[:1000])
    with pytest.raises(ValueError, match="truncated"):
        iobox.load_compact(path)
