"""When each stage starts."""

import itertools
import math
from collections.abc import Sequence


def spread(fixed: Sequence[float | None], start: float, end: float) -> list[float]:
    """A time, in epochs, for each stage in order.

    Stages with no `fixed` time divide the room between their fixed neighbours evenly, which
    leaves the last one as long to recover as the others. Where each gets an epoch or more,
    they start at an epoch's beginning. A time past `end` is left to a later fit.
    """
    times: list[float] = []
    for index, time in enumerate(fixed):
        if time is None:
            low = max([start, *times])
            later = [(i, t) for i, t in enumerate(fixed) if i > index and t is not None]
            position, high = later[0] if later else (len(fixed), end)
            room = (max(high, low) - low) / (position - index + 1)
            time = math.floor(low + room + 0.5) if room >= 1 else low + room
        times.append(max(time, start))
    return times


class Schedule:
    """The stages' times. A stage has one moment, at which it is applied; a gradual one has two.

    Args:
        moments: For each stage, the epochs that the user fixed, or None for each one left open.
        start: The epoch at which training began.
        end: The epoch at which this fit ends.
        plateau: The fewest epochs after which `EarlyStopping` can stop, if the fit has one.
            `end` is then only a cap, and says nothing of how long a ramp should take.

    Attributes:
        times: Every stage's moments, in one list.
    """

    def __init__(
        self,
        moments: Sequence[Sequence[float | None]],
        start: float,
        end: float,
        plateau: int | None = None,
    ) -> None:
        self._fixed = list(itertools.chain(*moments))
        borders = itertools.pairwise([0, *itertools.accumulate(map(len, moments))])
        self._slots = [range(*pair) for pair in borders]
        self._ramps = [slots for slots in self._slots if len(slots) > 1]
        self.start, self._end, self._plateau = start, end, plateau
        for first, last in self._ramps:
            begin = self._fixed[first]
            if begin is not None and begin >= end and self._fixed[last] is None:
                self._fixed[last] = begin + 1  # No room is left: the next fit will place it.
        self.times = spread(self._fixed, start, end)
        for first, last in self._ramps:
            begin = self._fixed[first]
            if begin is not None and self._fixed[last] is not None:
                self.times[first] = begin  # A fit that starts inside the ramp joins it there.
        self._shorten_ramps()

    def due(self, stage: int) -> float:
        return self.times[self._slots[stage][-1]]

    def waits(self, stage: int) -> bool:
        """Whether the stage is due only after this fit has ended."""
        return self.due(stage) > self._end

    def progress(self, stage: int, now: float) -> float:
        """How much of the stage's ramp, or else of the time before it, has passed: 0 to 1."""
        slots = self._slots[stage]
        begin = self.times[slots[0]] if slots in self._ramps else self.start
        span = self.due(stage) - begin
        return min(max((now - begin) / span, 0), 1) if span > 0 else 0

    def likely_epochs(self) -> float:
        """How long training will take. Left to itself, a ramp ends after two thirds of it."""
        epochs = self._end - self.start
        if self._plateau is None or not self._ramps:
            return epochs
        return min(epochs, 1.5 * (max(self.times[last] for _, last in self._ramps) - self.start))

    def hasten(self, pending: Sequence[int], now: float) -> None:
        """Start the first of the `pending` stages now, and spread the rest again."""
        slots = [slot for stage in pending for slot in self._slots[stage]]
        times = spread([now, *(self._fixed[slot] for slot in slots[1:])], now, self._end)
        for slot, time in zip(slots, times, strict=True):
            self.times[slot] = min(self.times[slot], time)
        self._shorten_ramps()

    def _shorten_ramps(self) -> None:
        """Under `EarlyStopping`, a ramp with no fixed end lasts as long as training before it."""
        if self._plateau is None:
            return
        for first, last in self._ramps:
            if self._fixed[last] is None:
                length = max(self.times[first] - self.start, self._plateau)
                self.times[last] = min(self.times[last], self.times[first] + length)
