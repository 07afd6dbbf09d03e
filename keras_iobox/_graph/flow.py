"""What a layer's rule speaks through.

Each channel of each tensor is a *slot*: a number. Rules pass slots on, make new ones, and couple
those that can only be removed together (`Flow.tie`). A set of coupled slots is one *unit*.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import keras
import numpy as np

from keras_iobox._graph.equivalence import check_reads_its_input
from keras_iobox._graph.geometry import DeclaredMatrix
from keras_iobox._graph.graph import Step, Value
from keras_iobox._graph.probes import on_output
from keras_iobox._graph.readers import Producer, Reader


class Channels(NamedTuple):
    """The slots of a tensor, which lie along one axis, counted from the end."""

    slots: np.ndarray
    axis: int


class Carried(NamedTuple):
    """A variable with one entry for each slot along `axis`."""

    variable: keras.Variable
    axis: int
    slots: np.ndarray


class Resized(NamedTuple):
    """A layer whose config changes by `changes(width)` when `width` of `slots` remain."""

    slots: np.ndarray
    changes: Callable[[int], dict[str, Any]]


@dataclass
class DependencyGraph:
    """All that the rules have said of one model.

    Attributes:
        constant: For each slot, whether its value ignores the model's input.
        couplings: Pairs of equally long lists of slots, which go together one by one.
        pins: Slots that must stay, and why.
        carried: By the id of a variable and its axis.
        resized, producers: By the id of a layer.
        readers: By the ids of a layer and its kernel.
    """

    channels: dict[Value, Channels] = field(default_factory=dict)
    constant: list[bool] = field(default_factory=list)
    couplings: list[tuple[np.ndarray, np.ndarray]] = field(default_factory=list)
    pins: list[tuple[np.ndarray, str]] = field(default_factory=list)
    carried: dict[tuple[int, int], Carried] = field(default_factory=dict)
    resized: dict[int, Resized] = field(default_factory=dict)
    readers: dict[tuple[int, int], Reader] = field(default_factory=dict)
    producers: dict[int, Producer] = field(default_factory=dict)


class Flow:
    """One call of one layer, as its rule sees it.

    Any input that the rule does not ask for keeps its width, and so does any output that it
    does not declare.
    """

    def __init__(self, dependencies: DependencyGraph, step: Step) -> None:
        self.step = step
        self.label = f"{type(step.operation).__name__} {step.operation.name!r}"
        self.described: set[Value] = set()
        self.made: np.ndarray | None = None
        self._dependencies = dependencies

    def channels(self, value: Value | None = None) -> Channels | None:
        """The slots of an input, by default the first, along whichever axis has them."""
        value = value or self.step.inputs[0]
        self.described.add(value)
        return self._dependencies.channels.get(value)

    def input(self, axis: int = -1, value: Value | None = None) -> np.ndarray:
        """The slots along `axis` of an input, by default the first."""
        value = value or self.step.inputs[0]
        channels = self.channels(value)
        if channels is not None:
            if channels.axis == from_end(axis, value):
                return channels.slots
            self.pin(channels.slots, f"{self.label} works along another axis")
        slots = self.new(value.shape[axis] or 1)
        self.pin(slots, f"{self.label} joins it to a tensor of fixed width")
        return slots

    def output(self, slots: np.ndarray, axis: int = -1, value: Value | None = None) -> None:
        """Declare the slots along `axis` of an output, by default the first."""
        value = value or self.step.outputs[0]
        if -len(value.shape) <= axis < len(value.shape) and value.shape[axis] == len(slots):
            self._dependencies.channels[value] = Channels(slots, from_end(axis, value))
        else:
            self.pin(slots, f"{self.label} gives an output of unknown width")

    def carry(self, variable: keras.Variable | None, slots: np.ndarray, axis: int = -1) -> None:
        """Declare that `variable` loses its entry along `axis` with each of `slots`."""
        if variable is None:
            return
        if variable.shape[axis] != len(slots):
            raise ValueError(
                f"The rule for {self.label} gave {len(slots)} slots for axis {axis} of "
                f"{variable.path}, whose shape is {variable.shape}. Give one slot for each entry."
            )
        carried = Carried(variable, axis % variable.ndim, slots)
        earlier = self._dependencies.carried.setdefault((id(variable), carried.axis), carried)
        self.tie(earlier.slots, slots)

    def resize(self, slots: np.ndarray, changes: Callable[[int], dict[str, Any]]) -> None:
        """Declare how the layer's config changes with the number of `slots` that remain."""
        resized = Resized(slots, changes)
        earlier = self._dependencies.resized.setdefault(id(self.step.operation), resized)
        self.tie(earlier.slots, slots)

    def make(self, width_key: str) -> np.ndarray:
        """Slots for the layer's own units, whose number is `width_key` in its config.

        Declare them with `output`. They must lie along the last axis.
        """
        layer = self.step.operation
        config, width = layer.get_config(), self.step.outputs[0].shape[-1]
        if width is None or config.get(width_key) != width:
            raise ValueError(
                f"The rule for {self.label} makes units by the key {width_key!r}, but the layer's "
                f"config is {config} and its output has {width} channels on the last axis. Pass "
                "the constructor's argument that sets this number, as `get_config` returns it."
            )
        units = self.new(width)
        self.resize(units, lambda left: {width_key: left})
        self.add_producer(Producer(layer, units, functools.partial(on_output, layer)))
        self.made = units
        return units

    def read(
        self,
        kernel: keras.Variable,
        input_axis: int = 0,
        *,
        bias: keras.Variable | None = None,
        units: np.ndarray | None = None,
    ) -> None:
        """Declare that the layer begins with `x @ kernel + bias`, on its first input's last axis.

        The units before it can then be removed, and `kernel` and `bias` are refitted.

        Args:
            kernel: A weight of two axes.
            input_axis: 0 if its shape is (inputs, outputs), 1 if it is (outputs, inputs).
            bias: The weight that is added to the product, if any.
            units: The slots from `make`, if each output of the product feeds only its own unit.
        """
        layer = self.step.operation
        if not any(kernel is weight for weight in layer.weights) or kernel.ndim != 2:
            raise ValueError(
                f"The rule for {self.label} must read one of the layer's own weights, with two "
                f"axes. Received: kernel={kernel!r}"
            )
        if input_axis not in (0, 1):
            raise ValueError(f"`input_axis` must be 0 or 1. Received: input_axis={input_axis!r}")
        slots = self.input()
        self.carry(kernel, slots, input_axis)
        outputs = kernel.shape[1 - input_axis]
        if bias is not None and math.prod(bias.shape) != outputs:
            raise ValueError(
                f"The rule for {self.label} gave a bias of shape {bias.shape} for a kernel with "
                f"{outputs} outputs. Pass the weight that is added to the product, or None."
            )
        if units is not None:
            self.carry(kernel, units, 1 - input_axis)
            self.carry(bias, units)
        geometry = DeclaredMatrix(layer, kernel, input_axis)
        check_reads_its_input(geometry, self.step, self.label)
        self.add_reader(Reader(geometry, slots, units, bias))

    def new(self, count: int, constant: Any = False) -> np.ndarray:
        """New slots. `constant` marks those whose value provably ignores the model's input."""
        first = len(self._dependencies.constant)
        self._dependencies.constant.extend(np.broadcast_to(constant, count).tolist())
        return np.arange(first, first + count)

    def is_constant(self, slots: np.ndarray) -> np.ndarray:
        return np.array([self._dependencies.constant[slot] for slot in slots], bool)

    def remark(self, slots: np.ndarray, constant: Any) -> np.ndarray:
        """The same units in new slots, for a layer that changes which of them are constant."""
        fresh = self.new(len(slots), constant)
        self.tie(slots, fresh)
        return fresh

    def tie(self, slots: np.ndarray, others: np.ndarray) -> None:
        """Declare that each of `slots` can only be removed with its match in `others`."""
        if slots.shape == others.shape:
            self._dependencies.couplings.append((slots.ravel(), others.ravel()))
        else:
            self.pin(np.append(slots, others), f"{self.label} is used at several widths")

    def fold(self, slots: np.ndarray, parts: int) -> np.ndarray:
        """Cut `slots` into equal parts, tie the parts together, and return one."""
        rows = slots.reshape(parts, -1)
        self.tie(rows, np.broadcast_to(rows[0], rows.shape))
        return rows[0]

    def pin(self, slots: np.ndarray, reason: str) -> None:
        """Declare that `slots` must stay."""
        self._dependencies.pins.append((slots, reason))

    def add_reader(self, reader: Reader) -> None:
        key = id(reader.layer), id(reader.kernel)
        self._dependencies.readers.setdefault(key, reader).steps.append(self.step)

    def add_producer(self, producer: Producer) -> None:
        self._dependencies.producers.setdefault(id(producer.layer), producer)

    def merge_units(self, layer: keras.Layer, count: int) -> None:
        # An earlier layer's units have turned out to be the channels of `count` heads.
        producers = self._dependencies.producers
        if old := producers.get(id(layer)):
            each = len(old.slots) // count
            producers[id(layer)] = replace(old, slots=old.slots[::each], span=old.span * each)


def from_end(axis: int, value: Value) -> int:
    return axis % len(value.shape) - len(value.shape)
