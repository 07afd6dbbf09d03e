import keras
import numpy as np
import pytest
from helpers import (
    BACKEND,
    KERAS,
    assert_same_weights,
    blobs,
    dead_rows,
    distinct,
    fit,
    kernel,
    mlp,
)
from keras import callbacks, optimizers

import keras_iobox as iobox
from keras_iobox._training.schedule import spread


def stages():
    prune = iobox.PruneHiddenUnits(blobs()[0], fraction=0.5)
    return iobox.InOutBoxCallback(), prune, iobox.ClusterAfter(6)


def assert_compressed(model, box):
    sizes = abs(kernel(model, "first"))
    assert not ((sizes > box.result.p2) & (sizes < box.result.p1)).any()
    assert len(dead_rows(kernel(model, "second"))) >= 12
    assert len(dead_rows(kernel(model, "last"))) >= 8
    assert max(distinct(layer.kernel) for layer in model.layers) <= 6


def assert_trains_freely(model):
    assert all(variable.constraint is None for variable in model.weights)
    fit(model, epochs=1)
    assert distinct(kernel(model, "first")) > 100
    assert len(dead_rows(kernel(model, "second"))) < 4


class Worsening(callbacks.Callback):
    """Logs a score whose best is always the earliest."""

    def on_epoch_end(self, epoch, logs):
        logs["score"] = float(epoch)


class Interrupt(callbacks.Callback):
    def __init__(self, epoch):
        super().__init__()
        self.epoch = epoch

    def on_train_batch_end(self, batch, logs=None):
        if self.now == self.epoch and batch == 1:
            raise KeyboardInterrupt

    def on_epoch_begin(self, epoch, logs=None):
        self.now = epoch


@pytest.mark.parametrize(
    ("fixed", "start", "end", "expected"),
    [
        ([None] * 3, 0, 60, [15, 30, 45]),
        ([None] * 3, 0, 1, [0.25, 0.5, 0.75]),
        ([None], 10, 20, [15]),
        ([None, 4, None], 0, 20, [2, 4, 12]),
        ([8, None, 2], 0, 10, [8, 8, 2]),
        ([None, 50], 0, 10, [25, 50]),
    ],
)
def test_schedule(fixed, start, end, expected):
    assert spread(fixed, start, end) == expected


def test_order_is_fixed_the_result_repeats_and_no_trace_is_left(tmp_path, capsys):
    runs = []
    for direction in (1, -1):
        keras.utils.set_random_seed(0)
        model, ours = mlp(), stages()
        fit(model, *ours[::direction], epochs=8, verbose=2)
        runs.append(model.get_weights())
    assert_same_weights(*runs)
    assert [(s.result.epoch, s.result.recovered) for s in ours] == [(2, 1), (4, 1), (6, 1)]
    assert capsys.readouterr().out.count("ClusterAfter after 6 epochs: tied 3 kernels") == 2
    assert_compressed(model, ours[0])
    assert "iobox" not in str(keras.saving.serialize_keras_object(model))
    assert_trains_freely(model)


def test_one_epoch_and_then_the_same_callbacks_again():
    model, ours = mlp(), stages()
    fit(model, *ours, epochs=1, batch_size=16)
    assert [stage.result.epoch for stage in ours] == [0.25, 0.5, 0.75]
    dead = dead_rows(kernel(model, "second"))
    fit(model, *ours, epochs=5, initial_epoch=1)
    assert [stage.result.epoch for stage in ours] == [2, 3, 4]
    assert dead_rows(kernel(model, "second")) == dead
    assert_compressed(model, ours[0])


