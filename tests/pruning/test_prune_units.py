import keras
import numpy as np
import pandas as pd
import pytest
from helpers import array, blobs, compiled, dead_rows, distinct, fit, kernel, mlp, once, predict
from keras import layers

import keras_iobox as iobox
from keras_iobox._data import Batch
from keras_iobox._graph.units import Units
from keras_iobox._pruning.accuracy import MaskedAccuracy

X, Y = blobs()


@pytest.fixture(scope="module")
def weights():
    keras.utils.set_random_seed(0)
    fit(model := mlp(), epochs=3)
    return model.get_weights()


@pytest.fixture
def model(weights):
    (model := mlp()).set_weights(weights)
    return model


def prune(model, data=(X, Y), **options):
    fit(model, stage := iobox.PruneHiddenUnits(data, **options), epochs=0)
    return stage.result


@pytest.mark.parametrize("method", ["least_squares", "badness", "genetic"])
def test_each_method_removes_its_share_and_the_refit_helps(model, weights, method):
    before, errors = predict(model, X), []
    for refit in (False, True):
        model.set_weights(weights)
        result = prune(model, method=method, fraction=0.5, refit=refit)
        assert list(result.layers["first"].removed) == dead_rows(kernel(model, "second"))
        assert [layer.units for layer in iobox.remove_dead_units(model).layers] == [12, 8, 3]
        errors.append(abs(predict(model, X) - before).mean())
    assert errors[1] < min(errors[0] / 1.5, 0.02)
    assert list(result.skipped) == ["last"]


def test_a_unit_that_copies_another_is_removed_almost_for_free(model):
    first, bias = model.layers[0].get_weights()
    model.layers[0].set_weights([np.tile(first[:, :12], 2), np.tile(bias[:12], 2)])
    before = predict(model, X)
    removed = prune(model, X, fraction=0.5, layers="first").layers["first"].removed
    assert sorted(np.mod(removed, 12)) == list(range(12))
    assert predict(model, X) == pytest.approx(before, abs=0.04)


