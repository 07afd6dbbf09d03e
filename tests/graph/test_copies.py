import keras
import numpy as np
import pytest
from helpers import array, assert_same_weights, mlp
from keras import layers

from keras_iobox._graph.dead_units import live_inputs
from keras_iobox._graph.surgery import narrow_copy, whole_copy


def kill_rows(layer, rows):
    values = array(layer.kernel).copy()
    values[..., rows, :] = 0
    layer.kernel.assign(values)


class Unconfigurable(keras.Model):
    def __init__(self, hidden):
        super().__init__(x := keras.Input((3,)), layers.Dense(2)(hidden(x)))

    def get_config(self):
        return {}


class OwnStep(keras.Sequential):
    def train_step(self, *arguments):
        return super().train_step(*arguments)


def own_step():
    return OwnStep([keras.Input((3,)), layers.Dense(4), layers.Dense(2)])


@pytest.mark.parametrize("build", [mlp, own_step, lambda: Unconfigurable(layers.Dense(4))])
def test_a_whole_copy_keeps_dead_units_and_shares_no_weight(build):
    model = build()
    kill_rows(model.layers[-1], [0, 1])
    twin = whole_copy(model)
    assert_same_weights(twin.get_weights(), model.get_weights())
    assert not set(map(id, twin.weights)) & set(map(id, model.weights))
    assert twin.compiled == model.compiled
    assert (narrow_copy(model).count_params() < model.count_params()) == (build is not own_step)


def test_live_inputs_are_the_rows_that_a_narrow_copy_keeps():
    first, second, last = (model := mlp()).layers
    kill_rows(last, [2])
    values = array(second.kernel).copy()
    values[5] = np.eye(16)[2]  # Only a dead unit reads it.
    second.kernel.assign(values)
    live = live_inputs(model)
    dead = [np.flatnonzero(~live[id(layer.kernel)]).tolist() for layer in (first, second, last)]
    assert dead == [[], [5], [2]]
    assert len(live) == 3
    assert live_inputs(own_step()) == {}
