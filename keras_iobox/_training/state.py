"""What the stages of one fit share."""

import functools
from collections.abc import Callable, Iterable

import keras

from keras_iobox._arguments import list_reasons
from keras_iobox._data import Batch, fixed_batch_size, has_call, stream, to_tensors
from keras_iobox._graph.layers import Kernel, LayerChoice, chosen, kernels
from keras_iobox._graph.probes import inference
from keras_iobox._keras_internals.layers import as_function
from keras_iobox._keras_internals.optimizers import moving_averages
from keras_iobox._methods.device import Tensor
from keras_iobox._projections import plan
from keras_iobox._projections.constraints import can_be_tied
from keras_iobox._projections.kernel_state import KernelState
from keras_iobox._projections.projection import Projection
from keras_iobox._training.adoption import adopt
from keras_iobox._training.eligibility import Objection, sort_kernels

# Each kernel's projections, by its name.
type Plan = dict[str, list[Projection]]


class FitState:
    """The model, a batch of its data, and the state of each kernel that may change.

    Args:
        read_batch: Gives a batch of the data, or None if there is no data.
    """

    def __init__(self, model: keras.Model, read_batch: Callable[[], Batch | None]) -> None:
        self.model = model
        self._read_batch = functools.cache(read_batch)
        if not has_call(model):
            _check_built(model)
        elif not all(layer.built for layer in (model, *model.layers)) and self._read_batch():
            with inference():  # TensorFlow would only build it in the first step.
                model(self.inputs())
        self.kernels = kernels(model)
        self._changeable = sort_kernels(self.kernels)[0]
        self._states: dict[int, KernelState] = {}
        # A stage that groups each kernel's inputs asks here for widths that its groups divide.
        self.input_multiple = 1
        self._claims: dict[str, tuple[str, bool]] = {}

    def __getitem__(self, kernel: Kernel) -> KernelState:
        return self._states[id(kernel.variable)]

    def state_of(self, variable: keras.Variable) -> KernelState | None:
        return self._states.get(id(variable))

    @property
    def states(self) -> list[KernelState]:
        return list(self._states.values())

    @property
    def takes_any_batch_size(self) -> bool:
        """A subclassed model declares no batch size, and may yet need a whole batch."""
        return as_function(self.model) is not None and not fixed_batch_size(self.model)

    def inputs(self) -> Tensor:
        """A few rows of the inputs, or a batch if the model may need a whole one."""
        batch = self._read_batch()
        assert batch is not None
        inputs = Batch(to_tensors(batch.x))
        return (inputs.take(slice(2)) if self.takes_any_batch_size else inputs).x

    @functools.cached_property
    def batch(self) -> Batch | None:
        """A batch of the data, if NumPy can hold one. Read it first in `prepare`."""
        try:
            batch = self._read_batch()
            return batch and next(stream(batch.as_tuple())[0])
        except Exception:  # Each backend and data type has its own. `fit` may yet take the data.
            return None

    def chosen_kernels(self, layers: LayerChoice) -> list[Kernel]:
        wanted = chosen(self.model, layers)
        return [kernel for kernel in self.kernels if id(kernel.layer_path.layer) in wanted]

    def eligible(
        self, kernels: list[Kernel], objection: Objection = lambda kernel: None
    ) -> tuple[list[Kernel], dict[str, str]]:
        """Those of a stage's `kernels` that it may change, and why it may not change the others."""
        usable, skipped = sort_kernels(kernels, objection)
        if not usable:
            raise ValueError(
                f"No chosen layer of the model {self.model.name!r} has a trainable kernel. "
                f"Pass `layers=` with one that has, such as a Dense layer.{list_reasons(skipped)}"
            )
        return usable, skipped

    def claim_values(self, kernels: list[Kernel], stage: str, alone: bool) -> None:
        """Check that `stage` can make each kernel share values; `alone` if no other may too."""
        for kernel in kernels:
            if not can_be_tied(kernel.variable):
                raise ValueError(
                    f"{kernel.name} has the constraint {type(kernel.variable.constraint).__name__},"
                    " which weights that share a few values cannot satisfy. Remove the constraint, "
                    "or leave this layer out with `layers=`."
                )
            other, other_is_alone = self._claims.get(kernel.name, (None, False))
            if other and (alone or other_is_alone):
                raise ValueError(
                    f"{other} and {stage} would both choose the shared values of {kernel.name}."
                    " Keep one of them, or give them different `layers=`."
                )
            self._claims[kernel.name] = stage, alone

    def start(self, chosen: Iterable[Kernel]) -> dict[str, str]:
        """Take up the plan. Gives what was adopted into it, from the `chosen` kernels' values."""
        names = {kernel.name for kernel in chosen}
        adopted = adopt(kernel for kernel in self._changeable if kernel.name in names)
        variables = (kernel.variable for kernel in self._changeable)
        self._states = {id(own): KernelState(own, plan.read(own)) for own in variables}
        return adopted

    def plan(self) -> Plan:
        return {kernel.name: self[kernel].projections for kernel in self._changeable}

    def resume(self, saved: Plan) -> None:
        """Take up a backup's plan, or the last fit's, in place of what `start` found."""
        for kernel in self._changeable:
            plan.write(kernel.variable, saved.get(kernel.name, ()))
        self.start(())

    def project(self) -> None:
        """Make everything hold exactly, in the weights and in their moving averages."""
        for state in self.states:
            state.project(state.variable)
        for variable, average in moving_averages(self.model):
            if averaged := self.state_of(variable):
                averaged.project(average)

    def restart_averages(self) -> None:
        for variable, average in moving_averages(self.model):
            average.assign(keras.ops.copy(variable))


def _check_built(model: keras.Model) -> None:
    for layer in model.layers:
        if not layer.built and type(layer).build is not keras.Layer.build:
            raise ValueError(
                f"The model {model.name!r} has no `call`, and its layer {layer.name!r} is not "
                "built, so its weights cannot be found. Call that layer on a batch before `fit`."
            )
