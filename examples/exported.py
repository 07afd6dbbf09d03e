"""Exporting a model, and running the exported file on one example at a time."""

import contextlib
import io
import time

import numpy as np


def _export(model, path, format):
    import keras

    signature = [keras.InputSpec(shape=(1, *model.input_shape[1:]), dtype="float32")]
    with contextlib.redirect_stdout(io.StringIO()):
        model.export(str(path), format=format, input_signature=signature, verbose=False)


def litert(model, path):
    _export(model, path, "litert")
    return open_litert(path)


def onnx(model, path):
    _export(model, path, "onnx")
    return open_onnx(path)


def open_litert(path):
    """A function from an example to its outputs. An int8 file's are converted on the way."""
    from ai_edge_litert.interpreter import Interpreter

    interpreter = Interpreter(str(path), num_threads=1)
    interpreter.allocate_tensors()
    given, made = interpreter.get_input_details()[0], interpreter.get_output_details()[0]

    def run(example):
        step, zero_point = given["quantization"]
        if step:
            example = (np.rint(example / step) + zero_point).clip(-128, 127).astype("int8")
        interpreter.set_tensor(given["index"], example[None])
        interpreter.invoke()
        outputs = interpreter.get_tensor(made["index"])[0]
        step, zero_point = made["quantization"]
        return (outputs.astype("float32") - zero_point) * step if step else outputs

    return run


def open_onnx(path):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(str(path), options)
    name = session.get_inputs()[0].name
    return lambda example: session.run(None, {name: example[None]})[0][0]


def microseconds(run, examples):
    """The median latency."""
    times = []
    for example in examples:
        start = time.perf_counter()
        run(example)
        times.append(time.perf_counter() - start)
    return 1e6 * np.median(times)
