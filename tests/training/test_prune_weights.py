import keras
import numpy as np
import pytest
from helpers import blobs, distinct, fit, kernel, mlp, once

import keras_iobox as iobox
from keras_iobox._methods import magnitude

NAMES = ("first", "second", "last")


def zeros(model, names=NAMES):
    return np.concatenate([kernel(model, name).ravel() == 0 for name in names]).mean()


@once
def test_one_threshold_by_hand():
    big, small = np.float32([[5, -1], [-4, 3]]), np.float32([[0.1, -0.2, 0.3, 2]])
    masks = magnitude.smallest([big, small], 8, 0.5)
    assert [mask.tolist() for mask in masks] == [[[0, 1], [0, 0]], [[1, 1, 1, 0]]]
    # A kernel's scale does not count.
    masks = magnitude.smallest([big, small / 100], 8, 0.5)
    assert [mask.tolist() for mask in masks] == [[[0, 1], [0, 0]], [[1, 1, 1, 0]]]
    # A large kernel that lies wholly under the threshold still keeps a tenth of the density.
    masks = magnitude.smallest([np.ones(100), np.ones(400)], 500, 0.8)
    assert [mask.sum() for mask in masks] == [8, 392]
    assert magnitude.smallest([np.ones((10, 10))], 100, 0.3)[0].sum() == 30
    assert [magnitude.ramp(done) for done in (0, 0.5, 1)] == [0, 0.875, 1]


def test_sparsity_rises_and_then_holds_with_one_trace(monkeypatch):
    from keras_iobox._training import coordinator

    traces, own = [], coordinator.new_train_function
    monkeypatch.setattr(coordinator, "new_train_function", lambda m: traces.append(1) or own(m))
    model, seen = mlp(), []
    watch = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: seen.append(zeros(model)))
    history = fit(model, watch, prune := iobox.PruneWeights(0.8), epochs=12)
    assert seen == pytest.approx(
        [0] * 4 + [0.8 * magnitude.ramp(t / 4) for t in (1, 2, 3)] + [0.8] * 5, abs=1e-3
    )
    assert (prune.result.epoch, prune.result.sparsity, len(traces)) == (8, 0.8, 1)
    assert len(set(prune.result.kernels.values())) == 3
    assert history.history["accuracy"][-1] > 0.85


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"sparsity": 0.75, "per_layer": True}, [0.75, 0.75, 0.75]),
        ({"sparsity": {"first": 0.5, "last": 0.25}}, [0.5, 0, 0.25]),
        ({"sparsity": 0.5, "layers": "second"}, [0, 0.5, 0]),
    ],
)
def test_targets_for_each_layer(options, expected):
    fit(model := mlp(), iobox.PruneWeights(**options), epochs=0)
    assert [zeros(model, [name]) for name in NAMES] == expected


def test_two_callbacks_chain_and_one_can_prune_at_once():
    model, seen = mlp(), []
    watch = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: seen.append(zeros(model)))
    first = iobox.PruneWeights(0.5, start_from_epoch=0, end_epoch=0)
    fit(model, watch, first, iobox.PruneWeights(0.75, start_from_epoch=1, end_epoch=2), epochs=3)
    assert seen == [0.5, 0.75, 0.75]


def test_a_pattern_keeps_the_largest_of_each_run():
    model = mlp()
    before = abs(kernel(model, "second")).reshape(3, 8, 16)
    fit(model, prune := iobox.PruneWeights((6, 8)), epochs=0)
    kept = kernel(model, "second").reshape(3, 8, 16) != 0
    assert np.array_equal(kept, before >= np.sort(before, axis=1)[:, -2:-1])
    assert "12 inputs are not a multiple of 8" in prune.result.skipped["first/kernel"]
    fit(model, iobox.PruneWeights((2, 4), layers="first"), iobox.ClusterAfter(4), epochs=4)
    assert ((kernel(model, "first").reshape(3, 4, 24) == 0).sum(axis=1) == 2).all()


def test_all_four_stages_hold_together_and_resume(tmp_path):
    def run(model, *others):
        box, units = iobox.InOutBoxCallback(), iobox.PruneHiddenUnits(blobs()[0], fraction=0.25)
        stages = [iobox.ClusterAfter(5), iobox.PruneWeights(0.7), units, box]
        fit(model, *stages, keras.callbacks.BackupAndRestore(tmp_path / "b"), *others, epochs=12)
        return stages

    def interrupt(epoch, logs):
        if epoch == 7:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run(mlp(), keras.callbacks.LambdaCallback(on_epoch_begin=interrupt))
    stages = run(model := mlp())
    assert [stage.result.epoch for stage in stages] == [10, 8, 4, 2]
    sizes, box = abs(kernel(model, "first")), stages[-1].result
    assert not ((sizes > box.p2) & (sizes < box.p1)).any()
    assert zeros(model) == pytest.approx(0.7, abs=0.01)
    assert max(distinct(layer.kernel) for layer in model.layers) <= 5
    assert iobox.remove_dead_units(model).get_layer("first").units <= 18


@pytest.mark.parametrize("stage", [lambda: iobox.PruneWeights(0.9), lambda: iobox.RateAware(1)])
def test_early_stopping_waits_for_the_ramp_and_the_dense_best_is_kept(stage, tmp_path):
    model = mlp()
    worsening = keras.callbacks.LambdaCallback(on_epoch_end=lambda e, logs: logs.update(score=e))
    watch = {"monitor": "score", "mode": "min"}
    stop = keras.callbacks.EarlyStopping(patience=1, restore_best_weights=True, **watch)
    keep = keras.callbacks.ModelCheckpoint(tmp_path / "m.keras", save_best_only=True, **watch)
    history = fit(model, worsening, stop, keep, ours := stage(), epochs=18)
    assert (ours.result.epoch, ours.result.recovered, len(history.epoch)) == (4, True, 6)
    assert zeros(model) == zeros(keras.models.load_model(tmp_path / "m.keras")) > 0.6
    assert zeros(keras.models.load_model(tmp_path / "m.uncompressed.keras")) == 0


@once
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sparsity": 90}, "not including, 1"),
        ({"sparsity": (4, 2)}, "at least 5"),
        ({"sparsity": {"first": 1.5}}, "first"),
        ({"sparsity": {"frist": 0.5}}, "not a layer"),
        ({"sparsity": {"first": 0.5}, "layers": "last"}, "takes the place"),
        ({"sparsity": (2, 7)}, "not a multiple of 7"),
        ({"sparsity": 0.5, "start_from_epoch": 3, "end_epoch": 2}, "end_epoch"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(ValueError, match=message):
        fit(mlp(), iobox.PruneWeights(**options))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_large_models_find_the_same_threshold_with_no_copy(dtype, monkeypatch):
    monkeypatch.setattr(magnitude, "_LARGEST_COPY", 0)
    sizes = np.append(np.random.default_rng(0).exponential(size=40).round(1), [0, np.inf])
    sizes = sizes.astype(dtype)
    assert [magnitude._nth_lowest(sizes, n) for n in range(1, 43)] == sorted(sizes)
