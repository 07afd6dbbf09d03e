"""One width of a model, rounded at any error."""

import keras

from keras_iobox._compress.evaluator import Trial
from keras_iobox._compress.rounder import Rounder, vectors
from keras_iobox._compress.target import File
from keras_iobox._compress.trials import ROUNDED, Trials
from keras_iobox._compress.variables import usable_kernels
from keras_iobox._compress.widths import Widths
from keras_iobox._pruning.calibration import Calibration

# Dozens of nearly equal models are tried, and the smallest that passes has usually been lucky.
# So each must pass by this many standard errors.
_MARGIN_FOR_LUCK = 0.5


class RoundedWidth:
    """An *error* is the squared distance by which rounding is meant to move the outputs.

    Over the number of weights, it is the Lagrange multiplier at which `Rounder` trades error for
    bits. A larger error gives coarser grids and a smaller file.

    Attributes:
        tried: The trial of each error that was scored.
    """

    def __init__(self, widths: Widths, index: int, calibration: Calibration, trials: Trials):
        self._widths, self.index, self._calibration = widths, index, calibration
        self._trials = trials
        self.tried: dict[float, Trial] = {}
        self._sizes: dict[float, int] = {}
        self._rounder: Rounder | None = None
        self._model: keras.Model | None = None
        self._error: float | None = None
        self._bits = 0.0

    def trial(self, error: float, file: File | None = None) -> Trial:
        if error not in self.tried:
            model = self.model(error)
            will_change = self._rounder is not None
            self.tried[error] = self._trials.add(
                ROUNDED, model, _MARGIN_FOR_LUCK, file, will_change
            )
            self._sizes[error] = self.tried[error].bytes
        return self.tried[error]

    def size(self, error: float) -> int:
        """A size that is far from the budget's is not worth scoring."""
        if error not in self._sizes:
            self._sizes[error] = self._trials.size(self.model(error))
        return self._sizes[error]

    def bits(self, error: float) -> float:
        """The entropy of the rounded weights, which takes no file to find."""
        self.model(error)
        return self._bits

    def model(self, error: float) -> keras.Model:
        """It is rounded in place, so it holds this error only until the next is asked for."""
        if error != self._error:
            if self._rounder is None:
                model = self._model = self._widths.build(self.index)
                variables = usable_kernels(model), vectors(model)
                source, many_steps = self._widths.model, self._trials.target.codes_blocks
                self._rounder = Rounder(model, *variables, self._calibration, source, many_steps)
            self._bits, self._error = self._rounder.round(error / self._rounder.count), error
        return self._model

    def stop_rounding(self) -> None:
        """Keep the model as it is now, and free the memory that rounding takes."""
        self._rounder = None

    def close(self) -> None:
        self._rounder = self._model = self._error = None
