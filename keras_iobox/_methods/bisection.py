"""Finding where a monotone predicate of a real number flips. For whole numbers, use `bisect`."""

import math
from collections.abc import Callable


def find_flip(
    holds: Callable[[float], bool],
    low: float,
    high: float,
    halvings: int,
    *,
    geometric: bool = False,
    close_enough: Callable[[float, float], bool] | None = None,
) -> tuple[float, float]:
    """A narrower `(low, high)` around the point at which `holds` turns from true to false.

    `holds` is taken to be true at `low` and false at `high`, and is asked at neither.

    Args:
        halvings: The most times that `holds` is asked.
        geometric: Split at sqrt(low * high), and not at (low + high) / 2.
        close_enough: Says of `(low, high)` whether to stop early.
    """
    for _ in range(halvings):
        if close_enough is not None and close_enough(low, high):
            break
        middle = math.sqrt(low * high) if geometric else (low + high) / 2
        if holds(middle):
            low = middle
        else:
            high = middle
    return low, high
