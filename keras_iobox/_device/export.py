"""Writing an integer file, once it has been run and found to agree with its model."""

import os
import warnings
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import keras
import numpy as np

from keras_iobox._data import Batch, fixed_batch_size, to_numpy
from keras_iobox._device import converter, flatbuffer, measuring
from keras_iobox._device.aware import calibration_for, checking_rows, unrounded_copy
from keras_iobox._device.corrections import calibrate
from keras_iobox._device.layers import RoundActivations
from keras_iobox._device.ranges import in_float, is_aware
from keras_iobox._device.runtimes import RUNTIMES, Example, Runtime
from keras_iobox._files import storage
from keras_iobox._graph.graph import Graph
from keras_iobox._graph.layers import is_stateful, parts
from keras_iobox._graph.surgery import check_built_and_finite
from keras_iobox._keras_internals.layers import as_function
from keras_iobox._keras_internals.saving import files

# In standard deviations of an output. Beyond the first a file is refused, and beyond the second
# there is a warning. Within the third, fewer float operations count for more than a smaller error.
_BAD_ERROR, _NOTABLE_ERROR, _SMALL_ERROR = 0.3, 0.15, 0.1
_RANDOM_ROWS = 64  # They give an rms error to about a tenth.


@dataclass(frozen=True)
class Export:
    """What `export` wrote, and how the file ran.

    Attributes:
        path: The file.
        bytes: Its size.
        latency: The median seconds for one example, on one thread of this machine.
        peak_activation_bytes: The most that the tensors in use take at any one operation. A
            runtime needs more, for its scratch buffers and its own records.
        error: The rms difference between the file's outputs and the Keras model's, over their
            standard deviation across rows. A regression's columns each count against their own.
            With several outputs, the largest.
        same_top_class: The share of rows on which the file's largest output is the model's. None
            for a model with a single number as its output.
        rows: How many rows the two were compared on.
        float_operations: LiteRT's name for each operation that computes in float.
        method: `"aware"` for a quantization-aware model. For a float model, `"corrected"`, or
            `"stock"` if the LiteRT converter's own quantization did better.
        failed: Why any other method gave no file that runs.
    """

    path: str
    bytes: int
    latency: float
    peak_activation_bytes: int
    error: float
    same_top_class: float | None
    rows: int
    float_operations: tuple[str, ...]
    method: str
    failed: dict[str, str]

    def __str__(self) -> str:
        same = "" if self.same_top_class is None else f", same top class {self.same_top_class:.1%}"
        in_float = ", ".join(dict.fromkeys(self.float_operations)) or "nothing"
        return (
            f"{self.path}: {self.bytes:,} bytes, {1e6 * self.latency:,.0f} us an example, "
            f"{self.peak_activation_bytes:,} bytes of activations\n"
            f"  against Keras on {self.rows:,} rows: error {self.error:.3f}{same}\n"
            f"  in float: {in_float}"
        )


class _Candidate(NamedTuple):
    method: str
    converted: bytes
    runtime: Runtime
    agreement: measuring.Agreement
    float_operations: tuple[str, ...]

    def rank(self) -> tuple[float, float]:
        error = self.agreement.error
        return len(self.float_operations) if error < _SMALL_ERROR else np.inf, error


