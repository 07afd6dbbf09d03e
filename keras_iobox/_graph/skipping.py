"""Leaving out the work that leads to a constant, where a block's code still calls its layers."""

import functools
import warnings
from typing import Any

import keras
import numpy as np

from keras_iobox._data import to_numpy, to_tensors
from keras_iobox._graph.branches import gives_its_layers_output
from keras_iobox._graph.geometry import channel_axis
from keras_iobox._graph.graph import Graph, Step, Value
from keras_iobox._graph.narrowed import addresses, narrow
from keras_iobox._graph.probes import inference, on_output, record
from keras_iobox._graph.running import all_time_steps_at_once
from keras_iobox._graph.surgeon import Surgeon
from keras_iobox._graph.trial import summary, why_unusable
from keras_iobox._graph.units import Units
from keras_iobox._keras_internals.copies import Config
from keras_iobox._keras_internals.layers import (
    comes_with_keras,
    is_cached_attention,
    original_class,
)


def with_layers_skipped(units: Units) -> keras.Model | None:
    """A copy with `Skipped` for each layer in a block that gives a constant, or only feeds one.

    None if there is no such layer, or if the code around one needs more of it than its result.
    """
    graph, constants = units.graph, _constant_steps(units)
    if not constants:
        return None
    needed = _needed_steps(graph, constants)
    idle = _needed_steps(graph, {}) - needed
    surgeon = Surgeon(units, np.ones(units.count, bool), {})
    twin = surgeon.copy()
    twins, found = surgeon.twins(), addresses(twin)
    changes, biases = {}, []
    for step in graph.steps:
        if (step in idle or step in constants) and _can_be_skipped(graph, step):
            layer = twins[id(step.operation)]
            changes[found[id(layer)]] = {"skipped": _config(step, use_bias=step in needed)}
            biases += [(layer, constants[step])] if step in needed else []
    try:
        narrow(twin, changes)
        for layer, values in biases:
            layer.bias.assign(values)
        problem = why_unusable(units, twin)
    except Exception as error:  # From the user's own code, on any backend.
        problem = f"a copy without them fails with {summary(error)}"
    if problem:
        names = [step.operation.name for step in constants]
        warnings.warn(
            f"The layers {names} of {units.model.name!r} give constants, but still run, with one "
            f"unit before each: {problem}.",
            stacklevel=4,
        )
    return None if problem else twin


def _constant_steps(units: Units) -> dict[Step, np.ndarray]:
    """The calls of stock layers whose last kernel is all zeros, and what they give."""
    ends = (reader for reader in units.readers if gives_its_layers_output(reader))
    steps = [reader.steps[0] for reader in ends if not reader.matrix().any()]
    steps = [s for s in steps if _is_stock(s.operation) and _can_be_skipped(units.graph, s)]
    if not steps or units.probe is None:
        return {}
    taps = [functools.partial(on_output, step.operation) for step in steps]
    with inference(), all_time_steps_at_once(units.model):
        seen = record(taps, lambda: units.model(to_tensors(units.probe), training=False))
    pairs = zip(steps, seen, strict=True)
    return {step: to_numpy(calls[0])[(0,) * _position_axes(step)] for step, calls in pairs}


def _needed_steps(graph: Graph, constants: dict[Step, Any]) -> set[Step]:
    values, steps = {*graph.outputs, *(value for value, _ in graph.fixed)}, set()
    for step in reversed(graph.steps):
        if not values.isdisjoint(step.outputs):
            steps.add(step)
            values.update(() if step in constants else step.inputs)
    return steps


def _is_stock(layer: keras.Layer) -> bool:
    return comes_with_keras(original_class(layer)) or is_cached_attention(original_class(layer))


def _can_be_skipped(graph: Graph, step: Step) -> bool:
    """Whether it is a layer's only call, and gives channels at each position of its first input."""
    layer = step.operation
    if step not in graph.in_code or not getattr(layer, "weights", None) or len(step.outputs) > 1:
        return False
    if sum(other.operation is layer for other in graph.steps) > 1 or channel_axis(layer) != -1:
        return False
    first = _first_argument(step)
    if not isinstance(first, Value) or "float" not in first.dtype:
        return False
    axes, shape = _position_axes(step), step.outputs[0].shape
    is_seen = graph.unseen.keys().isdisjoint(map(id, layer.weights))
    return is_seen and first.shape[:axes] == shape[:axes] and None not in shape[axes:]


def _first_argument(step: Step) -> Any:
    return next(iter(step.arguments.values()), None)


def _position_axes(step: Step) -> int:
    return min(len(_first_argument(step).shape), len(step.outputs[0].shape)) - 1


def _config(step: Step, use_bias: bool) -> Config:
    return {
        "argument": next(iter(step.arguments)),
        "position_axes": _position_axes(step),
        "shape": list(step.outputs[0].shape[_position_axes(step) :]),
        "use_bias": use_bias,
        "passes_mask": bool(step.operation.supports_masking),
    }
