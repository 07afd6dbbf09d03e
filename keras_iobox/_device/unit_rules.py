"""The rules by which units are removed from a quantization-aware model."""

import functools
from dataclasses import dataclass
from typing import Any

import keras

from keras_iobox._device.layers import RoundActivations, RoundWeights
from keras_iobox._graph import weighted_rules  # noqa: F401  (has the rules of the inner layers)
from keras_iobox._graph.flow import Flow
from keras_iobox._graph.geometry import describe
from keras_iobox._graph.readers import Reader
from keras_iobox._graph.rules import rule, rule_for
from keras_iobox._keras_internals.layers import replaced


@rule(RoundActivations)
def _round_activations(layer: RoundActivations, flow: Flow) -> None:
    """No channel counts as constant: a reader that absorbed one would get other steps."""
    if channels := flow.channels():
        flow.output(flow.remark(channels.slots, False), channels.axis)


@rule(RoundWeights)
def _round_weights(wrapper: RoundWeights, flow: Flow) -> None:
    """The rule of the layer inside, with the normalization's weights going with its outputs."""
    layer = wrapper.layer
    width_key = describe(layer, layer.kernel).width_key
    slots = flow.new(layer.bias.shape[0])

    def narrowed(width: int) -> dict[str, Any]:
        inner = wrapper.get_config()["layer"]
        return {"layer": inner | {"config": inner["config"] | {width_key: width}}}

    if width_key:  # Said first, this counts in place of what the inner rule says of the config.
        flow.resize(slots, narrowed)
    inner_rule = rule_for(layer)
    assert inner_rule is not None
    with replaced(flow, "add_reader", functools.partial(_add_wrapped, flow, wrapper)):
        inner_rule(layer, flow)
    flow.tie(slots, flow.input(value=flow.step.outputs[0]))
    for variable in wrapper.normalization.weights if wrapper.normalization else ():
        flow.carry(variable, slots)


@dataclass(eq=False, kw_only=True)
class _WrappedReader(Reader):
    """A refit must stop before the wrapper, which folds and rounds the kernel that it solves."""

    wrapper: RoundWeights

    @property
    def layer(self) -> keras.Layer:
        return self.wrapper


def _add_wrapped(flow: Flow, wrapper: RoundWeights, reader: Reader) -> None:
    Flow.add_reader(flow, _WrappedReader(**vars(reader), wrapper=wrapper))
