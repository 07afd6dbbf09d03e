"""The file that a model will be shipped in. The search learns every size from here."""

import math

import keras
import numpy as np

from keras_iobox._compress.rounder import vectors
from keras_iobox._compress.variables import assigned, changing_variables
from keras_iobox._files.compact import file_size

# A tensor of zeros needs no table of its values, and a rounded one needs a few bytes for that.
_BYTES_PER_TABLE = 4
# What a rounded bias or scale usually costs.
_BITS_PER_VECTOR_ENTRY = 5.5
# The most that a weight can cost: a float32, stored as it is.
_MOST_BYTES_PER_WEIGHT = 4


class IOBoxTarget:
    """Measures a model's `.iobox` file, in bytes."""

    def size(self, model: keras.Model) -> int:
        return file_size(model, ".iobox")

    def size_beside_kernels(self, model: keras.Model) -> float:
        """An estimate for the architecture, the frozen layers, and biases and scales if rounded."""
        variables = changing_variables(model)
        zeros = ((variable, np.zeros(variable.shape, np.float32)) for variable in variables)
        with assigned(zeros):
            fixed = self.size(model)
        tables = _BYTES_PER_TABLE * len(variables)
        return fixed + tables + _BITS_PER_VECTOR_ENTRY / 8 * _count(vectors(model))

    def most_saved(self, model: keras.Model) -> int:
        """What the file would lose if the weights that may change cost nothing."""
        return _MOST_BYTES_PER_WEIGHT * _count(changing_variables(model))


def _count(variables: list[keras.Variable]) -> int:
    return sum(math.prod(variable.shape) for variable in variables)
