"""These fail when Keras changes the undocumented behaviour that the package leans on."""

import keras
import numpy as np

from keras_iobox._keras_internals.callbacks import (
    has_seen_an_epoch,
    higher_is_better,
    saves_after_batch,
    skip_save,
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
