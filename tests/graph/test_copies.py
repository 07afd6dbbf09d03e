import gc
import weakref

import architectures as zoo
import custom_blocks
import keras
import numpy as np
import pytest
from helpers import array, assert_same_weights, mlp, once, predict
from keras import layers

import keras_iobox as iobox
from keras_iobox._graph.dead_units import live_inputs
from keras_iobox._graph.layers import parts
from keras_iobox._graph.surgery import narrow_copy, whole_copy
from keras_iobox._projections import plan
from keras_iobox._projections.mask import Mask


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
    assert narrow_copy(model).count_params() < model.count_params()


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


@pytest.mark.parametrize("build", [mlp, own_step])
def test_a_whole_copy_has_the_plan(build):
    kill_rows((model := build()).layers[-1], [1])
    pruned = array(model.layers[-1].kernel) == 0
    plan.write(model.layers[-1].kernel, [Mask(pruned)])
    assert np.array_equal(plan.find(whole_copy(model).layers[-1].kernel, Mask).pruned, pruned)


def test_a_narrow_copy_has_the_plan_of_the_weights_that_are_left():
    _, second, last = (model := mlp()).layers
    pruned = np.zeros((24, 16), bool)
    pruned[0] = pruned[3, 5] = True
    second.kernel.assign(array(second.kernel) * ~pruned)
    plan.write(second.kernel, [Mask(pruned)])
    kill_rows(last, [0, 1])
    mask = plan.find(iobox.remove_dead_units(model).layers[1].kernel, Mask)
    assert mask.pruned.shape == (23, 14)
    assert np.argwhere(mask.pruned).tolist() == [[2, 3]]


def set_pattern(layer, columns, inputs=None):
    """Give `layer` a 2:4 pattern. Each text is a column, with a 1 for each weight that is kept."""
    kept = np.array([[digit == "1" for digit in text.replace(" ", "")] for text in columns]).T
    layer.kernel.assign(array(layer.kernel) * kept)
    counted = np.ones(len(kept), bool) if inputs is None else np.isin(range(len(kept)), inputs)
    plan.write(layer.kernel, [Mask(~kept, (2, 4), counted)])


def remaining_units(model):
    """Which units of the layer "hidden" stay, going by their biases."""
    hidden = model.get_layer("hidden")
    hidden.bias.assign(np.arange(hidden.units))
    small, x = iobox.remove_dead_units(model), np.ones((2, 3), "float32")
    assert predict(small, x) == pytest.approx(predict(model, x), abs=1e-5)
    assert iobox.remove_dead_units(small).count_params() == small.count_params()
    return array(small.get_layer("hidden").bias).tolist()


@pytest.mark.parametrize(
    ("columns", "inputs", "expected"),
    [
        # Units that died before the pattern was made. The last group is short.
        (["1001 0100", "0010 1010"], [0, 2, 3, 4, 5, 6], [0, 2, 3, 4, 5, 6]),
        # Under a single output, the pattern itself leaves half of the units unread.
        (["1100 0101"], None, range(8)),
        (["1100 0000 0101"], None, [0, 1, 2, 3, 8, 9, 10, 11]),
        # A whole group of those that were counted: 2, 3, 4 and 5.
        (["0000 0011 0011"], range(2, 12), range(6, 12)),
        # Units died later. The pattern happens to hold without them, but 7 inputs fill no groups.
        (["1000 0001", "0100 0010"], None, [0, 1, 6, 7]),
        (["1000 1001", "0110 0100", "0000 0010"], None, range(8)),
        (["1100 1000", "0010 0110", "0000 0001"], None, range(8)),
    ],
)
def test_a_dead_unit_goes_only_if_the_pattern_still_holds(columns, inputs, expected):
    width = len(columns[0].replace(" ", ""))
    stack = [layers.Dense(width, name="hidden"), layers.Dense(len(columns))]
    model = keras.Sequential([keras.Input((3,)), *stack])
    set_pattern(stack[1], columns, inputs)
    assert remaining_units(model) == list(expected)
    assert plan.find(narrow_copy(model).layers[1].kernel, Mask).pattern == (2, 4)


