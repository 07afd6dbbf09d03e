"""The Gram matrices by which rounding errors are made up for: of inputs, and of gradients."""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import keras
import numpy as np
from keras import layers

from keras_iobox._data import to_numpy, to_tensors
from keras_iobox._graph.geometry import Einsum, Geometry, as_rows, describe, is_stock
from keras_iobox._graph.layers import Kernel
from keras_iobox._graph.probes import (
    Tap,
    inference,
    on_input,
    on_output,
    together,
    values_and_gradients,
)
from keras_iobox._graph.running import sparing_memory
from keras_iobox._keras_internals.layers import on_preactivation
from keras_iobox._methods.least_squares import Moments
from keras_iobox._methods.matrix_rounding import Columns, column_groups
from keras_iobox._pruning.calibration import Calibration
from keras_iobox._pruning.curvature import random_projection

WIDEST_GRAM = 8192  # 256 MB in float32.
_INPUT_ROWS = 2 * WIDEST_GRAM  # Enough for the widest to have full rank.
# Of the mean diagonal, for each input that a sampled row has to cover, up to that many.
_DAMPING_A_COLUMN, _MOST_COLUMNS_A_ROW = 0.4, 2
# Of the mean diagonal. Gradients miss some directions, which must not get large errors; and many,
# if they come from under that many rows for each column.
_TABLE_DAMPING, _DAMPING_FOR_FEW_ROWS, _FEW_ROWS_A_COLUMN = 0.03, 0.1, 8
# Gradients are taken until each kernel has this many for each column, or from so many batches.
_GRADIENTS_A_COLUMN, _MOST_GRADIENT_BATCHES = 8, 20
# With fewer weights, steps for each row and column cost more than they save.
_FEWEST_WEIGHTS = 2**14
# A gradient holds the activations of all layers, so it takes one of this many parts of a batch.
_PARTS_OF_A_BATCH = 4


def as_matrix(kernel: Kernel) -> Geometry | None:
    """The kernel's geometry, if its rows can make up for each other's rounding errors."""
    place, variable = kernel.layer_path, kernel.variable
    in_a_traced_loop = place.inside(layers.RNN, layers.TimeDistributed)
    if variable.constraint or in_a_traced_loop or not is_stock(place.layer):
        return None
    geometry = describe(place.layer, variable)
    rows = math.prod(variable.shape) // geometry.output_channels().size
    return geometry if geometry.is_matrix and 1 < rows <= WIDEST_GRAM else None


def input_grams(
    model: keras.Model, matrices: Sequence[Geometry], calibration: Calibration
) -> dict[int, np.ndarray]:
    """The Gram matrix of what each kernel multiplies, by the kernel's id."""
    moments: dict[int, Moments] = defaultdict(Moments)
    most = _INPUT_ROWS // len(calibration.batches) + 1

    def add(geometry: Geometry, seed: int, inputs: Any) -> Any:
        moments[id(geometry.kernel)].add(geometry.patches(inputs, most, seed))
        return inputs

    for seed, batch in enumerate(calibration.batches if matrices else ()):
        taps = (on_input(own.layer, functools.partial(add, own, seed)) for own in matrices)
        with inference(), sparing_memory(model), together(taps):
            model(to_tensors(batch.x))
    # One at a time, since all of them together can take gigabytes.
    return {key: _input_gram(moments.pop(key)) for key in list(moments)}


def _input_gram(moments: Moments) -> np.ndarray:
    """With few rows for each input, errors that cancel on those would not cancel on others."""
    gram = moments.mean_product()
    return _damped(gram, _DAMPING_A_COLUMN * min(len(gram) / moments.rows, _MOST_COLUMNS_A_ROW))


def table_gram(of_weights: Moments, of_lookups: Moments | None) -> np.ndarray:
    """From whichever gradients are more. A table that is an output head has one for each row."""
    moments = of_lookups if of_lookups and of_lookups.rows > of_weights.rows else of_weights
    gram = moments.mean_product()
    are_few = moments.rows < _FEW_ROWS_A_COLUMN * len(gram)
    return _damped(gram, _DAMPING_FOR_FEW_ROWS if are_few else _TABLE_DAMPING)


