"""Badness: how much of the output error is propagated back to a hidden unit."""

import numpy as np


def paper_output_error(targets: np.ndarray, outputs: np.ndarray) -> np.ndarray:
    """The paper's error at the output layer's pre-activations: (t - o) * o * (1 - o)."""
    return (targets - outputs) * outputs * (1 - outputs)


def badness(errors: np.ndarray) -> np.ndarray:
    """The sum over rows of each unit's squared back-propagated error."""
    return np.sum(np.square(errors, dtype=np.float64), axis=0)
