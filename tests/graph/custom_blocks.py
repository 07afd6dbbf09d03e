"""Blocks and subclassed models as users write them.

`narrowed.iobox` holds them, so their attributes must keep their names.
"""

import keras
from keras import layers, ops

registered = keras.saving.register_keras_serializable("tests")


@registered
class Transformer(keras.Layer):
    """With no `build` and no `get_config`."""

    def __init__(self, width, heads, hidden, **options):
        super().__init__(**options)
        self.attention = layers.MultiHeadAttention(heads, width // heads)
        self.mlp = keras.Sequential([layers.Dense(hidden, "gelu"), layers.Dense(width)])
        self.norms = [layers.LayerNormalization(), layers.LayerNormalization()]
        self.dropout = layers.Dropout(0.5)
        self.supports_masking = True

    def call(self, x, training=None):
        x = self.norms[0](x + self.dropout(self.attention(x, x), training=training))
        return self.norms[1](x + self.mlp(x))


@registered
class Gated(keras.Layer):
    """Makes its layers as it builds. One gate has a layer of its own, and one is half of one."""

    def build(self, shape):
        self.parts = {"gate": layers.Dense(8), "up": layers.Dense(8, lambda x: x * 2)}
        self.both, self.down = layers.Dense(12), layers.Dense(shape[-1])

    def call(self, x):
        hidden = ops.silu(self.parts["gate"](x)) * self.parts["up"](x)
        gate, values = ops.split(self.both(hidden), 2, axis=-1)
        return x + self.down(ops.gelu(gate) * values)


@registered
class ConvNorm(keras.Layer):
    def __init__(self, filters, **options):
        super().__init__(**options)
        self.conv = layers.Conv1D(filters, 2, use_bias=False)
        self.norm = layers.BatchNormalization()

    def call(self, x):
        return ops.relu(self.norm(self.conv(x)))


@registered
class Subclassed(keras.Model):
    """Its units pass from block to block, and into a nested model."""

    def __init__(self, **options):
        super().__init__(**options)
        self.stem = ConvNorm(8)
        self.body = keras.Sequential([ConvNorm(8), layers.GlobalAveragePooling1D()])
        self.hidden, self.out = layers.Dense(8, "tanh"), layers.Dense(3)

    def call(self, x):
        return self.out(self.hidden(self.body(self.stem(x))))


def text_model():
    x = layers.Embedding(20, 8, mask_zero=True)(tokens := keras.Input((None,), dtype="int32"))
    x = Transformer(8, 4, 16)(x)
    return keras.Model(tokens, layers.Dense(3)(layers.GlobalAveragePooling1D()(x)))
