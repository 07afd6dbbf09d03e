"""A model's units: which channels are coupled, and which of them may be removed."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np

from keras_iobox._graph import weighted_rules  # noqa: F401  (fills the table of rules)
from keras_iobox._graph.blocks import OpenGraph
from keras_iobox._graph.equivalence import probe_inputs
from keras_iobox._graph.geometry import is_stock
from keras_iobox._graph.graph import Graph, Step
from keras_iobox._graph.layers import walk
from keras_iobox._graph.readers import Producer, Reader
from keras_iobox._graph.rules import apply_rules
from keras_iobox._graph.running import Program


@dataclass(frozen=True, eq=False)
class Group:
    """Removable units that the same layers make and read, so that any may stand in for another."""

    name: str
    units: np.ndarray
    producers: list[Producer]
    readers: list[Reader]


class Units:
    """The units of `model`, numbered from 0. `inputs` are its `probe_inputs`, if they are at hand.

    Attributes:
        graph: Shows where the units go. `program` runs the model.
        of: The unit of each slot.
        pinned: Why a layer's units must stay, by the layer's path.
    """

    def __init__(self, model: keras.Model, inputs: Any = None, open_blocks: bool = True) -> None:
        from scipy.sparse import coo_array
        from scipy.sparse.csgraph import connected_components

        self.model = model
        self._inputs = inputs
        self.graph = OpenGraph(model, lambda: self.probe) if open_blocks else Graph(model)
        self.dependencies = apply_rules(self.graph)
        self.readers = list(self.dependencies.readers.values())
        self.producers = list(self.dependencies.producers.values())
        self.paths = {id(place.layer): place.path for place in walk(model)}
        self.constant = np.array(self.dependencies.constant, bool)

        slots = np.arange(len(self.constant))
        left, right = np.concatenate([(slots, slots), *self.dependencies.couplings], axis=1)
        links = coo_array((np.ones(len(left), bool), (left, right)), shape=(len(slots),) * 2)
        self.count, self.of = connected_components(links, directed=False)

        reasons = np.full(self.count, "", object)
        for pinned, reason in reversed(self.dependencies.pins):
            reasons[self.of[pinned]] = reason
        self.pinned = {
            self.path(producer): reasons[self.of[producer.slots[0]]]
            for producer in self.producers
            if (reasons[self.of[producer.slots]] != "").all()
        }
        self.groups = list(self._groups(reasons == ""))
        for reader in self.readers:
            self._borrow_offset(reader)

    @functools.cached_property
    def probe(self) -> Any:
        return probe_inputs(self.model) if self._inputs is None else self._inputs

    @functools.cached_property
    def program(self) -> Program:
        return Program(self.model)

    def slots_at(self, step: Step) -> np.ndarray:
        """The slots that a step takes, gives or has a width for."""
        channels = map(self.dependencies.channels.get, (*step.inputs, *step.outputs))
        resized = self.dependencies.resized.get(id(step.operation))
        return np.concatenate(
            [np.zeros(0, int), *(own.slots for own in (*channels, resized) if own)]
        )

    def groups_in_code(self) -> list[Group]:
        """Those whose width some class's code may count on, so that a removal must be tried."""
        in_code = np.zeros(self.count, bool)
        for step in self.graph.in_code:
            in_code[self.of[self.slots_at(step)]] = True
        return [group for group in self.groups if in_code[group.units].any()]

    def pin(self, groups: list[Group], reason: str) -> None:
        self.groups = [group for group in self.groups if group not in groups]
        for group in groups:
            self.pinned.update(dict.fromkeys(map(self.path, group.producers), reason))

    def path(self, holder: Producer | Reader) -> str:
        return self.paths[id(holder.layer)]

    def positions(self, slots: np.ndarray, units: np.ndarray) -> np.ndarray:
        """Where sorted `units` of one group stand in `slots`, with shape (copies, units)."""
        found = np.flatnonzero(np.isin(self.of[slots], units))
        return found[np.argsort(self.of[slots[found]], kind="stable")].reshape(len(units), -1).T

    def alive(
        self, absorbed: dict[Reader, np.ndarray] | None = None, required: np.ndarray | None = None
    ) -> np.ndarray:
        """The units that something reads, and at least one of each group.

        Args:
            absorbed: Marks the input channels that a reader can do without, whatever its weights.
            required: Marks the units that stay even if nothing reads them.
        """
        alive = np.ones(self.count, bool)
        always = alive.copy()
        for group in self.groups:
            always[group.units] = False if required is None else required[group.units]
        links = {reader: np.any(reader.matrix(), axis=0) for reader in self.readers}
        # A unit that only dead units read is dead too.
        while True:
            read = always.copy()
            for reader, link in links.items():
                columns = slice(None) if reader.outputs is None else alive[self.of[reader.outputs]]
                needed = np.any(link[:, columns], axis=1)
                if absorbed and reader in absorbed:
                    needed &= ~absorbed[reader]
                read[self.of[reader.slots[needed]]] = True
            for group in self.groups:
                if not read[group.units].any():
                    read[group.units[alive[group.units]][0]] = True
            if (read >= alive).all():
                return alive
            alive &= read

    def row_units(self) -> list[tuple[keras.Variable, np.ndarray]]:
        """Each variable whose rows, along axis -2, go with units, and the unit of each row."""
        carried = self.dependencies.carried.values()
        return [(c.variable, self.of[c.slots]) for c in carried if c.axis == c.variable.ndim - 2]

    def _groups(self, free: np.ndarray) -> Iterator[Group]:
        # Split the units until those that share a label appear equally often in every list.
        labels = free.astype(np.int64)
        lists = [c.slots for c in self.dependencies.carried.values()] + [
            r.slots for r in self.readers
        ]
        for slots in lists:
            units, counts = np.unique(self.of[slots], return_counts=True)
            split = np.unique(labels[units] * (counts.max() + 1) + counts, return_inverse=True)[1]
            labels[units] = labels.max() + 1 + split
        made = [(producer, set(labels[self.of[producer.slots]])) for producer in self.producers]
        read = [(reader, set(labels[self.of[reader.slots]])) for reader in self.readers]
        names: list[str] = []
        for label in dict.fromkeys(labels[free]):
            producers = [producer for producer, own in made if label in own]
            readers = [reader for reader, own in read if label in own]
            if producers and readers:
                names.append(path := self.path(producers[0]))
                name = path if names.count(path) == 1 else f"{path}:{names.count(path)}"
                yield Group(name, np.flatnonzero(labels == label), producers, readers)

    def _borrow_offset(self, reader: Reader) -> None:
        """A layer with no bias can shift the moving mean of a BatchNormalization that follows."""
        value = reader.steps[0].outputs[0]
        after = self.graph.consumers[value]
        if reader.offset is not None or len(reader.steps) > 1 or len(after) != 1:
            return
        norm = after[0].operation
        if (
            type(norm) is keras.layers.BatchNormalization
            and not getattr(norm, "renorm", False)  # It reads its moving mean in training too.
            and reader.layer is reader.steps[0].operation
            and reader.outputs is not None
            and is_stock(reader.layer)
            and reader.layer.activation is keras.activations.linear
            and value not in self.graph.outputs
            and len(reader.outputs) == value.shape[norm.axis]
            and (norm.axis - reader.geometry.channel_axis) % len(value.shape) == 0
            and sum(step.operation is norm for step in self.graph.steps) == 1
            and norm.trainable == reader.layer.trainable
        ):
            reader.offset, reader.offset_sign = norm.moving_mean, -1
