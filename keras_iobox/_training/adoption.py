"""Taking into the plan what a file or another tool left in a kernel's values."""

import contextlib
from collections.abc import Iterable

import keras
import numpy as np

from keras_iobox._data import to_numpy
from keras_iobox._graph.geometry import is_lookup_table, output_channels
from keras_iobox._graph.layers import Kernel
from keras_iobox._methods.structure import Structure, structure_of
from keras_iobox._projections import plan
from keras_iobox._projections.constraints import can_be_tied, makes_zeros
from keras_iobox._projections.mask import Mask
from keras_iobox._projections.projection import Projection
from keras_iobox._projections.shared_values import SharedValues


def adopt(kernels: Iterable[Kernel]) -> dict[str, str]:
    """Record the kernels' zeros and clusters, where they are plainly that. Says what, by name."""
    found = {kernel.name: _adopt(kernel) for kernel in kernels}
    return {name: structure for name, structure in found.items() if structure}


def _adopt(kernel: Kernel) -> str | None:
    variable = kernel.variable
    recorded = plan.read(variable)
    if any(projection.shares_values for projection in recorded):
        return None  # A codebook holds its zeros too.
    values, channels = to_numpy(variable), output_channels(kernel)
    found = structure_of(values, channels)
    if not any(found):
        return None
    initial = _initializers_structure(kernel, channels)
    adopted: dict[str, Projection] = {}
    if found.is_pruned and not initial.is_pruned and not makes_zeros(variable):
        zeros = values == 0
        if is_lookup_table(kernel):  # Tokens with no pretrained vector start at zero, and learn.
            zeros &= values.any(axis=-1, keepdims=True)
        mask = next((own for own in recorded if isinstance(own, Mask)), Mask(np.zeros_like(zeros)))
        if (zeros & ~mask.pruned).any():
            adopted[f"{zeros.mean():.1%} zeros"] = mask.with_more(zeros)
            recorded = [own for own in recorded if own is not mask]
    if found.is_clustered and not initial.is_clustered and can_be_tied(variable):
        adopted[f"{len(np.unique(values))} shared values"] = SharedValues.of(values)
    plan.write(variable, [*recorded, *adopted.values()])
    return " and ".join(adopted) or None


def _initializers_structure(kernel: Kernel, channels: np.ndarray) -> Structure:
    variable = kernel.variable
    initializer = getattr(kernel.layer_path.layer, f"{variable.name}_initializer", None)
    if callable(initializer) and not isinstance(initializer, keras.initializers.VarianceScaling):
        with contextlib.suppress(Exception):  # It may hold values from before units were removed.
            return structure_of(to_numpy(initializer(variable.shape, variable.dtype)), channels)
    return Structure(False, False)
