"""What the box costs in test accuracy on models with no regularizer, shrinkage included."""

import keras
import numpy as np
from common import datasets, mlp
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import keras_iobox as iobox

SEEDS = range(4)
pixels, digits = load_digits(return_X_y=True)
fashion = [part[:20_000] for part in datasets.fashion_mnist()[0]]
CASES = {
    "digits, Adam, 30 epochs": ((pixels / 16, digits), (64, 64, 10), "adam", 30),
    "Semeion, SGD, 30 epochs": (datasets.semeion(), (256, 32, 10), "sgd", 30),
    "Fashion-MNIST, Adam, 1 epoch": (fashion, (784, 100, 10), "adam", 1),
    "Fashion-MNIST, SGD, 6 epochs": (fashion, (784, 100, 10), "sgd", 6),
}


def accuracy(data, widths, optimizer, epochs, seed, callbacks):
    x, x_test, y, y_test = train_test_split(*data, stratify=data[1], random_state=seed)
    keras.utils.set_random_seed(seed)
    model = mlp(keras, widths)
    model.compile(optimizer, model.loss)
    model.fit(x, y, epochs=epochs, callbacks=callbacks, verbose=0)
    return 100 * np.mean(keras.ops.convert_to_numpy(model(x_test)).argmax(axis=1) == y_test)


for name, case in CASES.items():
    plain = np.mean([accuracy(*case, seed, []) for seed in SEEDS])
    boxed = np.mean([accuracy(*case, seed, [iobox.InOutBoxCallback()]) for seed in SEEDS])
    print(f"{name}: {plain:.2f}% plain, {boxed:.2f}% boxed", flush=True)
