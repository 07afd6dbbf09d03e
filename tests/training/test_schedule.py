"""When stages run: under early stopping, across fits, and beside a changing learning rate."""

import keras
import numpy as np
import pytest
from helpers import BACKEND, blobs, compiled, dead_rows, distinct, fit, kernel, mlp, once
from keras import callbacks

import keras_iobox as iobox
from keras_iobox._methods import magnitude
from keras_iobox._training.schedule import Schedule


def quick():
    """A model that needs no tracing, for fits of very few steps."""
    return compiled(mlp(), keras.optimizers.SGD(0.1), run_eagerly=BACKEND != "jax")


def scoring(score):
    return callbacks.LambdaCallback(
        on_epoch_end=lambda epoch, logs: logs.update(score=score(epoch))
    )


def sparsity(model):
    return np.concatenate([w.ravel() == 0 for w in model.get_weights() if w.ndim > 1]).mean()


@once
@pytest.mark.parametrize(
    ("moments", "plateau_at", "expected"),
    [
        ((None, None), 7, [7, 14]),
        ((5, None), None, [5, 10]),
        ((0, None), None, [0, 3]),
        ((None, 40), 7, [7, 40]),
    ],
)
def test_under_early_stopping_a_ramp_is_as_long_as_what_came_before(moments, plateau_at, expected):
    schedule = Schedule([moments], 0, 1000, plateau=3)
    if plateau_at:
        schedule.hasten([0], plateau_at)
    assert schedule.times == expected


@once
def test_a_large_number_of_epochs_is_only_a_cap():
    stop = callbacks.EarlyStopping("score", mode="min", patience=1)
    best_at_three = scoring(lambda epoch: abs(epoch - 2))
    prune = iobox.PruneWeights(0.5)
    history = fit(model := quick(), best_at_three, stop, prune, epochs=1000, batch_size=256)
    assert (prune.result.epoch, len(history.epoch), sparsity(model)) == (8, 10, 0.5)


@once
def test_a_plateau_lowers_the_learning_rate_inside_a_ramp():
    reduce = callbacks.ReduceLROnPlateau("score", 0.5, patience=2, mode="min")
    prune = iobox.PruneWeights(0.5, start_from_epoch=0, end_epoch=5)
    history = fit(quick(), scoring(float), reduce, prune, epochs=6, batch_size=256)
    assert history.history["learning_rate"] == pytest.approx([0.1] * 3 + [0.05] * 2 + [0.025])


@once
def test_a_stage_does_not_recover_while_the_learning_rate_is_zero():
    def run(rates):
        stage = iobox.ClusterAfter(4, start_from_epoch=1)
        scheduler = callbacks.LearningRateScheduler(lambda epoch: rates[epoch])
        fit(quick(), scheduler, stage, epochs=3, batch_size=256)
        return stage.result.recovered

    assert run([0.1, 0.0, 0.1])
    with pytest.warns(UserWarning, match="could not recover from ClusterAfter"):
        assert not run([0.1, 0.0, 0.0])


def loop(model, make_stages, epochs):
    """Yields the stages after each of many one-epoch fits."""
    for epoch in range(epochs):
        stages = make_stages()
        if epoch == 0:
            with pytest.warns(UserWarning, match="initial_epoch=1"):
                fit(model, *stages, epochs=1, batch_size=128)
        else:
            fit(model, *stages, initial_epoch=epoch, epochs=epoch + 1, batch_size=128)
        yield stages


@pytest.mark.parametrize("same_objects", [True, pytest.param(False, marks=once)])
def test_a_loop_of_fits_runs_each_stage_once_at_its_epoch(same_objects):
    def stages():
        units = iobox.PruneHiddenUnits(blobs()[0], start_from_epoch=2)
        return iobox.InOutBoxCallback(), units, iobox.ClusterAfter(4, start_from_epoch=3)

    model, kept, dead, values = quick(), stages(), [], []
    for ours in loop(model, (lambda: kept) if same_objects else stages, 5):  # noqa: B007
        dead.append(len(dead_rows(kernel(model, "last"))))
        values.append(distinct(kernel(model, "first")))
    assert [(stage.result.epoch, stage.result.recovered) for stage in ours] == [
        (epoch, True) for epoch in (1, 2, 3)
    ]
    assert dead[0] == 0 < dead[1] == dead[-1]
    assert [count <= 4 for count in values] == [False, False, True, True, True]
    sizes, box = abs(kernel(model, "first")), ours[0].result
    assert not ((sizes > box.p2) & (sizes < box.p1)).any()


@once
def test_a_ramp_runs_on_through_a_loop_of_fits():
    model, prune = quick(), iobox.PruneWeights(0.8, start_from_epoch=1, end_epoch=4)
    inside = []
    watch = callbacks.LambdaCallback(
        on_train_batch_end=lambda batch, logs: inside.append(sparsity(model))
    )
    seen = [sparsity(model) for _ in loop(model, lambda: [prune, watch], 5)]
    ramp = [0.8 * magnitude.ramp(done) for done in (0, 1 / 3, 2 / 3, 1, 1)]
    assert seen == pytest.approx(ramp, abs=5e-3)
    assert prune.result.epoch == 4
    # Until the ramp ends, the zeros of the fit before may grow back.
    assert inside[6] < seen[2] / 2
    assert inside[8] == seen[3]


@once
def test_rate_aware_keeps_its_grids_through_a_loop_of_fits():
    def stage():
        return iobox.RateAware(2, start_from_epoch=1, end_epoch=4)

    model, looped = quick(), stage()
    (twin := quick()).set_weights(model.get_weights())
    applied = [looped.result is not None for _ in loop(model, lambda: [looped], 5)]
    fit(twin, whole := stage(), epochs=5, batch_size=128)
    assert applied == [False, False, False, True, True]
    assert looped.result.kernels == pytest.approx(whole.result.kernels, rel=0.15)
    assert sparsity(model) == pytest.approx(sparsity(twin), abs=0.03)


@once
def test_a_fit_of_no_epochs_applies_stages_whatever_their_epochs():
    prune = iobox.PruneWeights(0.5, start_from_epoch=8, end_epoch=9)
    fit(model := mlp(), prune, iobox.ClusterAfter(4, start_from_epoch=10), epochs=0)
    assert (sparsity(model), distinct(kernel(model, "first"))) == (0.5, 4)
