"""Lowering the error of a quantization-aware copy of a float model, with no training."""

import functools
import math
from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import layers

from keras_iobox._data import Batch, to_numpy, to_tensors
from keras_iobox._device.layers import HIGHEST_LEVEL, RoundActivations, RoundWeights, step_of
from keras_iobox._device.ranges import (
    channel_ranges,
    in_float,
    infer,
    inference_graph,
    set_ranges,
    watch_activations,
)
from keras_iobox._graph.geometry import Geometry, channel_axis, describe
from keras_iobox._graph.graph import Graph, Step, Value
from keras_iobox._graph.probes import inference, on_output, together
from keras_iobox._keras_internals.layers import on_call, op_name
from keras_iobox._methods.least_squares import Moments
from keras_iobox._methods.rounding import Feedback
from keras_iobox._projections import plan
from keras_iobox._pruning.calibration import as_table

# For these, f(s * x) = s * f(x), with any s above zero for each channel.
_HOMOGENEOUS = (
    layers.AveragePooling1D,
    layers.AveragePooling2D,
    layers.Dropout,
    layers.GlobalAveragePooling1D,
    layers.GlobalAveragePooling2D,
    layers.LeakyReLU,
    layers.MaxPooling1D,
    layers.MaxPooling2D,
    layers.Multiply,  # In one of its inputs.
    layers.ZeroPadding1D,
    layers.ZeroPadding2D,
)
# Channels may be twice as wide as the narrowest tenth. The very narrowest may be nearly dead.
_EVEN_ENOUGH, _NARROW_SHARE = 2, 0.1
_HEADROOM = 1.25  # It costs a third of a bit.
_BINS = 2048  # Eight to a step.
_SHARES = np.linspace(0.1, 1, 19)  # Of each end of a range, to clip at.
_WIDEST_GRAM = 2048  # 16 MB in float32, and those of all layers are held at once.
_GRAM_ROWS = 4 * _WIDEST_GRAM
# Times a typical input's mean square. Far more would shrink the weights that read narrow channels.
_BIT_PRICE = 1 / 16


def calibrate(aware: keras.Model, batches: list[Batch]) -> None:
    """Set the ranges of `aware`, and change its weights so that rounding costs less."""
    even_out_channels(aware, batches)
    set_ranges(channel_ranges(aware, batches))
    clip_ranges(aware, batches)
    means = float_means(aware, batches)
    round_kernels(aware, batches)
    correct_biases(aware, batches, means)


def even_out_channels(aware: keras.Model, batches: list[Batch]) -> None:
    """Scale down the wide channels of a layer, and scale up the weights that read them.

    Channel c, whose largest magnitude is r_c, gets the gain min(1, allowed / r_c). A reader
    that mixes channels inherits their unevenness, so then the root of that gain shares it out.
    The float outputs stay the same.
    """
    graph, ranges = Graph(aware), channel_ranges(aware, batches)
    for step in graph.steps:
        if not isinstance(step.operation, RoundWeights):
            continue
        rounder, readers = _channel_users(graph, step.outputs[0])
        changed = [step.operation, *readers]
        calls = sum(other.operation in changed for other in graph.steps)
        if not readers or calls != len(changed) or not all(map(_can_rescale, changed)):
            continue
        widths = np.abs(np.maximum(ranges[rounder], rounder.lowest or -np.inf)).max(axis=0)
        if not widths.any():
            continue
        allowed = _EVEN_ENOUGH * np.quantile(widths[widths > 0], _NARROW_SHARE)
        gains = allowed / np.maximum(widths, allowed)
        if any(_geometry(reader).has_units for reader in readers):
            gains = np.sqrt(gains)
        _scale_outputs(step.operation, gains)
        for reader in readers:
            kernel = reader.layer.kernel
            shape = np.ones(kernel.ndim, int)
            shape[_geometry(reader).input_axis] = len(gains)
            kernel.assign(to_numpy(kernel) / gains.reshape(shape))


def _channel_users(graph: Graph, source: Value) -> tuple[Any, list[RoundWeights]]:
    """The first rounding of a tensor, and the layers that could undo a scale of its channels.

    There are none if the channels reach anything else.
    """
    scaled, rounders, readers = {source}, [], []
    for step in graph.steps:
        count = sum(value in scaled for value in step.inputs)
        if not count:
            continue
        if isinstance(step.operation, RoundWeights) and _geometry(step.operation).groups == 1:
            readers.append(step.operation)
        elif count == 1 and _is_homogeneous(step, source.shape[-1]):
            scaled.add(step.outputs[0])
            rounders += [step.operation] if isinstance(step.operation, RoundActivations) else []
        else:
            return None, []
    return (None, []) if scaled.intersection(graph.outputs) else (rounders[0], readers)


