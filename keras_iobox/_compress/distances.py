"""How far a model's predictions lie from the original's, which needs no labels."""

import math

import keras
import numpy as np

from keras_iobox._compress.data import Data
from keras_iobox._compress.heads import output_names
from keras_iobox._compress.rows import predict
from keras_iobox._data import is_text, to_numpy
from keras_iobox._methods.estimation import Estimate
from keras_iobox._pruning.calibration import as_table, blaming, spread

# Text is hashed to one of this many numbers, so that a changed text nearly always moves.
_TEXT_CODES = 1024


class Distances:
    """Each output's root mean square change, over its standard deviation across examples."""

    def __init__(self, model: keras.Model, data: Data) -> None:
        self._batch_size = data.limits.batch_size
        whole = self._batch_size if data.limits.exact else 1
        self._parts = [part.take(slice(part.size // whole * whole)) for part in data.unseen()]
        with blaming("validation_data", model):
            first = predict(model, self._parts[0].take(slice(whole)), self._batch_size)
            self.names = output_names(model, first)
            self._outputs = self._predict(model)
        if not all(np.isfinite(part).all() for parts in self._outputs for part in parts):
            raise ValueError(
                "The model's predictions for `validation_data` are not all finite. "
                "Fill in its gaps (NaN), or drop those rows."
            )
        self._spreads = [spread(np.concatenate(list(map(as_table, own)))) for own in self._outputs]
        # A model that samples, as with Monte Carlo dropout, lies at some distance from itself.
        self._noise = [squares.mean() for squares in self._squared_changes(model)]

    def _predict(self, model: keras.Model) -> list[list[np.ndarray]]:
        """For each output, its predictions for each part. Text counts as a number of its own."""

        def as_floats(output: np.ndarray) -> np.ndarray:
            if is_text(output):
                return (np.vectorize(hash)(output) % _TEXT_CODES).astype(np.float32)
            return to_numpy(output).astype(np.float32, copy=False)

        found = [keras.tree.flatten(predict(model, part, self._batch_size)) for part in self._parts]
        return [list(map(as_floats, parts)) for parts in zip(*found, strict=True)]

    def _squared_changes(self, model: keras.Model) -> list[np.ndarray]:
        """For each output, each row's mean squared change, in units of the output's variance."""
        changes = []
        for old, new, unit in zip(self._outputs, self._predict(model), self._spreads, strict=True):
            parts = (np.square((b - a) / unit) for a, b in zip(old, new, strict=True))
            changes.append(np.concatenate([p.reshape(len(p), -1).mean(axis=1) for p in parts]))
        return changes

    def measure(self, model: keras.Model) -> dict[str, Estimate]:
        """sqrt(mean squared change - noise), with the standard error carried through the root."""
        found = {}
        changes = self._squared_changes(model)
        for name, squares, noise in zip(self.names, changes, self._noise, strict=True):
            excess = float(np.maximum(squares.mean() - noise, 0))
            error = float(squares.std()) / math.sqrt(len(squares))
            found[name] = Estimate(math.sqrt(excess), math.sqrt(excess + error) - math.sqrt(excess))
        return found