@pytest.mark.parametrize("error", ["loss", "paper"])
@pytest.mark.parametrize("remove", ["lowest", "highest"])
def test_badness_is_back_propagation_by_hand(model, weights, error, remove):
    w1, b1, w2, b2, w3, _ = weights
    hidden = np.maximum(X @ w1 + b1, 0)
    outputs = predict(model, X)
    delta = (np.eye(3)[Y] - outputs) * (outputs * (1 - outputs) if error == "paper" else 1)
    second = (delta @ w3.T) * (hidden @ w2 + b2 > 0)
    first = (second @ w2.T) * (hidden > 0)
    result = prune(model, method=iobox.Badness(error=error, remove=remove), fraction=0.25)
    for name, deltas in (("first", first), ("second", second)):
        expected, found = (deltas**2).sum(axis=0), result.layers[name]
        assert found.badness == pytest.approx(expected, rel=2e-3, abs=1e-7)
        ranking = np.argsort(expected if remove == "lowest" else -expected)
        assert set(found.removed) == set(ranking[: found.width // 4])


@pytest.mark.parametrize("fitness", ["residual", "accuracy", "accuracy+badness"])
def test_a_free_search_keeps_its_history(model, fitness):
    method = iobox.Genetic(fitness=fitness, selection="proportional", free=True, generations=5)
    result = prune(model, method=method, layers="second")
    history = result.history["second"]
    assert [len(generation.removed) for generation in history] == [64] * 5
    assert len(set(history[0].removed)) > 2
    assert len(result.layers["second"].removed) in history[-1].removed


@once
def test_the_search_beats_the_greedy_choice_at_its_own_fitness(model, weights):
    hits = []
    for method in ("least_squares", iobox.Genetic(fitness="accuracy", generations=10)):
        model.set_weights(weights)
        prune(model, method=method, fraction=0.85, layers="first", refit=False)
        hits.append(np.mean(predict(model, X).argmax(axis=1) == Y))
    assert hits[1] > hits[0] + 0.01


@pytest.mark.parametrize("name", ["first", "second", "conv"])
def test_cached_accuracy_equals_masking_the_model(model, name):
    reader = {"first": "second", "second": "last", "conv": "mix"}[name]
    if name == "conv":
        stack = [layers.Reshape((4, 3)), layers.Conv1D(8, 2, name="conv")]
        stack += [layers.Conv1D(3, 3, name="mix"), layers.Flatten()]
        model = keras.Sequential([keras.Input((12,)), *stack])
    units = Units(model)
    (group,) = (group for group in units.groups if group.name == name)
    masks = np.random.default_rng(0).random((10, len(group.units))) < 0.5
    found = MaskedAccuracy(units, group, [Batch(X[:99], Y[:99]), Batch(X[99:], Y[99:])], [])(masks)
    full, expected = kernel(model, reader), []
    for mask in masks:
        model.get_layer(reader).kernel.assign(full * mask[:, None])
        expected.append(np.mean(predict(model, X).argmax(axis=1) == Y))
    assert found == pytest.approx(expected, abs=0.005)


def test_no_fraction_removes_more_for_a_larger_distance_and_ignores_labels(model, weights):
    before, found = predict(model, X), []
    for data, limit in ((X, 0.02), (X, 0.2), ((X, Y[::-1]), 0.2)):
        model.set_weights(weights)
        result = prune(model, data, fraction=iobox.Budget(distance=limit))
        moved = np.sqrt(np.mean((predict(model, X) - before) ** 2) / before.var(axis=0).mean())
        assert result.distance <= limit
        assert moved < 2 * limit
        found.append([layer.removed for layer in result.layers.values()])
    assert 0 < sum(map(len, found[0])) < sum(map(len, found[1]))
    assert found[1] == found[2]


@pytest.mark.parametrize("of", ["units", "parameters", "flops"])
def test_a_whole_model_budget_is_just_met(model, weights, of):
    prune(model, fraction=iobox.Budget(0.6, of=of))
    small = iobox.remove_dead_units(model)
    totals = iobox.compare(model, small).totals["ratio"]
    units = 40 / (small.layers[0].units + small.layers[1].units)
    ratio = {"units": units, "parameters": totals["parameters"], "flops": totals["FLOPs"]}[of]
    assert 0.35 < 1 / ratio <= 0.4


@pytest.mark.parametrize("of", ["each_layer", "parameters"])
def test_widths_are_multiples(model, of):
    prune(model, fraction=iobox.Budget(0.4, of=of, multiple_of=8))
    widths = [layer.units for layer in iobox.remove_dead_units(model).layers[:2]]
    assert set(widths) <= {8, 16}
    assert sum(widths) < 40


def test_a_refit_keeps_zeros_and_clusters(model):
    zeros = np.random.default_rng(0).random((16, 3)) < 0.3
    model.layers[2].kernel.assign(np.where(zeros, 0, kernel(model, "last")))
    fit(model, iobox.ClusterAfter(4, layers="second"), epochs=0)
    before = kernel(model, "second")
    prune(model, fraction=0.25)
    assert not kernel(model, "last")[zeros].any()
    assert distinct(kernel(model, "second")) == 5
    assert not set(before.ravel()) & set(kernel(model, "second").ravel())


def test_a_frozen_reader_is_skipped_by_default_and_never_refitted(model, weights):
    model.layers[2].trainable = False
    result = prune(model, fraction=0.5)
    assert "frozen layer 'last'" in result.skipped["second"]
    assert np.array_equal(kernel(model, "last"), weights[4])
    removed = prune(model, fraction=0.5, layers="second").layers["second"].removed
    assert np.array_equal(
        np.delete(kernel(model, "last"), removed, 0), np.delete(weights[4], removed, 0)
    )
    assert np.array_equal(array(model.layers[2].bias), weights[5])


def test_masked_units_stay_dead_through_batch_norm_dropout_and_momentum():
    stack = [layers.Dense(20, use_bias=False), layers.BatchNormalization()]
    stack += [layers.Activation("sigmoid"), layers.Dropout(0.2), layers.Dense(1, name="out")]
    model = compiled(keras.Sequential([keras.Input((12,)), *stack]), loss="mse")
    seen = []

    class Watch(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            seen.append(len(dead_rows(kernel(self.model, "out"))))

    fit(model, iobox.PruneHiddenUnits((X, Y), method="badness", fraction=0.75), Watch())
    assert seen == [0] * 8 + [15] * 8
    assert predict(iobox.remove_dead_units(model), X) == pytest.approx(predict(model, X), abs=1e-5)


class Batches(keras.utils.PyDataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        return X[index * 64 :][:64], Y[index * 64 :][:64]


def held_as(form):
    if form == "tf.data":
        import tensorflow as tf

        return tf.data.Dataset.from_tensor_slices((X, Y)).batch(50)
    if form == "torch":
        torch = pytest.importorskip("torch")
        rows = torch.utils.data.TensorDataset(torch.tensor(X), torch.tensor(Y))
        return torch.utils.data.DataLoader(rows, batch_size=50)
    import scipy.sparse

    return {
        "frame": (pd.DataFrame(X.astype("float64")), pd.Series(Y)),
        "PyDataset": Batches(),
        "generator": (Batches()[index] for index in range(4)),
        "sparse": scipy.sparse.csr_matrix(X),
    }[form]


@pytest.mark.parametrize("form", ["frame", "PyDataset", "generator", "sparse", "tf.data", "torch"])
def test_every_form_of_data_gives_the_same_units(model, weights, form):
    expected = prune(model, fraction=0.5).layers
    model.set_weights(weights)
    assert prune(model, held_as(form), fraction=0.5).layers == expected


class Built(keras.Model):
    """A Functional subclass, whose constructor takes no `inputs` and `outputs`."""

    def __init__(self, **options):
        x = keras.Input((12,))
        super().__init__(x, layers.Dense(3)(layers.Dense(8, "relu")(x)), **options)


def test_a_functional_subclass_loses_units():
    small = iobox.prune_units(Built(), X, fraction=0.5, verbose=0)
    assert small.count_params() == 13 * 4 + 5 * 3
    assert predict(small, X).shape == (len(X), 3)
