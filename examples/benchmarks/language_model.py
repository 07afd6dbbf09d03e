"""DistilGPT2 with no training: `compress` in a quarter of the bytes of Keras's 4-bit GPTQ file.

The text is SST-2's sentences (see `sentiment.py`), joined and cut into rows of 128 tokens. Both get
128 training rows, and `compress` also 16 development rows. Perplexity is on 48 test rows. Each runs
in a fresh process, whose peak memory is given whole. Needs the `hub` extra and `huggingface_hub`.
"""

import resource
import tempfile
import time
from pathlib import Path

import keras
import keras_hub
import numpy as np
from common import dispatch, in_process, sentences
from huggingface_hub import snapshot_download

import keras_iobox as iobox

LENGTH = 128


def download():
    wanted = ["*.json", "*.txt", "model.safetensors"]
    return snapshot_download("distilbert/distilgpt2", allow_patterns=wanted)


def rows(part, count):
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(f"{download()}/tokenizer.json")
    ids = np.array(tokenizer.encode(" ".join(sentences(part)[0])).ids, "int32")
    ids = ids[: count * (LENGTH + 1)].reshape(count, -1)
    return {"token_ids": ids[:, :-1], "padding_mask": np.ones((count, LENGTH), bool)}, ids[:, 1:]


def language_model():
    return keras_hub.models.GPT2CausalLM.from_preset(download(), preprocessor=None)


def figures(model, size, start):
    seconds = time.process_time() - start
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    x, y = rows("test", 48)
    losses = []
    for index, labels in enumerate(y):
        logits = model.predict_on_batch({name: own[index][None] for name, own in x.items()})
        losses.append(keras.losses.sparse_categorical_crossentropy(labels, logits[0], True))
    return {"bytes": size, "perplexity": np.exp(np.mean(losses)), "CPU s": seconds, "GB": peak}


def dense():
    model = language_model()
    return figures(model, 4 * model.count_params(), time.process_time())


def gptq():
    model, ids = language_model(), rows("train", 128)[0]["token_ids"]
    config = keras.quantizers.GPTQConfig(
        list(ids[:, None]), lambda own: own, sequence_length=LENGTH
    )
    start = time.process_time()
    model.quantize("gptq", config=config)
    with tempfile.TemporaryDirectory() as folder:
        model.save_weights(path := Path(folder, "model.weights.h5"))
        return figures(model, path.stat().st_size, start)


def ours(max_bytes):
    model, train, validation = language_model(), rows("train", 128), rows("dev", 16)
    start = time.process_time()
    options = {"max_bytes": max_bytes, "epochs": 0, "verbose": 2}
    result = iobox.compress(model, train, validation_data=validation, **options)
    return figures(result.model, result.bytes, start)


def main():
    print("dense:", in_process(dense))
    print("GPTQ:", peer := in_process(gptq))
    print("ours:", in_process(ours, peer["bytes"] // 4))


if __name__ == "__main__":
    dispatch(main)
