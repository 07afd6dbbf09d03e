"""These fail when Keras changes the undocumented behaviour that the package leans on."""

import keras
import numpy as np
from helpers import mlp

from keras_iobox._keras_internals.callbacks import (
    best_score,
    forget_best,
    has_seen_an_epoch,
    has_stopped_at,
    higher_is_better,
    saves_after_batch,
    saving_to,
    set_best_score,
    skip_save,
    take_back_stop,
)


def test_asking_whether_a_checkpoint_saves_does_not_count_as_a_batch():
    checkpoint = keras.callbacks.ModelCheckpoint("unused.keras", save_freq=3)
    assert [saves_after_batch(checkpoint, n) for n in (3, 3, 1)] == [True, True, False]


def test_a_skipped_save_counts_as_one_and_a_threshold_is_told_from_a_score(tmp_path):
    checkpoint = keras.callbacks.ModelCheckpoint(tmp_path / "m.keras", "loss", save_freq=5)
    skip_save(checkpoint, 5)
    assert not saves_after_batch(checkpoint, 6)
    assert not has_seen_an_epoch(checkpoint)
    checkpoint.on_epoch_end(0)
    assert has_seen_an_epoch(checkpoint)


def test_the_direction_of_a_metric():
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, "sigmoid")])
    model.compile("sgd", "mse", metrics=["accuracy", "mae", lambda y, p: y - p])
    model.evaluate(np.ones((1, 1)), np.ones((1, 1)), verbose=0)
    found = [higher_is_better(model, name) for name in ("accuracy", "mae", "lambda")]
    assert found == [True, False, None]


def test_a_stop_can_be_taken_back_and_a_best_score_forgotten():
    stopper = keras.callbacks.EarlyStopping("loss", patience=1, restore_best_weights=True)
    stopper.set_model(model := mlp())
    stopper.on_train_begin()
    for epoch, loss in enumerate([1.0, 2.0]):
        stopper.on_epoch_end(epoch, {"loss": loss})
    assert has_stopped_at(stopper, 1)
    assert len(take_back_stop(stopper)) == len(model.weights)
    assert not has_stopped_at(stopper, 1)
    forget_best(stopper)
    assert take_back_stop(stopper) is None
    stopper.on_epoch_end(2, {"loss": 3.0})
    assert not has_stopped_at(stopper, 2)


def test_a_checkpoint_can_be_given_another_path_and_score_to_beat(tmp_path):
    checkpoint = keras.callbacks.ModelCheckpoint(tmp_path / "a.keras", "loss", save_best_only=True)
    checkpoint.set_model(mlp())
    set_best_score(checkpoint, 2.0)
    checkpoint.on_epoch_end(0, {"loss": 3.0})
    with saving_to(checkpoint, str(tmp_path / "b.keras")):
        checkpoint.on_epoch_end(1, {"loss": 1.0})
    assert [path.name for path in tmp_path.iterdir()] == ["b.keras"]
    assert best_score(checkpoint) == 1
