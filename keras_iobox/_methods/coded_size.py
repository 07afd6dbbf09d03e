"""What a kernel's levels cost in an `.iobox` file: exactly, or from sums that the device makes."""

import math
from collections.abc import Sequence

import numpy as np
from keras import ops

from keras_iobox._methods import entropy
from keras_iobox._methods.device import Tensor, compiled
from keras_iobox._methods.grids import count_levels

# The order-zero coder stores a table, at about this cost for each level.
_TABLE_BITS = 4
# The adaptive coder must also learn what an activity means. On kernels that `RateAware` trained,
# it saves about this share of what `adaptive_share` derives.
_ATTAINED = 0.5


def exact_bits(levels: np.ndarray, may_adapt: bool) -> float:
    """The bits of the better of the file's two coders. The adaptive one is for small models."""
    counts = count_levels(levels)
    plain = entropy.order_zero_bits(counts)
    if not (plain and may_adapt and entropy.can_adapt(levels.size, len(counts))):
        return plain
    adaptive = entropy.adaptive_bits(levels - levels.min(), counts)
    return min(plain + _TABLE_BITS * len(counts), adaptive)


@compiled
def activities(latent: Tensor) -> tuple[Tensor, ...]:
    """For each axis, the sum of |level| in each slice along it."""
    sizes, axes = ops.abs(ops.round(latent)), range(len(latent.shape))
    return tuple(ops.sum(sizes, [other for other in axes if other != axis]) for axis in axes)


def adaptive_share(activities: Sequence[np.ndarray]) -> float:
    """About what the adaptive coder needs, as a share of the order-zero coder's bits.

    It learns how active each row and column is. Take |level| to be geometric, with mean m over
    the kernel. A slice of n weights whose |levels| add up to a then costs
    -log(B(a + 1, n + b) / B(1, b)) if its own mean is learned from the prior Beta(1, b), where
    b = 1 + 1 / m. Each axis scales the bits by that cost over the cost under m alone.
    """
    from scipy.special import betaln

    size = math.prod(map(len, activities))
    mean = float(activities[0].sum()) / size
    if not mean > 0:
        return 1.0
    unlearned = size * ((1 + mean) * math.log1p(mean) - mean * math.log(mean))
    signs = size * mean / (1 + mean) * math.log(2)
    share, prior = 1.0, 1 + 1 / mean
    for sums in activities:
        costs = betaln(1, prior) - betaln(sums.astype(float) + 1, size / len(sums) + prior)
        share *= min((costs.sum() + signs) / (unlearned + signs), 1)
    return float(1 - _ATTAINED * (1 - share))
