"""Trained networks for the device benchmark, each with its training and test rows."""

import keras
import numpy as np
from common import datasets
from keras import layers


def resnet8():
    """MLPerf Tiny's reference. Of CIFAR-10's test rows, the first 2,000 are for validation."""
    if path := datasets.local_file("cifar10.npz"):
        x, y, x_test, y_test = map(np.load(path).get, ("x_train", "y_train", "x_test", "y_test"))
    else:
        (x, y), (x_test, y_test) = keras.datasets.cifar10.load_data()
    model = keras.saving.load_model(datasets.local_file("mlperf-tiny-resnet8.h5"), compile=False)
    model.compile("adam", "sparse_categorical_crossentropy", metrics=["acc"])
    train = x[:8000].astype("float32"), y[:8000].ravel()
    return model, train, (x_test[2000:].astype("float32"), y_test[2000:].ravel())


class Timm:
    """Stock layers that hold the ImageNet weights of one of timm's networks."""

    def __init__(self, name):
        from huggingface_hub import hf_hub_download
        from safetensors.numpy import load_file

        self.weights = load_file(hf_hub_download(f"timm/{name}", "model.safetensors"))

    def convolution(self, x, name, norm=None, activation=None, stride=1):
        kernel, bias = self.weights[f"{name}.weight"], self.weights.get(f"{name}.bias")
        filters, inputs, width, _ = kernel.shape
        options = {"strides": stride, "use_bias": bias is not None, "name": name.replace(".", "_")}
        if stride > 1:
            x = layers.ZeroPadding2D(width // 2)(x)
        options["padding"] = "valid" if stride > 1 else "same"
        if inputs == 1:
            layer, kernel = layers.DepthwiseConv2D(width, **options), kernel.transpose(2, 3, 0, 1)
        else:
            layer, kernel = layers.Conv2D(filters, width, **options), kernel.transpose(2, 3, 1, 0)
        x = layer(x)
        layer.set_weights([kernel] if bias is None else [kernel, bias])
        if norm:
            x = (layer := layers.BatchNormalization(epsilon=1e-5, momentum=0.9))(x)
            parts = ("weight", "bias", "running_mean", "running_var")
            layer.set_weights([self.weights[f"{norm}.{part}"] for part in parts])
        return layers.Activation(activation)(x) if activation else x

    def block(self, x, number, stride, activation, gate_activations):
        """An inverted residual block. A network's first has no expansion."""
        name, y = f"blocks.{number}", x
        norms = (f"{name}.bn{index}" for index in (1, 2, 3))
        expands = f"{name}.conv_pwl.weight" in self.weights
        if expands:
            y = self.convolution(y, f"{name}.conv_pw", next(norms), activation)
        y = self.convolution(y, f"{name}.conv_dw", next(norms), activation, stride)
        if f"{name}.se.conv_reduce.weight" in self.weights:
            gate = layers.GlobalAveragePooling2D(keepdims=True)(y)
            for part, own in zip(("reduce", "expand"), gate_activations, strict=True):
                gate = self.convolution(gate, f"{name}.se.conv_{part}", activation=own)
            y = y * gate
        y = self.convolution(y, f"{name}.conv_pwl" if expands else f"{name}.conv_pw", next(norms))
        return x + y if x.shape == y.shape else y


def mobilenet_v3_features(images):
    timm = Timm("mobilenetv3_small_100.lamb_in1k")
    x = timm.convolution(images, "conv_stem", "bn1", "hard_silu", 2)
    for stage, strides in enumerate([(2,), (2, 1), (2, 1, 1), (1, 1), (2, 1, 1)]):
        activation = "relu" if stage < 2 else "hard_silu"
        for index, stride in enumerate(strides):
            x = timm.block(x, f"{stage}.{index}", stride, activation, ("relu", "hard_sigmoid"))
    return timm.convolution(x, "blocks.5.0.conv", "blocks.5.0.bn1", "hard_silu")


def efficientnet_b0_features(images):
    timm = Timm("efficientnet_b0.ra_in1k")
    x = timm.convolution(images, "conv_stem", "bn1", "silu", 2)
    stages = [(1,), (2, 1), (2, 1), (2, 1, 1), (1, 1, 1), (2, 1, 1, 1), (1,)]
    for stage, strides in enumerate(stages):
        for index, stride in enumerate(strides):
            x = timm.block(x, f"{stage}.{index}", stride, "silu", ("silu", "sigmoid"))
    return timm.convolution(x, "conv_head", "bn2", "silu")


def with_a_head(features, rows=4000, size=64):
    """A linear head on the pooled `features` of an image, fitted to Fashion-MNIST."""
    from sklearn.linear_model import LogisticRegression

    def enlarged(x, y):
        images = keras.ops.convert_to_numpy(keras.ops.image.resize(x[:rows], (size, size)))
        return ((images - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]).astype("f4"), y[:rows]

    train, _, test = (enlarged(*part) for part in datasets.fashion_mnist((28, 28, 1)))
    images = keras.Input((size, size, 3))
    pooled = layers.GlobalAveragePooling2D()(features(images))
    backbone = keras.Model(images, pooled, name="backbone")
    fitted = LogisticRegression(C=0.1, max_iter=300)
    fitted.fit(backbone.predict(train[0], verbose=0), train[1])
    head = layers.Dense(10, activation="softmax")
    model = keras.Sequential([keras.Input((size, size, 3)), backbone, head])
    head.set_weights([fitted.coef_.T, fitted.intercept_])
    model.compile("adam", "sparse_categorical_crossentropy", metrics=["acc"])
    return model, train, test


def mobilenet_v3():
    return with_a_head(mobilenet_v3_features)


def efficientnet_b0():
    return with_a_head(efficientnet_b0_features)
