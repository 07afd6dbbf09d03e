"""The file that a model will be shipped in. The search learns every cost from here."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal, NamedTuple

import keras
import numpy as np

from keras_iobox._arguments import check_choice, check_integer
from keras_iobox._compress.rounder import vectors
from keras_iobox._compress.rows import Predictor, method
from keras_iobox._compress.stopwatch import Stopwatch
from keras_iobox._compress.variables import assigned, changing_variables
from keras_iobox._data import Batch, for_keras
from keras_iobox._files import iobox_format, keras_format
from keras_iobox._graph.memory import free_memory

Name = Literal["iobox", "keras", "litert", "onnx", "ethos-u"]
_SUFFIXES = {"iobox": ".iobox", "keras": ".keras", "onnx": ".onnx"}
_SUFFIXES |= {"litert": ".tflite", "ethos-u": ".tflite"}

# A tensor of zeros needs no table of its values, and a rounded one needs a few bytes for that.
_BYTES_PER_TABLE = 4
# What a rounded bias or scale usually costs.
_BITS_PER_VECTOR_ENTRY = 5.5
# The most that a weight can cost: a float32, stored as it is.
_MOST_BYTES_PER_WEIGHT = 4


@dataclass(frozen=True)
class Target:
    """The file that `compress` is to make, with settings.

    Args:
        name: `"iobox"` or `"keras"`, as from `save_compact`; `"litert"` or `"onnx"`, an int8 file
            as from `export`; or `"ethos-u"`, an int8 `.tflite` whose bytes and latency are the
            flash and the time that Arm's Vela estimates for it.
        multiple_of: Layers that are narrowed for a runtime end at multiples of this. By default
            8, or any width if no such model meets the budget.
        vela_arguments: For Vela's command line, such as `["--accelerator-config",
            "ethos-u55-256"]`. Unless they name another, the NPU is an Ethos-U55-128.

    Example:

    ```python
    iobox.compress(model, (x, y), target=iobox.Target("onnx", multiple_of=16), min_speedup=2)
    ```
    """

    name: Name
    _: KW_ONLY
    multiple_of: int | None = None
    vela_arguments: Sequence[str] = ()

    def __post_init__(self) -> None:
        check_choice("target", self.name, _SUFFIXES)
        if self.multiple_of is not None:
            check_integer("multiple_of", self.multiple_of, 1)
        arguments = self.vela_arguments
        are_words = isinstance(arguments, list | tuple) and all(type(a) is str for a in arguments)
        if not are_words or (arguments and self.name != "ethos-u"):
            raise ValueError(
                '`vela_arguments` must be a list of strings, and is only for the target "ethos-u". '
                f"Received: vela_arguments={arguments!r} for {self.name!r}"
            )

    @property
    def suffix(self) -> str:
        return _SUFFIXES[self.name]


class Costs(NamedTuple):
    """What a file takes: bytes, seconds for one example, and bytes of RAM. NaN if not measured."""

    bytes: int
    latency: float = math.nan
    ram: float = math.nan


class File(NamedTuple):
    """A model as it would be shipped. Its scores are those of `predictor`."""

    content: bytes
    costs: Costs
    predictor: keras.Model | Predictor


class Format:
    """Writes models as the files of one target, and measures those. The first is the original.

    Attributes:
        is_integer: Whether the file computes in int8, and so may score worse than its model.
        codes_weights: Whether weights with fewer levels take fewer bytes.
        codes_blocks: Whether a kernel's rows and columns may have steps of their own at no cost.
        bits_per_entropy_bit: What the file takes for each bit that `RateAware` counts.
        notes: What the user must know to read the costs rightly.
    """

    is_integer = False
    codes_weights = True
    codes_blocks = False
    bits_per_entropy_bit = 1

    def __init__(self, settings: Target) -> None:
        self.settings = settings
        self.notes: list[str] = []
        self._stopwatch = Stopwatch()

    def write(self, model: keras.Model) -> File:
        raise NotImplementedError

    def estimate(self, models: Iterable[keras.Model]) -> list[Costs]:
        """Nearly what `write` would find, with no work spent on the files' predictions."""
        raise NotImplementedError

    def size(self, model: keras.Model) -> int:
        return self.estimate([model])[0].bytes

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


class CompactFormat(Format):
    """The lossless files of `save_compact`. With an `example`, it times Keras on that."""

    def __init__(self, settings: Target, example: Batch | None = None) -> None:
        super().__init__(settings)
        self._encode = iobox_format.encode if settings.name == "iobox" else keras_format.encode
        self._example = example
        self.codes_blocks = settings.name == "iobox"
        if settings.name == "keras":  # Deflate sees the four bytes of each float, not its level.
            self.bits_per_entropy_bit = 2

    def write(self, model: keras.Model) -> File:
        content = self._encode(model)
        return File(content, Costs(len(content), self._latency(model)), model)

    def estimate(self, models: Iterable[keras.Model]) -> list[Costs]:
        """For float weights. Only two of the models are in memory at a time."""
        costs = []
        for model in models:
            costs.append(Costs(_MOST_BYTES_PER_WEIGHT * model.count_params(), self._latency(model)))
            free_memory(model)
        return costs

    def size(self, model: keras.Model) -> int:
        return len(self._encode(model))

    def _latency(self, model: keras.Model) -> float:
        if self._example is None:
            return math.nan
        inputs: Any = for_keras(self._example).x
        return self._stopwatch.latency(model, lambda: method(model, "predict_on_batch")(inputs))


def _count(variables: list[keras.Variable]) -> int:
    return sum(math.prod(variable.shape) for variable in variables)
