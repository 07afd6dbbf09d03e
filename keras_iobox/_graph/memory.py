"""Giving back the memory that work on a large model has left behind."""

import ctypes
import gc
import math
import sys

import keras

_WEIGHTS_WORTH_COLLECTING = 10**7  # A collection takes some tenths of a second.


def free_memory(model: keras.Model) -> None:
    """Layers refer to each other, so only the collector frees the copies of `model`.

    And glibc keeps the space of freed arrays, which a backend's tensors cannot use.
    """
    if sum(math.prod(weight.shape) for weight in model.weights) > _WEIGHTS_WORTH_COLLECTING:
        gc.collect()
        if sys.platform == "linux" and hasattr(library := ctypes.CDLL(None), "malloc_trim"):
            library.malloc_trim(0)
