"""When each stage starts."""

import math
from collections.abc import Sequence


def spread(fixed: Sequence[float | None], start: float, end: float) -> list[float]:
    """A time, in epochs, for each stage in order.

    Stages with no `fixed` time divide the room between their fixed neighbours evenly, which
    leaves the last one as long to recover as the others. Where each gets an epoch or more,
    they start at an epoch's beginning.
    """
    times: list[float] = []
    for index, time in enumerate(fixed):
        if time is None:
            low = max([start, *times])
            later = [(i, t) for i, t in enumerate(fixed) if i > index and t is not None]
            position, high = later[0] if later else (len(fixed), end)
            room = (max(min(high, end), low) - low) / (position - index + 1)
            time = math.floor(low + room + 0.5) if room >= 1 else low + room
        times.append(min(max(time, start), end))
    return times
