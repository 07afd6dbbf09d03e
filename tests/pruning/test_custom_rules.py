import keras
import numpy as np
import pytest
from helpers import array, blobs, compiled, fit, predict
from keras import layers, ops

import keras_iobox as iobox

X, Y = blobs()


def linear_class(transposed=False):
    """A new class each time, since a rule stays registered."""

    class Linear(keras.Layer):
        def __init__(self, width, **options):
            super().__init__(**options)
            self.width = width

        def build(self, shape):
            axes = (shape[-1], self.width)
            self.w = self.add_weight(axes[::-1] if transposed else axes, name="w")
            self.b = self.add_weight((self.width,), "zeros", name="b")

        def call(self, x):
            return ops.tanh(x @ (ops.transpose(self.w) if transposed else self.w) + self.b)

    return Linear


def linear_rule(layer, flow, input_axis=0):
    units = flow.make("width")
    flow.read(layer.w, input_axis, bias=layer.b, units=units)
    flow.output(units)


def network(middle, width=16):
    stack = [layers.Dense(24, "relu"), middle(width, name="own"), layers.Dense(3, "softmax")]
    return compiled(keras.Sequential([keras.Input((12,)), *stack]))


def pruned(model, **options):
    fit(model, iobox.PruneHiddenUnits((X, Y), **{"fraction": 0.5, **options}), epochs=0)
    small = iobox.remove_dead_units(model)
    assert predict(small, X) == pytest.approx(predict(model, X), abs=1e-5)
    return small


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("fraction", [0.5, iobox.Budget(0.5, of="flops")])
def test_a_custom_layer_is_pruned_and_refitted_as_dense_is(transposed, fraction):
    iobox.register_rule(
        kind := linear_class(transposed), lambda *given: linear_rule(*given, int(transposed))
    )
    stock, custom = network(lambda width, name: layers.Dense(width, "tanh")), network(kind)
    weights = stock.get_weights()
    custom.set_weights([*weights[:2], weights[2].T if transposed else weights[2], *weights[3:]])
    expected, small = pruned(stock, fraction=fraction), pruned(custom, fraction=fraction)
    first, own = small.layers[0].units, small.layers[1].width
    assert (first, own) == (expected.layers[0].units, expected.layers[1].units)
    assert first < 24
    assert own < 16
    assert predict(small, X) == pytest.approx(predict(expected, X), abs=1e-4)
    flops = iobox.compare(custom, small).totals.loc["FLOPs"]
    assert list(flops[:2]) == [1440, 2 * (12 * first + first * own + own * 3)]


def test_badness_is_taken_at_a_custom_layers_output():
    iobox.register_rule(kind := linear_class(), linear_rule)
    model = network(kind)
    errors = (predict(model, X) - np.eye(3)[Y]) @ array(model.layers[2].kernel).T
    fit(model, stage := iobox.PruneHiddenUnits((X, Y), method="badness", fraction=0.5), epochs=0)
    assert stage.result.layers["own"].badness == pytest.approx((errors**2).sum(axis=0), rel=1e-3)


@pytest.mark.parametrize("makes_units", [False, True])
def test_a_layer_with_two_kernels(makes_units):
    class Gated(linear_class()):
        def build(self, shape):
            super().build(shape)
            self.gate = self.add_weight((shape[-1], self.width), name="gate")

        def call(self, x):
            return super().call(x) * ops.sigmoid(x @ self.gate)

    def gated_rule(layer, flow):
        units = flow.make("width") if makes_units else None
        flow.read(layer.w, bias=layer.b, units=units)
        flow.read(layer.gate, units=units)
        if makes_units:
            flow.output(units)

    iobox.register_rule(Gated, gated_rule)
    assert pruned(network(Gated)).layers[1].gate.shape == (12, 8 if makes_units else 16)


@pytest.mark.parametrize(
    ("rule", "width", "message"),
    [
        (lambda layer, flow: flow.make("units"), 16, "by the key 'units'.*'width': 16"),
        (lambda layer, flow: flow.make("width"), 16, r"End it with `flow.output\(units\)`"),
        (lambda layer, flow: flow.read(layer.b), 16, "with two axes"),
        (lambda layer, flow: flow.read(array(layer.w)), 16, "layer's own weights"),
        (lambda layer, flow: flow.read(layer.w, 2), 16, "must be 0 or 1"),
        (lambda layer, flow: flow.read(layer.w, bias=layer.w), 16, "bias of shape"),
        (lambda layer, flow: flow.read(layer.w, 1), 16, "24 slots for axis 1"),
        (lambda layer, flow: flow.read(layer.w, 1), 24, "Check `input_axis`"),
    ],
)
def test_a_mistaken_rule_fails_before_a_weight_changes(rule, width, message):
    iobox.register_rule(kind := linear_class(), rule)
    before = predict(model := network(kind, width), X)
    with pytest.raises(ValueError, match=message):
        pruned(model)
    assert np.array_equal(predict(model, X), before)


def test_a_rule_that_forgets_a_weight_is_told_which():
    def forgetful(layer, flow):
        flow.read(layer.w, units=(units := flow.make("width")))
        flow.output(units)

    iobox.register_rule(kind := linear_class(), forgetful)
    with pytest.raises(ValueError, match=r"own/b cannot be copied.*\(16,\).*\(8,\).*`carry`"):
        pruned(network(kind))


def test_a_layer_that_wraps_a_dense_without_a_bias_before_batch_normalization():
    class Wrapped(keras.Layer):
        def __init__(self, width, **options):
            super().__init__(**options)
            self.dense = layers.Dense(width, "relu", use_bias=False)

        def build(self, shape):
            self.dense.build(shape)

        def call(self, x):
            return self.dense(x)

    def wrapped_rule(layer, flow):
        flow.read(layer.dense.kernel, units=(units := flow.make("width")))
        flow.output(units)

    iobox.register_rule(Wrapped, wrapped_rule)
    stack = [layers.Dense(8), Wrapped(6), layers.BatchNormalization(), layers.Dense(3, name="out")]
    model = compiled(keras.Sequential([keras.Input((12,)), *stack]))
    fit(model, stage := iobox.PruneHiddenUnits(X, fraction=0.5), epochs=0)
    assert list(stage.result.skipped) == ["out"]
    assert iobox.remove_dead_units(model).layers[1].dense.kernel.shape == (4, 3)
