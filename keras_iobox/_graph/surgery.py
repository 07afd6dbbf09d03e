"""Building a narrower copy of a model."""

import warnings
from typing import Any

import keras
import numpy as np

from keras_iobox._arguments import list_reasons
from keras_iobox._data import to_numpy
from keras_iobox._graph.blocks import has_own_code
from keras_iobox._graph.branches import constant_branches
from keras_iobox._graph.copying import check_independent, compile_like
from keras_iobox._graph.dead_units import find_dead
from keras_iobox._graph.equivalence import check_copy, difference, probe_inputs
from keras_iobox._graph.graph import is_plain_graph
from keras_iobox._graph.layers import kernels, non_finite
from keras_iobox._graph.skipping import with_layers_skipped
from keras_iobox._graph.surgeon import Surgeon
from keras_iobox._graph.trial import pin_what_fails, tried_copy
from keras_iobox._graph.units import Units


def remove_dead_units(model: keras.Model) -> keras.Model:
    """A new, narrower model that predicts what `model` predicts.

    A unit is dead if every weight that reads it is zero, or if its value is a constant that the
    next layer can absorb. The weights decide, so the model may have been pruned by any tool. A
    dead unit stays only where its removal would break a pattern of `PruneWeights((m, n))`. A
    residual branch that is a constant goes as a whole.

    Names, dtypes, frozen flags, regularizers and constraints carry over, and the copy is
    compiled like the original, with a fresh optimizer. `model` is left as it is.

    Raises:
        ValueError: If the copy's outputs for some random inputs are not the original's, in
            inference or in training.

    Example:

    ```python
    model.fit(x, y, epochs=20, callbacks=[iobox.PruneHiddenUnits(x, fraction=0.5)])
    small = iobox.remove_dead_units(model)
    ```
    """
    check_built(model)
    inputs = probe_inputs(model)
    if inputs is None and not is_plain_graph(model):
        warnings.warn(
            f"The subclassed model {model.name!r} rejects made-up inputs, so its inside cannot be "
            "followed and its copy keeps every unit. `prune_units` and `PruneHiddenUnits` can "
            "follow it, on their `data`.",
            stacklevel=2,
        )
    small = without_constant_branches(narrow_copy(model, inputs), inputs)
    for training in () if inputs is None else (False, True):
        check_copy(model, small, inputs, training)
    return small


def narrow_copy(model: keras.Model, inputs: Any = None) -> keras.Model:
    """A copy that is compiled alike, and has no dead unit that can be removed.

    `inputs` are the model's `probe_inputs`, if they are at hand.
    """
    units = Units(model, inputs)
    twin, problem = _without_dead_units(units)
    if twin is None and (failed := pin_what_fails(units, ~find_dead(units)[0])):
        warnings.warn(
            f"Some dead units of {model.name!r} stay.{list_reasons(failed)}", stacklevel=3
        )
        twin, problem = _without_dead_units(units)
    if twin is None:
        raise ValueError(
            f"The dead units of the model {model.name!r} cannot be removed: {problem}. Look for a "
            "custom layer whose `get_config` leaves out a setting, or for a mistake in a rule of "
            "`register_rule`."
        )
    return _finished(model, twin)


def _without_dead_units(units: Units) -> tuple[keras.Model | None, str | None]:
    """The copy, or why there is none. It is tried if it rests on more than the rules."""
    alive, shifts = find_dead(units)
    if all(alive[group.units].all() for group in units.groups_in_code()):
        return Surgeon(units, alive, shifts).copy(), None
    return tried_copy(units, alive, shifts, [])


def without_constant_branches(model: keras.Model, inputs: Any = None) -> keras.Model:
    """A copy that has x + c wherever `model` has x + f(x) with a constant f; or `model` itself."""
    small = model
    if is_plain_graph(small) and _has_an_empty_kernel(small):
        small = _with_sums_replaced(Units(small, inputs, open_blocks=False)) or small
    if has_own_code(small) and _has_an_empty_kernel(small):
        small = with_layers_skipped(Units(small, inputs)) or small
    if small is not model and model.compiled:
        compile_like(small, model)
    return small


def _has_an_empty_kernel(model: keras.Model) -> bool:
    return not all(to_numpy(kernel.variable).any() for kernel in kernels(model))


def _with_sums_replaced(units: Units) -> keras.Model | None:
    if not (constants := constant_branches(units)):
        return None
    try:
        twin = Surgeon(units, np.ones(units.count, bool), {}, constants).copy()
    except ValueError:  # Only the branch used some input of a nested model.
        return None
    # Under a mask, a sum leaves out padded positions.
    return None if difference(units.model, twin, units.probe) else twin


def whole_copy(model: keras.Model) -> keras.Model:
    """An independent copy that keeps every unit, and is compiled alike."""
    units = Units(model, open_blocks=False)
    return _finished(model, Surgeon(units, np.ones(units.count, bool), {}).copy())


def _finished(model: keras.Model, twin: keras.Model) -> keras.Model:
    check_independent(model, twin)
    if model.compiled:
        compile_like(twin, model)
    return twin


def check_built_and_finite(model: Any) -> None:
    check_built(model)
    if broken := non_finite(model):
        raise ValueError(
            f"The weights must be finite, but {broken[0]} holds NaN or infinite values. "
            "Train the model again."
        )


def check_built(model: Any, argument: str = "model") -> None:
    if not isinstance(model, keras.Model):
        raise TypeError(f"`{argument}` must be a Keras 3 model. Received: {type(model)}")
    if not model.built:
        raise ValueError(
            f"The model {model.name!r} is not built, so it has no weights yet. "
            "Fit it, call it on data, or give it a `keras.Input`."
        )
