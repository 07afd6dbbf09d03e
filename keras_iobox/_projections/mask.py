"""Pruned weights."""

from dataclasses import dataclass, replace
from typing import ClassVar

import keras
import numpy as np

from keras_iobox._methods.device import Tensor
from keras_iobox._projections.projection import Narrow, Projection


@dataclass(frozen=True, eq=False)
class Mask(Projection):
    """w = 0 wherever `pruned` is True.

    Attributes:
        pruned: Booleans in the kernel's shape.
        pattern: `(m, n)` if at least m of every n consecutive inputs to a unit are pruned. The
            inputs lie along the kernel's second to last axis.
        pattern_inputs: With a pattern, a boolean for each input: whether it was alive when the
            pattern was made. The pattern holds over these alone as well as over all inputs.
    """

    pruned: np.ndarray
    pattern: tuple[int, int] | None = None
    pattern_inputs: np.ndarray | None = None

    order: ClassVar[int] = 30
    in_every_step: ClassVar[bool] = True

    def with_more(self, pruned: np.ndarray) -> Mask:
        return replace(self, pruned=self.pruned | pruned)

    def init(self, values: np.ndarray) -> Tensor:
        """Ones and zeros, as few as broadcast to the kernel: masked units need one a row."""
        kept = ~self.pruned
        for axis in range(kept.ndim):
            first = kept.take([0], axis)
            if (kept == first).all():
                kept = first
        return keras.ops.convert_to_tensor(kept.astype(values.dtype))

    def project(self, state: Tensor, weights: Tensor) -> Tensor:
        return weights * keras.ops.cast(state, weights.dtype)

    def left_in(self, values: np.ndarray) -> Mask | None:
        still_zero = self.pruned & (values == 0)
        if np.array_equal(still_zero, self.pruned):
            return self
        return Mask(still_zero) if still_zero.any() else None

    def narrowed(self, narrow: Narrow) -> Mask:
        narrower = replace(self, pruned=narrow(self.pruned))
        if self.pattern_inputs is None:
            return narrower
        counted = narrow(np.broadcast_to(self.pattern_inputs[:, None], self.pruned.shape))
        return replace(narrower, pattern_inputs=counted.reshape(-1, *counted.shape[-2:])[0, :, 0])
