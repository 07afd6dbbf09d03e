import keras
import numpy as np
import pandas as pd
import pytest
from helpers import ROOT, array, compiled, once, predict
from keras import layers

import keras_iobox as iobox

X = np.random.default_rng(0).normal(size=(600, 8)).astype("float32")
Y = (X[:, 2] + X[:, 5] > 0).astype("int32")
NAMES = [f"lab {letter}" for letter in "abcdefgh"]


def adapted(*args):
    select = iobox.IOWFI(*args)
    select.adapt(pd.DataFrame(X, columns=NAMES), Y)
    return select


@pytest.mark.parametrize("functional", [False, True])
def test_it_trains_saves_and_ignores_gaps_in_dropped_columns(functional, tmp_path):
    select, head, inputs = adapted(), layers.Dense(2, "softmax"), keras.Input((8,))
    model = (
        keras.Model(inputs, head(select(inputs)))
        if functional
        else keras.Sequential([inputs, select, head])
    )
    gappy = np.where(np.arange(8) == 0, np.nan, X)
    assert compiled(model).fit(gappy, Y, epochs=10, verbose=0).history["accuracy"][-1] > 0.9
    model.save(tmp_path / "m.keras")
    for copy in (keras.models.load_model(tmp_path / "m.keras"), iobox.remove_dead_units(model)):
        assert np.array_equal(predict(copy, gappy), predict(model, X))
        assert copy.get_layer(select.name).selected_names == ["lab c", "lab f"]
        assert np.array_equal(copy.get_layer(select.name).scores, select.scores)
    assert select.posterior.probabilities.round().tolist() == [0, 0, 1, 0, 0, 1, 0, 0]


def test_a_second_adapt_reaches_a_compiled_model_but_may_not_change_the_width():
    select = iobox.IOWFI()
    select.adapt(X, X[:, 0] > 0)
    select.adapt(X, Y)
    model = keras.Sequential([keras.Input((8,)), select])
    assert len(model.weights) == 1
    assert np.array_equal(model.predict(X, verbose=0), X[:, [2, 5]])
    select.adapt((X[i::3], X[i::3, 1] + X[i::3, 7]) for i in range(3))
    for x, y in ((X, X[:, 0] > 0), (X[:, :6], Y)):
        with pytest.raises(ValueError, match="Adapt a new IOWFI"):
            select.adapt(x, y)
    assert np.array_equal(model.predict(X, verbose=0), X[:, [1, 7]])


def test_tolerance_and_subjects_reach_the_search():
    select = iobox.IOWFI.from_config(iobox.IOWFI(tolerance=0.2).get_config())
    select.adapt(X, 3 * X[:, 2] + X[:, 5], cv=2, groups=np.arange(600) // 10)
    assert list(select.indices) == [2]
    assert list(select.report["rank"][[2, 5]]) == [1, 2]
    with pytest.raises(ValueError, match="one subject id for each row"):
        select.adapt(X, Y, groups=[0, 1])


def test_a_config_from_before_tolerance_loads():
    config = {"num_features": None, "lam": 0.5, "switch_point": None, "task": "auto", "seed": 0}
    config["adapted"] = {"indices": [1], "scores": [-0.5, 0.25], "names": ["a", "b"]}
    select = iobox.IOWFI.from_config(config)
    assert array(select(X[:3, :2])).tolist() == X[:3, [1]].tolist()
    assert (select.selected_names, list(select.scores)) == (["b"], [-0.5, 0.25])


def test_misuse():
    with pytest.raises(RuntimeError, match="Call `adapt"):
        keras.Sequential([keras.Input((8,)), iobox.IOWFI()])
    with pytest.raises(ValueError, match=r"\['sex'\].*IOWFISelector"):
        iobox.IOWFI().adapt(pd.DataFrame(X).assign(sex="f"), Y)
    with pytest.raises(ValueError, match="better than chance"):
        iobox.IOWFI().adapt(X, np.random.default_rng(0).permutation(Y))
    with pytest.warns(UserWarning, match="the 2 selected may be arbitrary"):
        iobox.IOWFI(2).adapt(X[:100], Y[100:200])
    with pytest.raises(ValueError, match="axis -1"):
        adapted(2)(X[:, :7])


def test_from_model_counts_the_users_own_boxed_weights():
    hidden = layers.Dense(16, "relu", kernel_regularizer="l1")
    stack = [keras.Input((8,)), layers.Dropout(0.1), hidden, layers.Dense(2, "softmax")]
    model, box = compiled(keras.Sequential(stack)), iobox.InOutBoxCallback()
    model.fit(X, Y, epochs=10, callbacks=[box], verbose=0)
    select = iobox.IOWFI.from_model(model, box.result, feature_names=NAMES, lam=0.25)
    sizes = abs(array(hidden.kernel))
    expected = 0.75 * (sizes >= box.result.p1).mean(1) - 0.25 * (sizes <= box.result.p2).mean(1)
    assert select.scores == pytest.approx(expected)
    assert set(np.argsort(select.scores)[-2:]) == {2, 5}
    # With 16 units, one lucky weight can lift a noise column, so a third is allowed.
    assert {"lab c", "lab f"} <= set(select.selected_names)
    assert len(select.selected_names) <= 3
    hidden.kernel.assign(np.full((8, 16), (box.result.p1 + box.result.p2) / 2))
    with pytest.raises(ValueError, match="not from this model"):
        iobox.IOWFI.from_model(model, box.result)
    with pytest.raises(ValueError, match="after `fit`"):
        iobox.IOWFI.from_model(model, None)


@once
def test_litert_export(tmp_path, monkeypatch):
    pytest.importorskip("ai_edge_litert")
    monkeypatch.syspath_prepend(ROOT / "examples")
    import exported

    model = keras.Sequential([keras.Input((8,)), adapted(2), layers.Dense(2)])
    run = exported.litert(model, tmp_path / "m.tflite")
    assert run(X[0]) == pytest.approx(predict(model, X)[0], abs=1e-5)
