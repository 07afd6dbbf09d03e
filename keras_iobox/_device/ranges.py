"""Setting the ranges of a quantization-aware model from data."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import keras
import numpy as np

from keras_iobox._data import Batch, to_numpy, to_tensors
from keras_iobox._device.layers import RoundActivations, RoundWeights
from keras_iobox._graph.graph import Graph
from keras_iobox._graph.layers import parts
from keras_iobox._graph.probes import inference, on_output, together
from keras_iobox._keras_internals.layers import on_call


def infer(model: keras.Model, batch: Batch) -> Any:
    """An augmentation layer acts unless it is told that this is not training."""
    return model(to_tensors(batch.x), training=False)


def inference_graph(model: keras.Model) -> Graph:
    """The model's calls, each told the same."""
    graph = Graph(model)
    for step in graph.steps:
        if isinstance(step.operation, keras.Layer):
            step.kwargs["training"] = False
    return graph


def rounders(model: keras.Model) -> list[RoundActivations]:
    return [layer for layer in parts(model) if isinstance(layer, RoundActivations)]


def is_aware(model: keras.Model) -> bool:
    return bool(rounders(model))


def in_float(aware: keras.Model) -> AbstractContextManager:
    """Have the model round nothing, so that it computes what its original does."""

    def activations(layer: Any, call: Any, inputs: Any, like: Any = None, **options: Any) -> tuple:
        return inputs, layer.current_range(like)

    def weights(layer: Any, call: Any, inputs: Any, input_range: Any, **options: Any) -> Any:
        gains, bias = layer.folded()
        return layer.apply(inputs, layer.layer.kernel * layer.along_channels(gains), bias)

    return together(
        on_call(layer, functools.partial(plain, layer))
        for kind, plain in ((RoundActivations, activations), (RoundWeights, weights))
        for layer in aware.layers
        if isinstance(layer, kind)
    )


def watch_activations(
    aware: keras.Model, batches: list[Batch], watch: Callable[[RoundActivations, Any], None]
) -> None:
    """Run the model in float, and show `watch` each tensor that has a range of its own."""

    def shown(layer: RoundActivations, tensor: Any) -> Any:
        watch(layer, tensor)
        return tensor

    free = (layer for layer in rounders(aware) if layer.range is not None)
    taps = (on_output(layer, functools.partial(shown, layer)) for layer in free)
    with inference(), in_float(aware), together(taps):
        for batch in batches:
            infer(aware, batch)


def channel_ranges(aware: keras.Model, batches: list[Batch]) -> dict[RoundActivations, np.ndarray]:
    """The lowest and highest float value of each such tensor, with shape (2, channels)."""
    found: dict[RoundActivations, np.ndarray] = {}

    def widen(layer: RoundActivations, tensor: Any) -> None:
        # Batches may differ in the length of an axis that the model leaves open.
        channels = layer.input.shape[-1] if len(tensor.shape) > 1 else 1
        rows = to_numpy(tensor).reshape(-1, channels or 1)
        lowest, highest = found.get(layer, (0, 0))
        found[layer] = np.stack([np.minimum(rows.min(0), lowest), np.maximum(rows.max(0), highest)])

    watch_activations(aware, batches, widen)
    return found


def set_ranges(ranges: dict[RoundActivations, np.ndarray]) -> None:
    for layer, (lowest, highest) in ranges.items():
        if not np.isfinite([lowest, highest]).all():
            raise ValueError(
                f"On `data`, the model has NaN or infinite values at {layer.name!r}, and integers "
                "cannot hold those. Check the data and the weights."
            )
        layer.range.assign(np.array([lowest.min(), highest.max()], "float32"))
