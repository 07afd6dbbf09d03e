"""The one place that leans on undocumented Keras behaviour.

`tests/test_keras_internals.py` fails when Keras changes any of it.
"""

import copy
import functools
import inspect
import math
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import keras
import numpy as np
from keras.src.backend.common import masking
from keras.src.saving import serialization_lib
from keras.src.trainers.data_adapters import get_data_adapter
from keras.src.utils import file_utils

# Checkpoints and backups may be remote; this reaches them as Keras does.
files = file_utils
_watching_variables = threading.RLock()


def _callers_locals() -> Iterator[dict[str, Any]]:
    frame = inspect.currentframe()
    while frame is not None:
        yield frame.f_locals
        frame = frame.f_back


def calling_list(callback: keras.callbacks.Callback) -> keras.callbacks.CallbackList | None:
    """The list that is calling `callback`: Keras offers no route to sibling callbacks."""
    for names in _callers_locals():
        caller = names.get("self")
        if isinstance(caller, keras.callbacks.CallbackList) and callback in caller.callbacks:
            return caller
    return None


def training_batch() -> tuple[Any, Any, Any]:
    """The inputs, labels and sample weights of one batch of the `fit` that is calling."""
    for names in _callers_locals():
        if "epoch_iterator" in names:
            try:
                batch = next(_numpy_iterator(names["epoch_iterator"].data_adapter))
            finally:
                names["epoch_iterator"].reset()
            return keras.utils.unpack_x_y_sample_weight(batch)
    raise RuntimeError("The keras_iobox callbacks only run inside `model.fit`.")


def training_inputs() -> Any:
    return training_batch()[0]


def numpy_batches(x: Any, y: Any, sample_weight: Any, batch_size: int) -> tuple[Any, int | None]:
    """Batches of anything that `fit` takes, and their number if it is known."""
    # With several processes, a distribution would refuse arrays and shard anything else.
    distribution = keras.distribution.distribution()
    keras.distribution.set_distribution(None)
    try:
        adapter = get_data_adapter(x, y, sample_weight, batch_size=batch_size)
    finally:
        keras.distribution.set_distribution(distribution)
    return _numpy_iterator(adapter), adapter.num_batches


def _numpy_iterator(adapter: Any) -> Iterator[Any]:
    """Keras's own fails on a `tf.distribute` dataset, whose batches have a part a replica."""
    dataset: Any = getattr(adapter, "_dataset", None)
    if not type(dataset).__name__.startswith("DistributedDataset"):
        return iter(adapter.get_numpy_iterator())

    def joined(value: Any) -> np.ndarray:
        return np.concatenate([part.numpy() for part in getattr(value, "values", [value])])

    return (keras.tree.map_structure(joined, batch) for batch in dataset)


@contextmanager
def replaced(owner: object, name: str, value: object) -> Iterator[None]:
    """Shadow an attribute for a while, unseen by Keras's attribute tracking."""
    attributes = vars(owner)
    before = {name: attributes[name]} if name in attributes else {}
    attributes[name] = value
    try:
        yield
    finally:
        del attributes[name]
        attributes.update(before)


def new_train_function(model: keras.Model) -> Callable[..., Any]:
    """An untraced train function. The model keeps its own."""
    step = model.train_step
    if keras.backend.backend() == "jax":
        step = functools.partial(step)  # JAX caches traces by the function's identity.
    with replaced(model, "train_function", None), replaced(model, "train_step", step):
        model.make_train_function(force=True)
        return model.train_function


class _AsConstraint(keras.constraints.Constraint):
    """Keras 3.12 takes no plain function as a variable's constraint."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    def __call__(self, weights: Any) -> Any:
        return self._function(weights)


def run_next_step_with(
    model: keras.Model,
    function: Callable[..., Any],
    constraints: list[tuple[keras.Variable, Callable[..., Any]]],
) -> None:
    """Have `fit` take one step with `function`, under `constraints`.

    Both are taken back within that step, because Keras calls no hook after an exception.
    """
    own_function = model.train_function

    def step(*args: Any) -> Any:
        vars(model)["train_function"] = own_function
        own_constraints = [(variable, variable.constraint) for variable, _ in constraints]
        try:
            for variable, constraint in constraints:
                variable.constraint = _AsConstraint(constraint)
            return function(*args)
        finally:
            for variable, constraint in own_constraints:
                variable.constraint = constraint

    vars(model)["train_function"] = step


def leaf_optimizers(optimizer: Any) -> list[keras.optimizers.Optimizer]:
    """The optimizers behind loss scaling and `MultiOptimizer`."""
    optimizer = getattr(optimizer, "inner_optimizer", optimizer)
    return [] if optimizer is None else list(getattr(optimizer, "optimizers", [optimizer]))


def moving_averages(model: keras.Model) -> list[tuple[keras.Variable, keras.Variable]]:
    """Each variable that has an EMA copy, with that copy."""
    return [
        (variable, average)
        for optimizer in leaf_optimizers(model.optimizer)
        if optimizer.use_ema and optimizer.built
        for variable, average in zip(
            optimizer._trainable_variables, optimizer._model_variables_moving_average, strict=True
        )
        if average is not None
    ]


def saves_after_batch(saver: keras.callbacks.Callback, batch: int) -> bool:
    """Whether a checkpoint or backup callback is about to write."""
    return copy.copy(saver)._should_save_on_batch(batch)


def skip_save(checkpoint: Any, batch: int) -> None:
    """Count a batch as the checkpoint's own hook would, and write nothing."""
    checkpoint._should_save_on_batch(batch)


def has_seen_an_epoch(checkpoint: Any) -> bool:
    """Until it has, a checkpoint's `best` is its `initial_value_threshold`."""
    return checkpoint.monitor_op is not None


