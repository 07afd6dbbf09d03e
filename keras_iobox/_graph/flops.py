"""How often each weight is used in a forward pass, which gives FLOPs at any width."""

import functools
import math
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import keras

from keras_iobox._data import fixed_batch_size
from keras_iobox._graph.layers import Kernel, kernels
from keras_iobox._graph.probes import on_call, together

_ATTENTION = (keras.layers.MultiHeadAttention, keras.layers.GroupQueryAttention)


class _Traced(keras.Layer):
    """Keras infers this layer's output by tracing `run`, so nothing is computed."""

    def __init__(self, run: Callable[[Any], Any]) -> None:
        super().__init__(name="traced", autocast=False)
        self._run = run

    def call(self, inputs: Any) -> Any:
        return self._run(inputs)


def multiplications(model: keras.Model, inputs: Any) -> dict[int, float]:
    """For each kernel (by id), the multiply-adds of one example for each of its weights.

    `inputs` needs only shapes and dtypes. The two matrix products inside attention are charged
    to the query and output kernels, which they shrink with.
    """
    uses: dict[int, float] = defaultdict(float)
    by_layer: dict[int, tuple[keras.Layer, list[Kernel]]] = {}
    for kernel in kernels(model):
        layer = kernel.place.owner
        by_layer.setdefault(id(layer), (layer, []))[1].append(kernel)
    steps: dict[int, int] = {}
    rows = fixed_batch_size(model) or 1

    def sizes(tensor: Any) -> tuple:
        """Splitting text hides the number of rows, and may leave the length open."""
        return tuple(size or (math.nan if axis else rows) for axis, size in enumerate(tensor.shape))

    def count(layer: Any, own: list[Kernel], call: Any, *args: Any, **kwargs: Any) -> Any:
        outputs = call(*args, **kwargs)
        names = ("query", "value") if isinstance(layer, _ATTENTION) else ()
        given = [*args, *(kwargs[name] for name in names[len(args) :]), *kwargs.values()]
        shapes = [sizes(t) for t in keras.tree.flatten(given) if hasattr(t, "shape")]
        result = sizes(keras.tree.flatten(outputs)[0])
        for kernel in own:
            repeats = math.prod(steps.get(id(place.layer), 1) for place in kernel.place.parents)
            uses[id(kernel.variable)] += _uses(layer, kernel, shapes, result) * repeats
        return outputs

    def distribute(layer: Any, call: Any, inputs: Any, **kwargs: Any) -> Any:
        """TimeDistributed calls its layer once or once a step, depending on the backend."""
        steps[id(layer)] = inputs.shape[1]
        result = layer.layer.call(inputs[:, 0])
        return keras.ops.repeat(keras.ops.expand_dims(result, 1), inputs.shape[1], axis=1)

    def run(tensors: Any) -> Any:
        uses.clear()  # A backend may trace more than once.
        return model(tensors)

    wrappers = {
        id(place.layer): place.layer
        for _, own in by_layer.values()
        for place in own[0].place.parents
        if isinstance(place.layer, keras.layers.TimeDistributed)
    }
    probes = [
        *(on_call(layer, functools.partial(count, layer, own)) for layer, own in by_layer.values()),
        *(on_call(layer, functools.partial(distribute, layer)) for layer in wrappers.values()),
    ]

    def spec(tensor: Any) -> keras.KerasTensor:
        is_text = getattr(tensor.dtype, "kind", "") in ("O", "S", "U")
        return keras.KerasTensor((rows, *tensor.shape[1:]), "string" if is_text else tensor.dtype)

    specs = keras.tree.map_structure(spec, inputs)
    with together(probes):
        _Traced(run).compute_output_spec(specs)
    return {key: count / rows for key, count in uses.items()}


def _uses(layer: Any, kernel: Kernel, inputs: list[tuple], output: tuple) -> float:
    shape = kernel.variable.shape
    if isinstance(layer, _ATTENTION):
        queries, keys = (math.prod(given[:-1]) for given in inputs[:2])
        role = kernel.place.layer.name
        if role == "query":
            return queries + queries * keys / shape[0]
        if role == "attention_output":
            return queries + queries * keys / math.prod(shape[2:])
        return keys if role in ("key", "value") else queries
    if isinstance(layer, keras.layers.RNN):
        if not hasattr(layer, "filters"):
            return math.prod(inputs[0][:-1])
        states = output[2:] if layer.return_sequences else output[1:]
        return inputs[0][1] * math.prod(states) / layer.filters
    if isinstance(layer, keras.layers.Embedding):
        return 0
    if isinstance(layer, keras.layers.EinsumDense):
        weights, made = layer.equation.split(",")[1].split("->")
        own = math.prod(n for n, axis in zip(shape, weights, strict=True) if axis in made)
        return math.prod(output) / own
    first = getattr(layer, "data_format", None) == "channels_first"
    positions = inputs[0] if hasattr(layer, "output_padding") else output
    return math.prod(positions) / positions[1 if first else -1] if positions else 0
