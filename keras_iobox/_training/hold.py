"""What holds for one kernel during a fit: the user's constraint, then box, zeros and clusters."""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from keras_iobox._data import to_numpy
from keras_iobox._methods import box, structure
from keras_iobox._methods.clustering import Ties
from keras_iobox._training.in_out_box import InOutBox


class Hold:
    """The box and the zeros are a constraint in every step. Clusters are tied by `settle`."""

    def __init__(self, variable: keras.Variable) -> None:
        values = to_numpy(variable)
        self.variable = variable
        self.started_blank = structure.is_initial(values)
        self.box: tuple[float, float] | None = None
        self.zeros = structure.pruned(values)
        self.ties = Ties.existing(values) if structure.is_clustered(values) else None
        # Makes the ties of a kernel that had nothing to cluster yet, once it has trained.
        self.tie_later: Callable[[np.ndarray], Ties] | None = None
        self._steered = False

    def read(self) -> np.ndarray:
        return to_numpy(self.variable)

    def write(self, values: np.ndarray) -> None:
        """Take new values from a stage. Weights that are equal in them stay tied."""
        values = self._boxed_and_pruned(values)
        if self.ties is not None:
            self.ties = Ties.existing(values)
        self.variable.assign(values)

    def prune(self, where: np.ndarray) -> None:
        self.zeros = where if self.zeros is None else self.zeros | where

    def tie(self, ties: Ties) -> None:
        self.ties, self.tie_later = ties, None
        self._write_ties(ties)

    def steer(self) -> None:
        """Let go of the ties: from now on, a stage sets them after every few steps."""
        self.ties, self.tie_later, self._steered = None, None, True

    def constraint(self) -> Callable[[Any], Any] | None:
        if self.box is None and self.zeros is None:
            return None
        own, boxed = self.variable.constraint, self.box and InOutBox(*self.box)
        keep = None
        if self.zeros is not None:
            keep = keras.ops.convert_to_tensor(_compact(~self.zeros), self.variable.dtype)

        def constrain(weights: Any) -> Any:
            weights = keras.ops.convert_to_tensor(weights)
            if own is not None:
                # A constraint on norms should not count weights that are about to be zeroed.
                weights = own(weights if keep is None else weights * keep)
            if boxed is not None:
                weights = boxed(weights)
            return weights if keep is None else weights * keep

        return constrain

    def follow_training(self, regroup: bool) -> None:
        """Tie the weights again after some free steps."""
        if self._steered or (self.ties is None and self.tie_later is None):
            return
        values = self.read()
        if not np.isfinite(values).all():
            return
        if self.ties is not None:
            self.ties.follow(values, regroup)
            self._write_ties(self.ties)
        elif self.tie_later is not None and not structure.is_initial(values):
            self.tie(self.tie_later(values))

    def projected(self, values: np.ndarray) -> np.ndarray:
        """The nearest values that satisfy everything.

        Values that are already tied keep their own groups, as a restored best epoch's must.
        """
        if self.ties is not None and len(np.unique(values)) > self.ties.count:
            values = self.ties.nearest(values)
        return self._boxed_and_pruned(values)

    def _boxed_and_pruned(self, values: np.ndarray) -> np.ndarray:
        if self.box is not None:
            values = box.project(values, *self.box)
        if self.zeros is not None:
            values = np.where(self.zeros, 0, values)
        return values + 0.0  # Turns -0.0 into 0.0, which files store more cheaply.

    def _write_ties(self, ties: Ties) -> None:
        if self.variable.constraint is not None:
            _obey(self.variable, ties)
        if self.box is not None:
            ties.centroids = box.project(ties.centroids, *self.box)
        self.variable.assign(ties.weights())


def _compact(mask: np.ndarray) -> np.ndarray:
    """The smallest array that broadcasts to `mask`: masked units need one entry a row."""
    for axis in range(mask.ndim):
        if (mask == (first := mask.take([0], axis))).all():
            mask = first
    return mask


def constrained(variable: keras.Variable, values: np.ndarray) -> np.ndarray:
    return to_numpy(variable.constraint(keras.ops.convert_to_tensor(values, variable.dtype)))


def write_ties(variable: keras.Variable, ties: Ties) -> None:
    if variable.constraint is not None:
        _obey(variable, ties)
    variable.assign(ties.weights())


def _obey(variable: keras.Variable, ties: Ties) -> None:
    """Move the centroids so that the variable's own constraint holds, with the ties intact."""
    tied = ties.weights()
    allowed = constrained(variable, tied)
    centroids = ties.centroids.copy()
    centroids[ties.groups] = allowed.ravel()
    if centroids[0] == 0 and np.array_equal(centroids[ties.groups], allowed.ravel()):
        ties.centroids = centroids  # It treats equal weights alike, as `NonNeg` and clips do.
    elif 0 < (ratio := float((allowed[tied != 0] / tied[tied != 0]).min(initial=1))) < 1 - 1e-5:
        ties.scale(ratio)  # It is a cap, such as `MaxNorm`.


def can_be_tied(variable: keras.Variable) -> bool:
    """Whether the variable's own constraint leaves room for shared values, by trying it."""
    if variable.constraint is None:
        return True
    noise = np.random.default_rng(0).normal(size=variable.shape).astype(np.float32)
    for scale in (1e-3, 1e2):
        values = constrained(variable, noise * scale)
        _obey(variable, ties := Ties.cluster(values, values == 0, 3, "optimal", False, True))
        tied = ties.weights()
        if not np.allclose(constrained(variable, tied), tied, rtol=1e-3, atol=0):
            return False
    return True
