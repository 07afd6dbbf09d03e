"""The accuracy of a classifier under many masks of one group, from cached activations."""

import functools
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from keras_iobox._data import Batch, to_numpy, to_tensors
from keras_iobox._graph.probes import inference, together
from keras_iobox._graph.readers import Reader
from keras_iobox._graph.units import Group, Units

_CHUNK_NUMBERS = 2**19  # Small enough to stay in a CPU's cache.


def class_labels(units: Units, batch: Batch) -> np.ndarray:
    """The batch's labels as class numbers, or an error if the model is not a classifier."""
    shape = units.graph.outputs[0].shape
    if len(units.graph.outputs) == 1 and len(shape) == 2 and isinstance(batch.y, np.ndarray):
        table, classes = batch.y.reshape(batch.size, -1), max(shape[1] or 0, 2)
        if table.shape[1] == classes and np.allclose(table.sum(axis=1), 1):
            return table.argmax(axis=1)
        if table.shape[1] == 1 and np.isin(table, np.arange(classes)).all():
            return table[:, 0].astype(int)
    raise ValueError(
        "An accuracy fitness needs a classifier with one output, and `data=(x, y)` with class "
        f"numbers or one-hot labels. The outputs have shapes "
        f'{[value.shape for value in units.graph.outputs]}. Use Genetic(fitness="residual").'
    )


class MaskedAccuracy:
    """Runs the model up to the group's first reader once, and only the rest for each mask."""

    def __init__(
        self, units: Units, group: Group, batches: list[Batch], weights: Sequence[Any]
    ) -> None:
        self._units, self._group, self._weights = units, group, weights
        self._graph = graph = units.graph
        self._start = min(graph.steps.index(reader.steps[0]) for reader in group.readers)
        self._labels = np.concatenate([class_labels(units, batch) for batch in batches])
        self._cached = [graph.feed(to_tensors(batch.x)) for batch in batches]
        with inference(weights):
            for tensors in self._cached:
                for step in graph.steps[: self._start]:
                    graph.advance(step, tensors)
        # A single column is a probability or a logit of class 1.
        usual = self._outputs(np.ones(len(group.units), bool))
        self._threshold = 0.5 if usual.min() >= 0 and usual.max() <= 1 else 0.0

    def __call__(self, masks: np.ndarray) -> np.ndarray:
        reader, step = self._group.readers[0], self._graph.steps[self._start]
        alone = len(self._group.readers) == len(reader.steps) == len(self._cached[0]) == 1
        if alone and type(step.operation) is keras.layers.Dense and len(step.inputs[0].shape) == 2:
            return self._through_dense(reader, masks)
        return np.array([self._accuracy(self._outputs(mask).T[:, None])[0] for mask in masks])

    def _channels(self, reader: Reader, masks: np.ndarray) -> np.ndarray:
        on = np.ones((*masks.shape[:-1], len(reader.slots)), np.float32)
        on[..., self._units.positions(reader.slots, self._group.units)] = masks[..., None, :]
        return on

    def _outputs(self, mask: np.ndarray) -> np.ndarray:
        def masked(reader: Reader, tensor: Any) -> Any:
            on = self._channels(reader, mask)
            if reader.geometry.channel_axis == 1:
                on = on.reshape(-1, *[1] * (len(tensor.shape) - 2))
            else:  # Attention heads span the last two axes.
                on = on.reshape(-1, tensor.shape[-1]) if len(on) > tensor.shape[-1] else on
            return tensor * keras.ops.cast(on, tensor.dtype)

        probes = (reader.tap(functools.partial(masked, reader)) for reader in self._group.readers)
        with inference(self._weights), together(probes):
            outputs = [self._graph.finish(tensors, self._start)[0] for tensors in self._cached]
        return np.concatenate([to_numpy(output) for output in outputs])

    def _through_dense(self, reader: Reader, masks: np.ndarray) -> np.ndarray:
        """Mask the kernel instead of the activations, so that many masks share one product."""
        layer, (value,) = reader.layer, reader.steps[0].outputs
        inputs = self._dense_inputs
        kernel = to_numpy(next((w for v, w in self._weights if v is reader.kernel), reader.kernel))
        bias = to_numpy(layer.bias) if layer.use_bias else np.zeros(layer.units, np.float32)
        keeps_order = layer.activation in (keras.activations.softmax, keras.activations.linear)
        is_last = value in self._graph.outputs and keeps_order and layer.units > 1
        on = self._channels(reader, masks)
        size = max(_CHUNK_NUMBERS // (inputs.shape[1] * layer.units), 1 if is_last else 4)
        chunks = np.split(on, range(size, len(on), size))
        if is_last:
            scores = (self._last_layer(kernel, bias, chunk) for chunk in chunks)
        else:
            # A population soon agrees on most units, so only the differences are multiplied.
            usual = np.round(on.mean(axis=0))
            base = inputs.T @ (kernel * usual[:, None]) + bias
            scores = (self._hidden_layer(reader, kernel, base, chunk - usual) for chunk in chunks)
        return np.concatenate([self._accuracy(chunk) for chunk in scores])

    def _last_layer(self, kernel: np.ndarray, bias: np.ndarray, masks: np.ndarray) -> np.ndarray:
        scores = (kernel.T[:, None] * masks).reshape(-1, len(kernel)) @ self._dense_inputs
        scores = scores.reshape(len(bias), len(masks), -1)
        scores += bias[:, None, None]
        return scores

    def _hidden_layer(
        self, reader: Reader, kernel: np.ndarray, base: np.ndarray, changes: np.ndarray
    ) -> np.ndarray:
        sums = np.empty((len(changes), *base.shape), base.dtype)
        for own, change in zip(sums, changes, strict=True):
            rows = np.flatnonzero(change)
            np.matmul(self._dense_inputs[rows].T, kernel[rows] * change[rows, None], out=own)
        sums += base
        scores = self._rest(reader, sums.reshape(-1, base.shape[1]))
        return scores.reshape(len(changes), len(base), -1).transpose(2, 0, 1)

    @functools.cached_property
    def _dense_inputs(self) -> np.ndarray:
        """The reader's inputs, one row for each unit."""
        return np.concatenate([to_numpy(*tensors.values()) for tensors in self._cached]).T.copy()

    def _rest(self, reader: Reader, preactivations: np.ndarray) -> np.ndarray:
        with inference(self._weights):
            tensor = reader.layer.activation(keras.ops.convert_to_tensor(preactivations))
            return to_numpy(
                self._graph.finish({reader.steps[0].outputs[0]: tensor}, self._start + 1)[0]
            )

    def _accuracy(self, scores: np.ndarray) -> np.ndarray:
        """`scores` has shape (classes, masks, rows)."""
        if len(scores) == 1:
            return ((scores[0] > self._threshold) == self._labels).mean(axis=1)
        scores = np.ascontiguousarray(scores)
        rows = np.arange(len(self._labels))
        own = scores[self._labels, :, rows].T
        # A tie is not a hit, or a mask that silences the model would score 100%.
        return ((scores >= own).sum(axis=0, dtype=np.int16) == 1).mean(axis=1)
