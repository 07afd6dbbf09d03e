"""Which kernels may be changed."""

from collections.abc import Callable, Iterable

import keras

from keras_iobox._graph.layers import Kernel, unsupported

# Why a kernel is to be left alone, or None.
type Objection = Callable[[Kernel], str | None]


def why_unchangeable(kernel: Kernel) -> str | None:
    if reason := unsupported(kernel.layer_path.layer):
        return reason
    if not keras.backend.is_float_dtype(kernel.variable.dtype):
        return "it does not hold floating-point numbers"
    return None if kernel.variable.trainable else "it is frozen"


def sort_kernels(
    kernels: Iterable[Kernel], objection: Objection = lambda kernel: None
) -> tuple[list[Kernel], dict[str, str]]:
    """The kernels that may be changed, and by name why the others may not."""
    usable, skipped = [], {}
    for kernel in kernels:
        if reason := why_unchangeable(kernel) or objection(kernel):
            skipped[kernel.name] = reason
        else:
            usable.append(kernel)
    return usable, skipped