def _is_homogeneous(step: Step, channels: int | None) -> bool:
    layer = step.operation
    if isinstance(layer, RoundActivations):
        return not layer.fixed
    if type(layer) is layers.ReLU:
        return layer.max_value is None and not layer.threshold
    keeps_channels = channel_axis(layer) == -1 and step.outputs[0].shape[-1:] == (channels,)
    return keeps_channels and (type(layer) in _HOMOGENEOUS or op_name(layer) == "Multiply")


def _scale_outputs(layer: RoundWeights, gains: np.ndarray) -> None:
    kernel, norm = layer.layer.kernel, layer.normalization
    if norm is None:
        kernel.assign(to_numpy(kernel) * to_numpy(layer.along_channels(gains)))
    for vector in [layer.layer.bias] if norm is None else [norm.gamma, norm.beta]:
        if vector is not None:
            vector.assign(to_numpy(vector) * gains)


def _can_rescale(layer: RoundWeights) -> bool:
    has_a_scale = layer.normalization is None or layer.normalization.scale
    is_free = all(weight.constraint is None for weight in layer.weights)
    return has_a_scale and is_free and not _shares_values(layer)


def fold_large_gains(aware: keras.Model) -> None:
    """Move each normalization's gain into its kernel, where it is above one. No output changes.

    A normalization that keeps its statistics multiplies each update of the kernel by that gain,
    which in a pretrained network can be 1,000. Training would then wreck it at any useful rate.
    """
    for layer in _weighted(aware):
        norm, kernel = layer.normalization, layer.layer.kernel
        if norm is None or layer.only_scales or kernel.regularizer or not _can_rescale(layer):
            continue
        factors = np.maximum(np.abs(to_numpy(layer.folded()[0])), 1)
        kernel.assign(to_numpy(kernel) * to_numpy(layer.along_channels(factors)))
        for vector in (layer.layer.bias, norm.moving_mean):
            vector.assign(to_numpy(vector) * factors)
        variances = to_numpy(norm.moving_variance) + norm.epsilon
        norm.moving_variance.assign(variances * factors**2 - norm.epsilon)


def clip_ranges(aware: keras.Model, batches: list[Batch]) -> None:
    """Narrow each range to where mean((x - clip(x))^2) + step^2 / 12 is least.

    An output's range is widened instead, since the extreme predictions are often the ones wanted.
    """
    counts: dict[RoundActivations, Any] = defaultdict(int)

    def count(layer: RoundActivations, tensor: Any) -> None:
        values, limits = to_numpy(tensor), to_numpy(layer.current_range())
        values = values[values != 0].clip(*limits)  # Zero is exact in any range.
        counts[layer] += np.histogram(values, _BINS, tuple(limits))[0]

    watch_activations(aware, batches, count)
    last = _output_rounders(aware)
    for layer, histogram in counts.items():
        lowest, highest = to_numpy(layer.current_range())
        if layer in last:
            layer.range.assign(np.array([lowest, highest]) * _HEADROOM)
            continue
        centres = lowest + (np.arange(_BINS) + 0.5) * (highest - lowest) / _BINS
        limits = np.stack(np.meshgrid(lowest * _SHARES, highest * _SHARES)).reshape(2, -1, 1)
        errors = np.square(centres - centres.clip(*limits)) + step_of(limits) ** 2 / 12
        if histogram.any():
            layer.range.assign(limits[:, (errors @ histogram).argmin(), 0].astype("float32"))


def _output_rounders(aware: keras.Model) -> list[Any]:
    graph = Graph(aware)
    last = {step.inputs[0] for step in graph.steps if step.outputs[0] in graph.outputs}
    return [step.operation for step in graph.steps if step.outputs[0] in last]