def save_checkpoint(checkpoint: keras.callbacks.ModelCheckpoint, path: str) -> None:
    """Write the model to `path` now, as the checkpoint would."""
    literal = path.replace("{", "{{").replace("}", "}}")
    with replaced(checkpoint, "save_best_only", False), replaced(checkpoint, "filepath", literal):
        checkpoint._save_model(0, None, {})


def save_orbax_step(checkpoint: Any) -> None:
    with orbax_steps_rising(checkpoint):
        checkpoint._save_checkpoint(0)
    checkpoint.wait_until_finished()


def orbax_steps_rising(checkpoint: Any) -> AbstractContextManager:
    """Orbax drops a step that is not past its latest, and each fit counts its epochs anew."""
    own_save = checkpoint._save_checkpoint

    def save(step: int, logs: Any = None) -> None:
        latest = checkpoint.checkpointer.latest
        own_save(max(step, latest.step + 1) if latest else step, logs)

    return replaced(checkpoint, "_save_checkpoint", save)


def tuner_objectives(callback: keras.callbacks.Callback) -> list[Any]:
    """What KerasTuner ranks epochs by, if this is the callback with which it keeps the best."""
    kind = type(callback)
    if not (kind.__name__ == "SaveBestEpoch" and kind.__module__.startswith("keras_tuner")):
        return []
    return getattr(callback.objective, "objectives", [callback.objective])


def child_layers(layer: keras.Layer) -> list[keras.Layer]:
    if isinstance(layer, keras.Model):
        # A Sequential also tracks the Functional that it runs on, which `layers` leaves out.
        return layer.layers
    return layer._flatten_layers(include_self=False, recursive=False)


def as_function(layer: Any) -> keras.Function | None:
    """The graph that `layer` runs, if it is a Sequential or Functional model."""
    if type(layer).__call__ is not keras.Model.__call__:
        return None
    if isinstance(layer, keras.Sequential):
        return layer._functional if type(layer).call is keras.Sequential.call else None
    runs_its_graph = isinstance(layer, keras.Function) and (
        type(layer).call.__module__ == "keras.src.models.functional"
    )
    return layer if runs_its_graph else None


def graph_calls(function: keras.Function) -> Iterator[tuple[Any, tuple, dict, list]]:
    """Each call in running order: operation, arguments, keyword arguments, flat outputs."""
    for depth in sorted(function._nodes_by_depth, reverse=True):
        for node in function._nodes_by_depth[depth]:
            if not node.is_input:
                yield node.operation, node.arguments.args, node.arguments.kwargs, node.outputs


def graph_inputs(function: keras.Function, inputs: Any) -> list[Any]:
    """`inputs` as the model would see them: flat, in its order, dtypes and ranks."""
    return function._standardize_inputs(inputs)


def compile_arguments(model: keras.Model) -> dict[str, Any]:
    """What `compile` was given. The public config would need custom losses to be registered."""
    return dict(model._compile_config.config)


def untrack(layer: keras.Layer, variable: keras.Variable) -> None:
    """Take a weight off a layer that is not built yet."""
    layer._untrack_variable(variable)


@contextmanager
def before_each_variable(check: Callable[[int], None]) -> Iterator[None]:
    """Call `check` with the bytes of each variable that this thread is about to allocate."""
    thread = threading.get_ident()

    def validate(variable: keras.Variable, shape: Any) -> tuple[int, ...]:
        shape = own(variable, shape)
        # JAX and PyTorch validate the shape again once the value exists.
        if threading.get_ident() == thread and getattr(variable, "_shape", None) is None:
            check(math.prod(shape) * np.dtype(variable._dtype).itemsize)
        return shape

    owner = next(base for base in keras.Variable.__mro__ if "_validate_shape" in vars(base))
    with _watching_variables:
        own, owner._validate_shape = owner._validate_shape, validate
        try:
            yield
        finally:
            owner._validate_shape = own


def squared_gradients(model: keras.Model, variable: keras.Variable) -> keras.Variable | None:
    """The running squares by whose root Adam and its kin divide the steps of `variable`."""
    for optimizer in leaf_optimizers(model.optimizer):
        squares = getattr(optimizer, "_velocities", None) or getattr(optimizer, "_accumulators", [])
        for own, square in zip(optimizer._trainable_variables, squares, strict=False):
            if own is variable:
                return square
    return None


def higher_is_better(model: keras.Model, metric: str) -> bool | None:
    """Which way a compiled metric points, if Keras knows."""
    stopper = keras.callbacks.EarlyStopping(metric)
    stopper.set_model(model)
    try:
        stopper._set_monitor_op()
    except ValueError:
        return None
    return stopper.monitor_op is keras.ops.greater


def with_mask_of(source: Any, tensor: Any) -> Any:
    """`tensor`, carrying the mask of `source` to losses and metrics."""
    if (mask := masking.get_keras_mask(source)) is not None:
        masking.set_keras_mask(tensor, mask)
    return tensor


@contextmanager
def one_copy_each(layers: Iterable[keras.Layer]) -> Iterator[None]:
    """However many configs hold one of `layers`, they deserialize to one copy, Lambdas too."""
    with serialization_lib.ObjectSharingScope(), serialization_lib.SafeModeScope(False):
        for layer in layers:  # Only an object that was met before gets an id in its config.
            serialization_lib.record_object_after_serialization(layer, {"module": None})
        yield


def known_copy(layer: keras.Layer) -> keras.Layer | None:
    return serialization_lib.get_shared_object(id(layer))


def remember_copy(layer: keras.Layer, twin: keras.Layer) -> None:
    serialization_lib.record_object_after_deserialization(twin, id(layer))
