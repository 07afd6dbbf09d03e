"""The base of every restriction on a kernel."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from keras_iobox._methods.device import Tensor

# Takes an array of a kernel's shape, and leaves out the entries of removed units.
type Narrow = Callable[[np.ndarray], np.ndarray]


@dataclass(frozen=True, eq=False)
class Projection:
    """A set of allowed weights, and how to move weights into it.

    The object itself is the plan's entry: it never changes, and its fields are numbers or NumPy
    arrays. What changes during a fit is a separate state on the device, which `init` makes and
    `update` returns anew. `values` are a kernel's weights in NumPy, `weights` the same as a tensor.

    Attributes:
        order: Projections run in rising order, so each must keep what the earlier ones achieved.
        in_every_step: Whether `project` runs inside the train function, where the state is a
            constant. Otherwise `update` runs every few steps.
        shares_values: Whether it leaves a kernel only a few values. A kernel has at most one such.
    """

    order: ClassVar[int]
    in_every_step: ClassVar[bool] = False
    shares_values: ClassVar[bool] = False

    def init(self, values: np.ndarray) -> Any:
        return None

    def project(self, state: Any, weights: Tensor) -> Tensor:
        """The nearest allowed weights."""
        raise NotImplementedError

    def update(self, state: Any, weights: Tensor, is_ending: bool) -> tuple[Any, Tensor]:
        """The state and the allowed weights, after some free steps of training led to `weights`.

        `is_ending` is True in the last steps of a fit, when the other weights need time to adapt.
        """
        return state, self.project(state, weights)

    def after_pruning(self, state: Any, weights: Tensor) -> Any:
        """The state once a stage has set some weights to zero, between two updates."""
        return state

    def left_in(self, values: np.ndarray) -> Projection | None:
        """As much of this as `values` still satisfy. A plain fit may have undone it."""
        raise NotImplementedError

    def narrowed(self, narrow: Narrow) -> Projection:
        """The same restriction on a copy of the kernel that has fewer units."""
        return self
