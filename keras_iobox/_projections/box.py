"""The In-and-Out Weight Box."""

import importlib
from dataclasses import dataclass
from typing import ClassVar

import keras
import numpy as np

from keras_iobox._methods import box
from keras_iobox._methods.device import Tensor
from keras_iobox._projections.projection import Projection


@dataclass(frozen=True, eq=False)
class Box(Projection):
    """No weight has p2 < |w| < p1."""

    p1: float
    p2: float

    order: ClassVar[int] = 20
    in_every_step: ClassVar[bool] = True

    def project(self, state: None, weights: Tensor) -> Tensor:
        library = keras.ops
        if keras.backend.backend() == "torch":
            # Steps run eagerly there, and `keras.ops` would make this nearly three times slower.
            library = importlib.import_module("torch")
        return box.project(weights, self.p1, self.p2, xp=library)

    def left_in(self, values: np.ndarray) -> Box | None:
        sizes = np.abs(values)
        return None if ((self.p2 < sizes) & (sizes < self.p1)).any() else self
