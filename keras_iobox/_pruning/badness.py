"""Propagating the output error back to each hidden unit."""

import functools
import math
from typing import Any

import keras
import numpy as np

from keras_iobox._data import Batch, to_numpy, to_tensors
from keras_iobox._graph.geometry import as_rows
from keras_iobox._graph.graph import Boundary
from keras_iobox._graph.probes import record, values_and_gradients
from keras_iobox._graph.units import Group, Units
from keras_iobox._keras_internals.layers import on_preactivation
from keras_iobox._methods.badness import badness, paper_output_error


def measure_badness(
    units: Units, groups: list[Group], batches: list[Batch], error: str
) -> np.ndarray:
    """The badness of every unit in `groups`, summed over the layers that make it."""
    producers = list(dict.fromkeys(producer for group in groups for producer in group.producers))
    taps = [producer.tap for producer in producers]
    totals = np.zeros(units.count)
    for batch in batches:
        _, errors = values_and_gradients(taps, functools.partial(objective, units, batch, error))
        for producer, calls in zip(producers, errors, strict=True):
            channels = units.of[producer.slots].repeat(producer.span)
            for found in map(to_numpy, calls):
                np.add.at(totals, channels, badness(as_rows(found, producer.axis, len(channels))))
    return totals


def objective(units: Units, batch: Batch, error: str) -> Any:
    """A number whose gradient at a unit's pre-activation is the unit's error on each row."""
    model = units.model
    x, y, sample_weight = to_tensors(batch)
    if error == "loss":
        predictions = model(x, training=False)
        return model.compute_loss(x, y, predictions, sample_weight, training=False) * batch.size
    last = _output_layer(units)
    ((logits,),) = record([functools.partial(on_preactivation, last)], lambda: model(x))
    logits, shape = keras.ops.cast(logits, "float32"), tuple(logits.shape)
    if batch.y.size != math.prod(shape):
        y = keras.ops.one_hot(batch.y.astype(int).reshape(shape[:-1]), shape[-1])
    targets = keras.ops.cast(keras.ops.reshape(y, shape), "float32")
    errors = paper_output_error(targets, last.activation(logits))
    return keras.ops.sum(logits * keras.ops.stop_gradient(errors))


def _output_layer(units: Units) -> keras.Layer:
    last = [s.operation for s in units.graph.steps if not isinstance(s.operation, Boundary)][-1]
    squashes = (keras.activations.softmax, keras.activations.sigmoid)
    if len(units.graph.outputs) > 1 or getattr(last, "activation", None) not in squashes:
        raise ValueError(
            'Badness(error="paper") needs one output, from a layer with a softmax or sigmoid '
            f'activation. The model ends in {last.name!r}. Use error="loss".'
        )
    return last
