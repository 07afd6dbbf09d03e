"""Trained networks for the device benchmark, each with its training and test rows."""

import keras
import numpy as np
from common import datasets
from keras import layers

# MobileNetV3-Small's blocks by timm's names: the stride, and whether the activation is hard swish.
_BLOCKS = {"1.0": (2, False), "1.1": (1, False), "2.0": (2, True), "2.1": (1, True)}
_BLOCKS |= {"2.2": (1, True), "3.0": (1, True), "3.1": (1, True), "4.0": (2, True)}
_BLOCKS |= {"4.1": (1, True), "4.2": (1, True)}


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


def mobilenet_v3_backbone(size):
    """timm's ImageNet weights in stock layers."""
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file

    weights = load_file(
        hf_hub_download("timm/mobilenetv3_small_100.lamb_in1k", "model.safetensors")
    )

    def convolution(x, name, norm=None, activation=None, stride=1):
        kernel, bias = weights[f"{name}.weight"], weights.get(f"{name}.bias")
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
            layer.set_weights([weights[f"{norm}.{part}"] for part in parts])
        return layers.Activation(activation)(x) if activation else x

    def excited(x, block):
        if f"{block}.se.conv_reduce.weight" not in weights:
            return x
        gate = layers.GlobalAveragePooling2D(keepdims=True)(x)
        gate = convolution(gate, f"{block}.se.conv_reduce", activation="relu")
        return x * convolution(gate, f"{block}.se.conv_expand", activation="hard_sigmoid")

    images = keras.Input((size, size, 3))
    x = convolution(images, "conv_stem", "bn1", "hard_silu", 2)
    x = excited(convolution(x, "blocks.0.0.conv_dw", "blocks.0.0.bn1", "relu", 2), "blocks.0.0")
    x = convolution(x, "blocks.0.0.conv_pw", "blocks.0.0.bn2")
    for number, (stride, is_hard) in _BLOCKS.items():
        block, activation = f"blocks.{number}", "hard_silu" if is_hard else "relu"
        y = convolution(x, f"{block}.conv_pw", f"{block}.bn1", activation)
        y = excited(convolution(y, f"{block}.conv_dw", f"{block}.bn2", activation, stride), block)
        y = convolution(y, f"{block}.conv_pwl", f"{block}.bn3")
        x = x + y if x.shape == y.shape else y
    x = convolution(x, "blocks.5.0.conv", "blocks.5.0.bn1", "hard_silu")
    return keras.Model(images, layers.GlobalAveragePooling2D()(x), name="backbone")


def mobilenet_v3(rows=4000, size=64):
    """A linear head on the frozen backbone, fitted to Fashion-MNIST."""
    from sklearn.linear_model import LogisticRegression

    def enlarged(x, y):
        images = keras.ops.convert_to_numpy(keras.ops.image.resize(x[:rows], (size, size)))
        return ((images - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]).astype("f4"), y[:rows]

    train, _, test = (enlarged(*part) for part in datasets.fashion_mnist((28, 28, 1)))
    backbone = mobilenet_v3_backbone(size)
    fitted = LogisticRegression(C=0.1, max_iter=300)
    fitted.fit(backbone.predict(train[0], verbose=0), train[1])
    head = layers.Dense(10, activation="softmax")
    model = keras.Sequential([keras.Input((size, size, 3)), backbone, head])
    head.set_weights([fitted.coef_.T, fitted.intercept_])
    model.compile("adam", "sparse_categorical_crossentropy", metrics=["acc"])
    return model, train, test