def test_a_unit_that_stays_for_one_pattern_can_keep_others_for_another():
    hidden = layers.Dense(16, name="hidden")(x := keras.Input((3,)))
    heads = [layers.Dense(1), layers.Dense(1)]
    model = keras.Model(x, [head(hidden) for head in heads])
    # Over the six units that are read, the first pattern holds, and the second needs whole
    # groups. With 2 and 3 back, 4 and 5 start a new group, and the first needs 6 to 9 too.
    set_pattern(heads[0], ["0000 1100 0011 0000"])
    set_pattern(heads[1], ["1100 1000 0000 0000"], inputs=[0, 1, 2, 3, 4, 5, 10, 11])
    assert remaining_units(model) == list(range(12))


@pytest.mark.parametrize("build", [zoo.transformer, zoo.recurrent, zoo.other_ranks])
def test_a_copy_draws_no_random_weights(build, monkeypatch):
    model = build()
    for initializer in ("GlorotUniform", "Orthogonal", "RandomUniform"):
        monkeypatch.setattr(getattr(keras.initializers, initializer), "__call__", None)
    assert_same_weights(whole_copy(model).get_weights(), model.get_weights())


class Penalty(keras.Layer):
    """Has no weights, and takes none of the arguments that Keras adds to its config."""

    def __init__(self):
        super().__init__()

    def call(self, x):
        self.add_loss(keras.ops.sum(x * x))
        return x


def with_weightless_steps():
    tokens = keras.Input((5,), dtype="int32")
    x = layers.Embedding(20, 8)(keras.ops.maximum(tokens, 1))
    x = keras.ops.mean(layers.Dense(8, "relu")(x) * 2, axis=1)
    x = keras.Sequential([layers.Dense(4), layers.Lambda(lambda t: t + 1), Penalty()])(x)
    return keras.Model(tokens, layers.Dense(3)(x)[:, :2])


def under_a_head(name):
    backbone = getattr(pytest.importorskip("keras_hub").models, name)(20, 1, 2, 8, 16)
    features = backbone(tokens := backbone.input)
    return keras.Model(tokens, layers.Dense(3)(features[:, 0]))


@pytest.mark.parametrize(
    "build",
    [
        custom_blocks.text_model,  # Before Keras 3.16, its mask is made by bare operations.
        with_weightless_steps,
        pytest.param(lambda: under_a_head("DistilBertBackbone"), marks=once, id="keras_hub_bert"),
        pytest.param(lambda: under_a_head("GPT2Backbone"), marks=once, id="keras_hub_gpt2"),
    ],
)
def test_a_model_and_its_copies_are_each_freed_once_dropped(build):
    def are_freed(models):
        weights = [weakref.ref(weight) for model in models for weight in model.weights]
        models.clear()
        gc.collect()
        return all(weight() is None for weight in weights)

    original = [build()]
    x = np.random.default_rng(0).integers(20, size=(32, 5))
    if isinstance(original[0].input, dict):
        x = {"token_ids": x, "padding_mask": np.ones_like(x)}
    kept, expected = whole_copy(original[0]), array(original[0](x))
    assert are_freed([whole_copy(kept), iobox.prune_units(kept, x, fraction=0.5, verbose=0)])
    assert are_freed(original)
    assert array(kept(x)) == pytest.approx(expected, abs=1e-6)


def test_a_copy_has_its_own_losses_and_flags():
    model, tokens = with_weightless_steps(), np.ones((2, 5), "int32")
    twin = whole_copy(model)
    model(tokens)
    losses = list(map(array, model.losses))
    twin(tokens * 2)
    twin.trainable = False
    assert len(losses) == len(twin.losses) == 1
    assert list(map(array, model.losses)) == losses != list(map(array, twin.losses))
    assert all(layer.trainable for layer in parts(model))


def test_a_copy_keeps_a_vocabulary_and_saves_it(tmp_path):
    (lookup := layers.IntegerLookup(output_mode="multi_hot")).adapt(x := np.array([[3], [9], [5]]))
    model = keras.Sequential([keras.Input((1,), dtype="int64"), lookup, layers.Dense(2)])
    whole_copy(model).save(tmp_path / "m.keras")
    assert array(keras.models.load_model(tmp_path / "m.keras")(x)) == pytest.approx(array(model(x)))