def export(model: keras.Model, path: str | os.PathLike, data: Any = None) -> Export:
    """Write an int8 `.tflite` or a QDQ `.onnx` file, by the suffix of `path`, from any backend.

    The file takes one example at a time. It is run in LiteRT or ONNX Runtime and compared with
    `model` before it is written, whole or not at all. Needs the `export` extra.

    A model from `quantize_aware` is written with its very ranges and integers. A float model is
    calibrated on three quarters of a sample of `data`, once with corrections and once by the
    LiteRT converter alone. The other quarter decides between the two.

    Args:
        model: A built model. It is left as it is.
        path: Ends in `.tflite` or `.onnx`.
        data: Some hundreds of inputs, in any form that `fit` takes. A quantization-aware model
            needs none: it is checked on rows that `quantize_aware` was given, or, once saved and
            loaded, on random ones.

    Raises:
        ValueError: If the file's `error` is above 0.3. The message names the first layer at which
            the file departs from the model. Nothing is written. Above 0.15, there is a warning.

    Example:

    ```python
    print(iobox.export(model, "model.tflite", x))
    ```
    """
    check_built_and_finite(model)
    path = os.fspath(path)
    kind = _runtime_for(path)
    _check_exportable(model)
    calibrating, checking = _rows(model, data)
    jobs, failures = _jobs(model, calibrating)
    examples = measuring.as_examples(model, checking)
    expected = measuring.model_outputs(model, checking)
    given = measuring.as_examples(model, calibrating) or examples[:1]
    converted = converter.convert(list(jobs.values()), _structure(model, checking[0].x), given)
    candidates = {}
    for method, content in zip(jobs, converted, strict=True):
        found = _run(method, content, kind, examples, expected)
        if isinstance(found, str):
            failures[method] = found
        else:
            candidates[method] = found
    if not candidates:
        raise ValueError(
            f"The model {model.name!r} cannot be exported to {path}, and nothing was written. "
            f"The cause: {next(iter(failures.values()))}"
        )
    best = min(candidates.values(), key=_Candidate.rank)
    on_random_rows = data is None and model not in checking_rows
    if best.agreement.error > _BAD_ERROR:
        departure = _departure(jobs, candidates, checking[0])
        raise ValueError(
            f"The int8 file of the model {model.name!r} disagrees with it, so nothing was written: "
            f"its outputs are off by {best.agreement.error:.2f} of their standard deviation, and "
            f"{_BAD_ERROR} is the most allowed. {departure} {_advice(best, on_random_rows)}"
        )
    record = Export(
        path=path,
        bytes=len(best.runtime.content),
        latency=measuring.latency(best.runtime, examples[0]),
        peak_activation_bytes=flatbuffer.peak_activation_bytes(
            flatbuffer.for_a_device(best.converted)
        ),
        error=best.agreement.error,
        same_top_class=best.agreement.same_top_class,
        rows=len(examples),
        float_operations=best.float_operations,
        method=best.method,
        failed=failures,
    )
    if record.error > _NOTABLE_ERROR:
        warnings.warn(
            f"The outputs of {path} are off by {record.error:.2f} of their standard deviation, "
            f"which can cost points of accuracy. Score the file on your test rows. "
            f"{_advice(best, on_random_rows)}",
            stacklevel=2,
        )
    storage.write(path, best.runtime.content)
    return record


def _runtime_for(path: str) -> type[Runtime]:
    kind = RUNTIMES.get(Path(path).suffix)
    if kind is None:
        raise ValueError(f"`path` must end in one of {list(RUNTIMES)}. Received: path={path!r}")
    if not files.is_remote_path(path) and not Path(path).parent.is_dir():
        raise FileNotFoundError(f"The folder {Path(path).parent} does not exist. Create it first.")
    kind.check_installed()
    return kind


def _check_exportable(model: keras.Model) -> None:
    if is_aware(model) and as_function(model) is None:
        raise ValueError(
            f"The subclassed model {model.name!r} holds a quantization-aware model. Export that "
            "one, or pass the whole float model to `quantize_aware`."
        )
    if any(map(is_stateful, parts(model))):
        raise ValueError(
            f"The model {model.name!r} has a stateful layer, and a file keeps no state. Build it "
            "with the states as inputs and outputs."
        )
    if fixed_batch_size(model) not in (None, 1):
        raise ValueError(
            f"The model {model.name!r} takes batches of {fixed_batch_size(model)}, and a file "
            "takes one example at a time. Build it with no `batch_size`, and copy the weights."
        )


def _rows(model: keras.Model, data: Any) -> tuple[list[Batch], list[Batch]]:
    """Batches to calibrate on, of which an aware model needs none, and others to check on."""
    if data is None and not is_aware(model):
        raise ValueError(
            f"The model {model.name!r} computes in float, so `export` needs `data` to find the "
            "ranges of its activations. Pass some hundreds of inputs: `export(model, path, x)`."
        )
    if data is None:
        calibrating, checking = [], checking_rows.get(model) or [_random_rows(model)]
    else:
        sample = calibration_for(model, data)
        calibrating, checking = sample.batches, sample.withheld
    shapes = {Batch(batch.x).row_shapes for batch in calibrating + checking}
    if len(shapes) > 1:
        raise ValueError(
            f"A file has fixed shapes, and the rows have several, such as {sorted(shapes)[:2]}. "
            "Pass `data` whose rows all have the shape that the device will see."
        )
    return ([], calibrating + checking) if is_aware(model) else (calibrating, checking)


