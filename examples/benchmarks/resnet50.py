"""Time and peak memory to remove 30% of ResNet50's units with 256 images, and rebuild it.

The weights and images are random, which changes neither.
"""

import resource

import keras
import numpy as np
from common import timed

import keras_iobox as iobox

model = keras.applications.ResNet50(weights=None)
model.compile("sgd", "sparse_categorical_crossentropy")
x = np.random.default_rng(0).standard_normal((256, 224, 224, 3), np.float32)
stage = iobox.PruneHiddenUnits(x, fraction=0.3, verbose=1)
pruning, _ = timed(model.fit, x[:2], np.zeros(2), epochs=0, callbacks=[stage], verbose=0)
surgery, small = timed(iobox.remove_dead_units, model)
peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
print(f"{keras.backend.backend()}: {pruning:.0f} s to prune, {surgery:.0f} s to rebuild")
print(f"{peak:.1f} GB at the peak; {model.count_params():,} to {small.count_params():,} parameters")
