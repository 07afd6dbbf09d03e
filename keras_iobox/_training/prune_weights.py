"""The stage that prunes single weights."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import keras
import numpy as np

from keras_iobox._arguments import check_between, check_choice, check_integer
from keras_iobox._graph.layers import Kernel, LayerChoice
from keras_iobox._methods import magnitude, structure
from keras_iobox._methods.channel_gains import weight_gains
from keras_iobox._training.gains import Gains, measure_gains
from keras_iobox._training.results import SparsityResult
from keras_iobox._training.stage import GradualStage
from keras_iobox._training.state import FitState

# Layers whose kernels have their inputs along the second to last axis.
_PATTERNED = (
    keras.layers.Dense,
    keras.layers.Conv1D,
    keras.layers.Conv2D,
    keras.layers.Conv3D,
    keras.layers.RNN,
)


class PruneWeights(GradualStage[SparsityResult]):
    """Sets ever more of the smallest weights to zero, and keeps them there from `end_epoch` on.

    Until then a pruned weight can grow back. Weights that were zero before the fit stay zero,
    and count toward the target. A channel that is small only because the model amplifies it is
    judged at its amplified size.

    Args:
        sparsity: The share of all weights to prune: those that are smallest beside their own
            kernel's norm. Each kernel keeps at least a tenth of the model's density. A dict gives
            a share for each named layer instead. A pair `(m, n)` prunes m of every n consecutive
            inputs to a unit.
        layers: Layers, names or a predicate. By default, every trainable kernel.
        start_from_epoch: When pruning starts. By default the stages spread over the fit.
        end_epoch: When it reaches `sparsity`.
        per_layer: Prune the same share of each kernel, as TFMOT does.
        verbose: Print a line when the zeros are fixed. `"auto"` follows `fit`.

    Example:

    ```python
    model.fit(x, y, epochs=20, callbacks=[iobox.PruneWeights(0.9), iobox.ClusterAfter(8)])
    ```
    """

    order = 2

    def __init__(
        self,
        sparsity: float | Mapping[str, float] | tuple[int, int],
        *,
        layers: LayerChoice = None,
        start_from_epoch: int | None = None,
        end_epoch: float | None = None,
        per_layer: bool = False,
        verbose: int | str = "auto",
    ) -> None:
        super().__init__(layers, start_from_epoch, end_epoch, verbose)
        check_choice("per_layer", per_layer, (False, True))
        if isinstance(sparsity, Mapping):
            if layers is not None or not sparsity or not all(isinstance(k, str) for k in sparsity):
                raise ValueError(
                    "A dict for `sparsity` maps layer names to shares, and so takes the place of "
                    f"`layers`. Received: sparsity={sparsity!r}, layers={layers!r}"
                )
            for name, share in sparsity.items():
                check_between(f"sparsity[{name!r}]", share, 0, 1)
        elif isinstance(sparsity, tuple) and len(sparsity) == 2:
            check_integer("m", sparsity[0], 1)
            check_integer("n", sparsity[1], sparsity[0] + 1)
        else:
            check_between("sparsity", sparsity, 0, 1)
        self.sparsity, self.per_layer = sparsity, per_layer

    @property
    def settings(self) -> tuple[Any, ...]:
        return self.sparsity, self.per_layer

    def prepare(self, fit: FitState) -> None:
        """Sort the kernels into pools, each of which has one threshold and one share."""
        self._pools: list[tuple[list[Kernel], float]] = []
        self._skipped: dict[str, str] = {}
        self._batch = fit.batch
        self._gains: Gains | None = None
        targets: list[tuple[LayerChoice, float]]
        if isinstance(self.sparsity, Mapping):
            targets = [((name,), share) for name, share in self.sparsity.items()]
        else:
            targets = [(self.layers, 1 if isinstance(self.sparsity, tuple) else self.sparsity)]
        for layers, share in targets:
            kernels, skipped = fit.eligible(layers, unfit=self._unfit_for_pattern)
            self._skipped |= skipped
            apart = self.per_layer or isinstance(self.sparsity, tuple)
            self._pools += [([k], share) for k in kernels] if apart else [(kernels, share)]

    def _unfit_for_pattern(self, kernel: Kernel) -> str | None:
        if not isinstance(self.sparsity, tuple):
            return None
        if not isinstance(kernel.place.owner, _PATTERNED):
            return "patterns are for Dense, convolution and recurrent layers"
        inputs, run = kernel.variable.shape[-2], self.sparsity[1]
        return f"its {inputs} inputs are not a multiple of {run}" if inputs % run else None

    def _weighted(self, fit: FitState, kernel: Kernel) -> np.ndarray:
        weights = fit.hold(kernel).read()
        gains = (self._gains or {}).get(kernel.name)
        return weights if gains is None else weights * weight_gains(gains)

    def _measure_once(self, fit: FitState) -> None:
        if self._gains is None:
            kernels = [kernel for pool, _ in self._pools for kernel in pool]
            self._gains = measure_gains(fit, self._batch, kernels)

    def _masks(self, fit: FitState, done: float) -> Iterator[tuple[Kernel, np.ndarray]]:
        """Each kernel that has left its initial value, with the weights to prune."""
        for kernels, target in self._pools:
            pool = [kernel for kernel in kernels if _is_trained(fit.hold(kernel).read())]
            weights, share = (self._weighted(fit, k) for k in pool), target * magnitude.ramp(done)
            if isinstance(self.sparsity, tuple):
                masks = [magnitude.in_pattern(w, *self.sparsity, share) for w in weights]
            else:
                total = sum(math.prod(kernel.variable.shape) for kernel in pool)
                masks = magnitude.smallest(weights, total, share) if pool else []
            yield from zip(pool, masks, strict=True)

    def is_met(self, fit: FitState) -> bool:
        if all(fit.hold(k).zeros is None for kernels, _ in self._pools for k in kernels):
            return False
        return not any(fit.hold(kernel).read()[mask].any() for kernel, mask in self._masks(fit, 1))

    def lead_up(self, fit: FitState, done: float, share: float) -> None:
        self._measure_once(fit)
        for kernel, mask in self._masks(fit, done):
            (hold := fit.hold(kernel)).write(hold.read() * ~mask)

    def apply(self, fit: FitState) -> SparsityResult:
        self._measure_once(fit)
        shares, zeros, total = {}, 0, 0
        for kernel, mask in self._masks(fit, 1):
            weights = (hold := fit.hold(kernel)).read()
            if (mask := mask | (weights == 0)).any():
                hold.prune(mask)
                hold.write(weights)
            shares[kernel.name] = float(mask.mean())
            zeros, total = zeros + int(mask.sum()), total + mask.size
        blank = (k.name for kernels, _ in self._pools for k in kernels if k.name not in shares)
        skipped = self._skipped | dict.fromkeys(blank, "it still has its initial, constant value")
        return SparsityResult(kernels=shares, sparsity=zeros / max(total, 1), skipped=skipped)


def _is_trained(weights: np.ndarray) -> bool:
    return bool(np.isfinite(weights).all()) and not structure.is_initial(weights)
