"""Rounding a model's weights with no training, guided by calibration data."""

import functools
import math
from collections import defaultdict
from collections.abc import Sequence

import keras
import numpy as np
from keras import layers

from keras_iobox._data import Batch, to_numpy, to_tensors
from keras_iobox._graph.geometry import Geometry, describe, is_stock
from keras_iobox._graph.layers import Kernel, own_weights, parts
from keras_iobox._graph.layers import kernels as all_kernels
from keras_iobox._graph.probes import inference, on_input, record
from keras_iobox._methods import rounding
from keras_iobox._methods.least_squares import Moments
from keras_iobox._projections.constraints import assign_tied, can_be_tied
from keras_iobox._pruning.calibration import Calibration
from keras_iobox._pruning.curvature import mean_squared_gradients

# A step depends on the mean curvature of a whole tensor, so a few random projections suffice.
_DRAWS, _ROWS_A_DRAW = 4, 256
_WIDEST_GRAM = 8192  # 256 MB in float32.
_GRAM_ROWS = 2 * _WIDEST_GRAM  # Enough for the widest to have full rank.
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
    """Measures once how much each weight matters, then rounds `model` in place, again and again."""

    def __init__(
        self,
        model: keras.Model,
        kernels: Sequence[Kernel],
        vectors: Sequence[keras.Variable],
        calibration: Calibration,
    ) -> None:
        self._kernel_count = len(kernels)
        self._variables = [*(kernel.variable for kernel in kernels), *vectors]
        self._originals = [to_numpy(variable) for variable in self._variables]
        # A kernel's step goes by a mean, so its rows' means do, in far less memory.
        curvatures = _curvatures(model, self._variables, calibration)
        self._curvatures = [c.mean(-1, keepdims=True) if c.ndim > 1 else c for c in curvatures]
        del curvatures
        self._grams = _grams(model, kernels, calibration.batches)
        self.count = sum(values.size for values in self._originals)

    def round(self, multiplier: float) -> None:
        """Minimise the outputs' squared error plus the Lagrange `multiplier` times the nats."""
        tensors = zip(self._variables, self._originals, self._curvatures, strict=True)
        for index, (variable, values, curvature) in enumerate(tensors):
            if not values.any():
                continue
            if variable.name == "moving_variance":
                relative = float(np.mean(curvature * values**2))
                variable.assign(rounding.round_variances(values, relative, multiplier))
                continue
            widest = _WIDEST_KERNEL_STEP if index < self._kernel_count else _WIDEST_VECTOR_STEP
            mean = float(curvature.mean())
            if not variable.constraint and rounding.needs_floats(values, mean, multiplier):
                variable.assign(rounding.round_as_floats(values, curvature, multiplier))
                continue
            gram = self._grams.get(id(variable))
            if gram is not None and mean:
                matrix = values.reshape(len(gram), -1)
                levels, step = rounding.round_with_feedback(matrix, mean * gram, multiplier, widest)
            else:
                levels, step = rounding.round_plainly(values, mean, multiplier, widest)
            assign_tied(variable, levels.reshape(values.shape).astype(np.float32) * step)


def _curvatures(
    model: keras.Model, variables: list[keras.Variable], calibration: Calibration
) -> list[np.ndarray]:
    """For each weight, the outputs' squared change for a unit squared change of it."""
    batches = calibration.limits.batches(calibration.batches, _ROWS_A_DRAW)[:_DRAWS]
    batches *= math.ceil(_DRAWS / len(batches))
    draws = [batch.x for batch in batches]
    return mean_squared_gradients(model, variables, draws, calibration.reference)


def _grams(
    model: keras.Model, kernels: Sequence[Kernel], batches: list[Batch]
) -> dict[int, np.ndarray]:
    """The Gram matrix of what each kernel multiplies, with a mean diagonal of one, by its id."""
    matrices = [geometry for geometry in map(_as_matrix, kernels) if geometry is not None]
    taps = [functools.partial(on_input, geometry.layer) for geometry in matrices]
    moments: dict[int, Moments] = defaultdict(Moments)
    most = _GRAM_ROWS // len(batches) + 1
    for seed, batch in enumerate(batches if matrices else ()):
        with inference():
            seen = record(taps, functools.partial(model, to_tensors(batch.x)))
        for geometry, calls in zip(matrices, seen, strict=True):
            for inputs in calls:
                patches = geometry.patches(inputs, most, seed)
                moments[id(geometry.kernel)].add(patches)
    grams = {}
    while moments:  # One at a time, since all of them together can take gigabytes.
        key, sums = moments.popitem()
        gram = sums.mean_product()
        if gram.any():
            grams[key] = gram / np.diagonal(gram).mean()
    return grams


def _as_matrix(kernel: Kernel) -> Geometry | None:
    """The kernel's geometry, if its rows can make up for each other's rounding errors."""
    place, variable = kernel.layer_path, kernel.variable
    in_a_traced_loop = place.inside(layers.RNN, layers.TimeDistributed)
    if variable.constraint or in_a_traced_loop or not is_stock(place.layer):
        return None
    geometry = describe(place.layer, variable)
    rows = math.prod(variable.shape) // geometry.output_channels().size
    return geometry if geometry.is_matrix and 1 < rows <= _WIDEST_GRAM else None
