"""Which groups of units a job may prune."""

import keras

from keras_iobox._graph.layers import LayerChoice, chosen, walk
from keras_iobox._graph.units import Group, Units


class NothingToPrune(ValueError):
    pass


def eligible_groups(units: Units, layers: LayerChoice) -> tuple[list[Group], dict[str, str]]:
    """The groups to prune, and why each other chosen layer keeps its width."""
    wanted = chosen(units.model, layers)
    reasons, groups = dict(units.pinned), []
    for group in units.groups:
        left_out = [units.path(p) for p in group.producers if id(p.layer) not in wanted]
        frozen = [units.path(r) for r in group.readers if not r.kernel.trainable]
        if left_out:
            reason = f"its units are tied to those of {left_out[0]!r}, which is not in `layers`"
        elif frozen and layers is None:
            reason = (
                f"the frozen layer {frozen[0]!r} reads it; unfreeze that one, or name this one in "
                "`layers` to mask its units without a refit"
            )
        else:
            groups.append(group)
            continue
        reasons.update(dict.fromkeys(map(units.path, group.producers), reason))
    pruned = {units.path(producer) for group in groups for producer in group.producers}
    followed = {id(producer.layer) for producer in units.producers}
    skipped = {}
    for place in walk(units.model):
        if id(place.layer) not in wanted or place.path in pruned:
            continue
        if place.path in reasons:
            skipped[place.path] = reasons[place.path]
        elif (
            id(place.owner) not in followed
            and _has_units(place.layer)
            and place.layer is place.owner
        ):
            skipped[place.path] = (
                "its units cannot be followed: it is recurrent, quantized, has LoRA or a class of "
                "its own, or lies inside a custom layer or a subclassed model"
            )
    if not groups:
        details = "".join(f"\n  {name}: {reason}" for name, reason in skipped.items())
        raise NothingToPrune(
            f"No chosen layer of the model {units.model.name!r} has units that can be removed. "
            f"Choose a hidden layer of a Sequential or Functional model.{details}"
        )
    return groups, skipped


def _has_units(layer: keras.Layer) -> bool:
    return any(hasattr(layer, name) for name in ("units", "filters", "num_heads"))
