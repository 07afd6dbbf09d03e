"""Weights on evenly spaced levels."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from keras import ops

from keras_iobox._methods.device import Tensor, compiled
from keras_iobox._methods.rate import nearest_levels
from keras_iobox._projections.projection import Projection
from keras_iobox._projections.shared_values import SharedValues

# The box moves levels to its edges, which adds up to this many values.
_BOX_EDGES = 4


@dataclass(frozen=True, eq=False)
class Grid(Projection):
    """w = level * `step`, with whole levels."""

    step: float

    order: ClassVar[int] = 10
    shares_values: ClassVar[bool] = True

    def project(self, state: None, weights: Tensor) -> Tensor:
        return _rounded(weights, np.array(self.step, np.float32))

    def update(self, state: None, weights: Tensor, is_ending: bool) -> tuple[None, Tensor]:
        """Nothing: the stage that holds the bits to their budget needs the unrounded weights."""
        return state, weights

    def left_in(self, values: np.ndarray) -> SharedValues | None:
        """With no such stage, weights keep their levels, or the file would grow."""
        shared = SharedValues.of(values)
        levels = np.ptp(values) / self.step + 1
        return shared if shared.count <= levels + _BOX_EDGES else None


@compiled
def _rounded(weights: Tensor, step: Tensor) -> Tensor:
    return nearest_levels(ops.cast(weights, "float32") / step) * step
