"""What Keras does while it serializes and loads."""

import math
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import keras
import numpy as np
from keras.src.saving import serialization_lib
from keras.src.utils import file_utils

# Checkpoints and backups may be remote; this reaches them as Keras does.
files = file_utils
_watching_variables = threading.RLock()


@contextmanager
def before_each_variable(check: Callable[[int], None]) -> Iterator[None]:
    """Call `check` with the bytes of each variable that this thread is about to allocate."""
    thread = threading.get_ident()

    def validate(variable: keras.Variable, shape: Any) -> tuple[int, ...]:
        shape = own(variable, shape)
        # JAX and PyTorch validate the shape again once the value exists.
        if threading.get_ident() == thread and getattr(variable, "_shape", None) is None:
            check(math.prod(shape) * np.dtype(variable._dtype).itemsize)
        return shape

    owner = next(base for base in keras.Variable.__mro__ if "_validate_shape" in vars(base))
    with _watching_variables:
        own, owner._validate_shape = owner._validate_shape, validate
        try:
            yield
        finally:
            owner._validate_shape = own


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
