"""Cluster pretrained KerasHub networks with no training, save, load, quantize and export them.

Agreement is with the original's outputs: on crops of scikit-learn's two photographs for ResNet-18,
and on sentences from Python's own documentation topics for DistilBERT. Needs the `hub` extra,
`safetensors` and `huggingface_hub`. Export needs the TensorFlow backend.

Usage: pretrained.py [resnet] [distilbert]
"""

import json
import re
import sys
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import keras
import keras_hub
import numpy as np
from common import timed
from huggingface_hub import snapshot_download
from scipy.stats import pearsonr
from sklearn.datasets import load_sample_images
from tokenizers import Tokenizer

import keras_iobox as iobox


def download(name):
    return snapshot_download(name, allow_patterns=["*.json", "*.txt", "model.safetensors"])


def resnet():
    folder, rng = download("timm/resnet18.a1_in1k"), np.random.default_rng(0)
    model = keras_hub.models.ImageClassifier.from_preset(folder, preprocessor=None)
    usual = json.loads(Path(folder, "config.json").read_text())["pretrained_cfg"]
    crops = [
        photograph[top : top + 224, left : left + 224]
        for photograph in load_sample_images().images
        for top, left in rng.integers((200, 410), size=(16, 2))
    ]
    return model, ((np.array(crops) / 255 - usual["mean"]) / usual["std"]).astype("float32")


def distilbert():
    folder = download("distilbert/distilbert-base-uncased")
    tokenizer = Tokenizer.from_file(f"{folder}/tokenizer.json")
    sentences = re.findall(r"[A-Z][a-z ,]{100,}\.", " ".join(" ".join(topics.values()).split()))
    ids = np.array([tokenizer.encode(sentence).ids[:16] for sentence in sentences[:32]], "int32")
    model = keras_hub.models.Backbone.from_preset(folder)
    return model, {"token_ids": ids, "padding_mask": np.ones_like(ids)}


def agreement(these, those):
    correlation = np.mean(pearsonr(these, those, axis=-1).statistic)
    same = np.mean(these.argmax(-1) == those.argmax(-1))
    return f"correlation {correlation:.4f}" + f", same top class {same:.0%}" * (these.ndim == 2)


def exported(model, x, folder):
    import tensorflow as tf

    model.export(f"{folder}/exported", verbose=False)
    reloaded = tf.saved_model.load(f"{folder}/exported")
    return reloaded.serve(x).numpy()


def run(load, folder):
    model, x = load()
    before, path = model.predict(x, verbose=0), Path(folder, "model.iobox")
    seconds, model = timed(iobox.cluster_weights, model, 256, data=x, verbose=0)
    saving, _ = timed(iobox.save_compact, model, path)
    loading, loaded = timed(iobox.load_compact, path)
    exact = all(map(np.array_equal, loaded.get_weights(), model.get_weights(), strict=True))
    print(
        f"{load.__name__}: {4e-6 * model.count_params():.0f} MB to {path.stat().st_size / 1e6:.1f}",
        f"MB; cluster {seconds:.0f} s, save {saving:.1f} s, load {loading:.1f} s, exact: {exact}",
    )
    print("  256 clusters:", agreement(loaded.predict(x, verbose=0), before))
    loaded.quantize("int8")
    print("  then int8:", agreement(loaded.predict(x, verbose=0), before), flush=True)
    if keras.backend.backend() == "tensorflow":
        print("  then exported:", agreement(exported(loaded, x, folder), before))


for name in sys.argv[1:] or ("resnet", "distilbert"):
    with tempfile.TemporaryDirectory() as scratch:
        run({"resnet": resnet, "distilbert": distilbert}[name], scratch)
