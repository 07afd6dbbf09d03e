"""Units inside KerasHub's models."""

import keras
import numpy as np
import pytest
from helpers import array, predict

import keras_iobox as iobox

hub = pytest.importorskip("keras_hub")

TOKENS = np.random.default_rng(0).integers(20, size=(32, 7)).astype("int32")
INPUTS = {"token_ids": TOKENS, "padding_mask": np.ones_like(TOKENS)}


def reopened(model, path):
    iobox.save_compact(model, path)
    return iobox.load_compact(path)


def test_a_text_classifier_is_pruned_on_text_and_stays_a_task(tmp_path):
    pytest.importorskip("tensorflow_text")
    words = ["good", "bad", "the", "film"]
    tokenizer = hub.models.DistilBertTokenizer(
        ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *words]
    )
    preprocessor = hub.models.DistilBertTextClassifierPreprocessor(tokenizer, sequence_length=6)
    backbone = hub.models.DistilBertBackbone(9, 2, 4, 16, 32, max_sequence_length=6)
    task = hub.models.DistilBertTextClassifier(backbone, 2, preprocessor)
    texts = [" ".join(np.take(words, row[: 1 + row[0] % 4], mode="wrap")) for row in TOKENS]
    small = iobox.prune_units(task, texts, fraction=0.5, verbose=0)
    loaded = reopened(small, tmp_path / "m.iobox")
    assert isinstance(loaded, hub.models.DistilBertTextClassifier)
    assert np.array_equal(loaded.predict(texts, verbose=0), small.predict(texts, verbose=0))
    with pytest.raises(ValueError, match="save_compact"):
        small.save_to_preset(tmp_path)
    # In each block, 2 heads of 4 * 16 * 4 + 12 weights, and 16 units of 2 * 16 + 1.
    alone = reopened(small.backbone, tmp_path / "backbone.keras")
    assert backbone.count_params() - alone.count_params() == 2 * (2 * 268 + 16 * 33)


def output_kernels(model):
    return [weight for weight in model.weights if weight.path.endswith("attention_output/kernel")]


LANGUAGE_MODELS = {
    "gpt2": lambda: hub.models.GPT2CausalLM(hub.models.GPT2Backbone(20, 2, 4, 16, 32, 0.1, 8)),
    "llama": lambda: hub.models.LlamaCausalLM(hub.models.LlamaBackbone(20, 2, 4, 16, 32, 2)),
    "gemma": lambda: hub.models.GemmaCausalLM(hub.models.GemmaBackbone(20, 2, 4, 1, 16, 32, 4)),
}


@pytest.mark.parametrize("name", LANGUAGE_MODELS)
def test_a_language_model_generates_with_its_cache(name, tmp_path):
    """Its first attention is a constant, and goes. The second one loses half of its heads."""
    model, rng = LANGUAGE_MODELS[name](), np.random.default_rng(0)
    for weight in model.weights:
        weight.assign(array(weight) + rng.normal(0, 0.3, weight.shape))
    silent = output_kernels(model)[0]
    silent.assign(np.zeros(silent.shape))
    stage = iobox.PruneHiddenUnits(INPUTS, fraction=0.5)
    model.fit(INPUTS, TOKENS, batch_size=32, epochs=0, callbacks=[stage], verbose=0)
    small = reopened(iobox.remove_dead_units(model), tmp_path / "m.keras")
    assert [kernel.shape for kernel in output_kernels(small)] == [(2, 4, 16)]
    small.compile(sampler="greedy")
    prompt = {"token_ids": TOKENS, "padding_mask": np.tile(np.arange(7) < 3, (32, 1))}
    generated = small.generate(prompt, stop_token_ids=None)["token_ids"]
    logits = array(model(INPUTS | {"token_ids": generated}))
    assert np.array_equal(logits.argmax(-1)[:, 2:-1], generated[:, 3:])


def test_a_vision_backbone_under_a_new_head_keeps_its_class(tmp_path):
    backbone = hub.models.ViTBackbone((8, 8, 3), 4, 2, 4, 16, 32)
    model = keras.Model(backbone.input, keras.layers.Dense(3)(backbone(backbone.input)[:, 0]))
    images = np.random.default_rng(0).normal(size=(32, 8, 8, 3)).astype("float32")
    small = iobox.prune_units(model, images, fraction=0.5, verbose=0)
    loaded = reopened(small, tmp_path / "m.keras")
    assert isinstance(loaded.layers[1], hub.models.ViTBackbone)
    block = loaded.layers[1].get_layer("vit_encoder").encoder_layers[1]
    assert (block.mha.num_heads, block.mlp.dense_1.units) == (2, 16)
    assert predict(loaded, images) == pytest.approx(predict(small, images))
