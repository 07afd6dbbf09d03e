"""One fit of a candidate on the training data, under the teacher."""

import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import keras

from keras_iobox._compress.data import Data
from keras_iobox._compress.distillation import Teacher
from keras_iobox._compress.progress import Progress
from keras_iobox._compress.rows import method, reset_states
from keras_iobox._compress.variables import usable_kernels
from keras_iobox._data import unpack
from keras_iobox._graph.copying import compile_like
from keras_iobox._graph.layers import Kernel, non_finite, parts
from keras_iobox._projections import plan
from keras_iobox._training.callback import StageCallback
from keras_iobox._training.rate_aware import RateAware
from keras_iobox._training.results import StageResult
from keras_iobox._training.state import FitState

# Moving statistics may lag behind the weights by this share of a fit, or by these few steps.
_MEMORY_SHARE, _SHORTEST_MEMORY = 0.02, 10


class Trainer:
    def __init__(
        self, original: keras.Model, teacher: Teacher, data: Data, progress: Progress
    ) -> None:
        self._original = original
        self._teacher, self._data, self._progress = teacher, data, progress

    def fit(
        self,
        model: keras.Model,
        optimizer: keras.optimizers.Optimizer,
        epochs: int,
        stage: RateAware | None = None,
        **options: Any,
    ) -> float | None:
        """Train `model` in place. Gives the last epoch's loss, or None if training diverged.

        `options` are those of `Teacher.teaching`.
        """
        callbacks = [keras.callbacks.TerminateOnNaN(), self._progress.on_each_epoch()]
        if stage is not None:
            callbacks.append(stage)
        elif any(plan.read(kernel.variable) for kernel in usable_kernels(model)):
            callbacks.append(_KeepPlan(None, 0, 0))
        trainee = self._teacher.teaching(model, optimizer, **options)
        fit = method(trainee, "fit")
        x, y, sample_weight = unpack(self._data.train)
        arguments = {"sample_weight": sample_weight, "verbose": 0, **self._data.fit_options}
        with warnings.catch_warnings(), _short_memory(model, epochs * self._data.steps):
            warnings.filterwarnings("ignore", "The loss is not finite")
            loss = last_loss(fit(x, y, epochs=epochs, callbacks=callbacks, **arguments).history)
        reset_states(model)
        if trainee is model:  # It is judged by the user's own loss weights, and needs no moments.
            compile_like(model, self._original)
        is_unfinished = stage is not None and stage.result is None
        return None if is_unfinished or not math.isfinite(loss) or non_finite(model) else loss


def last_loss(history: dict[str, list[float]]) -> float:
    """A `train_step` of the user's may report its losses under other names."""
    names = ["loss"] if "loss" in history else [name for name in history if "loss" in name]
    return sum(history[name][-1] for name in names)


def rate_aware[Stage: RateAware](
    kind: type[Stage], model: keras.Model, bits: float, end_epoch: float
) -> Stage:
    """A stage for the kernels that `compress` may change."""
    owners = {id(kernel.layer_path.owner) for kernel in usable_kernels(model)}
    return kind(
        bits, layers=lambda layer: id(layer) in owners, start_from_epoch=0, end_epoch=end_epoch
    )


@contextmanager
def _short_memory(model: keras.Model, steps: int) -> Iterator[None]:
    """A momentum that suits a long training would leave the statistics of the old weights."""
    norms = [own for own in parts(model) if isinstance(own, keras.layers.BatchNormalization)]
    momenta = [norm.momentum for norm in norms]
    for norm in norms:
        norm.momentum = min(norm.momentum, 1 - 1 / max(_MEMORY_SHARE * steps, _SHORTEST_MEMORY))
    try:
        yield
    finally:
        for norm, momentum in zip(norms, momenta, strict=True):
            norm.momentum = momentum


class _KeepPlan(StageCallback[StageResult]):
    """Changes nothing. A fit keeps a model's zeros and shared values if it has any stage."""

    order = 0
    settings = ()

    def prepare(self, fit: FitState) -> list[Kernel]:
        return []

    def apply(self, fit: FitState) -> StageResult:
        return StageResult(skipped={})
