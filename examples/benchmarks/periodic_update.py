"""One periodic update of each stage on ResNet50's kernels, in Adam updates of the same kernels.

The two alternate, with random gradients, and each figure is the ratio of their mean times over 16
rounds. Adam works in place, as in a train function. On TensorFlow it is timed without XLA, as
`fit` runs it on a CPU, and with XLA, as on a GPU. This drives the package's runner directly, since
a forward and backward pass would hide both times.

Usage: KERAS_BACKEND=tensorflow|jax periodic_update.py
"""

import keras
import numpy as np
from common import timed

import keras_iobox as iobox
from keras_iobox._training.runner import Runner
from keras_iobox._training.siblings import Siblings
from keras_iobox._training.state import FitState

ROUNDS, RAMP = 16, {"start_from_epoch": 0, "end_epoch": 1}
model = keras.applications.ResNet50(weights=None)
kernels = [variable for variable in model.trainable_variables if variable.ndim > 1]
model.compile(optimizer := keras.optimizers.Adam(1e-4))
optimizer.build(kernels)
original, rng = model.get_weights(), np.random.default_rng(0)
gradients = [keras.ops.array(rng.standard_normal(k.shape, np.float32)) for k in kernels]

if keras.backend.backend() == "jax":
    import jax

    apply = jax.jit(optimizer.stateless_apply, donate_argnums=(0, 2))

    def adam():
        values = ([variable.value for variable in own] for own in (optimizer.variables, kernels))
        weights, state = apply(next(values), gradients, next(values))
        for variable, value in zip(kernels + optimizer.variables, weights + state, strict=True):
            variable.assign(value)

    def wait():
        jax.block_until_ready([kernel.value for kernel in kernels])

    ADAMS = {"Adam": adam}
else:
    import tensorflow as tf

    def adam(jit_compile):
        apply = tf.function(lambda own: optimizer.apply(own, kernels), jit_compile=jit_compile)
        return lambda: apply(gradients)

    wait = tf.test.experimental.sync_devices
    ADAMS = {"Adam": adam(False), "Adam with XLA": adam(True)}


def seconds(function, *args):
    return timed(lambda: (function(*args), wait()))[0]


def measure(name, stage, applied):
    model.set_weights([weight.copy() for weight in original])
    for step in ADAMS.values():
        step()
    runner = Runner([stage], FitState(model, lambda: None), Siblings([]), epochs=2)
    runner.begin()
    runner.begin_epoch(0)
    if applied:
        runner.apply(0, recovered=True)
    times = []
    for runner.now in np.linspace(0.1, 0.9, 1 + ROUNDS):
        times.append([*map(seconds, ADAMS.values()), seconds(runner.update, False)])
    *theirs, own = np.mean(times[1:], axis=0)
    ratios = [
        f"{own / t:.1f}x {key} ({1000 * t:.0f} ms)" for key, t in zip(ADAMS, theirs, strict=True)
    ]
    print(f"{name}: {1000 * own:.0f} ms,", *ratios, f"- first {times[0][-1]:.1f} s", flush=True)


measure("ClusterAfter(16)", iobox.ClusterAfter(16), True)
measure("ClusterAfter(16, per_channel=True)", iobox.ClusterAfter(16, per_channel=True), True)
measure("PruneWeights(0.8)", iobox.PruneWeights(0.8, **RAMP), False)
measure("PruneWeights((2, 4))", iobox.PruneWeights((2, 4), **RAMP), False)
measure("RateAware(), in its ramp", iobox.RateAware(**RAMP), False)
measure("RateAware(), on its grids", iobox.RateAware(**RAMP), True)