def round_kernels(aware: keras.Model, batches: list[Batch]) -> None:
    """Round each kernel with error feedback: later weights make up for the errors of earlier."""
    moments = {layer: Moments() for layer in _weighted(aware) if _takes_feedback(layer)}
    geometries = {layer: _geometry(layer) for layer in moments}
    calls, input_steps = [], {}

    def watch(layer: RoundWeights, call: Callable[..., Any], x: Any, limits: Any, **kw: Any) -> Any:
        calls.append((layer, x))
        input_steps[layer] = step_of(limits)
        return call(x, limits, **kw)

    for seed, batch in enumerate(batches):
        taps = (on_call(layer, functools.partial(watch, layer)) for layer in moments)
        with inference(), in_float(aware), together(taps):
            infer(aware, batch)
        while calls:
            layer, x = calls.pop()
            patches = geometries[layer].patches(x, _GRAM_ROWS // len(batches) + 1, seed)
            moments[layer].add(patches)
    for layer in geometries:
        kernel, gram = to_numpy(layer.layer.kernel), moments.pop(layer).mean_product()
        if gram.any() and kernel.any():
            steps = to_numpy(layer.kernel_steps(*layer.folded(), input_steps[layer]))
            layer.layer.kernel.assign(_levels_with_feedback(kernel / steps, gram) * steps)


def float_means(aware: keras.Model, batches: list[Batch]) -> dict[RoundWeights, np.ndarray]:
    """The mean of each channel that each layer gives in float, over rows and positions."""
    seen = defaultdict(list)

    def note(layer: RoundWeights, tensor: Any) -> Any:
        seen[layer].append(_channel_sums(tensor))
        return tensor

    # A gate reads a tensor that is cut off where it saturates, so its mean rightly differs.
    mixing = (layer for layer in _weighted(aware) if not layer.only_scales)
    taps = (on_output(layer, functools.partial(note, layer)) for layer in mixing)
    with inference(), in_float(aware), together(taps):
        for batch in batches:
            infer(aware, batch)
    return {layer: _mean(sums) for layer, sums in seen.items()}


def correct_biases(
    aware: keras.Model, batches: list[Batch], means: dict[RoundWeights, np.ndarray]
) -> None:
    """Shift each bias so that its channel has these `means` in the rounded model too.

    The layers go in order, so each makes up for the rounding of all weights and activations before
    it. Those errors do not average out where many pixels are alike, as in a plain background.
    """
    graph = inference_graph(aware)
    calls = Counter(step.operation for step in graph.steps)
    runs = [graph.feed(to_tensors(batch.x)) for batch in batches]
    for step in graph.steps:
        layer = step.operation
        if layer in means and calls[layer] == 1:
            with inference():
                found = _mean([_channel_sums(step.run(tensors)[0]) for tensors in runs])
            gains = to_numpy(layer.folded()[0])
            shift = np.divide(means[layer] - found, gains, np.zeros_like(gains), where=gains != 0)
            layer.layer.bias.assign(to_numpy(layer.layer.bias) + shift)
        with inference():
            for tensors in runs:
                graph.advance(step, tensors)


def _channel_sums(tensor: Any) -> tuple[np.ndarray, int]:
    rows = as_table(to_numpy(tensor))
    return rows.sum(axis=0, dtype=np.float64), len(rows)


def _mean(sums: list[tuple[np.ndarray, int]]) -> np.ndarray:
    totals, counts = zip(*sums, strict=True)
    return (np.sum(totals, axis=0) / sum(counts)).astype("float32")


def _weighted(aware: keras.Model) -> list[RoundWeights]:
    return [layer for layer in aware.layers if isinstance(layer, RoundWeights)]


def _takes_feedback(layer: RoundWeights) -> bool:
    geometry = _geometry(layer)
    rows = math.prod(geometry.kernel.shape[:-1])
    return geometry.is_matrix and 1 < rows <= _WIDEST_GRAM and not _shares_values(layer)


def _levels_with_feedback(exact: np.ndarray, gram: np.ndarray) -> np.ndarray:
    """Whole levels for a kernel in units of its steps. Each channel's largest keeps the step."""
    matrix = exact.reshape(len(gram), -1)
    price = _BIT_PRICE * float(max(np.median(gram.diagonal()), gram.diagonal().mean() / 10))
    levels = Feedback(matrix, gram, price).levels(1).clip(-HIGHEST_LEVEL, HIGHEST_LEVEL)
    largest = np.abs(matrix) == np.abs(matrix).max(axis=0)
    return np.where(largest, np.rint(matrix), levels).reshape(exact.shape).astype("float32")


def _geometry(layer: RoundWeights) -> Geometry:
    return describe(layer.layer, layer.layer.kernel)


def _shares_values(layer: RoundWeights) -> bool:
    """Whether the kernel is clustered or on a grid, which a change of its weights would undo."""
    if layer.only_scales:
        return False
    kernel = layer.layer.kernel
    if any(projection.shares_values for projection in plan.read(kernel)):
        return True
    values = to_numpy(kernel)  # A loaded model has no plan.
    kept = values[values != 0]
    return 2 * len(np.unique(kept)) <= len(kept)
