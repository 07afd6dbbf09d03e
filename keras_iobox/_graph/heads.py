"""Attention that is written out by hand, told by experiment and not by reading its code.

A few layers project a block's inputs, its code mixes their results, and one more layer projects
that back. With random values for the projections, changing one channel shows how wide a head is.
The heads can go if the code, given only some of them, gives just their part of its usual result.
"""

import inspect
import itertools
import math
import re
from dataclasses import dataclass
from typing import Any, NamedTuple

import keras
import numpy as np

from keras_iobox._data import to_numpy
from keras_iobox._graph.equivalence import first_mismatch, tolerance_for
from keras_iobox._graph.flow import Flow
from keras_iobox._graph.geometry import Einsum
from keras_iobox._graph.probes import together
from keras_iobox._graph.rules import rule
from keras_iobox._keras_internals.layers import on_call, replaced, taking_any_shape
from keras_iobox._keras_internals.tracing import RealCall

_ROLES = 3  # Query, key and value. One layer may make two of them, or all.
_MOST_SIZES = 6  # Each subset of these many attributes is tried.
_LEAST_EFFECT = 1e-4
_COUNTS_HEADS = re.compile(r"(?!.*(dim|size|width|depth)).*head")
_KEEPS_STATE = re.compile("cache|past")


class Projection(NamedTuple):
    """A layer's output. Along `axis` it has all the heads in turn, `times` over.

    With `times` of 0, all heads share it, as they do a single key.
    """

    layer: keras.Layer
    axis: int
    times: int

    def spread(self, heads: np.ndarray, length: int) -> np.ndarray:
        """The entry of `heads` for each of the `length` positions along the axis."""
        return np.tile(heads.repeat(length // self.times // len(heads)), self.times)


@dataclass(frozen=True, eq=False)
class Heads:
    """The code of `block` from some `inputs` to the input of `output`, as one operation.

    A key head counts as one with its query heads. `sizes` are the block's attributes that must
    shrink with the heads, each with its value for one.
    """

    block: keras.Layer
    count: int
    inputs: list[Projection]
    output: Projection
    sizes: dict[str, int]

    @property
    def name(self) -> str:
        return self.block.name

    def attributes(self, count: int) -> dict[str, int]:
        return {name: size * count for name, size in self.sizes.items()}


@rule(Heads)
def _heads(heads: Heads, flow: Flow) -> None:
    units = flow.new(heads.count)
    for projection, value in zip(heads.inputs, flow.step.inputs, strict=False):
        slots = flow.input(projection.axis, value)
        if projection.times:
            flow.tie(slots, projection.spread(units, len(slots)))
            flow.merge_units(projection.layer, heads.count * projection.times)
        else:
            flow.pin(slots, f"all heads of {heads.name!r} share it")
    flow.resize(units, lambda count: {"heads": count, "attributes": heads.attributes(count)})
    axis = heads.output.axis
    flow.output(heads.output.spread(units, flow.step.outputs[0].shape[axis] or 0), axis)


def find_heads(real: RealCall) -> Heads | None:
    """Those of the first attention in this call of a block, if it has any that can be removed."""
    layers = [call.layer for call in real.inner]
    kinds = (keras.layers.Dense, keras.layers.EinsumDense)
    calls = [c for c in real.inner if type(c.layer) in kinds and layers.count(c.layer) == 1]
    for end, count in itertools.product(range(len(calls)), range(_ROLES, 0, -1)):
        if count <= end:
            try:
                heads = _Experiment(real, calls[end - count : end], calls[end]).heads()
            except Exception:  # From the user's own code, on values that it may not expect.
                continue
            if heads is not None:
                return heads
    return None


class _Experiment:
    """Runs a block's code with made-up results of `inputs`, and sees what `output` gets."""

    def __init__(self, real: RealCall, inputs: list[RealCall], output: RealCall) -> None:
        self._real, self._inputs, self._output = real, inputs, output
        self._axes = [_channel_axis(call.layer, of_output=True) for call in inputs]
        self._output_axis = _channel_axis(output.layer, of_output=False)
        shapes = [tuple(call.outputs.shape) for call in inputs]
        self._widths = [math.prod(s[axis:]) for s, axis in zip(shapes, self._axes, strict=True)]
        self._width = math.prod(output.layer.kernel.shape[: -self._output_axis])
        self._shapes, self._widest = shapes, int(np.argmax(self._widths))

    def heads(self) -> Heads | None:
        fused = _ROLES + 1 - len(self._inputs)
        if fused > 1 and self._widths[self._widest] != fused * self._width:
            return None
        rng = np.random.default_rng(0)
        values = [rng.standard_normal(shape, "float32") for shape in self._shapes]
        usual = self._run(values)[0]
        reaches = [self._reach(values, index, usual) for index in range(len(values))]
        is_shared = [2 * reach > self._width for reach in reaches]
        head_width = max(itertools.compress(reaches, np.logical_not(is_shared)), default=0)
        if not all(reaches) or head_width < 2 or self._width % head_width:
            return None
        count, block = self._width // head_width, self._real.layer
        output = Projection(self._output.layer, self._output_axis, 1)
        # A fused layer has either all queries first, or each head's query, key and value together.
        for times, sizes in itertools.product({1, fused}, self._sizes_to_try(count)):
            inputs = [
                Projection(call.layer, self._axes[i], 0 if is_shared[i] else 1)
                for i, call in enumerate(self._inputs)
            ]
            if times > 1:
                inputs[self._widest] = inputs[self._widest]._replace(times=times)
            heads = Heads(block, count, inputs, output, sizes)
            if self._are_independent(heads, values, usual):
                return heads
        return None

    def _reach(self, values: list[np.ndarray], index: int, usual: np.ndarray) -> int:
        """The channels of the mixture up to the last that one input's first channel changes."""
        changed = [own.copy() for own in values]
        changed[index].reshape(-1, self._widths[index])[:, 0] *= -3
        effects = abs(self._run(changed)[0] - usual).reshape(-1, self._width).max(axis=0)
        return int(np.flatnonzero(effects > _LEAST_EFFECT).max(initial=-1)) + 1

    def _sizes_to_try(self, count: int) -> list[dict[str, int]]:
        """Those named as numbers of heads shrink if they can, and others only if they must."""
        sizes = {
            name: size // count
            for name, size in vars(self._real.layer).items()
            if type(size) is int and size > 0 and not size % count
            if any(not width % size for width in self._widths)
        }
        names = sorted(sizes, key=lambda name: not _COUNTS_HEADS.match(name))[:_MOST_SIZES]
        subsets = (own for n in range(len(names) + 1) for own in itertools.combinations(names, n))

        def rank(subset: tuple[str, ...]) -> tuple[int, int]:
            return sum(not _COUNTS_HEADS.match(name) for name in subset), -len(subset)

        return [{name: sizes[name] for name in subset} for subset in sorted(subsets, key=rank)]

    def _are_independent(self, heads: Heads, values: list[np.ndarray], usual: np.ndarray) -> bool:
        """Also with a cache like KerasHub's. Code with any other cannot be vouched for."""
        parameters = inspect.signature(type(heads.block).call).parameters
        modes = (False, True) if any(map(_KEEPS_STATE.search, parameters)) else (False,)
        try:
            return all(
                self._gives_their_part(heads, values, usual, np.arange(first, heads.count), cached)
                for first in {1, heads.count - 1}
                for cached in modes
            )
        except Exception:  # The code needs other shapes, or other attributes.
            return False

    def _gives_their_part(
        self,
        heads: Heads,
        values: list[np.ndarray],
        usual: np.ndarray,
        kept: np.ndarray,
        cached: bool,
    ) -> bool:
        def narrowed(array: np.ndarray, projection: Projection) -> np.ndarray:
            if not projection.times:
                return array
            owners = projection.spread(np.arange(heads.count), array.shape[projection.axis])
            return array.compress(np.isin(owners, kept), projection.axis)

        options = {}
        if cached:
            options = {"cache": self._empty_cache(heads, len(kept)), "cache_update_index": 0}
        attributes = heads.attributes(len(kept)).items()
        with together(replaced(heads.block, name, size) for name, size in attributes):
            mixed, results = self._run(
                list(map(narrowed, values, heads.inputs, strict=True)), **options
            )
        if cached and (len(results) != 2 or results[1].shape != options["cache"].shape):
            return False
        # The block's own result stays, unless the code makes other use of the heads.
        result = to_numpy(keras.tree.flatten(self._real.outputs)[0])
        expected, found = [narrowed(usual, heads.output), result], [mixed, to_numpy(results[0])]
        return not first_mismatch(lambda: expected, found, tolerance_for(heads.block, False))

    def _empty_cache(self, heads: Heads, count: int) -> Any:
        """(rows, 2, positions, key heads, head width)."""
        has_one_key = not all(projection.times for projection in heads.inputs)
        width = min(*self._widths, self._width) // (1 if has_one_key else heads.count)
        rows, positions = self._shapes[-1][:2]
        shape = rows, 2, positions, 1 if has_one_key else count, width
        return keras.ops.zeros(shape, heads.block.compute_dtype)

    def _run(self, values: list[np.ndarray], **options: Any) -> tuple[np.ndarray, list[Any]]:
        """What the output layer gets, and what the block gives. That layer gives what it did."""
        seen = []

        def giving(call: RealCall, array: np.ndarray) -> Any:
            tensor = keras.ops.cast(keras.ops.convert_to_tensor(array), call.outputs.dtype)
            return on_call(call.layer, lambda *args, **kwargs: tensor)

        def receive(call: Any, inputs: Any, **kwargs: Any) -> Any:
            seen.append(inputs)
            return self._output.outputs

        layer, real = self._output.layer, self._real
        probes = [*map(giving, self._inputs, values, strict=True), on_call(layer, receive)]
        with together(probes), taking_any_shape(layer):
            results = real.layer.call(*real.args, **real.kwargs | options)
        (mixed,) = seen
        return to_numpy(mixed), keras.tree.flatten(results)


def _channel_axis(layer: Any, of_output: bool) -> int:
    """The first of the last axes that hold the channels of a projection's output, or input."""
    if type(layer) is keras.layers.Dense:
        return -1
    geometry = Einsum(layer, layer.kernel)
    return -len(geometry.made if of_output else geometry.summed)
