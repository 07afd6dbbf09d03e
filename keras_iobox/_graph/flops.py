"""How often each weight is used in a forward pass, which gives FLOPs at any width."""

import functools
import inspect
import math
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import keras

from keras_iobox._data import fixed_batch_size, is_text
from keras_iobox._graph.geometry import Call, Shape, geometry_of
from keras_iobox._graph.layers import Kernel, kernels
from keras_iobox._graph.probes import together
from keras_iobox._keras_internals.layers import on_call


class _Traced(keras.Layer):
    """Keras infers this layer's output by tracing `run`, so nothing is computed."""

    def __init__(self, run: Callable[[Any], Any]) -> None:
        super().__init__(name="traced", autocast=False)
        self._run = run

    def call(self, inputs: Any) -> Any:
        return self._run(inputs)


def multiplications(model: keras.Model, inputs: Any) -> dict[int, float]:
    """For each kernel (by id), the multiply-adds of one example for each of its weights.

    `inputs` needs only shapes and dtypes.
    """
    rows = fixed_batch_size(model) or 1
    uses: dict[int, float] = defaultdict(float)
    time_steps: dict[int, int] = {}

    def count(own: list[Kernel], call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        outputs = call(*args, **kwargs)
        arguments = inspect.signature(call).bind(*args, **kwargs).arguments
        leaves = keras.tree.flatten(list(arguments.values()))
        shapes = [_shape(leaf, rows) for leaf in leaves if hasattr(leaf, "shape")]
        seen = Call(shapes, _shape(keras.tree.flatten(outputs)[0], rows), arguments | kwargs)
        for kernel in own:
            repeats = math.prod(time_steps.get(id(p.layer), 1) for p in kernel.layer_path.parents)
            uses[id(kernel.variable)] += geometry_of(kernel).multiply_adds(seen) * repeats
        return outputs

    def one_step(wrapper: Any, call: Any, inputs: Any, **kwargs: Any) -> Any:
        """TimeDistributed calls its layer once or once a step, depending on the backend."""
        time_steps[id(wrapper)] = inputs.shape[1]
        result = wrapper.layer.call(inputs[:, 0])
        return keras.ops.repeat(keras.ops.expand_dims(result, 1), inputs.shape[1], axis=1)

    def run(tensors: Any) -> Any:
        uses.clear()  # A backend may trace more than once.
        return model(tensors)

    def spec(tensor: Any) -> keras.KerasTensor:
        dtype = "string" if is_text(tensor) else tensor.dtype
        return keras.KerasTensor((rows, *tensor.shape[1:]), dtype)

    by_owner = defaultdict(list)
    for kernel in kernels(model):
        by_owner[id(kernel.layer_path.owner)].append(kernel)
    probes = []
    for own in by_owner.values():
        place = own[0].layer_path
        probes.append(on_call(place.owner, functools.partial(count, own)))
        for wrapper in place.inside(keras.layers.TimeDistributed):
            probes.append(on_call(wrapper, functools.partial(one_step, wrapper)))
    with together(probes):
        _Traced(run).compute_output_spec(keras.tree.map_structure(spec, inputs))
    return {key: total / rows for key, total in uses.items()}


def _shape(tensor: Any, rows: int) -> Shape:
    """Splitting text hides the number of rows, and may leave the length open."""
    return tuple(size or (math.nan if axis else rows) for axis, size in enumerate(tensor.shape))
