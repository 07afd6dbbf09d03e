"""ResNet50: setting up each stage, its files against stock Keras, and with `units`, unit pruning.

The weights and images are random, which changes neither time nor memory. Each stage is applied to
fresh weights by a `fit` of no epochs. File times are the best of three. Needs Linux.

Usage: resnet50.py [units]
"""

import sys
import tempfile
import time

import keras
import numpy as np
from common import measured, timed

import keras_iobox as iobox

model = keras.applications.ResNet50(weights=None)
model.compile("sgd", "sparse_categorical_crossentropy")
original, rng = model.get_weights(), np.random.default_rng(0)
print(f"{keras.backend.backend()}: {4e-6 * model.count_params():.0f} MB of weights")


def set_up(name, *stages):
    model.set_weights([weight.copy() for weight in original])
    x, options = np.zeros((1, 224, 224, 3), "f"), {"epochs": 0, "callbacks": list(stages)}
    seconds, megabytes, _ = measured(model.fit, x, np.zeros(1), verbose=0, **options)
    print(f"{name}: {seconds:.1f} s, {megabytes:.0f} MB more", flush=True)


def best(function, *args):
    return min(timed(function, *args)[0] for _ in range(3))


set_up("no stage")
if "units" in sys.argv:
    images = rng.standard_normal((256, 224, 224, 3), np.float32)
    start = time.process_time()
    _, megabytes, small = measured(iobox.prune_units, model, images, fraction=0.3, verbose=0)
    print(f"prune_units: {time.process_time() - start:.0f} CPU seconds, {megabytes:.0f} MB more")
    print(f"{small.count_params():,} parameters left")
    sys.exit()
set_up("InOutBoxCallback", iobox.InOutBoxCallback())
set_up("PruneWeights", iobox.PruneWeights(0.8))
set_up("RateAware", iobox.RateAware())
set_up("ClusterAfter", iobox.ClusterAfter(16))

model = keras.Model(model.input, model.output)  # With no optimizer for stock Keras to save.
with tempfile.TemporaryDirectory() as folder:
    stock, ours = f"{folder}/stock.keras", f"{folder}/m.iobox"
    saving = best(model.save, stock), best(iobox.save_compact, model, ours)
    loading = best(keras.models.load_model, stock), best(iobox.load_compact, ours)
for job, (theirs, own) in (("save", saving), ("load", loading)):
    print(f"{job}: {own:.2f} s against stock Keras's {theirs:.2f} s, {own / theirs:.1f}x")
