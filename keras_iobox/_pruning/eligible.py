"""Which groups of units a job may prune."""

from keras_iobox._arguments import list_reasons
from keras_iobox._graph.geometry import geometry_of
from keras_iobox._graph.layers import LayerChoice, LayerPath, chosen, kernels, walk
from keras_iobox._graph.rules import why_opaque
from keras_iobox._graph.units import Group, Units
from keras_iobox._keras_internals.layers import as_function


class NothingToPrune(ValueError):
    pass


def eligible_groups(
    units: Units, layers: LayerChoice, spares_frozen: bool = False
) -> tuple[list[Group], dict[str, str]]:
    """The groups to prune, and why each other chosen layer keeps its width."""
    wanted = chosen(units.model, layers)
    if spares_frozen:
        makers = (producer.layer for producer in units.producers)
        wanted -= {id(own) for own in makers if not any(w.trainable for w in own.weights)}
    reasons, groups = dict(units.pinned), []
    for group in units.groups:
        left_out = [units.path(p) for p in group.producers if id(p.layer) not in wanted]
        frozen = [units.path(r) for r in group.readers if not r.kernel.trainable]
        if left_out:
            reason = f"its units go only with those of {left_out[0]!r}, which is not in `layers`"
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
    narrowing = {id(reader.kernel) for reader in units.readers if reader.outputs is not None}
    others = [kernel for kernel in kernels(units.model) if id(kernel.variable) not in narrowing]
    with_units = {id(kernel.layer_path.owner) for kernel in others if geometry_of(kernel).has_units}
    out_of_reach = with_units - {id(producer.layer) for producer in units.producers}
    skipped = {}
    for place in walk(units.model):
        if id(place.layer) not in wanted or place.path in pruned:
            continue
        if place.path in reasons:
            skipped[place.path] = reasons[place.path]
        elif id(place.layer) in out_of_reach:
            skipped[place.path] = f"its units cannot be followed: {_obstacle(units, place)}"
    if not groups:
        raise NothingToPrune(
            f"No chosen layer of the model {units.model.name!r} has units that can be removed. "
            f"Choose a hidden layer.{list_reasons(skipped)}"
        )
    return groups, skipped


def _obstacle(units: Units, place: LayerPath) -> str:
    """Why no rule made units of this layer's outputs."""
    for outer in (units.model, *(parent.layer for parent in place.parents)):
        if as_function(outer) is None and id(outer) not in units.graph.opened:
            return f"it lies inside {type(outer).__name__} {outer.name!r}, which cannot be traced"
    if id(place.layer) in units.graph.opened:
        return "its own code uses its kernel"
    return why_opaque(place.layer) or "its rule keeps the number of its outputs"
