"""Masking units where they are read, and refitting those layers to the original's results."""

import functools
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from keras_iobox._data import Batch, to_numpy, to_tensors
from keras_iobox._graph.graph import Step, Value
from keras_iobox._graph.probes import inference, record
from keras_iobox._graph.readers import Reader
from keras_iobox._graph.units import Units
from keras_iobox._methods import least_squares
from keras_iobox._projections import plan
from keras_iobox._projections.mask import Mask

# A regression takes this many rows for each unknown of a column, so that it does not overfit;
# but no fewer than are cheap anyway, and no more than fit in 256 MB.
_ROWS_AN_UNKNOWN, _CHEAP_ROWS, _DESIGN_NUMBERS = 16, 2**15, 2**26

# New values for some variables, by each variable's id.
Changes = dict[int, tuple[keras.Variable, np.ndarray]]


def masks(units: Units, removed: np.ndarray) -> dict[Reader, np.ndarray]:
    """For each reader of a removed unit, the weights of its kernel that read one."""
    found = {}
    for reader in units.readers:
        rows = removed[units.of[reader.slots]]
        if rows.any():
            shape = reader.geometry.matrix(np.empty(reader.kernel.shape, bool)).shape
            found[reader] = reader.geometry.kernel_from(np.broadcast_to(rows[:, None], shape))
    return found


def masked(units: Units, removed: np.ndarray) -> Changes:
    return {
        id(reader.kernel): (reader.kernel, np.where(mask, 0, to_numpy(reader.kernel)))
        for reader, mask in masks(units, removed).items()
    }


def refitted(units: Units, removed: np.ndarray, batches: list[Batch]) -> Changes:
    """The masks, with each trainable reader solved again. The model itself is not touched.

    The original and the pruned model advance together, so that each layer is fitted from the
    pruned model's inputs to the original's results, and makes up for errors before it.
    """
    graph, changes = units.graph, masked(units, removed)
    waiting: dict[Step, list[Reader]] = defaultdict(list)
    for reader in units.readers:
        if id(reader.kernel) in changes and reader.kernel.trainable:
            for step in reader.steps:
                waiting[step].append(reader)
    originals = [graph.feed(to_tensors(batch.x)) for batch in batches]
    pruned = [dict(tensors) for tensors in originals]
    samples: dict[Reader, list[tuple[np.ndarray, np.ndarray]]] = defaultdict(list)

    def changed(step: Step) -> list[Any]:
        own = getattr(step.operation, "weights", [])
        return [changes[id(variable)] for variable in own if id(variable) in changes]

    def received(reader: Reader, step: Step, tensors: dict[Value, Any], weights: list) -> Any:
        if reader.layer is step.operation:
            return tensors[step.inputs[0]]
        with inference(weights):
            return record([reader.tap], lambda: graph.advance(step, dict(tensors)))[0][0]

    for step in graph.steps:
        if not waiting:
            break
        for reader in waiting.pop(step, []):
            kernel = reader.matrix()
            kept = ~removed[units.of[reader.slots]]
            width = kernel.shape[0] * kernel.shape[1]
            rows = min(max(_ROWS_AN_UNKNOWN * width, _CHEAP_ROWS), _DESIGN_NUMBERS // width)
            most = rows // len(batches) + 1
            for seed, (old, new) in enumerate(zip(originals, pruned, strict=True)):
                target = reader.geometry.patches(received(reader, step, old, []), most, seed)
                inputs = reader.geometry.patches(
                    received(reader, step, new, changed(step)), most, seed
                )
                samples[reader].append(
                    (
                        inputs.compress(kept, axis=2).reshape(len(inputs), -1),
                        target.reshape(-1, width) @ kernel.reshape(width, -1),
                    )
                )
            if step is reader.steps[-1]:
                inputs, target = map(np.concatenate, zip(*samples.pop(reader), strict=True))
                changes.update(_solve(reader, kernel, kept, inputs, target))
        for runs, weights in ((originals, []), (pruned, changed(step))):
            with inference(weights):
                for tensors in runs:
                    graph.advance(step, tensors)
    return changes


def _solve(
    reader: Reader, kernel: np.ndarray, kept: np.ndarray, inputs: np.ndarray, target: np.ndarray
) -> Changes:
    start = kernel[:, kept].reshape(inputs.shape[1], -1)
    change, shift = least_squares.refit(
        inputs, target - inputs @ start, reader.offset is not None, _allowed(reader, kept, start)
    )
    matrix = np.zeros_like(kernel)
    matrix[:, kept] = (start + change).reshape(len(kernel), -1, kernel.shape[2])
    changes = {id(reader.kernel): (reader.kernel, reader.geometry.kernel_from(matrix))}
    if (offset := reader.offset) is not None:
        shift = reader.offset_sign * shift.reshape(offset.shape).astype(kernel.dtype)
        changes[id(offset)] = (offset, to_numpy(offset) + shift)
    return changes


def _allowed(
    reader: Reader, kept: np.ndarray, start: np.ndarray
) -> Callable[[np.ndarray], np.ndarray] | None:
    """The projection on those changes of `start` that keep the kernel's shared values and mask."""
    projections = plan.read(reader.kernel)
    if any(projection.shares_values for projection in projections):
        return least_squares.keeping_ties(start)
    for mask in projections:
        if isinstance(mask, Mask):
            is_live = reader.geometry.matrix(~mask.pruned)[:, kept].reshape(start.shape)
            return None if is_live.all() else functools.partial(np.multiply, is_live)
    return None
