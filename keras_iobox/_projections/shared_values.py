"""Weights that are tied to a codebook."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from keras_iobox._methods import codebook
from keras_iobox._methods.codebook import Codebook
from keras_iobox._methods.device import Tensor
from keras_iobox._projections.projection import Projection


@dataclass(frozen=True, eq=False)
class SharedValues(Projection):
    """The weights take at most `count` values beside zero. The state is a `Codebook`."""

    count: int

    order: ClassVar[int] = 10
    shares_values: ClassVar[bool] = True

    @classmethod
    def of(cls, values: np.ndarray) -> SharedValues:
        import pandas as pd  # Its `unique` sorts no copy of the values.

        return cls(int(np.count_nonzero(pd.unique(values.ravel()))))

    def init(self, values: np.ndarray) -> Codebook:
        return codebook.existing(values)

    def project(self, state: Codebook, weights: Tensor) -> Tensor:
        return self.update(state, weights, is_ending=True)[1]

    def update(self, state: Codebook, weights: Tensor, is_ending: bool) -> tuple[Codebook, Tensor]:
        return codebook.update(state._replace(latent=None) if is_ending else state, weights)

    def after_pruning(self, state: Codebook, weights: Tensor) -> Codebook:
        return codebook.release_zeros(state, weights)

    def left_in(self, values: np.ndarray) -> SharedValues | None:
        return self if self.of(values).count <= self.count else None