@pytest.mark.parametrize(
    "setup", ["ema", "swapped ema", "jit", "steps_per_execution", "mixed_float16", "accumulation"]
)
def test_everything_holds_under(setup, tmp_path):
    if setup == "jit" and BACKEND == "torch":
        pytest.skip("torch.compile takes minutes")
    if setup == "steps_per_execution" and BACKEND == "torch" and KERAS < (3, 16):
        pytest.skip("Keras has it on torch from 3.16 on")
    if setup == "mixed_float16":
        keras.config.set_dtype_policy(setup)
    model = mlp(
        optimizers.AdamW(
            0.01,
            use_ema="ema" in setup,
            gradient_accumulation_steps=2 if setup == "accumulation" else None,
        ),
        steps_per_execution=3 if setup == "steps_per_execution" else 1,
        jit_compile=True if setup == "jit" else "auto",
    )
    path, ours = tmp_path / "m.keras", stages()
    others = [callbacks.SwapEMAWeights(swap_on_epoch=True)] * (setup == "swapped ema")
    fit(model, *others, callbacks.ModelCheckpoint(path), *ours, epochs=8, validation_split=0.25)
    assert_compressed(model, ours[0])
    assert distinct(kernel(keras.models.load_model(path), "first")) <= 6


@pytest.mark.parametrize("ours_first", [True, False])
def test_a_plateau_brings_stages_forward_and_nothing_old_comes_back(ours_first, tmp_path):
    model, ours = mlp(), stages()
    theirs = [
        Worsening(),
        callbacks.EarlyStopping("score", mode="min", patience=1, restore_best_weights=True),
        callbacks.ModelCheckpoint(tmp_path / "m.keras", "score", mode="min", save_best_only=True),
    ]
    history = fit(model, *([*ours, *theirs] if ours_first else [*theirs, *ours]), epochs=100)
    assert [stage.result.epoch for stage in ours] == [2, 4, 6]
    assert len(history.epoch) == 8
    assert_compressed(model, ours[0])
    saved = keras.models.load_model(tmp_path / "m.keras")
    assert_same_weights(saved.get_weights(), model.get_weights())
    assert (
        distinct(kernel(keras.models.load_model(tmp_path / "m.uncompressed.keras"), "last")) == 48
    )


def test_stages_pending_at_a_stop_are_applied_and_checkpointed(tmp_path):
    model, ours = mlp(), stages()
    stop = callbacks.LambdaCallback(on_epoch_end=lambda *_: setattr(model, "stop_training", True))
    path = tmp_path / "m.weights.h5"
    keep = callbacks.ModelCheckpoint(path, "loss", save_best_only=True, save_weights_only=True)
    fit(model, stop, keep, *ours, epochs=40)
    assert [stage.result.recovered for stage in ours] == [False] * 3
    assert_compressed(model, ours[0])
    (saved := mlp()).load_weights(path)
    assert_compressed(saved, ours[0])
    assert (tmp_path / "m.uncompressed.weights.h5").exists()


def test_a_checkpoint_inside_an_epoch_is_clustered(tmp_path):
    keep = callbacks.ModelCheckpoint(tmp_path / "m.keras", save_freq=3)
    fit(mlp(), keep, iobox.ClusterAfter(4, start_from_epoch=0), epochs=1)
    assert distinct(kernel(keras.models.load_model(tmp_path / "m.keras"), "first")) == 4


def test_ctrl_c_applies_nothing_more_and_leaves_no_trace():
    model, ours = mlp(), stages()
    with pytest.raises(KeyboardInterrupt):
        fit(model, *ours, Interrupt(5), epochs=8)
    assert [stage.result is None for stage in ours] == [False, False, True]
    assert_trains_freely(model)


@pytest.mark.parametrize(("epoch", "ours_first"), [(3, True), (7, False)])
def test_a_resumed_fit_carries_on_where_it_was(epoch, ours_first, tmp_path):
    def listed(ours):
        return [*ours, callbacks.BackupAndRestore(tmp_path / "backup")][:: 1 if ours_first else -1]

    with pytest.raises(KeyboardInterrupt):
        fit(mlp(), *listed(before := stages()), Interrupt(epoch), epochs=8)
    history = fit(model := mlp(), *listed(after := stages()), epochs=8)
    assert history.epoch[0] == epoch
    assert [stage.result.epoch for stage in after] == [2, 4, 6]
    assert after[0].result == before[0].result
    assert_compressed(model, after[0])


