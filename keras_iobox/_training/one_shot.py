"""Applying a stage at once, to a copy of a model, with no fit."""

import warnings
from collections.abc import Callable
from typing import Any, Literal

import keras

from keras_iobox._data import (
    Batch,
    first_inputs,
    fixed_batch_size,
    has_preprocessor,
    stream,
    to_numpy,
    to_tensors,
)
from keras_iobox._graph.equivalence import check_copy, probe_inputs
from keras_iobox._graph.layers import LayerChoice, as_choice, chosen, kernels, walk
from keras_iobox._graph.probes import inference
from keras_iobox._graph.surgery import check_built_and_finite, remove_dead_units, whole_copy
from keras_iobox._methods.channel_gains import is_uneven
from keras_iobox._pruning.calibration import blaming
from keras_iobox._pruning.settings import Badness, Budget, Genetic
from keras_iobox._training.cluster_after import ClusterAfter
from keras_iobox._training.prune_units import PruneHiddenUnits
from keras_iobox._training.runner import Runner
from keras_iobox._training.siblings import Siblings
from keras_iobox._training.stage import Stage
from keras_iobox._training.state import FitState

# Rows on which gains are measured: one batch of a `fit` with its default size.
_GAIN_ROWS = 32


def prune_units(
    model: keras.Model,
    data: Any,
    *,
    method: Literal["least_squares", "badness", "genetic"] | Badness | Genetic = "least_squares",
    fraction: float | Budget | None = None,
    layers: LayerChoice = None,
    refit: bool = True,
    seed: int | None = 0,
    verbose: int = 1,
) -> keras.Model:
    """A new, narrower model, with no training. `model` is left as it is.

    It does what `PruneHiddenUnits` and then `remove_dead_units` do, and takes the former's
    arguments. The model need not be compiled, but for badness by the loss. If it is, so is the
    result. With labels in `data`, the default budget stays well within a regressor's own error.
    `verbose=1` prints what was removed, and which layers were skipped and why.

    Example:

    ```python
    narrow = iobox.prune_units(model, x, fraction=0.5)
    ```
    """
    check_built_and_finite(model)
    twin = whole_copy(model)
    stage = PruneHiddenUnits(
        data,
        method=method,
        fraction=fraction,
        layers=_in_copy(layers, model, twin),
        refit=refit,
        seed=seed,
        verbose=verbose,
    )
    _apply(stage, model, twin, lambda: next(stream(data)[0]))
    return remove_dead_units(twin)


def cluster_weights(
    model: keras.Model,
    num_clusters: int = 20,
    *,
    data: Any = None,
    layers: LayerChoice = None,
    init: Literal["optimal", "linear", "density", "kmeans++"] = "optimal",
    per_channel: bool = False,
    verbose: int = 1,
) -> keras.Model:
    """A new model whose kernels share a few values, with no training. `model` is left as it is.

    It takes the arguments of `ClusterAfter`. The model need not be compiled; if it is, so is the
    result. `verbose=1` prints what was tied, and which kernels were skipped and why.

    Args:
        data: A few inputs, in any form that `fit` takes. They show which small channels the model
            amplifies. With none, random inputs stand in, which cannot show that a real input is
            huge; a warning says so if some kernel's channels differ widely.

    Example:

    ```python
    tied = iobox.cluster_weights(model, 16)
    iobox.save_compact(tied, "model.iobox")
    ```
    """
    check_built_and_finite(model)
    twin = whole_copy(model)
    options: dict[str, Any] = {"init": init, "per_channel": per_channel, "verbose": verbose}
    stage = ClusterAfter(num_clusters, layers=_in_copy(layers, model, twin), **options)
    inputs = probe_inputs(twin) if data is None else _checked_inputs(twin, data)
    _apply(stage, model, twin, lambda: None if inputs is None else Batch(inputs))
    if data is None and init == "optimal" and stage.result is not None:
        tied = (kernel for kernel in kernels(model) if kernel.name in stage.result.kernels)
        if uneven := next((k.name for k in tied if is_uneven(to_numpy(k.variable))), None):
            warnings.warn(
                f"The channels of {uneven} differ over tenfold in size, and the small ones may "
                "matter as much as the others. Pass some inputs as `data=`, so that they get "
                "their share of the values.",
                stacklevel=2,
            )
    return twin


def _checked_inputs(model: keras.Model, data: Any) -> Any:
    with blaming("data", model), inference():
        if has_preprocessor(model):
            inputs = first_inputs(model, data)
        else:
            inputs = next(stream(data)[0]).take(slice(fixed_batch_size(model) or _GAIN_ROWS)).x
        model(to_tensors(inputs))
    return inputs


def _in_copy(layers: LayerChoice, model: keras.Model, twin: keras.Model) -> LayerChoice:
    """The choice of the layers of `twin` that stand for those chosen in `model`."""
    choice = as_choice(layers)
    if choice is None:
        return None
    wanted = chosen(model, choice)
    paths = {found.path for found in walk(model) if id(found.layer) in wanted}
    twins = {id(found.layer) for found in walk(twin) if found.path in paths}
    if id(model) in wanted:
        twins.add(id(twin))
    return lambda layer: id(layer) in twins


def _apply(
    stage: Stage, model: keras.Model, twin: keras.Model, read_batch: Callable[[], Batch | None]
) -> None:
    if (inputs := probe_inputs(model)) is not None:
        check_copy(model, twin, inputs)
    runner = Runner([stage], FitState(twin, read_batch), Siblings([]), epochs=0)
    runner.begin()
    runner.apply(0, recovered=False)
    if stage.verbosity and stage.result is not None:
        print(f"{model.name}: {stage.result.summary()}")
        for name, reason in stage.result.skipped.items():
            print(f"  skipped {name}: {reason}")
        for name, found in stage.result.adopted.items():
            print(f"  {name} came with {found}")
