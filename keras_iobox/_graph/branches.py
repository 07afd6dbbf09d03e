"""Residual branches, and leaving out those that have become a constant."""

import functools
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import layers

from keras_iobox._data import to_numpy, to_tensors
from keras_iobox._graph.equivalence import without_noise
from keras_iobox._graph.graph import Boundary, Graph, Step
from keras_iobox._graph.probes import inference, on_output, record
from keras_iobox._graph.readers import Reader
from keras_iobox._graph.units import Group, Units
from keras_iobox._keras_internals.layers import op_name

# What may stand between a branch's last kernel and its sum.
_TAIL = (layers.Activation, layers.BatchNormalization, layers.Dropout, layers.ReLU, Boundary)
_TAIL_OPS = ("Cast", "Divide", "Multiply", "TrueDivide")  # By a number, or one for each channel.
_ROUNDING_ERROR = 1e-3  # BatchNormalization divides a constant's own by the root of its epsilon.


class Branch(NamedTuple):
    """The f of x + f(x), which is a constant once its last kernel reads nothing.

    Attributes:
        tail: The steps from that kernel's layer up to the sum.
        add: The sum. Its input number `position` is f(x).
    """

    reader: Reader
    tail: list[Step]
    add: Step
    position: int

    @property
    def norm(self) -> layers.BatchNormalization | None:
        operation = self.tail[1].operation if len(self.tail) > 1 else None
        return operation if isinstance(operation, layers.BatchNormalization) else None


def find_branches(units: Units) -> list[Branch]:
    graph = units.graph
    sources = {value: frozenset([value]) for value in graph.inputs}
    for step in graph.steps:
        reached = frozenset().union(*(sources.get(value, ()) for value in step.inputs))
        sources.update(dict.fromkeys(step.outputs, reached))
    found: dict[Step, list[Branch]] = {}
    for reader in units.readers:
        if branch := _branch_ending_in(graph, reader):
            own, other = (branch.add.inputs[i] for i in (branch.position, 1 - branch.position))
            # A graph must go on using each of its inputs. Code goes on calling what is skipped.
            is_in_code = branch.tail[0] in graph.in_code
            keeps_inputs = is_in_code or sources[own] <= sources.get(other, frozenset())
            if own.shape == other.shape and keeps_inputs:
                found.setdefault(branch.add, []).append(branch)
    # If a sum's inputs both end in kernels, the one that runs first is the shortcut.
    return [max(own, key=lambda b: graph.steps.index(b.tail[0])) for own in found.values()]


def gives_its_layers_output(reader: Reader) -> bool:
    """Whether nothing but a bias and an activation follow the product, along the last axis."""
    is_last_kernel = reader.layer is reader.steps[0].operation or reader.outputs is None
    is_recurrent = isinstance(reader.layer, layers.RNN)
    return is_last_kernel and reader.geometry.channel_axis == -1 and not is_recurrent


def _branch_ending_in(graph: Graph, reader: Reader) -> Branch | None:
    if not gives_its_layers_output(reader) or len(reader.steps) > 1:
        return None
    tail = [reader.steps[0]]
    while len(tail[-1].outputs) == 1:
        (value,) = tail[-1].outputs
        if value in graph.outputs or len(graph.consumers[value]) != 1:
            return None
        (step,) = graph.consumers[value]
        by_channel = all(own is value or len(own.shape) < 2 for own in step.inputs)
        scales = by_channel and op_name(step.operation) in _TAIL_OPS
        if type(step.operation) not in _TAIL and not scales:
            break
        tail.append(step)
    else:
        return None
    is_sum = type(step.operation) is layers.Add or op_name(step.operation) == "Add"
    operations = [id(own.operation) for own in (*tail, step)]
    runs_once = sum(id(other.operation) in operations for other in graph.steps) == len(operations)
    can_go = tail[0] in graph.in_code or (runs_once and graph.in_code.isdisjoint([*tail, step]))
    if is_sum and len(step.inputs) == 2 and can_go:
        return Branch(reader, tail, step, step.inputs.index(value))
    return None


def branches_by_group(units: Units, groups: list[Group]) -> dict[int, Branch]:
    """By its number, each group that a branch's last kernel alone reads, with nothing else."""
    ends = {branch.reader: branch for branch in find_branches(units)}
    return {
        index: ends[group.readers[0]]
        for index, group in enumerate(groups)
        if len(group.readers) == 1
        and group.readers[0] in ends
        and np.isin(units.of[group.readers[0].slots], group.units).all()
    }


def constant_branches(units: Units) -> dict[int, tuple[int, np.ndarray]]:
    """By the id of a sum, which input is a constant in both modes, and its value."""
    empty = [branch for branch in find_branches(units) if not branch.reader.matrix().any()]
    if not empty or units.probe is None:
        return {}
    taps = [functools.partial(on_output, branch.tail[-1].operation) for branch in empty]

    def outputs(training: bool) -> list[list[Any]]:
        with inference(), without_noise(units.model):
            return record(taps, lambda: units.model(to_tensors(units.probe), training=training))

    constants = {}
    for branch, *calls in zip(empty, outputs(False), outputs(True), strict=True):
        rows = np.concatenate(
            [to_numpy(tensor).reshape(-1, tensor.shape[-1]) for (tensor,) in calls]
        )
        if np.allclose(rows, rows[0], _ROUNDING_ERROR, _ROUNDING_ERROR):
            constants[id(branch.add.operation)] = branch.position, rows[0]
    return constants


def plus_constant(add: Any, tensor: keras.KerasTensor, constant: np.ndarray) -> keras.KerasTensor:
    """A stock layer in place of the sum `add`, whose branch is gone."""
    dtype = add.dtype_policy if isinstance(add, keras.Layer) else tensor.dtype
    return layers.Rescaling(1.0, constant.tolist(), name=add.name, dtype=dtype)(tensor)
