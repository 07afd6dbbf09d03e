"""What the stages of one fit share."""

from typing import Any

import keras
import numpy as np

from keras_iobox._data import to_numpy, to_tensors
from keras_iobox._graph.layers import Kernel, LayerChoice, chosen, kernels, unsupported
from keras_iobox._graph.probes import inference
from keras_iobox._keras_internals import moving_averages, training_inputs
from keras_iobox._training.hold import Hold


class FitState:
    """The model, its kernels, and what holds for each trainable one."""

    def __init__(self, model: keras.Model) -> None:
        self.model = model
        if not all(layer.built for layer in (model, *model.layers)):
            with inference():  # TensorFlow would only build it in the first step.
                model(self.inputs())
        self.kernels = kernels(model)
        self.holds: dict[int, Hold] = {}

    def inputs(self) -> Any:
        """One batch of the training inputs."""
        return to_tensors(training_inputs())

    def eligible(
        self, layers: LayerChoice, among: list[Kernel] | None = None
    ) -> tuple[list[Kernel], dict[str, str]]:
        """The chosen kernels that may be changed, and why the others may not."""
        wanted = chosen(self.model, layers)
        found, skipped = [], {}
        for kernel in self.kernels if among is None else among:
            if id(kernel.place.layer) not in wanted:
                continue
            if reason := _ineligible(kernel):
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

    def adopt_weights(self) -> None:
        """Hold the zeros and clusters that the weights have now."""
        self.holds = {id(k.variable): Hold(k.variable) for k in self.kernels if not _ineligible(k)}

    def hold(self, kernel: Kernel) -> Hold:
        return self.holds[id(kernel.variable)]

    def non_finite(self) -> list[str]:
        floats = (w for w in self.model.weights if keras.backend.is_float_dtype(w.dtype))
        return [weight.path for weight in floats if not np.isfinite(to_numpy(weight)).all()]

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


def _ineligible(kernel: Kernel) -> str | None:
    if reason := unsupported(kernel.place.layer):
        return reason
    if not keras.backend.is_float_dtype(kernel.variable.dtype):
        return "it does not hold floating-point numbers"
    return None if kernel.variable.trainable else "it is frozen"
