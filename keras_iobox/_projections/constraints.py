"""The constraint that the user gave a variable, and how it goes with shared values."""

import functools
from collections.abc import Callable

import keras
import numpy as np
from keras import ops

from keras_iobox._data import to_numpy
from keras_iobox._methods.device import Tensor

type Constraint = Callable[[Tensor], Tensor]

# A constraint is tried on weights of these sizes: one that a cap leaves alone, and one it cuts.
_PROBE_SCALES = (1e-3, 1e2)
# `MaxNorm` scales every kernel a little, because of its epsilon.
_NO_CHANGE = 1 - 1e-5


def constrained(variable: keras.Variable, values: np.ndarray) -> np.ndarray:
    return (
        values if variable.constraint is None else _applied(variable.constraint, variable, values)
    )


def _applied(constraint: Constraint, variable: keras.Variable, values: np.ndarray) -> np.ndarray:
    return to_numpy(constraint(ops.convert_to_tensor(values, variable.dtype)))


def _probes(variable: keras.Variable) -> list[np.ndarray]:
    """Kernels of three shared values, at each of the scales."""
    tied = np.random.default_rng(0).choice(np.array([-1, 0.3, 1.2], np.float32), variable.shape)
    return [tied * scale for scale in _PROBE_SCALES]


def keeping_ties(variable: keras.Variable) -> Constraint | None:
    """The variable's constraint, in a form that leaves equal weights equal."""
    if variable.constraint is None:
        return None
    for probe in _probes(variable):
        allowed = constrained(variable, probe)
        if any(np.ptp(allowed[probe == value]) for value in np.unique(probe)):
            return functools.partial(_scaled_to_fit, variable.constraint)
    return variable.constraint  # It takes each weight on its own, as `NonNeg` and clips do.


def _scaled_to_fit(cap: Constraint, weights: Tensor) -> Tensor:
    """Scale the whole kernel as a cap such as `MaxNorm` would scale its largest unit."""
    ratio = ops.min(ops.where(weights == 0, 1, cap(weights) / weights))
    return weights * ops.where((ratio > 0) & (ratio < _NO_CHANGE), ratio, 1)


def can_be_tied(variable: keras.Variable) -> bool:
    """Whether the variable's constraint leaves room for shared values, by trying it."""
    constraint = keeping_ties(variable)
    if constraint is None:
        return True
    tied = (_applied(constraint, variable, probe) for probe in _probes(variable))
    return all(np.allclose(constrained(variable, own), own, rtol=1e-3, atol=0) for own in tied)


def makes_zeros(variable: keras.Variable) -> bool:
    if variable.constraint is None:
        return False
    return any(not constrained(variable, probe).all() for probe in _probes(variable))


def assign_tied(variable: keras.Variable, values: np.ndarray) -> None:
    constraint = keeping_ties(variable)
    variable.assign(values if constraint is None else _applied(constraint, variable, values))
