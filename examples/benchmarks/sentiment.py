"""`compress(epochs=0)` on a real KerasHub task: DistilBERT, fine-tuned on SST-2, at 48 tokens.

It gets raw sentences: the training set, and 400 of the development set for validation. The test
set is scored afterwards, from the saved file. `IOBOX_DATA` must hold `sst2-train.tsv`,
`sst2-dev.tsv` and `sst2-test.tsv` (Socher et al., 2013): a sentence, a tab, and 0 or 1.
"""

import csv
import tempfile
import time
from pathlib import Path

import keras_hub
import numpy as np
import pandas as pd
from common import datasets, measured
from huggingface_hub import snapshot_download
from safetensors.numpy import load_file

import keras_iobox as iobox

NAME = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


def sentences(part, rows=None):
    path = datasets.local_file(f"sst2-{part}.tsv")
    table = pd.read_csv(path, sep="\t", header=None, quoting=csv.QUOTE_NONE, nrows=rows)
    return list(table[0]), table[1].to_numpy()


def classifier():
    """KerasHub loads the backbone and the vocabulary, but not the two layers of the head."""
    folder = snapshot_download(NAME, allow_patterns=["*.json", "vocab.txt", "model.safetensors"])
    task = keras_hub.models.TextClassifier.from_preset(folder, num_classes=2)
    task.preprocessor.sequence_length = 48
    weights = load_file(f"{folder}/model.safetensors")
    for layer, name in ((task.pooled_dense, "pre_classifier"), (task.output_dense, "classifier")):
        layer.set_weights([weights[f"{name}.weight"].T, weights[f"{name}.bias"]])
    return task


task, (texts, labels) = classifier(), sentences("test")
start = time.process_time()
options = {"validation_data": sentences("dev", 400), "epochs": 0, "verbose": 2}
_, megabytes, result = measured(iobox.compress, task, sentences("train"), **options)
print(f"{time.process_time() - start:.0f} CPU seconds, {megabytes:.0f} MB more memory")
with tempfile.TemporaryDirectory() as folder:
    iobox.save_compact(result.model, path := Path(folder, "sentiment.iobox"))
    for name, model in (("original", task), ("compressed", iobox.load_compact(path))):
        accuracy = np.mean(model.predict(texts, verbose=0).argmax(axis=1) == labels)
        print(f"{name}: test accuracy {accuracy:.4f}")
