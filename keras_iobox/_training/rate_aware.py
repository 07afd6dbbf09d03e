"""The stage that trades accuracy against file size."""

from typing import Any

import numpy as np

from keras_iobox._arguments import check_between
from keras_iobox._data import to_numpy
from keras_iobox._graph.layers import LayerChoice, non_finite
from keras_iobox._keras_internals.optimizers import squared_gradients
from keras_iobox._methods.clustering import Ties
from keras_iobox._methods.rate import RateControl, grid_steps, rounded
from keras_iobox._training.results import RateResult
from keras_iobox._training.stage import GradualStage
from keras_iobox._training.state import FitState


class RateAware(GradualStage[RateResult]):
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

    order = 4

    def __init__(
        self,
        bits_per_weight: float = 2.0,
        *,
        layers: LayerChoice = None,
        start_from_epoch: int | None = None,
        end_epoch: float | None = None,
        verbose: int | str = "auto",
    ) -> None:
        super().__init__(layers, start_from_epoch, end_epoch, verbose)
        check_between("bits_per_weight", bits_per_weight, 0.001, 10)
        self.bits_per_weight = float(bits_per_weight)

    @property
    def settings(self) -> tuple[Any, ...]:
        return (self.bits_per_weight,)

    def prepare(self, fit: FitState) -> None:
        self._kernels, self._skipped = fit.eligible(self.layers)
        fit.claim_values(self._kernels, type(self).__name__, alone=True)
        self._count = sum(int(np.prod(kernel.variable.shape)) for kernel in self._kernels)
        self._budget = self.bits_per_weight * self._count
        self._control: RateControl | None = None
        self._frozen = False

    def _squares(self, fit: FitState) -> list[np.ndarray | None]:
        found = (squared_gradients(fit.model, kernel.variable) for kernel in self._kernels)
        return [None if square is None else to_numpy(square) for square in found]

    def _take_over(self, fit: FitState, bits: float, steps: list[float] | None) -> RateControl:
        self._holds = [fit.hold(kernel) for kernel in self._kernels]
        for hold in self._holds:
            hold.steer()
        self._control = None  # Its memory is needed again.
        weights = [hold.read() for hold in self._holds]
        steps = steps or grid_steps(weights, self._squares(fit), bits)
        self._control = RateControl(weights, steps)
        return self._control

    def _absorb(self, fit: FitState, control: RateControl, target: float) -> bool:
        """Take in the free steps, unless they ended in weights that are not finite."""
        for hold, latent, step in zip(self._holds, control.latent, control.steps, strict=True):
            if not np.isfinite(trained := hold.read()).all():
                return False
            if hold.ties is None:
                latent[...] = trained / step
            else:
                latent += (trained - hold.ties.weights()) / step
        control.follow(self._squares(fit), target)
        return True

    def lead_up(self, fit: FitState, done: float, share: float) -> None:
        if self._control is None and non_finite(fit.model):
            return
        # Grids start a little finer than the budget allows, and the penalty takes off the rest.
        extra = min(1.5 * self.bits_per_weight, 0.5, 2 ** (0.5 - self.bits_per_weight))
        bits = self._budget + extra * self._count
        control = self._control or self._take_over(fit, bits, self.progress.get("steps"))
        if not self.progress:
            self.progress = {"steps": control.steps, "bits": max(control.bits, self._budget)}
        target = self._budget * (self.progress["bits"] / self._budget) ** ((1 - done) ** 2)
        if self._absorb(fit, control, target):
            for hold, latent, step in zip(self._holds, control.latent, control.steps, strict=True):
                hold.write(latent * step)

    def apply(self, fit: FitState) -> RateResult:
        if self._control is None and self.progress:  # The lead-up was in an earlier fit.
            self._take_over(fit, self._budget, self.progress["steps"])
        if (control := self._control) is None:
            # With no lead-up, coarser grids do less harm than the penalty would.
            excess = self._take_over(fit, self._budget, None).bits - self._budget
            control = self._take_over(fit, self._budget - 1.2 * max(excess, 0), None)
        else:
            self._absorb(fit, control, self._budget)
        control.meet(self._squares(fit), self._budget)
        self._write_levels(control)
        return RateResult(
            kernels={k.name: step for k, step in zip(self._kernels, control.steps, strict=True)},
            bits_per_weight=control.bits / self._count,
            skipped=self._skipped,
        )

    def follow(self, fit: FitState, finale: bool) -> None:
        assert self._control is not None
        if not self._frozen and not self._absorb(fit, self._control, self._budget):
            return
        if finale and not self._frozen:
            self._control.meet(self._squares(fit), self._budget)
            self._frozen = True
        self._write_levels(self._control)

    def _write_levels(self, control: RateControl) -> None:
        for hold, latent, step in zip(self._holds, control.latent, control.steps, strict=True):
            levels = rounded(latent)
            hold.tie(Ties.on_grid(levels if hold.zeros is None else levels * ~hold.zeros, step))

    def resume(self, fit: FitState, result: RateResult) -> None:
        self._write_levels(self._take_over(fit, self._budget, list(result.kernels.values())))
