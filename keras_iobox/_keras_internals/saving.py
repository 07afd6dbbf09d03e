"""What Keras does while it serializes and loads."""

import inspect
import math
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import keras
import numpy as np
from keras.src.backend.common import global_state
from keras.src.saving import serialization_lib
from keras.src.utils import file_utils

from keras_iobox._keras_internals.layers import replaced

# Checkpoints and backups may be remote; this reaches them as Keras does.
files = file_utils
# The members of a `.keras` file, or of the folder that stands for one.
CONFIG, METADATA, WEIGHTS, ASSETS = "config.json", "metadata.json", "model.weights.h5", "assets"


@contextmanager
def optimizers_left_out(model: keras.Model) -> Iterator[None]:
    """A save of `model` holds no optimizer's variables. Keras's `include_optimizer` is ignored."""
    with ExitStack() as stack:
        for optimizer in _optimizers(model):
            stack.enter_context(replaced(optimizer, "save_own_variables", lambda store: None))
        yield


def _optimizers(model: keras.Model) -> Iterator[keras.optimizers.Optimizer]:
    """Every optimizer that the model or a layer of it holds, under any name or in any container."""
    holders = (keras.Layer, keras.optimizers.Optimizer, dict, list, tuple, set)
    waiting: list[Any] = [model]
    seen = {id(model)}
    while waiting:
        holder = waiting.pop()
        if isinstance(holder, keras.optimizers.Optimizer):
            yield holder
        for member in _members(holder):
            if isinstance(member, holders) and id(member) not in seen:
                seen.add(id(member))
                waiting.append(member)


def _members(holder: Any) -> Iterable[Any]:
    if isinstance(holder, dict):
        return holder.values()
    return holder if isinstance(holder, list | tuple | set) else vars(holder).values()


def load_without_optimizers(source: Path, **options: Any) -> keras.Model:
    """`load_model`, for a save that was made with `optimizers_left_out`."""
    with warnings.catch_warnings():
        # A KerasHub task compiles itself, and would miss the state that is left out on purpose.
        warnings.filterwarnings("ignore", "Skipping variable loading for optimizer")
        return keras.saving.load_model(source, compile=False, **options)


def write_model_folder(folder: Path, config: bytes, weights: bytes) -> None:
    """Make `folder` one that `load_model` opens, with whatever is put under `ASSETS` in it."""
    (folder / CONFIG).write_bytes(config)
    (folder / WEIGHTS).write_bytes(weights)
    (folder / METADATA).write_text("{}")  # Keras counts the files to tell if it has assets.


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
