"""Undocumented Keras behaviour that copying leans on."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import keras
from keras.src.backend.common import masking
from keras.src.saving import serialization_lib


def with_mask_of(source: Any, tensor: Any) -> Any:
    """`tensor`, carrying the mask of `source` to losses and metrics."""
    if (mask := masking.get_keras_mask(source)) is not None:
        masking.set_keras_mask(tensor, mask)
    return tensor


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
