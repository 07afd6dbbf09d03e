"""The two runtimes: making a file for each from the converter's, and running it."""

import importlib.util
import io
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from typing import Any, ClassVar

import numpy as np

from keras_iobox._device import flatbuffer
from keras_iobox._device.onnx_levels import make_unsigned
from keras_iobox._files.storage import scratch_folder

# A model's inputs for one example: flat, each with a batch axis of length one.
type Example = list[np.ndarray]

_OPSET = 17  # Steps for each channel need 13.
_INT8 = np.iinfo(np.int8)


class Runtime:
    """A file that is open in its runtime, on one thread. A call takes and gives real numbers."""

    modules: ClassVar[tuple[str, ...]]

    def __init__(self, content: bytes) -> None:
        self.content = content

    @staticmethod
    def file_from(converted: bytes) -> bytes:
        """The file to ship, from a `.tflite` with float inputs and outputs."""
        raise NotImplementedError

    def __call__(self, example: Example) -> list[np.ndarray]:
        raise NotImplementedError

    def repeat(self) -> None:
        """Run the last example again, with no conversion of its inputs and outputs."""
        raise NotImplementedError

    @classmethod
    def check_installed(cls) -> None:
        if missing := [name for name in cls.modules if importlib.util.find_spec(name) is None]:
            raise ImportError(
                f"`export` needs {' and '.join(missing)} for this format. "
                'In the clone of keras_iobox, run `pip install ".[export]"`.'
            )


class LiteRT(Runtime):
    modules = ("ai_edge_litert", "cloudpickle")

    def __init__(self, content: bytes) -> None:
        from ai_edge_litert.interpreter import Interpreter

        super().__init__(content)
        self._interpreter = Interpreter(model_content=content, num_threads=1)
        self._interpreter.allocate_tensors()
        self._inputs = self._interpreter.get_input_details()
        self._outputs = self._interpreter.get_output_details()

    @staticmethod
    def file_from(converted: bytes) -> bytes:
        return flatbuffer.for_a_device(converted)

    def __call__(self, example: Example) -> list[np.ndarray]:
        for tensor, values in zip(self._inputs, example, strict=True):
            step, zero_point = tensor["quantization"]
            if step:
                values = np.clip(np.rint(values / step) + zero_point, _INT8.min, _INT8.max)
            self._interpreter.set_tensor(tensor["index"], values.astype(tensor["dtype"]))
        self.repeat()
        return [self._read(tensor) for tensor in self._outputs]

    def repeat(self) -> None:
        self._interpreter.invoke()

    @property
    def output_steps(self) -> list[float]:
        """Zero for an output that is not rounded."""
        return [tensor["quantization"][0] for tensor in self._outputs]

    def _read(self, tensor: dict[str, Any]) -> np.ndarray:
        values = self._interpreter.get_tensor(tensor["index"])
        step, zero_point = tensor["quantization"]
        return (values.astype(np.float32) - zero_point) * np.float32(step) if step else values


class Onnx(Runtime):
    modules = (*LiteRT.modules, "onnxruntime", "tf2onnx")

    def __init__(self, content: bytes) -> None:
        import onnxruntime

        super().__init__(content)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        options.log_severity_level = 3  # Errors only.
        self._session = onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])
        self._names = [tensor.name for tensor in self._session.get_inputs()]

    @staticmethod
    def file_from(converted: bytes) -> bytes:
        import tf2onnx

        with scratch_folder() as folder, quietly():
            path = folder / "model.tflite"
            flattened = flatbuffer.with_flat_dense_inputs(converted)
            path.write_bytes(flatbuffer.with_short_names(flattened))
            model, _ = tf2onnx.convert.from_tflite(str(path), opset=_OPSET)
        if unknown := {node.op_type for node in model.graph.node if node.op_type[:4] == "TFL_"}:
            raise ValueError(
                f"tf2onnx has no ONNX form of {sorted(unknown)}. Export to `.tflite`, or replace "
                "the layers that use these."
            )
        model.graph.doc_string = ""  # It holds the scratch file's path.
        make_unsigned(model.graph)
        return model.SerializeToString()

    def __call__(self, example: Example) -> list[np.ndarray]:
        self._feed = dict(zip(self._names, example, strict=True))
        return self._session.run(None, self._feed)

    def repeat(self) -> None:
        self._session.run(None, self._feed)


RUNTIMES: dict[str, type[Runtime]] = {".tflite": LiteRT, ".onnx": Onnx}


@contextmanager
def quietly() -> Iterator[None]:
    """The converters log their progress and deprecations, on which a user cannot act."""
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(), redirect_stdout(io.StringIO()):
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(before)
