"""How often the data looks up each row of a model's embedding tables."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress
from typing import Any

import keras
import numpy as np
from keras import layers

from keras_iobox._data import Batch, is_text, to_numpy, to_tensors
from keras_iobox._graph.layers import Kernel, kernels
from keras_iobox._graph.probes import inference, together
from keras_iobox._keras_internals.layers import on_call
from keras_iobox._pruning.calibration import Calibration

# Most tokens are too rare for a sample. So this many more batches are read, unless the model runs
# kernels of more than that many weights before its last lookup.
_FURTHER_BATCHES, _FEW_WEIGHTS = 256, 10**6


class _Counted(BaseException):
    """Ends a forward pass. Keras would rewrite an `Exception`."""


def count_lookups(
    model: keras.Model, tables: Sequence[Kernel], calibration: Calibration
) -> dict[int, np.ndarray]:
    """Each row's count, by the table's id. A table that runs in a traced loop has none."""
    tables = [k for k in tables if not k.layer_path.inside(layers.RNN, layers.TimeDistributed)]
    if not tables:
        return {}
    counts = {id(table.variable): np.zeros(table.variable.shape[0]) for table in tables}
    lookups, weights_before = _until_last_lookup(model, tables, calibration.batches[0])
    lookups_left = 0

    def count(table: keras.Variable, ids: np.ndarray) -> None:
        nonlocal lookups_left
        np.add.at(counts[id(table)], ids.astype(int) % table.shape[0], 1)
        if not (lookups_left := lookups_left - 1):
            raise _Counted

    further = _FURTHER_BATCHES if weights_before <= _FEW_WEIGHTS else 0
    batches = itertools.chain(calibration.batches, itertools.islice(calibration.reread(), further))
    with inference(), _on_lookup(tables, count):
        for batch in batches if lookups else ():
            lookups_left = lookups
            with suppress(_Counted):
                model(to_tensors(batch.x))
    return counts


def _until_last_lookup(
    model: keras.Model, tables: Sequence[Kernel], batch: Batch
) -> tuple[int, int]:
    """The lookups of one forward pass, and the weights of the other kernels that run before."""
    weights, before = 0, []

    def note(size: int, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        nonlocal weights
        weights += size
        return call(*args, **kwargs)

    skipped = {id(table.variable) for table in tables}
    others = (
        on_call(own.layer_path.owner, functools.partial(note, math.prod(own.variable.shape)))
        for own in kernels(model)
        if id(own.variable) not in skipped and own.layer_path.owner is not model
    )
    with inference(), together(others), _on_lookup(tables, lambda *_: before.append(weights)):
        model(to_tensors(batch.x))
    return len(before), max(before, default=0)


def _on_lookup(
    tables: Sequence[Kernel], action: Callable[[keras.Variable, Any], None]
) -> AbstractContextManager:
    def watch(table: Kernel, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        outputs = call(*args, **kwargs)
        ids, rows = (keras.tree.flatten(own)[0] for own in ([*args, *kwargs.values()], outputs))
        # A subclass may take other inputs, and a language model's table is its output head too.
        if tuple(rows.shape) == (*ids.shape, table.variable.shape[1]):
            ids = to_numpy(ids)
            if not is_text(ids):
                action(table.variable, ids)
        return outputs

    return together(on_call(own.layer_path.layer, functools.partial(watch, own)) for own in tables)
