"""Uses TFMOT, which neither the quickstart nor the README's code imports."""

import keras
import numpy as np

import keras_iobox as iobox

model = keras.Sequential([keras.Input((8,)), keras.layers.Dense(8)])
model.compile("sgd", "mse")
x = np.random.default_rng(0).random((32, 8))
model.fit(x, x, epochs=2, callbacks=[iobox.ClusterAfter(4, init="linear")], verbose=0)
distinct = len(np.unique(model.get_weights()[0]))
assert distinct <= 4, distinct
print(f"From TFMOT's centroids, the kernel has {distinct} distinct values.")
