"""KerasHub's tasks, with their preprocessors."""

import keras
import numpy as np
import pytest
from helpers import assert_same_weights, predict

import keras_iobox as iobox

hub = pytest.importorskip("keras_hub")

WORDS = ["good", "fine", "bad", "poor", "the", "film", "was"]


def text_classifier():
    pytest.importorskip("tensorflow_text")
    tokenizer = hub.models.DistilBertTokenizer(
        ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]
    )
    preprocessor = hub.models.DistilBertTextClassifierPreprocessor(tokenizer, sequence_length=6)
    backbone = hub.models.DistilBertBackbone(12, 1, 2, 16, 32, max_sequence_length=6)
    return hub.models.DistilBertTextClassifier(backbone, 2, preprocessor)


def test_a_text_classifier_stays_a_task_that_reads_text(tmp_path):
    rng = np.random.default_rng(0)
    labels = rng.integers(2, size=160)
    texts = [" ".join([*rng.choice(WORDS[4:], 3), WORDS[2 * k + rng.integers(2)]]) for k in labels]
    task = text_classifier()
    task.compile(keras.optimizers.Adam(0.01))
    task.fit(texts, labels, batch_size=16, epochs=5, verbose=0)
    before = task.get_weights()
    result = iobox.compress(task, (texts, list(labels)), max_bytes=2000, epochs=1, verbose=0)
    assert (result.notes, "fine-tuned" in set(result.trials["method"])) == ((), True)
    assert_same_weights(task.get_weights(), before)
    iobox.save_compact(result.model, tmp_path / "m.iobox")
    loaded = iobox.load_compact(tmp_path / "m.iobox")
    assert np.mean(loaded.predict(texts, verbose=0).argmax(1) == labels) > 0.95
    totals = iobox.compare(task, loaded, (texts, labels)).totals
    assert totals.loc["sparse_categorical_accuracy", "after"] > 0.95


def test_an_image_classifier_is_judged_behind_its_preprocessor():
    converter = hub.layers.ImageConverter(image_size=(8, 8), scale=1 / 64, offset=-2)
    backbone = hub.models.VGGBackbone([1], [12], image_shape=(8, 8, 3))
    task = hub.models.ImageClassifier(
        backbone, 5, hub.models.ImageClassifierPreprocessor(converter)
    )
    rng = np.random.default_rng(0)
    images = rng.integers(200, size=(120, 1, 1, 3)) + rng.integers(55, size=(120, 12, 12, 3))
    images = images.astype("uint8")
    result = iobox.compress(task, images, validation_data=images, epochs=0, verbose=0)
    before, after = (model.predict(images, verbose=0) for model in (task, result.model))
    real = np.sqrt(np.mean((after - before) ** 2) / before.var(axis=0).mean())
    assert 0.02 < real == pytest.approx(result.score, rel=0.15)


@pytest.mark.parametrize("change", ["int8", "LoRA"])
def test_a_quantized_or_lora_backbone_is_copied_and_saved_right(change, tmp_path):
    backbone = hub.models.DistilBertBackbone(20, 1, 2, 8, 16, max_sequence_length=4)
    backbone.quantize("int8") if change == "int8" else backbone.enable_lora(2)
    for weight in backbone.trainable_weights:
        if weight.name == "lora_kernel_b":
            weight.assign(np.ones(weight.shape))
    model = keras.Model(backbone.input, keras.layers.Dense(2)(backbone(backbone.input)))
    x = {"token_ids": np.arange(16).reshape(4, 4), "padding_mask": np.ones((4, 4), "int32")}
    iobox.save_compact(iobox.remove_dead_units(model), tmp_path / "m.iobox")
    loaded = iobox.load_compact(tmp_path / "m.iobox")
    assert predict(loaded, x) == pytest.approx(predict(model, x), abs=1e-4)
    assert type(loaded.layers[2]) is type(backbone)
