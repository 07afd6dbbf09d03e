"""Running array code where the weights are, compiled, on any backend."""

import functools
import inspect
import math
from collections.abc import Callable
from typing import Any, cast

import keras
from keras import ops

from keras_iobox._keras_internals.fit import can_use_xla

type Tensor = Any

# TensorFlow keeps this many compiled forms of a function. A large model has some dozens of shapes.
_CACHED_SHAPES = 256
# `sum_by_index` adds into about this many cells, which fit in the fastest cache.
_CELLS = 2048


def compiled[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile `function` once for each shape, with no gradients. On PyTorch it runs eagerly.

    Its positional arguments are tensors, NumPy arrays or None, in tuples if need be. Its
    keyword-only arguments are constants: each new value is compiled anew.
    """
    if keras.backend.backend() == "jax":
        import jax

        constants = inspect.getfullargspec(function).kwonlyargs
        return jax.jit(function, static_argnames=constants)
    run = _on_torch(function) if keras.backend.backend() == "torch" else _on_tensorflow(function)
    return cast(Function, functools.wraps(function)(run))


def chained[Function: Callable[..., Any]](function: Function) -> Function:
    """For a function that only calls `compiled` ones, and takes its arguments as they do.

    Each call from Python is slow on TensorFlow, so there they become one graph. They are still
    compiled apart: on a CPU, XLA's code for several results at once takes twice as long.
    """
    if keras.backend.backend() != "tensorflow":
        return function
    return cast(Function, functools.wraps(function)(_on_tensorflow(function, may_use_xla=False)))


def _as_tensors(args: tuple, convert: Callable[[Any], Tensor]) -> tuple:
    return keras.tree.map_structure(lambda arg: None if arg is None else convert(arg), args)


def _on_torch(function: Callable[..., Any]) -> Callable[..., Any]:
    import torch

    def run(*args: Any, **constants: Any) -> Any:
        if not all(arg is None or isinstance(arg, torch.Tensor) for arg in args):
            args = _as_tensors(args, ops.convert_to_tensor)
        with torch.no_grad():
            return function(*args, **constants)

    return run


def _on_tensorflow(function: Callable[..., Any], may_use_xla: bool = True) -> Callable[..., Any]:
    import tensorflow as tf

    # Left to its own cache, `tf.function` would warn of retracing at each new shape.
    @functools.lru_cache(_CACHED_SHAPES)
    def trace(specs: tuple, **constants: Any) -> Callable[..., Any]:
        bound, xla = functools.partial(function, **constants), may_use_xla and can_use_xla()
        traced = tf.function(lambda *args: bound(*args), autograph=False, jit_compile=xla)
        return traced.get_concrete_function(*specs)

    def run(*args: Any, **constants: Any) -> Any:
        tensors = _as_tensors(args, tf.convert_to_tensor)
        specs = _as_tensors(tensors, lambda tensor: tf.TensorSpec(tensor.shape, tensor.dtype))
        return trace(specs, **constants)(*tensors)

    return run


def widened(weights: Tensor) -> Tensor:
    """16-bit floats as float32, in which sums are safe."""
    return ops.cast(weights, keras.backend.result_type(weights.dtype, "float32"))


def look_up(table: Tensor, indices: Tensor) -> Tensor:
    """table[indices], for a table (K,) and int32 indices (N,)."""
    # Here `ops.take` checks and copies the indices, which takes longer than the look-up.
    if keras.backend.backend() == "torch":
        return table.index_select(0, indices)
    if keras.backend.backend() == "jax":
        return table.at[indices].get(mode="promise_in_bounds")
    return ops.take(table, indices)


def sum_by_index(values: Tensor, indices: Tensor, count: int) -> Tensor:
    """(count,) For each k, the sum of the values[i] with indices[i] = k. Both are (N,)."""
    if keras.backend.backend() == "torch":  # `ops.segment_sum` is several times slower there.
        # A GPU adds in any order. In float64, the replicas of a distributed fit still agree.
        exact = values if values.device.type == "mps" else values.double()
        return exact.new_zeros(count).index_add_(0, indices, exact).to(values.dtype)
    # Neighbours add into different cells, so that they need not wait for each other.
    lanes = math.gcd(indices.shape[0], 2 ** (max(_CELLS // count, 1).bit_length() - 1))
    spread = ops.reshape(indices, (-1, lanes)) * lanes + ops.arange(lanes, dtype="int32")
    cells = ops.segment_sum(values, ops.reshape(spread, (-1,)), count * lanes)
    return ops.sum(ops.reshape(cells, (count, lanes)), axis=1)


def scattered(weights: Tensor, stride: int) -> Tensor:
    """Every `stride`-th entry, as a vector."""
    return ops.reshape(weights, (-1,))[::stride]


def stride_for(size: int, most: float) -> int:
    """A stride that picks at most `most` of `size` entries, and that favours no row or column."""
    stride = max(math.ceil(size / most), 1)
    while math.gcd(stride, size) != 1:
        stride += 1
    return stride
