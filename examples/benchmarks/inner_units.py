"""Units and heads out of DistilBERT, a small vision transformer and a stacked LSTM.

`distilbert` is fine-tuned on SST-2, and reads 48 tokens; see `sentiment.py` for its data. It is
pruned on unlabelled training sentences. `vit` is trained here on Fashion-MNIST, and `lstm` to
predict the next character of SST-2's sentences. None is trained after pruning. Choose a share
of the FLOPs by the development rows; the test rows are scored from the saved file.

Usage: inner_units.py distilbert|vit|lstm [share of the FLOPs to remove]
"""

import functools
import sys
import tempfile
import time
import timeit
from pathlib import Path

import keras
import numpy as np
from common import datasets, measured, sentences
from keras import layers

import keras_iobox as iobox

LOSS = keras.losses.SparseCategoricalCrossentropy(from_logits=True)


def distilbert():
    from sentiment import classifier  # It needs KerasHub, and the other models do not.

    return classifier(), [sentences(part) for part in ("train", "dev", "test")]


@keras.saving.register_keras_serializable()
class Patches(keras.Layer):
    def __init__(self, **options):
        super().__init__(**options)
        self.project, self.positions = layers.Dense(64), layers.Embedding(16, 64)

    def call(self, images):
        patches = keras.ops.reshape(keras.ops.image.extract_patches(images, 7), (-1, 16, 49))
        return self.project(patches) + self.positions(keras.ops.arange(16))


@keras.saving.register_keras_serializable()
class Block(keras.Layer):
    def __init__(self, **options):
        super().__init__(**options)
        self.norms = [layers.LayerNormalization(), layers.LayerNormalization()]
        self.attention = layers.MultiHeadAttention(4, 16)
        self.mlp = keras.Sequential([layers.Dense(128, "gelu"), layers.Dense(64)])

    def call(self, x):
        normalized = self.norms[0](x)
        x = x + self.attention(normalized, normalized)
        return x + self.mlp(self.norms[1](x))


def trained(model, data, epochs, batch_size, rate):
    steps = epochs * len(data[0]) // batch_size
    schedule = keras.optimizers.schedules.CosineDecay(rate, steps)
    model.compile(keras.optimizers.Adam(schedule), LOSS)
    model.fit(*data, batch_size=batch_size, epochs=epochs, verbose=0)
    return model


def vit():
    parts = datasets.fashion_mnist((28, 28, 1))
    stack = [Patches(), *(Block() for _ in range(4)), layers.LayerNormalization(), layers.Flatten()]
    stack += [layers.Dropout(0.2), layers.Dense(128, "gelu"), layers.Dense(10)]
    return trained(
        keras.Sequential([keras.Input((28, 28, 1)), *stack]), parts[0], 3, 128, 2e-3
    ), parts


def lstm():
    def characters(part):
        codes = np.frombuffer("\n".join(sentences(part)[0]).encode("ascii", "replace"), np.uint8)
        rows = codes[: len(codes) // 41 * 41].reshape(-1, 41).astype("int32")
        return rows[:, :-1], rows[:, 1:]

    parts = [characters(part) for part in ("train", "dev", "test")]
    stack = [
        layers.Embedding(128, 32),
        *(layers.LSTM(128, return_sequences=True) for _ in range(2)),
    ]
    model = keras.Sequential([keras.Input((40,), dtype="int32"), *stack, layers.Dense(128)])
    return trained(model, parts[0], 4, 64, 1e-2), parts


def scores(model, x, y):
    logits = model.predict(x, batch_size=64, verbose=0)
    return f"accuracy {np.mean(logits.argmax(-1) == y):.4f}, loss {float(LOSS(y, logits)):.4f}"


def seconds_a_batch(model, x):
    """CPU seconds for 32 rows, after any preprocessor: the best of five."""
    batch = model.preprocessor(x[:32]) if hasattr(model, "preprocessor") else x[:32]
    run = functools.partial(keras.Model.predict_on_batch, model, batch)
    return min(timeit.repeat(run, timer=time.process_time, repeat=5, number=1))


def main(name, share=0.5):
    keras.utils.set_random_seed(0)
    model, (train, dev, test) = {"distilbert": distilbert, "vit": vit, "lstm": lstm}[name]()
    budget, start = iobox.Budget(float(share), of="flops"), time.process_time()
    _, megabytes, small = measured(iobox.prune_units, model, train[0], fraction=budget, verbose=0)
    print(f"{time.process_time() - start:.0f} CPU seconds, {megabytes:.0f} MB more memory")
    with tempfile.TemporaryDirectory() as folder:
        iobox.save_compact(small, path := Path(folder, "small.keras"))
        small = iobox.load_compact(path)
    for label, one in (("original", model), ("pruned", small)):
        print(f"{label}: {one.count_params():,} parameters, {seconds_a_batch(one, dev[0]):.4f} s")
        print(f"  development: {scores(one, *dev)}\n  test: {scores(one, *test)}")


if __name__ == "__main__":
    main(*sys.argv[1:])
