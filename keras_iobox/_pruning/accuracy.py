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
        self._weights = weights
        self._positions = {r: units.positions(r.slots, group.units) for r in group.readers}
        self._graph = graph = units.program
        self._start = graph.first_step_with(reader.layer for reader in group.readers)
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
        """The accuracy under each of `masks`, which have shape (masks, units)."""
        return np.array([self._accuracy(self._outputs(mask)) for mask in masks])

    def _outputs(self, mask: np.ndarray) -> np.ndarray:
        def masked(reader: Reader, tensor: Any) -> Any:
            on: np.ndarray = np.ones(len(reader.slots), np.float32)
            on[self._positions[reader]] = mask
            if reader.geometry.channel_axis == 1:
                on = on.reshape(-1, *[1] * (len(tensor.shape) - 2))
            elif len(on) > tensor.shape[-1]:  # Attention heads span the last two axes.
                on = on.reshape(-1, tensor.shape[-1])
            return tensor * keras.ops.cast(on, tensor.dtype)

        probes = (reader.tap(functools.partial(masked, reader)) for reader in self._positions)
        with inference(self._weights), together(probes):
            outputs = [self._graph.finish(tensors, self._start)[0] for tensors in self._cached]
        return np.concatenate([to_numpy(output) for output in outputs])

    def _accuracy(self, scores: np.ndarray) -> float:
        """`scores` has shape (rows, classes)."""
        if scores.shape[1] == 1:
            return np.mean((scores[:, 0] > self._threshold) == self._labels)
        own = np.take_along_axis(scores, self._labels[:, None], axis=1)
        # A draw is not a hit, or a mask that silences the model would score 100%.
        return np.mean(np.count_nonzero(scores >= own, axis=1) == 1)
