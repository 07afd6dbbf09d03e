"""What Keras does while it serializes and loads."""

import inspect
import math
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import keras
import numpy as np
from keras.src.backend.common import global_state
from keras.src.saving import serialization_lib
from keras.src.utils import file_utils

# Checkpoints and backups may be remote; this reaches them as Keras does.
files = file_utils


@contextmanager
def limited_variables(limit: int, error: Callable[[int], Exception]) -> Iterator[None]:
    """Raise `error(bytes)` before this thread's new variables take more than `limit` bytes in all.

    Keras has no hook for this. But before a variable allocates anything, it reads its path from
    the thread's own stack of name scopes, so the block gets a stack that sees who reads it.

    A trial build in a `StatelessScope` would not do. That refuses a variable made from a value, as
    an optimizer's is, and allocates a variable that a `build` reads, as `Normalization`'s does.
    """
    outer = global_state.get_global_attribute("name_scope_stack")
    stack = _CountingScopes(outer or [], limit, error)
    global_state.set_global_attribute("name_scope_stack", stack)
    try:
        keras.Variable("zeros", (), "uint8", trainable=False, name="probe")
        if not stack.declared:
            warnings.warn(
                f"Under Keras {keras.__version__}, the size of layers cannot be checked before "
                "they are allocated. Load only files that you trust, or upgrade keras_iobox.",
                stacklevel=4,
            )
        stack.declared = 0
        yield
    finally:
        global_state.set_global_attribute("name_scope_stack", outer)


class _CountingScopes(list):
    """Name scopes that add up the bytes of each variable whose constructor reads them."""

    def __init__(self, scopes: list, limit: int, error: Callable[[int], Exception]) -> None:
        super().__init__(scopes)
        self._limit, self._error = limit, error
        self.declared = 0

    def __iter__(self) -> Iterator[Any]:
        here: Any = inspect.currentframe()
        reader = here.f_back.f_back  # The caller of Keras's `current_path`.
        del here
        if reader.f_code.co_name == "__init__" and "initializer" in reader.f_locals:
            self.declared += _variable_bytes(**reader.f_locals)
            if self.declared > self._limit:
                raise self._error(self.declared)
        return super().__iter__()


def _variable_bytes(initializer: Any, shape: Any, dtype: Any, **others: Any) -> int:
    """From the arguments of `keras.Variable`. A shape that Keras would refuse raises here too."""
    if shape is None:
        shape = np.shape(initializer)
    spec = keras.KerasTensor(shape, dtype, name="declared")
    return math.prod(size or 0 for size in spec.shape) * np.dtype(spec.dtype).itemsize


@contextmanager
def one_copy_each(layers: Iterable[keras.Layer]) -> Iterator[None]:
    """However many configs hold one of `layers`, they deserialize to one copy, Lambdas too."""
    with serialization_lib.ObjectSharingScope(), serialization_lib.SafeModeScope(False):
        for layer in layers:  # Only an object that was met before gets an id in its config.
            serialization_lib.record_object_after_serialization(layer, {"module": None})
        yield


def known_copy(layer: keras.Layer) -> keras.Layer | None:
    return serialization_lib.get_shared_object(id(layer))


def remember_copy(layer: keras.Layer, twin: keras.Layer) -> None:
    serialization_lib.record_object_after_deserialization(twin, id(layer))
