"""Keeping the processes of a distributed fit in step, where each has data of its own."""

import keras
import numpy as np


def from_chief(values: np.ndarray) -> np.ndarray:
    """The first process's `values`. Every process must call this, with the same shape and dtype."""
    if keras.backend.backend() == "torch":
        import torch.distributed

        if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
            return values
        torch.distributed.broadcast_object_list(shared := [values])
        return shared[0]
    if keras.backend.backend() == "jax":
        import jax
        from jax.experimental.multihost_utils import broadcast_one_to_all

        return np.array(broadcast_one_to_all(values)) if jax.process_count() > 1 else values
    return values  # On TensorFlow, Keras's `fit` runs in one process only.
