"""Small Fashion-MNIST networks that the examples and benchmarks share. All return logits."""

import keras
from keras import layers


def _convolution(x, filters, size=3, relu=True):
    x = layers.Conv2D(filters, size, padding="same", use_bias=False)(x)
    x = layers.BatchNormalization(momentum=0.9)(x)
    return layers.ReLU()(x) if relu else x


def _classifier(inputs, features):
    model = keras.Model(inputs, layers.Dense(10)(features))
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile("adam", loss, metrics=["accuracy"])
    return model


def mlp():
    x = layers.Flatten()(images := keras.Input((28, 28, 1)))
    for units in (300, 100):
        x = layers.ReLU()(layers.Dense(units)(x))
    return _classifier(images, x)


def plain_cnn():
    x = images = keras.Input((28, 28, 1))
    for filters in (32, 64, 64):
        x = layers.MaxPooling2D()(_convolution(x, filters))
    return _classifier(images, layers.ReLU()(layers.Dense(128)(layers.Flatten()(x))))


def residual_cnn():
    x = images = keras.Input((28, 28, 1))
    for filters in (32, 64):
        x = layers.MaxPooling2D()(_convolution(x, filters, 3 if x is images else 1))
        branch = _convolution(_convolution(x, filters), filters, relu=False)
        x = layers.ReLU()(layers.Add()([x, branch]))
    return _classifier(images, layers.GlobalAveragePooling2D()(x))
