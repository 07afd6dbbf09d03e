import architectures as zoo
import keras
import numpy as np
import pytest
from helpers import predict
from keras import layers

import keras_iobox as iobox
from keras_iobox._graph.units import Units
from keras_iobox._pruning.eligible import eligible_groups

BUILDERS = {
    "residual": lambda: zoo.image_model(["norm", "residual", "squeeze excite", "shared"], True),
    "mobile": lambda: zoo.image_model(["depthwise", "separable", "grouped", "transposed"]),
    "nested": lambda: zoo.image_model(["nested", "concatenate", "split sum", "layer norm"]),
    "transformer": zoo.transformer,
    "recurrent": zoo.recurrent,
    "other ranks": zoo.other_ranks,
    "projections": zoo.projections,
}


@pytest.mark.parametrize("name", BUILDERS)
def test_pruning_narrows_the_model_and_the_refit_brings_it_closer(name):
    rng = np.random.default_rng(0)
    model = zoo.randomize(BUILDERS[name](), rng)
    model.compile("sgd", "mse")
    x, weights, errors = zoo.inputs_for(model, rng, 128), model.get_weights(), []
    y, before = model.predict(x, verbose=0), predict(model, x)
    for method, refit in (("badness", False), ("genetic", True)):
        model.set_weights(weights)
        stage = iobox.PruneHiddenUnits((x, y), method=method, fraction=0.25, refit=refit)
        model.fit(x, y, epochs=0, callbacks=[stage], verbose=0)
        errors.append(np.mean((predict(model, x) - before) ** 2))
    small = iobox.remove_dead_units(model)
    assert errors[1] < errors[0] / 2
    assert all(layer.removed for layer in stage.result.layers.values())
    assert predict(small, x) == pytest.approx(predict(model, x), abs=1e-4)
    if name == "projections":
        widths = {
            path: layer.width - len(layer.removed) for path, layer in stage.result.layers.items()
        }
        assert widths == {"split": 3, "join": 6, "each/inner": 6, "grouped": 3, "single": 3}
        assert small.get_layer("grouped").num_query_heads == 6
    if name == "recurrent":
        assert (small.layers[1].backward_layer.units, small.layers[3].units) == (3, 4)
    if name == "transformer":
        assert (small.get_layer("heads").num_heads, small.get_layer("expand").units) == (3, 24)
        assert "contract" in stage.result.skipped


def test_a_layer_whose_units_are_out_of_reach_says_what_is_in_the_way():
    class OwnDense(layers.Dense):
        pass

    stack = [
        layers.RNN(layers.GRUCell(4), name="cell"),
        OwnDense(4, name="own"),
        layers.Dense(4, lora_rank=2, name="lora"),
    ]
    model = keras.Sequential([keras.Input((5, 3)), *stack, layers.Dense(4), layers.Dense(2)])
    _, skipped = eligible_groups(Units(model), None)
    assert "no rule describes it" in skipped["cell"]
    assert "register_rule" in skipped["own"]
    assert "LoRA" in skipped["lora"]
    assert len(skipped) == 4
