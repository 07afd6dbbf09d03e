"""A fit keeps what this package did, adopts only what it is given, and guesses nothing else."""

import keras
import numpy as np
import pytest
from helpers import array, blobs, compiled, dead_rows, distinct, fit, kernel, mlp, once, predict
from keras import layers

import keras_iobox as iobox

HALF = np.random.default_rng(0).random((24, 16)) < 0.5


def with_second(change, **options):
    model = mlp(second=options)
    model.get_layer("second").kernel.assign(change(kernel(model, "second")))
    return model


def int4(values):
    scale = abs(values).max(axis=0) / 7
    return np.rint(values / scale) * scale


def reloaded(model):
    """The same weights, of which this package knows nothing."""
    twin = mlp()
    twin.set_weights(model.get_weights())
    return twin


def test_a_layer_that_was_not_chosen_trains_as_in_a_plain_fit():
    model = with_second(lambda values: np.sign(values) * HALF / 4)
    fit(model, stage := iobox.ClusterAfter(4, layers="last"))
    assert distinct(kernel(model, "second")) > 300
    assert (distinct(kernel(model, "last")), stage.result.adopted) == (4, {})


def test_a_chosen_layers_zeros_and_clusters_are_adopted_and_listed():
    model = with_second(lambda values: np.sign(values) * HALF / 4)
    fit(model, stage := iobox.InOutBoxCallback(layers="second"))
    assert stage.result.adopted == {
        "second/kernel": f"{1 - HALF.mean():.1%} zeros and 3 shared values"
    }
    assert np.array_equal(kernel(model, "second") != 0, HALF)
    assert distinct(kernel(model, "second")) == 3


@once
@pytest.mark.parametrize("cause", ["NonNeg", "initializer", "int4"])
def test_zeros_with_another_cause_go_on_learning(cause):
    model = {
        "NonNeg": lambda: with_second(lambda w: w.clip(0), kernel_constraint="non_neg"),
        "initializer": lambda: with_second(
            lambda w: w, kernel_initializer=lambda shape, dtype: HALF * np.float32(0.1)
        ),
        "int4": lambda: with_second(int4),
    }[cause]()
    zeros = kernel(model, "second") == 0
    fit(model, stage := iobox.ClusterAfter(16, start_from_epoch=3))
    assert stage.result.adopted == {}
    assert (abs(kernel(model, "second")[zeros]) > 0.02).mean() > 0.2


@once
def test_tokens_that_start_at_zero_learn():
    rng = np.random.default_rng(0)
    tokens, labels = np.arange(256)[:, None] % 32, rng.integers(2, size=32)
    stack = [layers.Embedding(32, 8), layers.Flatten(), layers.Dense(2, "softmax")]
    model = compiled(keras.Sequential([keras.Input((1,)), *stack]), keras.optimizers.Adam(0.05))
    stack[0].set_weights([rng.normal(size=(32, 8)) * (np.arange(32) < 8)[:, None] / 10])
    stage = iobox.ClusterAfter(16)
    model.fit(tokens, labels[tokens[:, 0]], epochs=6, callbacks=[stage], verbose=0)
    assert model.evaluate(tokens, labels[tokens[:, 0]], verbose=0)[1] == 1
    assert stage.result.adopted == {}


def test_earlier_work_holds_in_a_later_fit_and_in_a_narrow_copy():
    model, box = mlp(), iobox.InOutBoxCallback()
    units, tie = (
        iobox.PruneHiddenUnits(blobs()[0], fraction=0.5),
        iobox.ClusterAfter(5, layers="second"),
    )
    fit(model, box, units, iobox.PruneWeights(0.7, layers="second"), tie, epochs=0)
    for later in (iobox.remove_dead_units(model), model):
        first, second = kernel(later, "first"), kernel(later, "second")
        fit(later, stage := iobox.ClusterAfter(4, layers="last"))
        assert stage.result.adopted == {}
        assert np.array_equal(kernel(later, "second") == 0, second == 0)
        assert distinct(kernel(later, "second")) <= 5
        sizes = abs(kernel(later, "first"))
        assert not ((sizes > box.result.p2) & (sizes < box.result.p1)).any()
        assert not np.array_equal(sizes, abs(first))


