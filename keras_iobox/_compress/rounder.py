"""Rounding a model's weights with no training, guided by calibration data."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import layers

from keras_iobox._compress import grams
from keras_iobox._compress.lookups import count_lookups
from keras_iobox._data import to_numpy
from keras_iobox._graph.geometry import is_lookup_table
from keras_iobox._graph.layers import Kernel, own_weights, parts
from keras_iobox._graph.layers import kernels as all_kernels
from keras_iobox._graph.memory import free_memory
from keras_iobox._methods import rounding
from keras_iobox._methods.grids import level_bits, rms
from keras_iobox._methods.least_squares import Moments
from keras_iobox._methods.matrix_rounding import round_matrix
from keras_iobox._methods.table_rounding import expected_counts, round_table, row_curvatures
from keras_iobox._projections.constraints import assign_tied, can_be_tied
from keras_iobox._pruning.calibration import Calibration
from keras_iobox._pruning.curvature import random_gradients

# A step depends on the mean curvature of a whole tensor, so a few random projections suffice.
_DRAWS = 6
# The coarsest steps, in units of the weights' rms, however flat the outputs seemed.
_WIDEST_KERNEL_STEP, _WIDEST_VECTOR_STEP = 8, 2


def vectors(model: keras.Model) -> list[keras.Variable]:
    """The biases, scales and moving statistics of the layers that may change."""
    large = {id(kernel.variable) for kernel in all_kernels(model)}
    found = {}
    for layer in parts(model):
        learns = isinstance(layer, layers.BatchNormalization) and _may_change(layer)
        for variable in own_weights(layer):
            changes = (variable.trainable or learns) and variable.dtype == "float32"
            if changes and id(variable) not in large and can_be_tied(variable):
                found[id(variable)] = variable
    return list(found.values())


def _may_change(norm: layers.BatchNormalization) -> bool:
    """Its moving statistics go with its scale and offset, if it has those."""
    flags = [weight.trainable for weight in (norm.gamma, norm.beta) if weight is not None]
    return all(flags) if flags else norm.trainable


class Rounder:
    """Measures once how much each weight matters, then rounds `model` in place, again and again.

    If `model` is a copy of `source`, the weights that are still the same take no further memory.
    With `many_steps`, the rows and columns of large kernels get steps of their own.
    """

    def __init__(
        self,
        model: keras.Model,
        kernels: Sequence[Kernel],
        vectors: Sequence[keras.Variable],
        calibration: Calibration,
        source: keras.Model | None = None,
        many_steps: bool = False,
    ) -> None:
        self._model = model
        self._variables = [*(kernel.variable for kernel in kernels), *vectors]
        tables = list(filter(_is_plain_table, kernels))
        self._tables = {id(table.variable) for table in tables}
        lookups = count_lookups(model, tables, calibration)
        self._counts = {
            id(own): expected_counts(to_numpy(own), lookups[id(own)])
            for own in self._variables
            if np.any(lookups.get(id(own)))
        }
        self._kernel_count, calibration = len(kernels), calibration.trimmed
        self._curvatures, of_tables = self._measure(model, calibration)
        # The weights that no gradient reaches are rounded plainly, and need no Gram matrix.
        pairs = zip(kernels, self._curvatures, strict=False)
        reached = [kernel for kernel, curvature in pairs if curvature.any()]
        matrices = [matrix for matrix in map(grams.as_matrix, reached) if matrix is not None]
        looked_up = [kernel for kernel in reached if id(kernel.variable) in self._counts]
        self._columns, of_lookups = grams.output_gradients(
            model, matrices if many_steps else [], looked_up, calibration
        )
        free_memory(model)
        found = {key: grams.table_gram(own, of_lookups.get(key)) for key, own in of_tables.items()}
        found |= grams.input_grams(model, matrices, calibration)
        self._grams = {key: gram for key, gram in found.items() if gram.any()}
        for gram in self._grams.values():
            gram /= np.diagonal(gram).mean()
        free_memory(model)
        twins = dict(zip(map(id, model.weights), source.weights if source else (), strict=False))
        self._originals = [_unrounded(own, twins.get(id(own))) for own in self._variables]
        self._guess_unreached()
        self.count = sum(math.prod(variable.shape) for variable in self._variables)

    def _measure(
        self, model: keras.Model, calibration: Calibration
    ) -> tuple[list[Any], dict[int, Moments]]:
        """The outputs' squared change for a unit squared change of a weight; and tables' moments.

        A kernel's step goes by a mean, so its rows' means do, in far less memory. A table reads no
        inputs, so the gradients say how its columns can make up for each other's errors.
        """
        curvatures: list[Any] = [0] * len(self._variables)
        moments: dict[int, Moments] = defaultdict(Moments)
        arguments = self._variables, _draws(calibration), calibration.reference
        for index, gradient in random_gradients(model, *arguments):
            rows = gradient if gradient.ndim > 1 else gradient[..., None]
            squares = np.einsum("...i,...i->...", rows, rows) / rows.shape[-1]
            curvatures[index] += squares[..., None] if gradient.ndim > 1 else squares
            if (key := id(self._variables[index])) in self._tables and squares.any():
                # Each row counts alike, or the few inputs on which the model is unsure would rule.
                used = gradient[squares > 0]
                used /= np.sqrt(squares[squares > 0, None])
                moments[key].add(used)
        return curvatures, moments

    def _guess_unreached(self) -> None:
        """Weights behind a `stop_gradient` still matter. They count as the usual tensor does."""
        if all(curvature.any() for curvature in self._curvatures):
            return
        squares = [rms(to_numpy(values)) ** 2 for values in self._originals]
        pairs = list(zip(self._curvatures, squares, strict=True))
        relative = [curvature.mean() * square for curvature, square in pairs if curvature.any()]
        if relative:
            for curvature, square in pairs:
                if square and not curvature.any():
                    curvature += np.median(relative) / square

    def round(self, multiplier: float) -> float:
        """Minimise the outputs' squared error plus the Lagrange `multiplier` times the nats.

        Gives the entropy of the weights that are now on grids, in bits.
        """
        bits = sum(self._round(index, multiplier) for index in range(len(self._variables)))
        free_memory(self._model)
        return bits

    def _round(self, index: int, multiplier: float) -> float:
        variable, values = self._variables[index], to_numpy(self._originals[index])
        curvature = self._curvatures[index]
        if not values.any():
            return 0
        if variable.name == "moving_variance":
            relative = float(np.mean(curvature * values**2))
            variable.assign(rounding.round_variances(values, relative, multiplier))
            return 0
        widest = _WIDEST_KERNEL_STEP if index < self._kernel_count else _WIDEST_VECTOR_STEP
        mean = float(curvature.mean())
        if not variable.constraint and rounding.needs_floats(values, mean, multiplier):
            variable.assign(rounding.round_as_floats(values, curvature, multiplier))
            return 0
        gram = self._grams.get(id(variable))
        if gram is None or not mean:
            levels, step = rounding.round_plainly(values, mean, multiplier, widest)
        elif id(variable) in self._tables:
            counts = self._counts.get(id(variable), np.ones(len(values)))
            by_row = row_curvatures(curvature.ravel(), counts)
            rounded, bits = round_table(values, gram, by_row, multiplier, widest)
            assign_tied(variable, rounded)
            return bits
        elif (columns := self._columns.get(id(variable))) is not None:
            matrix = values.reshape(len(gram), -1)
            rounded, bits = round_matrix(matrix, gram, columns, multiplier / mean)
            assign_tied(variable, rounded.reshape(values.shape))
            return bits
        else:
            feedback = rounding.Feedback(values.reshape(len(gram), -1), gram, multiplier / mean)
            levels = feedback.levels(step := feedback.best_step(widest)).reshape(values.shape)
        assign_tied(variable, np.multiply(levels, step, dtype=np.float32, order="C"))
        return level_bits(levels)


def _unrounded(variable: keras.Variable, twin: keras.Variable | None) -> Any:
    values = to_numpy(variable)
    return twin if twin is not None and np.array_equal(to_numpy(twin), values) else values


def _draws(calibration: Calibration) -> list[Any]:
    batches = grams.gradient_batches(calibration)[:_DRAWS]
    return batches * math.ceil(_DRAWS / len(batches))


def _is_plain_table(kernel: Kernel) -> bool:
    variable = kernel.variable
    is_matrix = variable.ndim == 2 and 1 < variable.shape[1] <= grams.WIDEST_GRAM
    return is_lookup_table(kernel) and is_matrix and not variable.constraint
