"""The stage that sets the In-and-Out Weight Box."""

import contextlib
from typing import Any

import keras
import numpy as np

from keras_iobox._arguments import check_between, check_choice
from keras_iobox._data import has_call
from keras_iobox._graph.layers import Kernel, LayerChoice
from keras_iobox._graph.probes import reading_the_inputs
from keras_iobox._keras_internals.optimizers import leaf_optimizers
from keras_iobox._methods import box
from keras_iobox._projections.box import Box
from keras_iobox._projections.mask import Mask
from keras_iobox._training.callback import StageCallback
from keras_iobox._training.results import BoxResult, KernelBox
from keras_iobox._training.state import FitState

# What a whole light phase takes off the small weights, in units of the weights' rms.
_SHRINKAGE = 1.5


class InOutBoxCallback(StageCallback[BoxResult]):
    """Trains lightly, splits each kernel's weights in two groups, and keeps a gap between them.

    A two-component Gaussian mixture over |w| gives the bounds: at `p2` a weight belongs to the
    inner group with probability `alpha`, at `p1` to the outer group with probability `beta`.
    Without a regularizer the weights form one group, so for such a kernel the light phase
    shrinks the small ones, unless the optimizer has weight decay.

    Args:
        layers: Layers, names or a predicate. By default, those that read the model's inputs.
        start_from_epoch: The end of the light phase. By default the stages spread over the fit.
        alpha: From 0.5 to below 1.
        beta: From 0.5 to below 1.
        zero_inner: Set the inner group to zero, once, and keep those weights pruned.
        verbose: Print a line when the box is set. `"auto"` follows `fit`.

    Example:

    ```python
    box = iobox.InOutBoxCallback()
    model.fit(x, y, epochs=20, callbacks=[box])
    print(box.result.p1, box.result.p2)
    ```
    """

    order = 10

    def __init__(
        self,
        *,
        layers: LayerChoice = None,
        start_from_epoch: int | None = None,
        alpha: float = 0.8,
        beta: float = 0.6,
        zero_inner: bool = False,
        verbose: int | str = "auto",
    ) -> None:
        super().__init__(layers, start_from_epoch, verbose)
        check_between("alpha", alpha, 0.5, 1)
        check_between("beta", beta, 0.5, 1)
        check_choice("zero_inner", zero_inner, (False, True))
        self.alpha, self.beta, self.zero_inner = alpha, beta, zero_inner

    @property
    def settings(self) -> tuple[Any, ...]:
        return self.alpha, self.beta, self.zero_inner

    def prepare(self, fit: FitState) -> list[Kernel]:
        chosen = _input_kernels(fit) if self.layers is None else fit.chosen_kernels(self.layers)
        self._kernels, self._skipped = fit.eligible(chosen)
        self._decays = any(leaf.weight_decay for leaf in leaf_optimizers(fit.model.optimizer))
        return self._kernels

    def ramp(self, fit: FitState, progress: float, gained: float) -> None:
        amount = _SHRINKAGE * gained
        for kernel in self._kernels:
            state = fit[kernel]
            if self._decays or kernel.variable.regularizer is not None or state.is_tied:
                continue
            shrunk, has_changed = box.shrink(state.weights, np.array(amount, np.float32))
            if has_changed:
                state.write(shrunk)
                self.ramp_state[kernel.name] = self.ramp_state.get(kernel.name, 0.0) + amount

    def apply(self, fit: FitState) -> BoxResult:
        boxes, skipped = {}, dict(self._skipped)
        for kernel in self._kernels:
            if found := self._set_box(fit, kernel):
                boxes[kernel.name] = found
            else:
                skipped[kernel.name] = "its weights all have one magnitude, so they form no groups"
        return BoxResult(kernels=boxes, skipped=skipped)

    def _set_box(self, fit: FitState, kernel: Kernel) -> KernelBox | None:
        state = fit[kernel]
        values, mask = state.values(), state.find(Mask)
        sizes = np.abs(values if mask is None else values[~mask.pruned])
        if not sizes.size or sizes.min() == sizes.max():
            return None
        p1, p2, mixture, inexact = box.fit_bounds(sizes, self.alpha, self.beta)
        # In the kernel's own precision, so that comparing its weights with them is exact.
        p1, p2 = np.array([p1, p2]).astype(kernel.variable.dtype).astype(float).tolist()
        state.add(Box(p1, p2))
        outer = np.abs(box.project(values, p1, p2)) > p2 if p1 > p2 else np.abs(values) >= p1
        if self.zero_inner:
            state.prune(~outer)
        state.write(state.weights)
        return KernelBox(
            mixture=mixture,
            p1=p1,
            p2=p2,
            outer_share=float(outer.mean()),
            inner_share=float(1 - outer.mean()),
            shrinkage=self.ramp_state.get(kernel.name, 0.0),
            fallback=f"closest attainable {' and '.join(inexact)}" if inexact else None,
        )


def _input_kernels(fit: FitState) -> list[Kernel]:
    """A model with no `call`, such as a VAE or a GAN, reads its inputs with an inner model."""
    inputs = fit.inputs()
    if has_call(fit.model):
        return reading_the_inputs(fit.model, fit.kernels, inputs)
    found = []
    for inner in fit.model.layers:
        if isinstance(inner, keras.Model):
            with contextlib.suppress(Exception):  # It takes other inputs, as a decoder does.
                found += reading_the_inputs(inner, fit.kernels, inputs)
    if not found:
        raise ValueError(
            f"The model {fit.model.name!r} has no `call`, and no model inside it takes the inputs "
            "of `fit`, so InOutBoxCallback cannot find the layers that read them. Name those with "
            "`layers=`."
        )
    return found
