"""The table of rules, one for each layer type, and the walk that applies them."""

from collections.abc import Callable
from typing import Any

import keras

from keras_iobox._graph.flow import DependencyGraph, Flow
from keras_iobox._graph.graph import Graph
from keras_iobox._graph.layers import parts, unsupported
from keras_iobox._keras_internals.layers import is_cached_attention, op_name, original_class

type Rule = Callable[[Any, Flow], None]

# By exact class, since a subclass may compute anything. `keras.ops` classes are private: by name.
_RULES: dict[type | str, Rule] = {}


def rule(*kinds: type | str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        _RULES.update(dict.fromkeys(kinds, function))
        return function

    return register


def register_rule(layer_class: type[keras.Layer], function: Rule) -> None:
    """Let units be removed from a custom layer, before it, or through it.

    Args:
        layer_class: The custom layer's class. Subclasses need their own rule.
        function: `function(layer, flow)`, which says through a `Flow` where the channels go.

    Example:

    ```python
    def layer_scale_rule(layer, flow):
        slots = flow.input(axis=-1)
        flow.carry(layer.gamma, slots)
        flow.output(slots, axis=-1)

    def linear_rule(layer, flow):
        units = flow.make("units")
        flow.read(layer.kernel, bias=layer.bias, units=units)
        flow.output(units)

    iobox.register_rule(LayerScale, layer_scale_rule)
    iobox.register_rule(Linear, linear_rule)
    ```
    """
    if not (isinstance(layer_class, type) and issubclass(layer_class, keras.Layer)):
        raise ValueError(
            f"`layer_class` must be a subclass of `keras.Layer`. Received: {layer_class!r}"
        )
    if not callable(function):
        raise ValueError(f"`function` must be callable as (layer, flow). Received: {function!r}")

    def cautious(layer: keras.Layer, flow: Flow) -> None:
        function(layer, flow)
        channels = flow.channels(flow.step.outputs[0])
        if flow.made is not None and (channels is None or channels.axis != -1):
            raise ValueError(
                f"The rule for {flow.label} makes units, but does not declare them. End it with "
                "`flow.output(units)`."
            )
        if channels is not None:
            # The layer may blend in another input, so a constant channel need not stay so.
            flow.output(flow.remark(channels.slots, False), channels.axis)

    _RULES[layer_class] = cautious


def rule_for(operation: Any) -> Rule | None:
    kind = original_class(operation)
    if is_cached_attention(kind):
        kind = keras.layers.MultiHeadAttention
    return _RULES.get(op_name(operation) or kind)


def apply_rules(graph: Graph) -> DependencyGraph:
    """Apply the rules to each call, and pin whatever none of them vouches for."""
    dependencies = DependencyGraph()
    opaque_weights = dict(graph.unseen)
    for step in graph.steps:
        flow, operation = Flow(dependencies, step), step.operation
        reason = f"{flow.label} needs its full width"
        if problem := why_opaque(operation):
            reason += f": {problem}"
            opaque_weights.update(dict.fromkeys(map(id, getattr(operation, "weights", [])), reason))
        elif function := rule_for(operation):
            function(operation, flow)
        dependencies.pins += [
            (dependencies.channels[value].slots, reason)
            for value in step.inputs
            if value in dependencies.channels and value not in flow.described
        ]
    outputs = [(value, "it is an output of the model") for value in graph.outputs]
    dependencies.pins[:0] = [
        (dependencies.channels[value].slots, reason)
        for value, reason in outputs + graph.fixed
        if value in dependencies.channels
    ]
    dependencies.pins += [
        (carried.slots, opaque_weights[id(carried.variable)])
        for carried in dependencies.carried.values()
        if id(carried.variable) in opaque_weights
    ]
    return dependencies


def why_opaque(operation: Any) -> str | None:
    """Why no rule can say where the channels of a layer or operation go, if none can."""
    if isinstance(operation, keras.Layer):
        for part in parts(operation):
            if problem := unsupported(part):
                return problem
    if rule_for(operation) is not None:
        return None
    if isinstance(operation, keras.Model):
        return "it is a subclassed model, and no inputs could be made up to follow it with"
    if type(operation).__name__.endswith("Normalization"):
        return "it normalizes across channels"
    return "no rule describes it (see `register_rule`)"