def test_a_nan_loss_applies_nothing_and_nan_weights_are_an_error():
    x, y = blobs()
    cluster = iobox.ClusterAfter(4)

    def run(*others):
        model = keras.Sequential([keras.Input((12,)), keras.layers.Dense(1)])
        model.compile("sgd", "mse")
        model.fit(x * np.nan, y, epochs=4, callbacks=[cluster, *others], verbose=0)

    with pytest.warns(UserWarning, match="ClusterAfter was not applied"):
        run(callbacks.TerminateOnNaN())
    assert cluster.result is None
    with pytest.raises(ValueError, match=r"needs finite weights.*kernel holds NaN"):
        run()


def test_a_dataset_of_unknown_length():
    import tensorflow as tf

    data = tf.data.Dataset.from_tensor_slices(blobs()).batch(64).filter(lambda x, y: True)
    model, ours = mlp(), stages()
    model.fit(data, epochs=3, callbacks=list(ours), verbose=0, shuffle=False)
    assert all(stage.result.recovered for stage in ours)
    assert_compressed(model, ours[0])


X, Y = blobs()


@pytest.mark.parametrize(
    ("stage", "message"),
    [
        (lambda: iobox.ClusterAfter(1), "at least 2"),
        (lambda: iobox.ClusterAfter(4.5), "integer"),
        (lambda: iobox.ClusterAfter(init="best"), "optimal"),
        (lambda: iobox.ClusterAfter(start_from_epoch=-1), "start_from_epoch"),
        (lambda: iobox.ClusterAfter(layers=[]), "layer names"),
        (lambda: iobox.ClusterAfter(layers=keras.layers.Dense), "layer names"),
        (lambda: iobox.ClusterAfter(layers="frist"), r"'frist'.*\['first'"),
        (lambda: iobox.ClusterAfter(layers=lambda layer: False), "No chosen layer"),
        (lambda: iobox.ClusterAfter(), "UnitNorm"),
        (lambda: iobox.InOutBoxCallback(alpha=1), "alpha"),
        (lambda: iobox.InOutBox(0.1, 0.2), "Swap"),
        (lambda: iobox.PruneHiddenUnits(X, fraction=1), "fraction"),
        (lambda: iobox.PruneHiddenUnits(X, method="l2"), "least_squares"),
        (lambda: iobox.PruneHiddenUnits(X, layers="last"), "output of the model"),
        (lambda: iobox.PruneHiddenUnits(X[:, :5]), r"does not fit.*\(None, 12\)"),
        (lambda: iobox.PruneHiddenUnits((X, Y[:9])), "does not fit"),
        (lambda: iobox.PruneHiddenUnits(X.astype(str)), "does not fit"),
        (lambda: iobox.PruneHiddenUnits(X[:0]), "does not fit"),
        (lambda: iobox.PruneHiddenUnits(X[:5]), "5 rows"),
        (lambda: iobox.PruneHiddenUnits(np.where(X > 3, np.nan, X)), "gaps"),
        (lambda: iobox.PruneHiddenUnits(X, method="badness"), "labels"),
        (lambda: iobox.PruneHiddenUnits((X, X), method="badness"), "labels"),
        (lambda: iobox.PruneHiddenUnits(X, method=iobox.Genetic(fitness="accuracy")), "labels"),
        (lambda: iobox.PruneHiddenUnits(X, method=iobox.Genetic(free=True), fraction=0.5), "None"),
        (lambda: iobox.PruneHiddenUnits(X, fraction=iobox.Budget(0.99, of="flops")), "at most"),
    ],
)
def test_bad_input_stops_the_call_with_nothing_changed(stage, message, tmp_path):
    model = mlp(second={"kernel_constraint": keras.constraints.UnitNorm()})
    before, log = model.get_weights(), tmp_path / "log.csv"
    log.write_text("earlier run")
    with pytest.raises(ValueError, match=message):
        fit(model, callbacks.CSVLogger(log), stage())
    assert_same_weights(model.get_weights(), before)
    assert log.read_text() == "earlier run"
