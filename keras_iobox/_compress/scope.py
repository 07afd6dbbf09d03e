"""What `compress` may change in its private copy of a model.

In that copy, and in the narrower ones made from it, a variable's `trainable` says whether it may
change, which is what pruning, rounding and fine-tuning go by. The layers keep the user's flags, so
a frozen BatchNormalization stays in inference mode.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import keras

from keras_iobox._graph.layers import LayerChoice, as_choice, chosen, own_weights, parts, walk
from keras_iobox._graph.surgery import whole_copy
from keras_iobox._keras_internals.layers import lora_settings
from keras_iobox._keras_internals.lora import merge_lora


class Scope:
    """The weights of the chosen `layers` of the user's `model`, be they frozen or not."""

    def __init__(self, model: keras.Model, layers: LayerChoice) -> None:
        wanted = chosen(model, as_choice(layers))
        self._left_out = {path for path, layer in _by_path(model) if id(layer) not in wanted}
        self._is_frozen = not model.trainable
        self._users_weights = {id(weight) for weight in model.weights}
        self._users_layers = {id(layer) for layer in parts(model)}
        # What was trainable and may not change: a layer's path, and its own or a weight's name.
        self._held: set[tuple[str, str]] = set()

    def with_adapters_merged(self, model: keras.Model) -> keras.Model:
        """A copy of the user's `model` if a chosen layer has LoRA, or else that model itself."""

        def adapted(own: keras.Model) -> list[keras.Layer]:
            layers = (layer for path, layer in _by_path(own) if path not in self._left_out)
            return [each for each in layers if lora_settings(each) and not each.quantization_mode]

        if not adapted(model):
            return model
        twin = whole_copy(model)
        for layer in adapted(twin):
            if id(layer) not in self._users_layers:
                merge_lora(layer)
        return twin

    def apply(self, twin: keras.Model) -> dict[str, str]:
        """Set the flags of a private copy. Gives why some layers may not change, by path."""
        learned, reasons = _learned_if_unfrozen(twin), {}
        # `fit` trains nothing of a model that is itself frozen.
        inside = [*parts(twin)[1:], *twin.weights]
        _set([(twin, True), *((owner, owner.trainable) for owner in inside)])
        for path, layer in _by_path(twin):
            weights = own_weights(layer)
            if any(id(weight) in self._users_weights for weight in weights):
                reasons[path] = "it is frozen, and a layer takes it from a global or a closure"
            elif path in self._left_out:
                reasons[path] = "it is not in `layers`"
                # A normalization's statistics follow the data unless the layer itself is frozen.
                norms = [layer] if isinstance(layer, keras.layers.BatchNormalization) else []
                for owner in (own for own in (*weights, *norms) if own.trainable):
                    self._held.add((path, owner.name))
                    owner.trainable = False
            elif not layer.trainable or (layer is twin and self._is_frozen):
                for weight in weights:
                    weight.trainable = id(weight) in learned
        return reasons

    def restore(self, model: keras.Model) -> None:
        """Give a copy the user's flags again, for good."""
        _set(self._users_flags(model))

    def as_given(self, model: keras.Model) -> AbstractContextManager:
        """A copy has the user's flags in this block, so its loss has the user's penalties."""
        return _flagged(model, self._users_flags(model))

    def _users_flags(self, model: keras.Model) -> list[tuple[Any, bool]]:
        flags: list[tuple[Any, bool]] = []
        for path, layer in _by_path(model):
            is_trainable = layer.trainable or (path, layer.name) in self._held
            if layer is model and self._is_frozen:
                is_trainable = False
            flags.append((layer, is_trainable))
            for weight in own_weights(layer):
                was_trainable = weight.trainable or (path, weight.name) in self._held
                flags.append((weight, is_trainable and was_trainable))
        return flags


def _by_path(model: keras.Model) -> list[tuple[str, keras.Layer]]:
    return [("", model), *((place.path, place.layer) for place in walk(model))]


def _learned_if_unfrozen(model: keras.Model) -> set[int]:
    """The ids of the weights that would train with every layer unfrozen: no statistic or table."""
    with _flagged(model, [(layer, True) for layer in parts(model)]):
        return {id(weight) for weight in model.trainable_weights}


def _set(flags: list[tuple[Any, bool]]) -> None:
    """A layer's flag reaches all inside it, so outer layers must come first, and variables last."""
    for owner, flag in flags:
        if owner.trainable != flag:
            owner.trainable = flag


@contextmanager
def _flagged(model: keras.Model, flags: list[tuple[Any, bool]]) -> Iterator[None]:
    """Some layers or variables of `model` have these values of `trainable` until the block ends."""
    before = [(owner, owner.trainable) for owner in (*parts(model), *model.weights)]
    try:
        _set(flags)
        yield
    finally:
        _set(before)
