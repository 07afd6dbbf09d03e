"""`compress` on a real KerasHub task: DistilBERT, fine-tuned on SST-2, at 48 tokens.

It gets raw sentences: the training set, and 400 of the development set for validation. The test
set is scored afterwards, from the saved file. `IOBOX_DATA` must hold `sst2-train.tsv`,
`sst2-dev.tsv` and `sst2-test.tsv` (Socher et al., 2013): a sentence, a tab, and 0 or 1.

Usage: sentiment.py [rounding | 12mb | speed]
"""

import resource
import sys
import time

import keras_hub
from common import print_accuracies, sentences
from huggingface_hub import snapshot_download
from safetensors.numpy import load_file

import keras_iobox as iobox

NAME = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


def classifier():
    """KerasHub loads the backbone and the vocabulary, but not the two layers of the head."""
    folder = snapshot_download(NAME, allow_patterns=["*.json", "vocab.txt", "model.safetensors"])
    task = keras_hub.models.TextClassifier.from_preset(folder, num_classes=2)
    task.preprocessor.sequence_length = 48
    weights = load_file(f"{folder}/model.safetensors")
    for layer, name in ((task.pooled_dense, "pre_classifier"), (task.output_dense, "classifier")):
        layer.set_weights([weights[f"{name}.weight"].T, weights[f"{name}.bias"]])
    return task


RUNS = {
    "rounding": {"epochs": 0},
    "12mb": {"epochs": 0, "max_bytes": 12_000_000},
    "speed": {"epochs": 1, "min_speedup": 3},
}


def main(run):
    task, train, validation = classifier(), sentences("train"), sentences("dev", 400)
    start = time.process_time()
    result = iobox.compress(task, train, validation_data=validation, verbose=2, **RUNS[run])
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    print(f"{time.process_time() - start:.0f} CPU seconds; the process peaked at {peak:.1f} GB")
    print_accuracies(task, result, *sentences("test"))


if __name__ == "__main__":
    main(sys.argv[1] if sys.argv[1:] else "rounding")
