"""The int8 targets: writing their files, measuring them, and scoring them in their runtimes."""

import math
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import keras
import numpy as np

from keras_iobox._compress.rows import Predictor
from keras_iobox._compress.target import Costs, File, Format, Target
from keras_iobox._data import Batch, is_text
from keras_iobox._device import converter, flatbuffer, measuring, vela
from keras_iobox._device.aware import unrounded_copy
from keras_iobox._device.corrections import calibrate
from keras_iobox._device.export import _check_exportable, _structure
from keras_iobox._device.ranges import is_aware, rounders
from keras_iobox._device.runtimes import RUNTIMES, Runtime
from keras_iobox._pruning.calibration import Calibration

# Rows that set a file's ranges, and rows on which a model's rounded copy is checked.
_CALIBRATION_ROWS, _CHECKED_ROWS = 1024, 4
_MADE_UP_RANGES = (2, 5)  # Of a draft's activations. They stay below ReLU6's cap.
_STDERR = 2
_DEFAULT_NPU = ("--accelerator-config", "ethos-u55-128")
# An int8 probability of zero stands for anything under half a step of 1/256, and would make a
# cross-entropy infinite. It is read as the middle of that, but all zeros get at most this in all.
_ZERO_PROBABILITY, _ALL_ZEROS = 1 / 1024, 0.01


def check_target(settings: Target, model: keras.Model) -> None:
    """What can be known before any data is read."""
    if settings.name == "ethos-u":
        vela.check_installed()
    RUNTIMES[settings.suffix].check_installed()
    if is_aware(model):
        raise ValueError(
            f"The model {model.name!r} is quantization-aware, and `compress` needs floats. "
            "Pass the float model to `compress`, or this one to `export`."
        )
    _check_exportable(model)


class IntegerFormat(Format):
    """A file for LiteRT or ONNX Runtime, timed on one thread of this machine."""

    is_integer = True
    codes_weights = False

    def __init__(
        self,
        settings: Target,
        model: keras.Model,
        calibration: Calibration,
        validation: list[Batch],
    ) -> None:
        super().__init__(settings)
        self._original, self._runtime = model, RUNTIMES[settings.suffix]
        count = math.ceil(_CALIBRATION_ROWS / calibration.batches[0].size)
        self._rows = calibration.batches[:count]
        self._few_rows = [self._rows[0].take(slice(_CHECKED_ROWS))]
        _check_rows([*calibration.batches, *validation])
        self._structure = _structure(model, self._rows[0].x)
        self._example = measuring.as_examples(model, self._few_rows)[0]
        self._are_probabilities = [
            output.dtype.kind == "f" and output.min() >= 0 and output.max() <= 1
            for output in measuring.model_outputs(model, self._rows[:1])
        ]

    def write(self, model: keras.Model) -> File:
        ((runtime, costs),) = self._files([model], is_draft=False)
        predictor = _FilePredictor(self._original, runtime, self._are_probabilities)
        return File(runtime.content, costs, predictor)

    def estimate(self, models: Iterable[keras.Model]) -> list[Costs]:
        return [costs for _, costs in self._files(list(models), is_draft=True)]

    def _files(self, models: list[keras.Model], is_draft: bool) -> list[tuple[Runtime, Costs]]:
        """All in one conversion, since on JAX and PyTorch each starts a process."""
        jobs = [self._job(model, is_draft) for model in models]
        examples = [self._example]
        if any(function is converter.stock for function, _ in jobs):
            examples = measuring.as_examples(self._original, self._rows)
        with _without_native_logs():
            results = converter.convert(jobs, self._structure, examples)
        return [self._opened(*pair) for pair in zip(jobs, results, strict=True)]

    def _job(self, model: keras.Model, is_draft: bool) -> converter.Job:
        if is_aware(model):
            return converter.as_trained, model
        try:
            aware = unrounded_copy(model, self._few_rows[0]).model
        except ValueError:  # The converter may still follow the model by itself.
            return converter.stock, model
        if is_draft:
            _make_up_ranges(aware)
        else:
            calibrate(aware, self._rows)
        return converter.as_trained, aware

    def _opened(self, job: converter.Job, converted: bytes | str) -> tuple[Runtime, Costs]:
        try:
            if isinstance(converted, str):
                raise ValueError(converted)
            runtime = self._runtime(self._runtime.file_from(converted))
            runtime(self._example)
        except Exception as error:  # Each runtime has its own exceptions.
            raise ValueError(
                f"The model {self._original.name!r} cannot be exported for the target "
                f"{self.settings.name!r}. The cause: {error}"
            ) from error
        return runtime, self._costs(job[1], runtime, converted)

    def _costs(self, model: keras.Model, runtime: Runtime, converted: bytes) -> Costs:
        ram = flatbuffer.peak_activation_bytes(flatbuffer.for_a_device(converted))
        return Costs(len(runtime.content), self._stopwatch.latency(model, runtime.repeat), ram)


