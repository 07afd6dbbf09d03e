"""What is measured and changed in the converter's `.tflite` file."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from keras_iobox._device.tflite_file import File

# The kernel's and the bias's place among the inputs, and the kernel's axis of output channels.
_WEIGHTED = {
    "CONV_2D": (1, 2, 0),
    "DEPTHWISE_CONV_2D": (1, 2, 3),
    "FULLY_CONNECTED": (1, 2, 0),
    "TRANSPOSE_CONV": (1, 3, 0),
}
_INPUT_OF = {"TRANSPOSE_CONV": 2}
_LABEL_UNIT = 2.0**-10
_BYTES = {"INT8": 1, "UINT8": 1, "BOOL": 1, "INT16": 2, "FLOAT16": 2, "INT64": 8, "FLOAT64": 8}


def label(index: int) -> float:
    """A step by which kernel number `index` can be found again."""
    return (index + 1) * _LABEL_UNIT


def set_kernel_steps(content: bytes, kernel_steps: list[np.ndarray]) -> bytes:
    """Replace each kernel's `label` by its steps. Its bias's are those times the input's step."""
    file = File(content)
    tensors, missing = file.graph.tensors, set(range(len(kernel_steps)))
    for operator in file.graph.operators:
        kind = file.kind(operator)
        if kind not in _WEIGHTED:
            continue
        kernel_at, bias_at, axis = _WEIGHTED[kind]
        kernel, inputs = (tensors[operator.inputs[i]] for i in (kernel_at, _INPUT_OF.get(kind, 0)))
        if file.dtype(kernel) != "INT8" or file.dtype(inputs) != "INT8":
            continue
        labels = np.asarray(kernel.quantization.scale) / _LABEL_UNIT - 1
        index = round(labels[0])
        if index not in missing or not np.allclose(labels, index, rtol=0, atol=1e-2):
            continue
        missing.remove(index)
        _set_steps(kernel, kernel_steps[index], axis)
        if len(operator.inputs) > bias_at and operator.inputs[bias_at] >= 0:
            bias_steps = kernel_steps[index] * inputs.quantization.scale[0]
            _set_steps(tensors[operator.inputs[bias_at]], bias_steps, 0)
    if missing:
        raise ValueError(f"the converter made no int8 operation of kernel number {min(missing)}")
    return file.content()


def _set_steps(tensor: Any, steps: np.ndarray, axis: int) -> None:
    steps = steps if np.ptp(steps) else steps[:1]  # Each entry takes twelve bytes.
    tensor.quantization.scale = steps.astype(np.float32)
    tensor.quantization.zeroPoint = np.zeros(len(steps), np.int64)
    tensor.quantization.quantizedDimension = axis if len(steps) > 1 else 0


def without_fences(content: bytes) -> bytes:
    """The file in which what read `atan2(x, x)` reads x. No model has a use for that."""
    file = File(content)
    sources = {}
    for operator in [own for own in file.graph.operators if file.kind(own) == "ATAN2"]:
        if operator.inputs[0] == operator.inputs[1]:
            sources[operator.outputs[0]] = operator.inputs[0]
            file.graph.operators.remove(operator)
    for operator in file.graph.operators:
        operator.inputs = [sources.get(index, index) for index in operator.inputs]
    file.graph.outputs = [sources.get(index, index) for index in file.graph.outputs]
    return file.content()


def for_a_device(content: bytes) -> bytes:
    """The file with int8 inputs and outputs where it computes on those, and with no inner names."""
    file = File(content)
    graph = file.graph
    inputs, outputs = list(graph.inputs), list(graph.outputs)
    read = [index for operator in graph.operators for index in operator.inputs]
    for operator in list(graph.operators):
        kind, source, result = file.kind(operator), operator.inputs[0], operator.outputs[0]
        if kind == "QUANTIZE" and source in inputs and [*read, *outputs].count(source) == 1:
            inputs[inputs.index(source)] = result
        elif kind == "DEQUANTIZE" and result in outputs and result not in read:
            outputs = [source if index == result else index for index in outputs]
        else:
            continue
        graph.operators.remove(operator)
    graph.inputs, graph.outputs = inputs, outputs
    _wrap_ids_by_arithmetic(file)
    return _tidied(file, lambda index: None)


def _wrap_ids_by_arithmetic(file: File) -> None:
    """Write a lookup's where(i < 0, i + n, i) as i - n * clip(i, -1, 0).

    Arm's Vela fails on a comparison of integers.
    """
    graph = file.graph
    for less, add, select in _id_wraps(file):
        ids, rows = add.inputs[0], file.constant(add.inputs[1])
        offset = ids
        for kind, value in (("MINIMUM", 0), ("MAXIMUM", -1), ("MUL", -rows.item())):
            operands = [offset, file.add_constant(np.array(value, rows.dtype))]
            offset = file.add_tensor(graph.tensors[add.outputs[0]])
            file.insert_before(add, kind, operands, offset)
        add.inputs, add.outputs = [ids, offset], select.outputs
        graph.operators.remove(less)
        graph.operators.remove(select)


