"""Which of an ONNX graph's int8 tensors become uint8, with the same values, for ONNX Runtime."""

from typing import Any

import numpy as np

_OFFSET = 128
# An x86 processor without VNNI adds pairs of uint8 * int8 products in 16 bits, which saturate:
# 2 * 255 * 64 is the most that fits. Products of two uint8 are added in 32 bits.
_LARGEST_SAFE_LEVEL = 64


def make_unsigned(graph: Any) -> None:
    """All activations, which x86 would else run in float, and the weights that could saturate."""
    from onnx import numpy_helper

    constants = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    unsigned: dict[str, np.ndarray] = {}

    def shift(node: Any, place: int) -> None:
        levels = constants[node.input[place]]
        node.input[place] += "_unsigned"
        unsigned[node.input[place]] = (levels.astype(int) + _OFFSET).astype(np.uint8)

    activations: set[str] = set()
    for node in graph.node:
        has_levels = node.op_type == "QuantizeLinear" or activations.intersection(node.input)
        if has_levels and node.op_type not in ("DequantizeLinear", "Shape"):
            activations.update(node.output)
        if has_levels and node.op_type in ("QuantizeLinear", "DequantizeLinear"):
            shift(node, 2)
        elif node.op_type == "DequantizeLinear" and _may_saturate(constants.get(node.input[0])):
            shift(node, 0)
            shift(node, 2)
    read = {name for node in graph.node for name in node.input}
    for tensor in [own for own in graph.initializer if own.name not in read]:
        graph.initializer.remove(tensor)
    graph.initializer.extend(numpy_helper.from_array(unsigned[name], name) for name in unsigned)
    graph.ClearField("value_info")


def _may_saturate(levels: np.ndarray | None) -> bool:
    if levels is None or levels.dtype != np.int8:
        return False
    return np.abs(levels, dtype=int).max() > _LARGEST_SAFE_LEVEL
