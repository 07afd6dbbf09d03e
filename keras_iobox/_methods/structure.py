"""Reading from a tensor's values what an earlier compression, by any tool, did to it."""

import numpy as np

# Above this, repeats come from rounding (bfloat16, say) more often than from clustering.
_MOST_CLUSTERS = 256


def is_initial(weights: np.ndarray) -> bool:
    """Whether the zeros and repeats are an initializer's: a constant, or an identity."""
    first = weights.flat[0]
    if weights.min() == weights.max():
        return True
    return (
        weights.ndim == 2
        and np.count_nonzero(weights) == min(weights.shape)
        and bool((np.diagonal(weights) == first).all() and first != 0)
    )


def pruned(weights: np.ndarray) -> np.ndarray | None:
    """Where the tensor was pruned, if anywhere."""
    zeros = weights == 0
    return zeros if zeros.any() and not is_initial(weights) else None


def is_clustered(weights: np.ndarray) -> bool:
    """Whether the non-zero weights share a few values, as a whole or in each output channel."""
    if is_initial(weights):
        return False
    values, counts = np.unique(weights[weights != 0], return_counts=True)
    # The box makes repeats too, but only at its two edges.
    if len(values) > counts.sum() / 2 and len(np.unique(np.abs(values[counts > 1]))) <= 2:
        return False
    if len(values) <= _MOST_CLUSTERS:
        return True
    if len(values) > 0.9 * counts.sum():
        return False
    columns = np.sort(weights.reshape(-1, weights.shape[-1]), axis=0)
    per_channel = (columns[0] != 0) + ((columns[1:] != columns[:-1]) & (columns[1:] != 0)).sum(0)
    # Rounding repeats values across channels; per-channel clustering does not.
    return bool(per_channel.max() <= _MOST_CLUSTERS and per_channel.sum() <= 1.5 * len(values))
