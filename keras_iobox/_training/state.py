"""What the stages of one fit share."""

import functools
from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from keras_iobox._data import Batch, map_arrays, stream, to_numpy, to_tensors
from keras_iobox._graph.layers import Kernel, LayerChoice, chosen, kernels, unsupported
from keras_iobox._graph.probes import inference
from keras_iobox._keras_internals.fit import training_batch
from keras_iobox._keras_internals.layers import as_function
from keras_iobox._keras_internals.optimizers import moving_averages
from keras_iobox._training.hold import Hold, can_be_tied


class FitState:
    """The model, its kernels, and what holds for each trainable one."""

    def __init__(self, model: keras.Model) -> None:
        self.model = model
        if not has_call(model):
            _check_built(model)
        elif not all(layer.built for layer in (model, *model.layers)):
            with inference():  # TensorFlow would only build it in the first step.
                model(self.inputs())
        self.kernels = kernels(model)
        self.holds: dict[int, Hold] = {}
        self._claims: dict[str, tuple[str, bool]] = {}

    @property
    def takes_any_batch_size(self) -> bool:
        graph = as_function(self.model)
        return graph is not None and not any(tensor.shape[0] for tensor in graph.inputs)

    def inputs(self) -> Any:
        """A few rows of the training inputs, or a batch if the model may need a whole one."""
        batch = to_tensors(training_batch()[0])
        return map_arrays(lambda tensor: tensor[:2], batch) if self.takes_any_batch_size else batch

    @functools.cached_property
    def batch(self) -> Batch | None:
        """A batch of the training data, if NumPy can hold one. Read it first in `prepare`."""
        try:
            dense_batches, _ = stream(Batch(*training_batch()).as_tuple())
            return next(dense_batches)
        except Exception:  # Each backend and data type has its own. `fit` may yet take the data.
            return None

    def eligible(
        self,
        layers: LayerChoice,
        among: list[Kernel] | None = None,
        unfit: Callable[[Kernel], str | None] = lambda kernel: None,
    ) -> tuple[list[Kernel], dict[str, str]]:
        """The chosen kernels that may be changed, and why the others may not."""
        wanted = chosen(self.model, layers)
        found, skipped = [], {}
        for kernel in self.kernels if among is None else among:
            if id(kernel.place.layer) not in wanted:
                continue
            if reason := ineligible(kernel) or unfit(kernel):
                skipped[kernel.name] = reason
            else:
                found.append(kernel)
        if not found:
            details = "".join(f"\n  {name}: {reason}" for name, reason in skipped.items())
            raise ValueError(
                f"No chosen layer of the model {self.model.name!r} has a trainable kernel. "
                f"Pass `layers=` with one that has, such as a Dense layer.{details}"
            )
        return found, skipped

    def claim_values(self, kernels: list[Kernel], stage: str, alone: bool) -> None:
        """Check that `stage` can make each kernel share values; `alone` if no other may too."""
        for kernel in kernels:
            if not can_be_tied(kernel.variable):
                raise ValueError(
                    f"{kernel.name} has the constraint {type(kernel.variable.constraint).__name__},"
                    " which weights that share a few values cannot satisfy. Remove the constraint, "
                    "or leave this layer out with `layers=`."
                )
            if (other := self._claims.get(kernel.name)) and (alone or other[1]):
                raise ValueError(
                    f"{other[0]} and {stage} would both choose the shared values of {kernel.name}."
                    " Keep one of them, or give them different `layers=`."
                )
            self._claims[kernel.name] = stage, alone

    def adopt_weights(self) -> None:
        """Hold the zeros and clusters that the weights have now."""
        self.holds = {id(k.variable): Hold(k.variable) for k in self.kernels if not ineligible(k)}

    def loose_zeros(self) -> dict[str, np.ndarray]:
        """The weights that a gradual stage has zeroed for now, and that may grow back."""
        found = {}
        for kernel in self.kernels:
            if hold := self.holds.get(id(kernel.variable)):
                zeros = hold.read() == 0
                loose = zeros if hold.zeros is None else zeros & ~hold.zeros
                if loose.any():
                    found[kernel.name] = loose
        return found

    def release(self, loose_zeros: dict[str, np.ndarray]) -> None:
        """Stop holding the `loose_zeros` of the fit before."""
        for kernel in self.kernels:
            hold = self.holds.get(id(kernel.variable))
            if hold and hold.zeros is not None and kernel.name in loose_zeros:
                pruned = hold.zeros & ~loose_zeros[kernel.name]
                hold.zeros = pruned if pruned.any() else None

    def hold(self, kernel: Kernel) -> Hold:
        return self.holds[id(kernel.variable)]

    def project(self) -> None:
        """Make everything hold exactly, in the weights and in their moving averages."""
        averages = [(self.holds.get(id(v)), average) for v, average in moving_averages(self.model)]
        for hold, variable in [*((hold, hold.variable) for hold in self.holds.values()), *averages]:
            if hold and (hold.box or hold.zeros is not None or hold.ties):
                values = to_numpy(variable)
                if np.isfinite(values).all():
                    variable.assign(hold.projected(values))

    def restart_averages(self) -> None:
        for variable, average in moving_averages(self.model):
            average.assign(to_numpy(variable))


def has_call(model: keras.Model) -> bool:
    """A model with its own `train_step` needs none."""
    return type(model).call is not keras.Model.call


def _check_built(model: keras.Model) -> None:
    for layer in model.layers:
        if not layer.built and type(layer).build is not keras.Layer.build:
            raise ValueError(
                f"The model {model.name!r} has no `call`, and its layer {layer.name!r} is not "
                "built, so its weights cannot be found. Call that layer on a batch before `fit`."
            )


def ineligible(kernel: Kernel) -> str | None:
    if reason := unsupported(kernel.place.layer):
        return reason
    if not keras.backend.is_float_dtype(kernel.variable.dtype):
        return "it does not hold floating-point numbers"
    return None if kernel.variable.trainable else "it is frozen"
