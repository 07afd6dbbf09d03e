"""The stage that trades accuracy against file size."""

import math
from typing import Any

from keras import ops

from keras_iobox._arguments import check_between
from keras_iobox._graph.layers import Kernel, LayerChoice, non_finite
from keras_iobox._keras_internals.optimizers import squared_gradients
from keras_iobox._methods.grids import steps_for_bits
from keras_iobox._methods.rate import RateControl, SecondMoments
from keras_iobox._projections.grid import Grid
from keras_iobox._training.callback import StageCallback
from keras_iobox._training.results import RateResult
from keras_iobox._training.state import FitState

# With no ramp, grids that cost too much are chosen again for this many times the excess less.
_EXCESS_MARGIN = 1.2


def _extra_bits(bits_per_weight: float) -> float:
    """Grids start this much finer than the budget allows, and the penalty takes off the rest.

    It gains by making zeros, so it can take off little where there are few of them, or few others.
    """
    return min(1.5 * bits_per_weight, 0.5, 2 ** (0.5 - bits_per_weight))


class RateAware(StageCallback[RateResult]):
    """Trains the kernels down to a number of bits, spent where the loss needs them most.

    Up to `end_epoch`, a penalty sends weights to zero or leaves them well clear of it. From then
    on each kernel lies on a grid of its own, exactly so at each validation and checkpoint, and
    training goes on moving weights between its levels. It works best with Adam at a rate that
    starts high and decays to zero, which is how `compress` runs it.

    Args:
        bits_per_weight: What the kernels cost in an `.iobox` file, on average. Biases and the
            architecture come on top.
        layers: Layers, names or a predicate. By default, every trainable kernel.
        start_from_epoch: When the penalty starts. By default the stages spread over the fit.
        end_epoch: When the kernels reach their size and move onto their grids.
        verbose: Print a line at that point. `"auto"` follows `fit`.

    Example:

    ```python
    model.fit(x, y, epochs=20, callbacks=[iobox.RateAware(1.5)])
    iobox.save_compact(model, "model.iobox")
    ```
    """

    order = 50
    is_gradual = True

    def __init__(
        self,
        bits_per_weight: float = 2.0,
        *,
        layers: LayerChoice = None,
        start_from_epoch: int | None = None,
        end_epoch: float | None = None,
        verbose: int | str = "auto",
    ) -> None:
        super().__init__(layers, start_from_epoch, verbose, end_epoch)
        check_between("bits_per_weight", bits_per_weight, 0.001, 10)
        self.bits_per_weight = float(bits_per_weight)

    @property
    def settings(self) -> tuple[Any, ...]:
        return (self.bits_per_weight,)

    def prepare(self, fit: FitState) -> list[Kernel]:
        self._kernels, self._skipped = fit.eligible(fit.chosen_kernels(self.layers))
        fit.claim_values(self._kernels, type(self).__name__, alone=True)
        self._count = sum(math.prod(kernel.variable.shape) for kernel in self._kernels)
        self._budget = self.bits_per_weight * self._count
        self._control: RateControl | None = None
        self._is_frozen = False
        return self._kernels

    def ramp(self, fit: FitState, progress: float, gained: float) -> None:
        if self._control is None:
            if non_finite(fit.model):
                return
            bits = self._budget + _extra_bits(self.bits_per_weight) * self._count
            self._control = self._take_over(
                fit, self.ramp_state.get("steps") or self._steps(fit, bits)
            )
        control = self._control
        if not self.ramp_state:
            self.ramp_state = {"steps": control.steps, "bits": max(control.bits, self._budget)}
        # The bits fall geometrically, fast at first, from where they began to the budget.
        target = self._budget * (self.ramp_state["bits"] / self._budget) ** ((1 - progress) ** 2)
        if self._track(fit, control, target, were_rounded=False):
            self._write(fit, control)

    def apply(self, fit: FitState) -> RateResult:
        if self._control is None and self.ramp_state:  # The ramp was in an earlier fit.
            self._control = self._take_over(fit, self.ramp_state["steps"])
        if self._control is None:
            # With no ramp, coarser grids do less harm than the penalty would.
            excess = self._take_over(fit, self._steps(fit, self._budget)).bits - self._budget
            bits = self._budget - _EXCESS_MARGIN * max(excess, 0)
            self._control = self._take_over(fit, self._steps(fit, bits))
        else:
            self._track(fit, self._control, self._budget, were_rounded=False)
        control = self._control
        control.meet(self._second_moments(fit), self._budget)
        self._round(fit, control)
        return RateResult(
            kernels={k.name: step for k, step in zip(self._kernels, control.steps, strict=True)},
            bits_per_weight=control.bits / self._count,
            skipped=self._skipped,
        )

    def update(self, fit: FitState, is_ending: bool) -> None:
        control = self._control
        assert control is not None
        if not self._is_frozen:
            if not self._track(fit, control, self._budget, were_rounded=True):
                return
            if is_ending:
                control.meet(self._second_moments(fit), self._budget)
                self._is_frozen = True
        self._write(fit, control)

    def resume(self, fit: FitState, result: RateResult) -> None:
        self._control = self._take_over(fit, list(result.kernels.values()))
        self._round(fit, self._control)

    def _second_moments(self, fit: FitState) -> SecondMoments:
        found = [squared_gradients(fit.model, kernel.variable) for kernel in self._kernels]
        if any(moment is None for moment in found):
            return None
        return [ops.stop_gradient(moment) for moment in found]

    def _steps(self, fit: FitState, bits: float) -> list[float]:
        moments = self._second_moments(fit)
        means = None if moments is None else [float(ops.mean(moment)) for moment in moments]
        return steps_for_bits((fit[kernel].values() for kernel in self._kernels), means, bits)

    def _take_over(self, fit: FitState, steps: list[float]) -> RateControl:
        for kernel in self._kernels:
            fit[kernel].untie()
        weights = (fit[kernel].weights for kernel in self._kernels)
        return RateControl(weights, steps, self._second_moments(fit))

    def _track(
        self, fit: FitState, control: RateControl, target: float, were_rounded: bool
    ) -> bool:
        """Take in the free steps, unless they ended in weights that are not finite."""
        is_finite = control.absorb((fit[kernel].weights for kernel in self._kernels), were_rounded)
        if is_finite:
            control.track(self._second_moments(fit), target)
        return is_finite

    def _round(self, fit: FitState, control: RateControl) -> None:
        for kernel, step in zip(self._kernels, control.steps, strict=True):
            fit[kernel].add(Grid(step))
        self._write(fit, control)

    def _write(self, fit: FitState, control: RateControl) -> None:
        """Once a kernel has its `Grid`, that rounds what is written."""
        for kernel, weights in zip(self._kernels, control.weights(), strict=True):
            fit[kernel].write(weights)
