"""When each stage starts."""

import itertools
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


class Schedule:
    """The stages' times. A stage has one moment, at which it is applied; a gradual one has two.

    Attributes:
        times: Every stage's moments, in one list.
    """

    def __init__(self, moments: Sequence[Sequence[float | None]], start: float, end: float) -> None:
        self._fixed = list(itertools.chain(*moments))
        borders = itertools.pairwise([0, *itertools.accumulate(map(len, moments))])
        self._slots = [range(*pair) for pair in borders]
        self.start, self._end = start, end
        self.times = spread(self._fixed, start, end)

    def is_gradual(self, stage: int) -> bool:
        return len(self._slots[stage]) > 1

    def due(self, stage: int) -> float:
        return self.times[self._slots[stage][-1]]

    def progress(self, stage: int, now: float) -> float:
        """How much of the stage's lead-up has passed, from 0 to 1."""
        begin = self.times[self._slots[stage][0]] if self.is_gradual(stage) else self.start
        span = self.due(stage) - begin
        return min(max((now - begin) / span, 0), 1) if span > 0 else 0

    def hasten(self, pending: Sequence[int], now: float) -> None:
        """Start the first of the `pending` stages now, and spread the rest again."""
        slots = [slot for stage in pending for slot in self._slots[stage]]
        times = spread([now, *(self._fixed[slot] for slot in slots[1:])], now, self._end)
        for slot, time in zip(slots, times, strict=True):
            self.times[slot] = min(self.times[slot], time)
