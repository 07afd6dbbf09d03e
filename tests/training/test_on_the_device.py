"""Between a stage's start and its end, no kernel comes to the host."""

import math

import keras
import pytest
from helpers import blobs, compiled, fit
from keras import layers

import keras_iobox as iobox

RAMP = {"start_from_epoch": 0, "end_epoch": 4}
STAGES = {
    "box": lambda: [iobox.InOutBoxCallback(layers="large", start_from_epoch=4)],
    "clusters": lambda: [iobox.ClusterAfter(4, start_from_epoch=0)],
    "pruning": lambda: [iobox.PruneWeights(0.5, **RAMP), iobox.ClusterAfter(4, start_from_epoch=0)],
    "bits": lambda: [iobox.RateAware(2, **RAMP)],
}


@pytest.mark.parametrize("name", STAGES)
def test_only_scalars_and_histograms_reach_the_host(name, monkeypatch):
    stack = [layers.Dense(120), layers.Dense(120, name="large"), layers.Dense(3, "softmax")]
    model = compiled(keras.Sequential([keras.Input(blobs()[0].shape[1:]), *stack]))
    by_epoch, own = [[]], keras.ops.convert_to_numpy

    def spy(tensor):
        by_epoch[-1].append(math.prod(getattr(tensor, "shape", ())))
        return own(tensor)

    monkeypatch.setattr(keras.ops, "convert_to_numpy", spy)
    count = keras.callbacks.LambdaCallback(on_epoch_begin=lambda *_: by_epoch.append([]))
    fit(model, *STAGES[name](), count, epochs=10, batch_size=32)
    reads_a_kernel = [max(sizes, default=0) >= 120 * 120 for sizes in by_epoch[1:]]
    # A stage starts in epoch 0, a ramp ends in epoch 4, and the fit's ending starts in epoch 8.
    assert reads_a_kernel[0] or reads_a_kernel[4]
    assert not any(reads_a_kernel[1:4] + reads_a_kernel[5:8])
