"""Models that exercise the rules, and a way to kill their units without the package's help."""

import keras
import numpy as np
from helpers import array
from keras import layers, ops


def randomize(model, rng):
    """Weights under which the outputs depend on the inputs and no offset is zero."""
    for weight in model.weights:
        if weight.name in ("gamma", "moving_variance"):
            weight.assign(rng.uniform(0.7, 1.3, weight.shape))
        elif weight.name in ("bias", "beta", "moving_mean", "alpha"):
            weight.assign(rng.normal(0, 0.2, weight.shape))
    return model


def silence(model, rng, share=0.5):
    """Zero the same input channels of every kernel of one width, and some whole filters."""
    seed = rng.integers(2**31)
    for weight in model.weights:
        if weight.name in ("kernel", "pointwise_kernel") and "depthwise" not in weight.path:
            values = array(weight)
            axis = -1 if "transpose" in weight.path else -2
            width = values.shape[axis]
            if width > 3:
                np.moveaxis(values, axis, 0)[
                    np.random.default_rng([seed, width]).random(width) < share
                ] = 0
            if rng.random() < 0.3 and values.shape[-3 - axis] > 3:
                np.moveaxis(values, -3 - axis, 0)[rng.integers(4)] = 0
            weight.assign(values)
    return model


def conv(x, filters=None, size=3, **options):
    return layers.Conv2D(filters or x.shape[-1], size, padding="same", **options)(x)


def squeeze_excite(x):
    gate = layers.Reshape((1, 1, x.shape[-1]))(layers.GlobalAveragePooling2D()(x))
    return layers.Multiply()(
        [x, conv(conv(gate, 4, 1, activation="relu"), x.shape[-1], 1, activation="sigmoid")]
    )


def shared(x):
    layer = layers.Conv2D(x.shape[-1], 1, activation="tanh")
    return layer(layer(x))


def nested(x):
    inner = keras.Input(x.shape[1:])
    block = keras.Model(inner, inner + conv(layers.BatchNormalization()(inner)))
    return keras.Sequential([block, layers.Conv2D(8, 1)])(x)


def shared_model(x):
    pool = keras.Sequential([keras.Input((*x.shape[1:3], 8)), layers.ReLU()])
    return layers.Concatenate()([pool(conv(x, 8)), pool(conv(x, 8))])


BLOCKS = {
    "conv": lambda x: conv(x, 8, activation="relu"),
    "valid": lambda x: layers.Conv2D(6, 2, activation="softplus")(layers.ZeroPadding2D()(x)),
    "norm": lambda x: layers.ReLU()(layers.BatchNormalization()(conv(x, 8, 1, use_bias=False))),
    "residual": lambda x: layers.Add()([x, conv(conv(x, 6, activation="sigmoid"), x.shape[-1])]),
    "concatenate": lambda x: layers.Concatenate()([x, conv(x, 4)]),
    "split sum": lambda x: conv(x, 8) + ops.concatenate([conv(x, 4), conv(x, 4)], axis=-1),
    "stack rows": lambda x: layers.MaxPooling2D()(layers.Concatenate(axis=1)([x, conv(x)])),
    "depthwise": lambda x: layers.DepthwiseConv2D(3, padding="same", depth_multiplier=2)(x),
    "separable": lambda x: layers.SeparableConv2D(8, 3, padding="same", depth_multiplier=2)(x),
    "grouped": lambda x: conv(conv(x, 8), 12, groups=2),
    "transposed": lambda x: layers.AveragePooling2D(2)(layers.Conv2DTranspose(8, 3, 2, "same")(x)),
    "resample": lambda x: layers.Cropping2D(1)(layers.UpSampling2D()(x)),
    "prelu": lambda x: layers.Dropout(0.1)(layers.PReLU()(x)),
    "ops": lambda x: ops.tanh(x * 2.0 - 1) * ops.mean(x, axis=(1, 2), keepdims=True),
    "spatial gate": lambda x: x * conv(x, 1, activation="sigmoid"),
    "per-channel constant": lambda x: x * np.linspace(1, 2, x.shape[-1], dtype="float32"),
    "channel mean": lambda x: x - ops.mean(x, axis=-1, keepdims=True),
    "softmax": lambda x: conv(x, 8, activation="softmax"),
    "layer norm": lambda x: layers.LayerNormalization()(x),
    "lambda": lambda x: layers.Lambda(lambda t: ops.flip(t, -1), output_shape=x.shape[1:])(x),
    "permute": lambda x: layers.Permute((2, 1, 3))(x),
    "regroup": lambda x: layers.Reshape((x.shape[1], x.shape[2] * 2, 4))(conv(x, 8)),
    "squeeze excite": squeeze_excite,
    "shared": shared,
    "nested": nested,
    "shared model": shared_model,
}


