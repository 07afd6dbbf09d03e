"""Box, prune and cluster a digit classifier in one `fit`, and compare it with a plain one."""

import tempfile
from pathlib import Path

import keras
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import keras_iobox as iobox

images, labels = load_digits(return_X_y=True)
x, x_test, y, y_test = train_test_split(images / 16, labels, stratify=labels, random_state=0)


def train(callbacks):
    keras.utils.set_random_seed(0)
    model = keras.Sequential(
        [
            keras.Input((64,)),
            keras.layers.Dense(256, activation="relu", name="hidden_1"),
            keras.layers.Dense(128, activation="relu", name="hidden_2"),
            keras.layers.Dense(10, activation="softmax", name="digit"),
        ]
    )
    model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
    model.fit(x, y, epochs=32, batch_size=64, callbacks=callbacks, verbose=0)
    return model


baseline = train([])
model = train(
    [
        iobox.InOutBoxCallback(verbose=1),
        iobox.PruneHiddenUnits(x, fraction=0.5, verbose=1),
        iobox.ClusterAfter(16, verbose=1),
    ]
)
small = iobox.remove_dead_units(model)
print(iobox.compare(baseline, small, (x_test, y_test)))

with tempfile.TemporaryDirectory() as folder:
    iobox.save_compact(small, path := Path(folder, "digits.keras"))
    reopened = keras.models.load_model(path)  # This needs only Keras.
    print(f"\nKeras reopened the {path.stat().st_size:,}-byte file as {reopened.name!r}.")
