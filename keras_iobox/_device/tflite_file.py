"""A `.tflite` file as objects that can be read and changed."""

import copy
from typing import Any

import numpy as np


class File:
    """A parsed file. `graph` is its main subgraph, in the classes of LiteRT's schema."""

    def __init__(self, content: bytes) -> None:
        from ai_edge_litert import schema_py_generated
        from ai_edge_litert.tools import flatbuffer_utils

        self._schema, self._utils = schema_py_generated, flatbuffer_utils
        self.model = flatbuffer_utils.read_model_from_bytearray(bytearray(content))
        self.graph = self.model.subgraphs[0]

    def kind(self, operator: Any) -> str:
        return self._utils.opcode_to_name(self.model, operator.opcodeIndex)

    def dtype(self, tensor: Any) -> str:
        return self._utils.type_to_name(tensor.type)

    def content(self) -> bytes:
        return bytes(self._utils.convert_object_to_bytearray(self.model))

    def constant(self, index: int) -> np.ndarray:
        """A tensor's values as a vector, which is empty unless the file holds them."""
        tensor = self.graph.tensors[index]
        data = self.model.buffers[tensor.buffer].data
        return np.frombuffer(b"" if data is None else data, self.dtype(tensor).lower())

    def add_tensor(self, like: Any, **fields: Any) -> int:
        return _added(self.graph.tensors, copy.copy(like), **fields)

    def add_constant(self, values: np.ndarray) -> int:
        data = np.frombuffer(values.tobytes(), np.uint8)
        buffer = _added(self.model.buffers, self._schema.BufferT(), data=data)
        dtype = getattr(self._schema.TensorType, values.dtype.name.upper())
        return self.add_tensor(
            self._schema.TensorT(), shape=list(values.shape), type=dtype, buffer=buffer
        )

    def insert_before(self, later: Any, kind: str, inputs: list[int], output: int) -> None:
        """Add an operation whose options are the defaults."""
        number, codes = getattr(self._schema.BuiltinOperator, kind), self.model.operatorCodes
        known = [code.builtinCode for code in codes]
        if number not in known:
            fields = {"builtinCode": number, "deprecatedBuiltinCode": number}
            _added(codes, self._schema.OperatorCodeT(), **fields)
        operator = self._schema.OperatorT()
        operator.opcodeIndex = [*known, number].index(number)
        operator.inputs, operator.outputs = inputs, [output]
        self.graph.operators.insert(self.graph.operators.index(later), operator)


def _added(items: list[Any], item: Any, **fields: Any) -> int:
    vars(item).update(fields)
    items.append(item)
    return len(items) - 1