def _damped(gram: np.ndarray, share: float) -> np.ndarray:
    gram[np.diag_indices_from(gram)] += share * np.diagonal(gram).mean()
    return gram


def gradient_batches(calibration: Calibration) -> list[Any]:
    """The inputs, in batches that are small enough for a gradient."""
    rows = math.ceil(calibration.limits.batch_size / _PARTS_OF_A_BATCH)
    return [batch.x for batch in calibration.limits.batches(calibration.batches, rows)]


class Outlet:
    """Where a kernel's columns come out, and the gradients that have been seen there.

    Attributes:
        moments: For each of the `groups` of columns.
    """

    def __init__(self, tap: Tap, axis: int, groups: list[slice]) -> None:
        self.tap, self._axis, self._groups = tap, axis, groups
        self.moments = [Moments() for _ in groups]

    @property
    def samples(self) -> int:
        return self.moments[0].rows

    @property
    def has_enough(self) -> bool:
        return self.samples >= _GRADIENTS_A_COLUMN * self._groups[0].stop

    def add(self, gradient: np.ndarray) -> None:
        """Each example counts alike, or the few on which the model is unsure would rule."""
        examples = gradient.reshape(len(gradient), -1).astype("f4")
        examples[~np.isfinite(examples)] = 0
        # By the largest first, since squares of tiny gradients would vanish.
        examples /= np.abs(examples).max(axis=1, keepdims=True, initial=np.finfo("f4").tiny)
        examples /= np.maximum(np.linalg.norm(examples, axis=1, keepdims=True), 1)
        rows = as_rows(examples.reshape(gradient.shape), self._axis, self._groups[-1].stop)
        if len(rows := rows[rows.any(axis=1)]):
            for moments, group in zip(self.moments, self._groups, strict=True):
                moments.add(rows[:, group])

    def columns(self) -> Columns:
        return Columns([moments.mean_product() for moments in self.moments], self.samples)


def output_gradients(
    model: keras.Model,
    matrices: Sequence[Geometry],
    tables: Sequence[Kernel],
    calibration: Calibration,
) -> tuple[dict[int, Columns], dict[int, Moments]]:
    """By id: how each large matrix's columns make up for each other, and each table's gradients."""
    large = {id(own.kernel): matrix_outlet(own) for own in matrices if _is_worth_watching(own)}
    looked_up = {id(table.variable): _table_outlet(table) for table in tables}
    watch(model, [*large.values(), *looked_up.values()], calibration)
    columns = {key: outlet.columns() for key, outlet in large.items() if outlet.samples}
    return columns, {key: outlet.moments[0] for key, outlet in looked_up.items()}


def watch(model: keras.Model, outlets: Sequence[Outlet], calibration: Calibration) -> None:
    """Give the `outlets` the gradients of random sums of the model's outputs."""
    rng = np.random.default_rng(0)
    for inputs in gradient_batches(calibration)[:_MOST_GRADIENT_BATCHES]:
        if all(outlet.has_enough for outlet in outlets):
            break
        run = functools.partial(model, to_tensors(inputs))
        projection = functools.partial(random_projection, log_probabilities=True, gaussian=True)
        objective = functools.partial(projection, run, calibration.reference, rng)
        found = values_and_gradients([outlet.tap for outlet in outlets], objective)[1]
        for outlet in outlets:
            for gradient in found.pop(0):
                outlet.add(to_numpy(gradient))


def _is_worth_watching(matrix: Geometry) -> bool:
    columns_lie_together = not isinstance(matrix, Einsum) or matrix.made_come_last
    return columns_lie_together and math.prod(matrix.kernel.shape) >= _FEWEST_WEIGHTS


def matrix_outlet(matrix: Geometry) -> Outlet:
    tap = functools.partial(on_preactivation, matrix.layer)
    return Outlet(tap, matrix.channel_axis, column_groups(matrix.output_channels().size))


def _table_outlet(table: Kernel) -> Outlet:
    layer, width = table.layer_path.layer, table.variable.shape[1]

    def tap(change: Callable[[Any], Any]) -> AbstractContextManager:
        # What it gives as an output head has another width.
        return on_output(layer, lambda rows: change(rows) if rows.shape[-1] == width else rows)

    return Outlet(tap, -1, [slice(0, width)])
