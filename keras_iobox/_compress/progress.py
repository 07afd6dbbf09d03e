"""One progress bar for a whole search, whose length is known only roughly beforehand."""

import time
from collections import Counter
from typing import Literal

import keras

Step = Literal["trial", "epoch"]
_WHOLE = 100


class Progress:
    """The time left is that of the steps still expected, each at the mean of its kind so far."""

    def __init__(self, is_shown: bool) -> None:
        self._bar = keras.utils.Progbar(_WHOLE, verbose=int(is_shown), unit_name="%")
        self._start = self._last = time.monotonic()
        self._expected: Counter[Step] = Counter()
        self._done: Counter[Step] = Counter()
        self._seconds: dict[Step, float] = {"trial": 0.0, "epoch": 0.0}

    def expect(self, trials: int, epochs: int = 0) -> None:
        """All that is still to come, as far as the search can tell."""
        self._expected = Counter({"trial": trials, "epoch": epochs})

    def finished(self, step: Step) -> None:
        now = time.monotonic()
        self._seconds[step] += now - self._last
        self._done[step] += 1
        self._last = now
        if self._expected:  # The original is tried before there is a plan.
            self._expected[step] = max(self._expected[step] - 1, 0)
            self._show(now - self._start)

    def _show(self, elapsed: float) -> None:
        left = sum(count * self._mean(kind) for kind, count in self._expected.items())
        # Keras derives the time left from this share. The bar is full only once it is closed.
        self._bar.update(min(round(_WHOLE * elapsed / (elapsed + left or 1)), _WHOLE - 1))

    def on_each_epoch(self) -> keras.callbacks.Callback:
        return keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: self.finished("epoch"))

    def close(self) -> None:
        self._bar.update(_WHOLE)

    def _mean(self, step: Step) -> float:
        """Until an epoch has been timed, it counts as a trial."""
        timed: Step = step if self._done[step] else "trial"
        return self._seconds[timed] / max(self._done[timed], 1)
