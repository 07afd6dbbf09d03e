"""MNIST, 784-300-100-10, in 2,850 bytes: the test error of `compress` with its defaults.

The dense model trains for 15 epochs on 55,000 rows, and the other 5,000 are for validation.

Usage: mnist.py [seed]
"""

import sys
import time

import keras
import numpy as np
from common import datasets, mlp

import keras_iobox as iobox

keras.utils.set_random_seed(int(sys.argv[1]) if sys.argv[1:] else 0)
if path := datasets.local_file("mnist.npz"):
    x, y, x_test, y_test = map(np.load(path).get, ("x_train", "y_train", "x_test", "y_test"))
else:
    (x, y), (x_test, y_test) = keras.datasets.mnist.load_data()
x, x_test = (images.reshape(-1, 784).astype("float32") / 255 for images in (x, x_test))
train, validation = (x[5000:], y[5000:]), (x[:5000], y[:5000])

(model := mlp(keras)).fit(*train, batch_size=128, epochs=15, verbose=0)
start = time.process_time()
result = iobox.compress(model, train, validation_data=validation, max_bytes=2850, verbose=2)
print(f"{result.bytes} bytes, in {time.process_time() - start:.0f} CPU seconds")
for name, own in (("original", model), ("compressed", result.model)):
    print(f"{name}: test error {1 - own.evaluate(x_test, y_test, verbose=0)[1]:.2%}")