def image_model(names, flatten=False):
    x = conv(images := keras.Input((6, 6, 3)), 8)
    for name in names:
        x = BLOCKS[name](x)
    x = layers.Flatten()(conv(x, 6)) if flatten else layers.GlobalAveragePooling2D()(x)
    return keras.Model(images, layers.Dense(3)(layers.Dense(8, activation="tanh")(x)))


def transformer():
    x = layers.Embedding(20, 16, mask_zero=True)(tokens := keras.Input((7,), dtype="int32"))
    x = layers.LayerNormalization()(x + layers.MultiHeadAttention(4, 5, name="heads")(x, x))
    hidden = layers.Dense(32, activation="gelu", name="expand")(x)
    x = layers.LayerNormalization()(x + layers.Dense(16, name="contract")(hidden))
    return keras.Model(tokens, layers.Dense(3)(layers.Dense(8, name="pooled")(x[:, 0])))


def recurrent():
    stack = [
        layers.Dense(8, activation="relu"),
        layers.Bidirectional(layers.GRU(4, return_sequences=True)),
    ]
    stack += [layers.Dense(8), layers.LSTM(5), layers.Dense(8, activation="relu"), layers.Dense(3)]
    return keras.Sequential([keras.Input((5, 3)), *stack])


def projections():
    x = steps = keras.Input((5, 4))
    x = layers.EinsumDense("abc,cde->abde", (None, 4, 3), "relu", "de", name="split")(x)
    x = layers.EinsumDense("abde,def->abf", (None, 8), bias_axes="f", name="join")(x)
    x = layers.TimeDistributed(layers.Dense(8, "tanh", name="inner"), name="each")(x)
    x = steps + layers.Dense(4)(x)
    x = x + layers.GroupQueryAttention(2, 8, 4, name="grouped")(x, x)
    return keras.Model(steps, layers.GroupQueryAttention(2, 4, 1, name="single")(x, x))


def other_ranks():
    inputs = {
        "wave": keras.Input((12, 2), name="wave"),
        "cube": keras.Input((4, 4, 4, 1), name="cube"),
    }
    wave = layers.Conv1D(8, 3, padding="causal", dilation_rate=2)(
        layers.Conv1D(8, 3)(inputs["wave"])
    )
    wave = layers.GlobalMaxPooling1D()(layers.Conv1DTranspose(8, 2, strides=2)(wave))
    cube = layers.Conv3DTranspose(4, 2)(layers.Conv3D(8, 2, strides=2)(inputs["cube"]))
    both = layers.Concatenate()([wave, layers.GlobalAveragePooling3D()(cube)])
    decoded = layers.Conv1D(2, 2)(ops.reshape(layers.Dense(24)(both), (-1, 3, 8)))
    return keras.Model(inputs, {"score": layers.Dense(1)(both), "decoded": decoded})


def inputs_for(model, rng, rows=8):
    def make(tensor):
        shape = (rows, *tensor.shape[1:])
        found = rng.integers(20, size=shape) if "int" in tensor.dtype else rng.normal(size=shape)
        return found.astype(tensor.dtype)

    return keras.tree.map_structure(
        make, model.inputs[0] if len(model.inputs) == 1 else model.input
    )
