"""Merging a LoRA adapter into its layer, for which Keras has only saving and loading."""

import keras

from keras_iobox._keras_internals.layers import untrack


def merge_lora(layer: keras.Layer) -> None:
    """In place: W <- W + (alpha / rank) A B, and the layer is as if it had never had an adapter."""
    name = "embeddings" if isinstance(layer, keras.layers.Embedding) else "kernel"
    base = getattr(layer, f"_{name}")
    base.assign(getattr(layer, name))  # The property adds the adapter.
    base.trainable = layer.trainable
    for factor in "ab":
        untrack(layer, getattr(layer, f"lora_{name}_{factor}"))
        setattr(layer, f"lora_{name}_{factor}", None)
    layer.lora_enabled, layer.lora_rank, layer.lora_alpha = False, None, None
