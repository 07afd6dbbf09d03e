"""Timing models against the original, on a machine that may be busy with other work."""

import time
from collections.abc import Callable

import keras
import numpy as np

from keras_iobox._graph.layers import kernels

type Run = Callable[[], object]

# Two models take turns for this long, and at least this often.
_SECONDS, _FEWEST_TURNS = 0.25, 10
# The first run of a turn only brings its model back into the caches.
_RUNS_A_TURN = 3
# Other work only ever adds time, so the fast runs count. The very fastest may be the clock's error.
_QUANTILE = 0.05


class Stopwatch:
    """The first model that it times is the original.

    Latency depends on the widths and not on the weights, so each set of shapes is timed once. Then
    noise cannot put a model outside its budget after it has been trained.
    """

    def __init__(self) -> None:
        self._original: Run | None = None
        self._seconds = 0.0
        self._shares: dict[tuple, float] = {}

    def latency(self, model: keras.Model, run: Run) -> float:
        """Seconds for `run`: the original's, times the share of them that it takes beside it."""
        shapes = tuple(tuple(kernel.variable.shape) for kernel in kernels(model))
        if self._original is None:
            self._original, self._shares[shapes] = run, 1.0
            (self._seconds,) = time_in_turns([run])
        if shapes not in self._shares:
            before, after = time_in_turns([self._original, run])
            self._shares[shapes] = after / before
        return self._seconds * self._shares[shapes]


def time_in_turns(runs: list[Run]) -> list[float]:
    """The seconds that each takes when nothing disturbs it."""
    for run in runs:
        run()  # It may compile.
    times: list[list[float]] = [[] for _ in runs]
    turns, end = 0, time.process_time() + _SECONDS
    while turns < _FEWEST_TURNS or time.process_time() < end:
        turns += 1
        for run, own in zip(runs, times, strict=True):
            run()
            for _ in range(_RUNS_A_TURN - 1):
                start = time.perf_counter()
                run()
                own.append(time.perf_counter() - start)
    return [float(np.quantile(own, _QUANTILE)) for own in times]