@once
def test_what_a_plain_fit_has_undone_does_not_come_back():
    fit(model := mlp(), iobox.PruneWeights(0.5), iobox.ClusterAfter(4), epochs=0)
    fit(model, epochs=1)
    fit(model, iobox.ClusterAfter(4, layers="last"))
    assert distinct(kernel(model, "first")) > 280


@once
def test_a_refit_keeps_the_clusters_of_a_loaded_model():
    model = reloaded(iobox.cluster_weights(mlp(), 4, verbose=0))
    fit(model, stage := iobox.PruneHiddenUnits(blobs()[0], fraction=0.25, layers="first"))
    assert stage.result.adopted == dict.fromkeys(
        ["first/kernel", "second/kernel"], "4 shared values"
    )
    assert distinct(kernel(model, "second")) == 5
    assert len(dead_rows(kernel(model, "second"))) == 6
    assert distinct(kernel(model, "last")) == 48


@pytest.mark.parametrize("make", [lambda **at: iobox.PruneWeights(0.8, **at), iobox.RateAware])
def test_a_ramps_zeros_can_grow_back_after_a_backup_is_restored(make, tmp_path):
    zeros = []

    def run(stop_at):
        def watch(batch, logs):
            zeros.append((kernel(watcher.model, "first") == 0).mean())

        def interrupt(epoch, logs):
            if epoch == stop_at:
                raise KeyboardInterrupt

        watcher = keras.callbacks.LambdaCallback(on_train_batch_end=watch, on_epoch_begin=interrupt)
        stage, backup = (
            make(start_from_epoch=0, end_epoch=6),
            keras.callbacks.BackupAndRestore(tmp_path),
        )
        fit(model := mlp(), stage, backup, watcher, epochs=7)
        return stage.result, (kernel(model, "first") == 0).mean()

    with pytest.raises(KeyboardInterrupt):
        run(stop_at=4)
    zeros.clear()
    result, at_the_end = run(stop_at=None)
    assert zeros[0] == 0
    assert at_the_end > 0.3
    assert result.adopted == {}


@pytest.mark.parametrize("epochs", [0, pytest.param(8, marks=once)])
def test_a_pattern_holds_before_and_after_units_are_removed(epochs):
    units = iobox.PruneHiddenUnits(blobs()[0], fraction=0.4)
    fit(model := mlp(), units, iobox.PruneWeights((2, 4)), epochs=epochs)
    small = iobox.remove_dead_units(model)
    assert [layer.units for layer in small.layers] == [16, 8, 3]
    assert predict(small, blobs()[0]) == pytest.approx(predict(model, blobs()[0]), abs=1e-5)
    for layer in (*model.layers, *small.layers):
        kept = array(layer.kernel).reshape(-1, 4, layer.units) != 0
        assert kept.sum(axis=1).max() == 2
    assert (kernel(small, "second") != 0).mean() > 0.4


@once
def test_what_compress_rounded_stays_rounded():
    small = iobox.compress(mlp(), blobs()[0], max_bytes=700, epochs=0, verbose=0).model
    before = distinct(kernel(small, "first"))
    fit(small, iobox.ClusterAfter(4, layers="last"))
    assert distinct(kernel(small, "first")) == before < kernel(small, "first").size


@once
def test_compress_lists_and_keeps_the_zeros_of_a_loaded_model():
    model = with_second(lambda values: values * HALF)
    result = iobox.compress(model, blobs(), max_bytes=1200, epochs=1, verbose=0)
    assert result.adopted == {"second/kernel": f"{1 - HALF.mean():.1%} zeros"}
    assert "fine-tuned" in set(result.trials["method"])
    assert (kernel(result.model, "second") == 0).mean() > 0.4
