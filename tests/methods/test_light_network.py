import keras
import numpy as np
import pytest
from scipy import sparse

from keras_iobox._graph.probes import gradient
from keras_iobox._methods.importance import Evidence
from keras_iobox._methods.light_network import LightNetwork, Target


@pytest.mark.parametrize("kind", ["classes", "labels", "numbers"])
def test_gradients_match_automatic_differentiation(kind):
    rng, ops = np.random.default_rng(0), keras.ops
    x, offsets = rng.standard_normal((9, 4), "f"), rng.standard_normal(4, "f")
    y = np.eye(3, dtype="f")[rng.integers(3, size=9)]
    network = LightNetwork(offsets, Target(y, kind, np.ones(9)), rng)

    def loss(weights):
        hidden = ops.array(x - offsets)
        for kernel, bias in zip(weights[::2], weights[1::2], strict=True):
            hidden = ops.relu(logits := hidden @ kernel + bias)
        terms = {
            "classes": ops.categorical_crossentropy(y, logits, from_logits=True),
            "labels": ops.binary_crossentropy(y, logits, from_logits=True),
            "numbers": (logits - ops.array(y)) ** 2 / 2,
        }[kind]
        return ops.sum(terms) / 9 + 3e-3 * sum(ops.sum(kernel**2) for kernel in weights[::2])

    expected = gradient(loss, [ops.array(weights) for weights in network._parameters])
    for inputs in (x, sparse.csr_array(x)):
        for found, wanted in zip(network.gradients(inputs, y), expected, strict=True):
            assert found == pytest.approx(wanted, abs=1e-5)


def test_iow_fi_by_hand():
    kernel = np.array([[3, -2, 0.5, 1], [0.1, 0, 0, 2], [0, 4, 0, 0], [0, 0, 0, 0]])
    evidence = Evidence.from_kernel(kernel, 2, 0.5, np.array([0, 1, 1, 2]), 3)
    assert evidence.scores(0.25).tolist() == [0.75 / 2 - 0.25 / 4, 0.75 / 2 - 0.25 / 2, -0.25]
