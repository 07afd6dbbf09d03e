import keras
import numpy as np
import pytest
from helpers import blobs, distinct, fit, kernel, mlp, once

import keras_iobox as iobox
from keras_iobox._methods import magnitude

NAMES = ("first", "second", "last")


def zeros(model, names=NAMES):
    return np.concatenate([kernel(model, name).ravel() == 0 for name in names]).mean()


def test_sparsity_rises_and_then_holds_with_one_trace(monkeypatch):
    from keras_iobox._training import train_function

    traces, own = [], train_function.new_train_function
    monkeypatch.setattr(train_function, "new_train_function", lambda m: traces.append(1) or own(m))
    model, seen = mlp(), []
    watch = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: seen.append(zeros(model)))
    history = fit(model, watch, prune := iobox.PruneWeights(0.8), epochs=12)
    assert seen == pytest.approx(
        [0] * 4 + [0.8 * magnitude.ramp(t / 4) for t in (1, 2, 3)] + [0.8] * 5, abs=5e-3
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
    assert seen == [0.5, pytest.approx(0.75, abs=5e-3), 0.75]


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