def _random_rows(aware: keras.Model) -> Batch:
    """Noise whose bounds differ from row to row, within the range of each input.

    With the same bounds, a network that averages over positions would give the same for all rows.
    """
    graph, rng, arrays = Graph(aware), np.random.default_rng(0), []
    for value in graph.inputs:
        readers = [step.operation for step in graph.consumers[value]]
        rounder = next((own for own in readers if isinstance(own, RoundActivations)), None)
        shape = [size for size in value.shape[1:] if size is not None]
        if rounder is None or len(shape) < len(value.shape) - 1:
            raise ValueError(
                f"The model {aware.name!r} has an input whose shape or range it does not know, so "
                "`export` needs `data` to check the file on: `export(model, path, x)`."
            )
        lowest, highest = to_numpy(rounder.current_range())
        bounds = np.sort(rng.uniform(lowest, highest, (2, _RANDOM_ROWS, *[1] * len(shape))), axis=0)
        arrays.append(rng.uniform(bounds[0], bounds[1], (_RANDOM_ROWS, *shape)).astype("float32"))
    return Batch(keras.tree.pack_sequence_as(_structure(aware), arrays))


def _jobs(
    model: keras.Model, calibrating: list[Batch]
) -> tuple[dict[str, converter.Job], dict[str, str]]:
    """By method, what the converter is to do, and why a method is out already."""
    if is_aware(model):
        return {"aware": (converter.as_trained, model)}, {}
    stock: dict[str, converter.Job] = {"stock": (converter.stock, model)}
    try:
        aware = unrounded_copy(model, calibrating[0]).model
    except ValueError as error:  # The converter may still follow the model by itself.
        return stock, {"corrected": str(error)}
    calibrate(aware, calibrating)
    jobs: dict[str, converter.Job] = {"corrected": (converter.as_trained, aware)}
    if any(part.compute_dtype in ("float16", "bfloat16") for part in parts(model)):
        return jobs, {"stock": "the converter takes no layers in half precision"}
    return jobs | stock, {}


def _structure(model: keras.Model, inputs: Any = None) -> Any:
    """A nest like the model's inputs, with a zero for each. A subclass goes by `inputs`."""
    function = as_function(model)
    return keras.tree.map_structure(lambda leaf: 0, inputs if function is None else function.input)


def _run(
    method: str,
    converted: bytes | str,
    kind: type[Runtime],
    examples: list[Example],
    expected: list[np.ndarray],
) -> _Candidate | str:
    """The measured file, or why there is none that runs."""
    if isinstance(converted, str):
        return converted
    try:
        runtime = kind(kind.file_from(converted))
        agreement = measuring.agreement(expected, measuring.file_outputs(runtime, examples))
    except Exception as error:  # Each runtime has its own exceptions.
        return f"{type(error).__name__}: {error}"
    return _Candidate(method, converted, runtime, agreement, flatbuffer.float_operations(converted))


def _departure(
    jobs: dict[str, converter.Job], candidates: dict[str, _Candidate], batch: Batch
) -> str:
    method = next((method for method in candidates if method != "stock"), None)
    if method is None:
        return "Its layers cannot be compared one by one."
    _, aware = jobs[method]
    with nullcontext() if method == "aware" else in_float(aware):
        found = measuring.first_departure(aware, candidates[method].converted, batch)
    if found is None:
        return "Its int8 tensors agree in LiteRT, so it departs after the last of them."
    return f"It first departs at the layer {found[0]!r}, with an error of {found[1]:.2f}."


def _advice(best: _Candidate, on_random_rows: bool) -> str:
    if on_random_rows:
        return "That was on random inputs, which may mislead: pass real ones as `data`."
    if best.method == "aware":
        return "`layers=` of `quantize_aware` leaves sensitive layers in float."
    return (
        "Train the model to bear the rounding: `aware = quantize_aware(model, data)`, then "
        "`aware.fit(...)` and `export(aware, path)`. `layers=` there leaves parts in float, which "
        "a last layer needs if its outputs differ widely in scale."
    )