def _id_wraps(file: File) -> list[tuple[Any, Any, Any]]:
    """The three operations of each where(i < 0, i + n, i) on integers, for a constant n."""
    graph, found = file.graph, []
    makers = {index: operator for operator in graph.operators for index in operator.outputs}
    read = [*graph.outputs, *(index for operator in graph.operators for index in operator.inputs)]
    for select in [own for own in graph.operators if file.kind(own) in ("SELECT", "SELECT_V2")]:
        is_negative, wrapped, ids = select.inputs
        less, add = makers.get(is_negative), makers.get(wrapped)
        if not (less and add) or (file.kind(less), file.kind(add)) != ("LESS", "ADD"):
            continue
        is_integer = file.dtype(graph.tensors[ids]) in ("INT32", "INT64")
        if not is_integer or not less.inputs[0] == add.inputs[0] == ids:
            continue
        threshold, rows = file.constant(less.inputs[1]), file.constant(add.inputs[1])
        has_no_other_reader = read.count(is_negative) == read.count(wrapped) == 1
        if has_no_other_reader and threshold.tolist() == [0] and rows.size == 1:
            found.append((less, add, select))
    return found


def with_activations_as_outputs(content: bytes) -> bytes:
    """The file with each int8 result as an output, since XNNPACK lets nothing else be read."""
    file = File(content)
    results = (int(index) for operator in file.graph.operators for index in operator.outputs)
    file.graph.outputs = [i for i in results if file.dtype(file.graph.tensors[i]) == "INT8"]
    return file.content()


def with_flat_dense_inputs(content: bytes) -> bytes:
    """The file with a reshape before each dense layer that would flatten its input by itself.

    tf2onnx drops the bias of such a layer.
    """
    file = File(content)
    graph = file.graph
    for dense in [own for own in graph.operators if file.kind(own) == "FULLY_CONNECTED"]:
        source, kernel = (graph.tensors[index] for index in dense.inputs[:2])
        if len(source.shape) == 2 or dense.builtinOptions.keepNumDims:
            continue
        shape = np.array([math.prod(source.shape) // kernel.shape[1], kernel.shape[1]], "<i4")
        flat = file.add_tensor(source, shape=shape, shapeSignature=None)
        file.insert_before(dense, "RESHAPE", [dense.inputs[0], file.add_constant(shape)], flat)
        dense.inputs = [flat, *dense.inputs[1:]]
    return file.content()


def with_short_names(content: bytes) -> bytes:
    """The file with a number as the name of each inner tensor. tf2onnx tells them apart by name."""
    return _tidied(File(content), lambda index: f"t{index}")


def _tidied(file: File, name: Callable[[int], str | None]) -> bytes:
    """Without what a runtime does not read. The converter's names can take a tenth of a file."""
    graph = file.graph
    _drop_unused_tensors(graph)
    _drop_unused_buffers_and_codes(file.model)
    for index, tensor in enumerate(graph.tensors):
        tensor.name = name(index)
        if tensor.quantization is not None:
            tensor.quantization.min = tensor.quantization.max = None
    for role, indices in (("input", graph.inputs), ("output", graph.outputs)):
        for number, index in enumerate(indices):
            graph.tensors[index].name = f"{role}_{number}"
    file.model.signatureDefs = None
    return file.content()


def _drop_unused_tensors(graph: Any) -> None:
    holders = [graph, *graph.operators]
    used = sorted({int(i) for holder in holders for i in (*holder.inputs, *holder.outputs)} - {-1})
    numbers = {old: new for new, old in enumerate(used)} | {-1: -1}
    graph.tensors = [graph.tensors[index] for index in used]
    for holder in holders:
        holder.inputs = [numbers[index] for index in holder.inputs]
        holder.outputs = [numbers[index] for index in holder.outputs]


def _drop_unused_buffers_and_codes(model: Any) -> None:
    """A microcontroller's firmware is built with the kernels that a file's codes list."""
    tensors = [tensor for graph in model.subgraphs for tensor in graph.tensors]
    used = {holder.buffer for holder in (*tensors, *(model.metadata or ()))}
    for index in set(range(len(model.buffers))) - used:
        model.buffers[index].data = None
    operators = [operator for graph in model.subgraphs for operator in graph.operators or ()]
    codes = sorted({operator.opcodeIndex for operator in operators})
    model.operatorCodes = [model.operatorCodes[index] for index in codes]
    for operator in operators:
        operator.opcodeIndex = codes.index(operator.opcodeIndex)


def float_operations(content: bytes) -> tuple[str, ...]:
    """The type of each operation that computes in floating point, in running order."""
    file = File(content)
    found = []
    for graph in file.model.subgraphs:
        for operator in graph.operators or ():
            dtypes = [file.dtype(graph.tensors[index]) for index in operator.outputs]
            if "FLOAT32" in dtypes and file.kind(operator) != "DEQUANTIZE":
                found.append(file.kind(operator))
    return tuple(found)


def peak_activation_bytes(content: bytes) -> int:
    """The most bytes that the tensors in use take at any one operation."""
    file = File(content)
    graph = file.graph
    first = dict.fromkeys(graph.inputs, 0)
    last: dict[int, int] = {}
    for time, operator in enumerate(graph.operators):
        first |= dict.fromkeys(operator.outputs, time)
        last |= dict.fromkeys([*operator.inputs, *operator.outputs], time)
    last |= dict.fromkeys(graph.outputs, len(graph.operators))
    in_use = np.zeros(len(graph.operators) + 1, int)
    for index, start in first.items():
        tensor = graph.tensors[index]
        numbers = 1 if tensor.shape is None else math.prod(map(int, tensor.shape))
        in_use[start : last.get(index, 0) + 1] += numbers * _BYTES.get(file.dtype(tensor), 4)
    return int(in_use.max())
