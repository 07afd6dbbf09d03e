import gc

import keras
import numpy as np

from keras_iobox._projections import plan
from keras_iobox._projections.mask import Mask

VALUES = np.array([[0, 1], [2, 0], [0, 3]], "float32")


def masked_variable():
    variable = keras.Variable(VALUES)
    plan.write(variable, [Mask(VALUES == 0, (1, 2), np.array([True, False, True]))])
    return variable


def test_only_what_the_weights_still_satisfy_is_read():
    variable = masked_variable()
    assert plan.find(variable, Mask).pattern == (1, 2)
    variable.assign(np.array([[0, 0], [2, 5], [4, 3]], "float32"))
    left = plan.find(variable, Mask)
    assert np.argwhere(left.pruned).tolist() == [[0, 0]]
    assert left.pattern is None
    variable.assign(np.ones((3, 2), "float32"))
    assert plan.read(variable) == []


def test_a_narrower_copy_gets_a_narrower_mask():
    source, target = masked_variable(), keras.Variable(VALUES[1:])
    plan.copy(source, target, lambda array: array[1:])
    mask = plan.find(target, Mask)
    assert mask.pruned.tolist() == [[False, True], [True, False]]
    assert mask.pattern_inputs.tolist() == [False, True]


def test_an_entry_goes_with_its_variable():
    key = id(masked_variable())
    gc.collect()
    assert key not in plan._plan