class EthosUFormat(IntegerFormat):
    """The `.tflite` that goes into Vela. It is scored in LiteRT, and its costs are Vela's."""

    codes_weights = True

    def _costs(self, model: keras.Model, runtime: Runtime, converted: bytes) -> Costs:
        # Of an argument that comes twice, the last counts.
        found = vela.estimate(runtime.content, [*_DEFAULT_NPU, *self.settings.vela_arguments])
        if not found.latency:
            raise ValueError(
                f"Vela can put no operation of the model {self._original.name!r} on the NPU. "
                'Use layers that `quantize_aware` covers, or the target "litert".'
            )
        if found.cpu_operations and not self.notes:
            self.notes.append(
                f"Vela leaves {found.cpu_operations} operations to the CPU, and its latency "
                "leaves those out. `vela --show-cpu-operations` lists them."
            )
        return Costs(found.flash, found.latency, found.sram)


class _FilePredictor(Predictor):
    def __init__(
        self, original: keras.Model, runtime: Runtime, are_probabilities: list[bool]
    ) -> None:
        super().__init__(original)
        self._runtime, self._are_probabilities = runtime, are_probabilities

    def outputs(self, rows: Batch) -> list[np.ndarray]:
        examples = measuring.as_examples(self.original, [rows])
        found = measuring.file_outputs(self._runtime, examples)
        pairs = zip(found, self._are_probabilities, strict=True)
        return [_without_zeros(output) if is_one else output for output, is_one in pairs]


def _make_up_ranges(aware: keras.Model) -> None:
    """A draft may have dead tensors, whose true ranges LiteRT would refuse.

    No two are the same, or the converter would leave out steps that the real file needs.
    """
    free = [layer for layer in rounders(aware) if layer.range is not None]
    for layer, highest in zip(free, np.linspace(*_MADE_UP_RANGES, len(free)), strict=True):
        layer.range.assign(np.array([-highest, highest], "float32"))


def _without_zeros(probabilities: np.ndarray) -> np.ndarray:
    least = min(_ZERO_PROBABILITY, _ALL_ZEROS / probabilities.shape[-1])
    return np.where(probabilities == 0, np.float32(least), probabilities)


@contextmanager
def _without_native_logs() -> Iterator[None]:
    """Each of dozens of conversions logs four lines from C++, which no setting turns off."""
    saved = os.dup(_STDERR)
    try:
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), _STDERR)
        yield
    finally:
        os.dup2(saved, _STDERR)
        os.close(saved)


def _check_rows(batches: list[Batch]) -> None:
    if any(map(is_text, keras.tree.flatten(batches[0].x))):
        raise ValueError(
            "The data holds text, which an integer file cannot take. Pass the part of the model "
            "that follows the text's preprocessing, and numbers for it."
        )
    shapes = {Batch(batch.x).row_shapes for batch in batches}
    if len(shapes) > 1:
        raise ValueError(
            f"A file has fixed shapes, and the rows have several, such as {sorted(shapes)[:2]}. "
            "Pass data whose rows all have the shape that the device will see."
        )
