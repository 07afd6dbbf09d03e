import keras
import numpy as np
import pytest
from helpers import array, blobs, compiled, dead_rows, distinct, fit, kernel, mlp, once
from keras import layers

import keras_iobox as iobox
from keras_iobox._files.compact import file_size
from keras_iobox._methods import grids


def assert_on_grids(model, result):
    for name, step in result.kernels.items():
        levels = kernel(model, name.split("/")[0]) / step
        assert np.array_equal(levels, np.rint(levels))


def kernel_bytes(model):
    weights, size = model.get_weights(), file_size(model, ".iobox")
    model.set_weights([w if w.ndim == 1 else np.zeros_like(w) for w in weights])
    return size - file_size(model, ".iobox")


@pytest.mark.parametrize(("optimizer", "bits"), [("adam", 0.5), ("sgd", 2)])
def test_the_kernels_cost_what_was_asked_and_the_model_still_works(optimizer, bits, tmp_path):
    stack = [keras.Input((12,)), layers.Dense(96, "relu"), layers.Dense(64, "relu")]
    model = keras.Sequential([*stack, layers.Dense(3, "softmax")])
    compiled(
        model, keras.optimizers.Adam(0.01) if optimizer == "adam" else keras.optimizers.SGD(0.1)
    )
    keep = keras.callbacks.ModelCheckpoint(tmp_path / "m.keras", save_freq=115)
    fit(model, keep, stage := iobox.RateAware(bits), epochs=30)
    assert_on_grids(model, stage.result)
    assert_on_grids(keras.models.load_model(tmp_path / "m.keras"), stage.result)
    assert model.evaluate(*blobs(), verbose=0)[1] > 0.95
    assert 0.85 * bits < 8 * kernel_bytes(model) / 7488 < bits + 0.04


def test_it_keeps_boxes_masks_and_constraints_and_resumes(tmp_path):
    def run(*others):
        model = mlp(second={"kernel_constraint": keras.constraints.NonNeg()})
        box, units = iobox.InOutBoxCallback(), iobox.PruneHiddenUnits(blobs()[0], fraction=0.5)
        backup = keras.callbacks.BackupAndRestore(tmp_path / "backup")
        fit(model, iobox.RateAware(2), box, units, backup, *others, epochs=10)
        return model, box.result

    def interrupt(epoch, logs):
        if epoch == 9:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run(keras.callbacks.LambdaCallback(on_epoch_begin=interrupt))
    model, box = run()
    sizes = abs(kernel(model, "first"))
    assert not ((sizes > box.p2) & (sizes < box.p1)).any()
    assert kernel(model, "second").min() == 0
    assert len(dead_rows(kernel(model, "second"))) >= 12
    assert distinct(kernel(model, "first")) < 40


@once
def test_the_penalty_zeroes_weights_bit_by_bit_and_levels_go_on_learning():
    model, seen = mlp(), []
    watch = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda *_: seen.append(kernel(model, "second"))
    )
    stage = iobox.RateAware(1, start_from_epoch=0, end_epoch=8)
    fit(model, watch, stage, epochs=16, batch_size=32)
    small = [np.mean(abs(w) < stage.result.kernels["second/kernel"] / 2) for w in seen]
    assert (seen[6] == 0).mean() > 0.2
    assert small[0] + 0.05 < small[6] < small[8]
    # The penalty only ever shrinks a weight, so one that grew was moved by training.
    assert (abs(seen[-1]) > abs(seen[8])).any()


def test_with_no_training_it_only_rounds():
    before = array((model := mlp()).get_layer("second").kernel).copy()
    fit(model, stage := iobox.RateAware(4), epochs=0)
    assert abs(kernel(model, "second") - before).max() < 0.7 * stage.result.kernels["second/kernel"]
    assert 3.5 < stage.result.bits_per_weight <= 4


@once
def test_steps_go_with_one_over_the_root_of_the_squared_gradient():
    weights = np.random.default_rng(0).normal(size=(2, 100, 100)).astype("f4")
    steps = grids.steps_for_bits(weights, [1, 16], 2e4 * 4)
    assert steps[0] == 4 * steps[1]
    # A unit Gaussian has 2.05 - log2(step) bits.
    assert np.log2(steps).mean() == pytest.approx(2.05 - 4, abs=0.15)


@once
def test_bad_arguments():
    with pytest.raises(ValueError, match="bits_per_weight"):
        iobox.RateAware(0)
    with pytest.raises(ValueError, match="different `layers=`"):
        fit(mlp(), iobox.RateAware(), iobox.ClusterAfter(4, layers="last"))
