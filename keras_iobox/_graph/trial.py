"""Trying a removal that touches some class's own code, and keeping the widths that it needs."""

import functools
import json
import warnings
from collections import defaultdict
from typing import Any

import keras
import numpy as np

from keras_iobox._data import to_numpy, to_tensors
from keras_iobox._graph.copying import copying
from keras_iobox._graph.equivalence import (
    difference,
    first_mismatch,
    real_inputs,
    tolerance_for,
    without_noise,
)
from keras_iobox._graph.geometry import as_rows
from keras_iobox._graph.layers import walk
from keras_iobox._graph.memory import free_memory
from keras_iobox._graph.probes import inference, on_input, record
from keras_iobox._graph.running import all_time_steps_at_once
from keras_iobox._graph.surgeon import Surgeon
from keras_iobox._graph.units import Group, Units
from keras_iobox._keras_internals.layers import child_layers
from keras_iobox._keras_internals.rebuilding import build_all

_TRIED_EVERY = 3  # Code that halves a width would still run without every second unit.
_MOST_ERROR_CHARACTERS = 160


def pin_what_fails(units: Units, removed: np.ndarray | None = None) -> dict[str, str]:
    """Pin the groups that cannot lose the `removed` units, or by default a few. Gives why, by name.

    All are tried at once, and then by halves. Those that are alike in each block go together.
    """
    if removed is None:
        removed = np.zeros(units.count, bool)
        for group in units.groups:
            removed[group.units[:-1:_TRIED_EVERY]] = True
    failed: dict[str, str] = {}

    def attempt(kinds: list[list[Group]]) -> None:
        groups = [group for kind in kinds for group in kind]
        alive = np.ones(units.count, bool)
        for group in groups:
            alive[group.units] = ~removed[group.units]
        problem = None if alive.all() else _problem_with(units, alive)
        free_memory(units.model)
        if problem and len(kinds) > 1:
            attempt(kinds[: len(kinds) // 2])
            attempt(kinds[len(kinds) // 2 :])
        elif problem:
            reason = f"the code around it needs its full width: {problem}"
            units.pin(groups, reason)
            failed.update((group.name, reason) for group in groups)

    attempt(_alike(units, units.groups_in_code()))
    return failed


def _alike(units: Units, groups: list[Group]) -> list[list[Group]]:
    """By the place of a group's first layer in its block, and that block's class."""
    places = {id(place.layer): place for place in walk(units.model)}
    kinds = defaultdict(list)
    for group in groups:
        place = places[id(group.producers[0].layer)]
        around = [units.model, *(parent.layer for parent in place.parents)][-1]
        owners = tuple(type(parent.layer) for parent in place.parents)
        kinds[owners, list(map(id, child_layers(around))).index(id(place.layer))].append(group)
    return list(kinds.values())


def _problem_with(units: Units, alive: np.ndarray) -> str | None:
    masks = {reader: reader.mask(~alive[units.of[reader.slots]]) for reader in units.readers}
    masked = [
        (reader.kernel, np.where(mask, 0, to_numpy(reader.kernel)))
        for reader, mask in masks.items()
        if mask is not None
    ]
    return tried_copy(units, alive, {}, masked)[1]


def tried_copy(
    units: Units, alive: np.ndarray, shifts: dict[int, np.ndarray], weights: list[Any]
) -> tuple[keras.Model | None, str | None]:
    """A narrow copy that loads and computes what the model does with `weights`; or why not."""
    if units.probe is None:
        return None, "no inputs could be made up to try a narrower copy on"
    surgeon = Surgeon(units, alive, shifts)
    try:
        twin = surgeon.copy()
        inside = _inner_difference(units, alive, weights, twin, surgeon.twins())
        problem = f"in a narrower copy, {inside}" if inside else why_unusable(units, twin, weights)
    except Exception as error:  # From the user's own code, on any backend.
        return None, f"a narrower copy fails with {summary(error)}"
    return (None, problem) if problem else (twin, None)


def why_unusable(units: Units, twin: keras.Model, weights: Any = ()) -> str | None:
    """How `twin` differs from the model with `weights`, or why it would not load."""
    model = units.model
    # Code can take another path for real values or lengths.
    trials = (units.probe, False), (units.probe, True), (real_inputs(model), False)
    for inputs, training in trials:
        if inputs is not None and (problem := difference(model, twin, inputs, training, weights)):
            return f"in a narrower copy, {problem}"
    if (problem := _why_not_loaded(twin)) and not _why_not_loaded(model):
        return f"a narrower copy would not load again: {problem}"
    return None


def _inner_difference(
    units: Units, alive: np.ndarray, weights: list[Any], twin: keras.Model, twins: dict[int, Any]
) -> str | None:
    """Compare what each kernel reads, since a small or a new block hardly shows in the outputs."""
    readers = [reader for reader in units.readers if not reader.geometry.reads_states]
    kept = [alive[units.of[reader.slots]] for reader in readers]

    def read(model: keras.Model, is_narrow: bool) -> list[np.ndarray]:
        layers = [twins[id(r.layer)] if is_narrow else r.layer for r in readers]
        taps = [functools.partial(on_input, layer) for layer in layers]
        run = functools.partial(model, to_tensors(units.probe), training=False)
        with (
            inference(() if is_narrow else weights),
            without_noise(model),
            all_time_steps_at_once(model),
        ):
            seen = record(taps, run)
        tables = []
        for reader, own, calls in zip(readers, kept, seen, strict=True):
            width = own.sum() if is_narrow else len(own)
            axis = reader.geometry.channel_axis
            rows = np.concatenate([as_rows(to_numpy(tensor), axis, width) for tensor in calls])
            tables.append(rows if is_narrow else rows[:, own])
        return tables

    expected = functools.partial(read, units.model, False)
    mismatch = first_mismatch(expected, read(twin, True), tolerance_for(units.model, False))
    if mismatch is None:
        return None
    return f"the input of {units.path(readers[mismatch[0]])!r} {mismatch[1]}"


def _why_not_loaded(model: keras.Model) -> str | None:
    """What goes wrong in building the model from its config, as a file holds it."""
    try:
        with copying(model), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # They are for whoever loads a file.
            config = json.loads(json.dumps(keras.saving.serialize_keras_object(model)))
            loaded = keras.saving.deserialize_keras_object(config)
            build_all(loaded, model.get_build_config())
    except Exception as error:  # From the user's own code.
        return summary(error)
    saved, built = (sorted(tuple(w.shape) for w in m.weights) for m in (model, loaded))
    return None if saved == built else "its config gives weights of other shapes"


def summary(error: BaseException) -> str:
    """The first cause, in one line. Keras puts a heading above it and the arguments below."""
    while (cause := error.__cause__) is not None:
        error = cause
    lines = [line for line in str(error).splitlines() if line.strip()]
    lines = [line for line in lines if not line.startswith("Exception encountered")] or [""]
    text = lines[0].replace("\x1b[1m", "").replace("\x1b[0m", "")
    return f"{type(error).__name__}: {text[:_MOST_ERROR_CHARACTERS]}"
