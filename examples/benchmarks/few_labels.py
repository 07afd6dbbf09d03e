"""`compress` with all its defaults, on a frozen ImageNet ResNet-18 under a head from 500 labels.

The rows are CIFAR-10's at 64 x 64. `compress` gets the 500 labelled rows and 500 validation rows.
The saved file is then scored on 3,000 test rows. Needs the `hub` extra, `safetensors` and
`huggingface_hub`.

Usage: few_labels.py [seed]
"""

import sys
import time

import keras
import keras_hub
import numpy as np
from common import datasets, measured, print_accuracies
from huggingface_hub import snapshot_download

import keras_iobox as iobox

MEAN, DEVIATION = 255 * np.array([0.485, 0.456, 0.406]), 255 * np.array([0.229, 0.224, 0.225])


def rows(seed):
    """Training, validation and test rows."""
    if path := datasets.local_file("cifar10.npz"):
        x, y = map(np.load(path).get, ("x_train", "y_train"))
    else:
        x, y = keras.datasets.cifar10.load_data()[0]
    picked = np.random.default_rng(seed).permutation(len(x))[:4000]
    x = ((x[picked] - MEAN) / DEVIATION).astype("float32").repeat(2, axis=1).repeat(2, axis=2)
    return zip(np.split(x, [500, 1000]), np.split(y[picked].ravel(), [500, 1000]), strict=True)


def classifier(x, y):
    folder = snapshot_download("timm/resnet18.a1_in1k", allow_patterns=["*.json", "*.safetensors"])
    backbone = keras_hub.models.Backbone.from_preset(folder)
    backbone.trainable = False
    images = keras.Input(x.shape[1:])
    features = keras.layers.GlobalAveragePooling2D()(backbone(images))
    head = keras.Sequential([keras.Input(features.shape[1:]), keras.layers.Dense(10, "softmax")])
    head.compile("adam", "sparse_categorical_crossentropy")
    head.fit(keras.Model(images, features).predict(x, verbose=0), y, epochs=40, verbose=0)
    model = keras.Model(images, head(features))
    model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
    return model


def main(seed):
    keras.utils.set_random_seed(seed)
    train, validation, (x_test, y_test) = rows(seed)
    model, start = classifier(*train), time.process_time()
    seconds, megabytes, result = measured(iobox.compress, model, train, validation_data=validation)
    print(f"{seconds:.0f} s, {time.process_time() - start:.0f} CPU seconds, {megabytes:.0f} MB")
    print(f"{4 * model.count_params() / result.bytes:.0f} times smaller than float32 weights")
    print_accuracies(model, result, x_test, y_test)


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 0)
