"""Finding a model's layers and kernels, and the ones that a `layers=` argument means."""

import difflib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import keras
import numpy as np

from keras_iobox._data import to_numpy
from keras_iobox._keras_internals.layers import child_layers, lora_settings

type LayerChoice = (
    str | keras.Layer | Iterable[str | keras.Layer] | Callable[[keras.Layer], bool] | None
)

# Users think of these as one layer, though their weights live in sublayers.
_COMPOUND = (
    keras.layers.RNN,
    keras.layers.MultiHeadAttention,
    keras.layers.GroupQueryAttention,
)
# Offsets and scales can have several axes too, as an attention layer's biases do.
_NOT_KERNELS = ("bias", "alpha", "beta", "gamma", "scale")


@dataclass(frozen=True, eq=False)
class LayerPath:
    """A layer, its path from the model, and the layers around it, outermost first."""

    layer: keras.Layer
    path: str
    parents: tuple[LayerPath, ...]

    @property
    def owner(self) -> keras.Layer:
        """The layer that a user would name for this one's weights."""
        return next(iter(self.inside(*_COMPOUND)), self.layer)

    def inside(self, *classes: type) -> list[keras.Layer]:
        """The layers around this one that are of these classes."""
        return [parent.layer for parent in self.parents if isinstance(parent.layer, classes)]


@dataclass(frozen=True, eq=False)
class Kernel:
    name: str
    variable: keras.Variable
    layer_path: LayerPath


def walk(model: keras.Layer) -> list[LayerPath]:
    """Every layer inside `model`, once, each before its own sublayers."""
    seen, paths = {id(model)}, set()

    def visit(parent: keras.Layer, parents: tuple[LayerPath, ...]) -> Iterator[LayerPath]:
        for layer in child_layers(parent):
            if id(layer) not in seen:
                seen.add(id(layer))
                path = f"{parents[-1].path}/{layer.name}" if parents else layer.name
                while path in paths:
                    path += "'"
                paths.add(path)
                place = LayerPath(layer, path, parents)
                yield place
                yield from visit(layer, (*parents, place))

    return list(visit(model, ()))


def parts(layer: keras.Layer) -> list[keras.Layer]:
    """`layer`, and every layer inside it."""
    return [layer, *(place.layer for place in walk(layer))]


def own_weights(layer: keras.Layer) -> list[keras.Variable]:
    inner = {id(weight) for child in child_layers(layer) for weight in child.weights}
    return [weight for weight in layer.weights if id(weight) not in inner]


def kernels(model: keras.Model) -> list[Kernel]:
    """Every weight of two or more axes that is not an offset or a scale."""
    found: dict[int, Kernel] = {}
    names = set()
    for place in [*walk(model), LayerPath(model, model.name, ())]:
        for index, variable in enumerate(own_weights(place.layer)):
            if variable.ndim >= 2 and not variable.name.endswith(_NOT_KERNELS):
                name = f"{place.path}/{variable.name}"
                if name in names:
                    name += f"_{index}"
                names.add(name)
                found.setdefault(id(variable), Kernel(name, variable, place))
    return list(found.values())


def is_stateful(layer: keras.Layer) -> bool:
    """Whether it is a recurrent layer that keeps its states from one batch to the next."""
    return isinstance(layer, keras.layers.RNN) and layer.stateful


def unsupported(layer: keras.Layer) -> str | None:
    """Why the layer's kernel is not the matrix that it multiplies by, if it is not."""
    if getattr(layer, "quantization_mode", None):
        return "it is quantized; compress first, then quantize"
    if lora_settings(layer):
        return (
            "it has LoRA enabled; to merge the adapter, call `save_weights`, build the model "
            "again without LoRA, and call `load_weights` on that one"
        )
    return None


def as_choice(layers: LayerChoice) -> LayerChoice:
    """Check a `layers=` argument, and turn it into None, a predicate or a tuple."""
    if isinstance(layers, str | keras.Layer):
        return (layers,)
    if layers is None or (callable(layers) and not isinstance(layers, type)):
        return layers
    listed = tuple(layers) if isinstance(layers, Iterable) else ()
    if not listed or not all(isinstance(item, str | keras.Layer) for item in listed):
        raise ValueError(
            "`layers` must be layers, layer names, or a function from a layer to True or False. "
            f"Received: layers={layers!r}"
        )
    return listed


def chosen(model: keras.Model, choice: LayerChoice) -> set[int]:
    """The ids of the layers that `choice` means. A named layer brings its sublayers."""
    places = [LayerPath(model, model.name, ()), *walk(model)]
    if choice is None:
        return {id(place.layer) for place in places}
    if callable(choice):
        picked = [place for place in places if own_weights(place.layer) and choice(place.owner)]
        return {id(layer) for place in picked for layer in (place.layer, place.owner)}
    ids = set()
    for item in choice:
        matches = [p for p in places if item is p.layer or item in (p.path, p.layer.name)]
        if not matches:
            name = getattr(item, "name", str(item))
            paths = [place.path for place in places[1:]]
            raise ValueError(
                f"`layers` names {name!r}, which is not a layer of the model {model.name!r}. "
                f"Pass one of its layers, such as {difflib.get_close_matches(name, paths, 8, 0)}."
            )
        ids |= {id(layer) for match in matches for layer in parts(match.layer)}
    return ids


def non_finite(model: keras.Model) -> list[str]:
    """The paths of the weights that hold NaN or infinite values."""
    floats = (weight for weight in model.weights if keras.backend.is_float_dtype(weight.dtype))
    return [weight.path for weight in floats if not np.isfinite(to_numpy(weight)).all()]
