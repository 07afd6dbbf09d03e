"""The stage that prunes single weights."""

import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from keras_iobox._arguments import check_between, check_choice, check_integer
from keras_iobox._data import to_numpy
from keras_iobox._graph.dead_units import live_inputs
from keras_iobox._graph.geometry import has_input_rows
from keras_iobox._graph.layers import Kernel, LayerChoice
from keras_iobox._methods import magnitude
from keras_iobox._methods.device import stride_for
from keras_iobox._methods.structure import is_blank
from keras_iobox._projections.mask import Mask
from keras_iobox._training.callback import StageCallback
from keras_iobox._training.gains import measure_gains
from keras_iobox._training.results import SparsityResult
from keras_iobox._training.state import FitState

# During the ramp, a kernel's histogram is made from this many of its weights.
_SAMPLE = 2**15


class _Pool(NamedTuple):
    """Kernels with one threshold, and the share of their weights to prune."""

    kernels: list[Kernel]
    share: float


class PruneWeights(StageCallback[SparsityResult]):
    """Sets ever more of the smallest weights to zero, and keeps them there from `end_epoch` on.

    Until then a pruned weight can grow back. Weights that were pruned before the fit stay zero,
    and count toward the target. A channel that is small only because the model amplifies it is
    judged at its amplified size.

    Args:
        sparsity: The share of all weights to prune: those that are smallest beside their own
            kernel's norm. Each kernel keeps at least a tenth of the model's density. A dict gives
            a share for each named layer instead. A pair `(m, n)` prunes m of every n consecutive
            inputs to a unit, also once `remove_dead_units` has removed some inputs.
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

    order = 30
    is_gradual = True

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
        super().__init__(layers, start_from_epoch, verbose, end_epoch)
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
        self._pattern = sparsity if isinstance(sparsity, tuple) else None

    @property
    def settings(self) -> tuple[Any, ...]:
        return self.sparsity, self.per_layer

    def prepare(self, fit: FitState) -> list[Kernel]:
        targets: list[tuple[LayerChoice, float]]
        if isinstance(self.sparsity, Mapping):
            targets = [((name,), share) for name, share in self.sparsity.items()]
        else:  # With a pattern, the share is of the weights that it prunes.
            targets = [(self.layers, 1 if isinstance(self.sparsity, tuple) else self.sparsity)]
        self._pools: list[_Pool] = []
        self._skipped: dict[str, str] = {}
        for layers, share in targets:
            kernels, skipped = fit.eligible(fit.chosen_kernels(layers), self._why_no_pattern)
            self._skipped |= skipped
            if self.per_layer or self._pattern:
                self._pools += [_Pool([kernel], share) for kernel in kernels]
            else:
                self._pools.append(_Pool(kernels, share))
        self._kernels = [kernel for pool in self._pools for kernel in pool.kernels]
        if self._pattern:
            fit.input_multiple = math.lcm(fit.input_multiple, self._pattern[1])
        self._batch = fit.batch
        self._scorings: dict[Kernel, magnitude.Scoring] = {}
        self._trained: set[Kernel] = set()
        return self._kernels

    def _why_no_pattern(self, kernel: Kernel) -> str | None:
        if self._pattern is None:
            return None
        if not has_input_rows(kernel):
            return "patterns are for Dense, convolution and recurrent layers"
        inputs, group = kernel.variable.shape[-2], self._pattern[1]
        return f"its {inputs} inputs are not a multiple of {group}" if inputs % group else None

    def _measure_once(self, fit: FitState) -> None:
        if self._scorings:
            return
        gains = measure_gains(fit, self._batch, self._kernels)
        self._live_inputs = live_inputs(fit.model) if self._pattern else {}
        for kernel in self._kernels:
            is_live = self._live_inputs.get(id(kernel.variable))
            self._scorings[kernel] = magnitude.Scoring.of(gains.get(kernel.name, []), is_live)

    def _is_trained(self, fit: FitState, kernel: Kernel) -> bool:
        if kernel not in self._trained and not is_blank(fit[kernel].values()):
            self._trained.add(kernel)
        return kernel in self._trained

    def _counts(
        self, fit: FitState, progress: float, sample: float = math.inf
    ) -> Iterator[tuple[Kernel, np.ndarray, int]]:
        """Each kernel that is no longer blank, its scores' histogram, and how many to prune."""

        def histogram(kernel: Kernel) -> Any:
            stride = stride_for(math.prod(kernel.variable.shape), sample)
            scoring = self._scorings.get(kernel, magnitude.Scoring())
            return magnitude.histogram(
                fit[kernel].weights, scoring, pattern=self._pattern, stride=stride
            )

        for pool in self._pools:
            kernels = [kernel for kernel in pool.kernels if self._is_trained(fit, kernel)]
            if kernels:
                # All are started before the first is awaited, which keeps a GPU busy.
                histograms = np.array(list(map(to_numpy, list(map(histogram, kernels)))))
                share = pool.share * magnitude.ramp(progress)
                counts = magnitude.counts_to_prune(histograms, share, spare=not self._pattern)
                yield from zip(kernels, histograms, counts, strict=True)

    def is_met(self, fit: FitState) -> bool:
        """The first bin of a histogram holds the zeros."""
        is_masked = any(fit[kernel].find(Mask) for kernel in self._kernels)
        return is_masked and all(count <= found[0] for _, found, count in self._counts(fit, 1))

    def ramp(self, fit: FitState, progress: float, gained: float) -> None:
        self._measure_once(fit)
        for kernel, histogram, count in self._counts(fit, progress, _SAMPLE):
            state, scoring = fit[kernel], self._scorings[kernel]
            pruned = magnitude.prune_about(state.weights, scoring, self._pattern, histogram, count)
            state.write(pruned, prunes=True)

    def apply(self, fit: FitState) -> SparsityResult:
        self._measure_once(fit)
        shares, zeros, total = {}, 0, 0
        for kernel, _, count in self._counts(fit, 1):
            state, scoring = fit[kernel], self._scorings[kernel]
            scores = to_numpy(magnitude.scores(state.weights, scoring, pattern=self._pattern))
            if count:
                state.prune(magnitude.lowest(scores, count), **self._pattern_of(kernel))
            mask = state.find(Mask)
            pruned = 0 if mask is None else int(mask.pruned.sum())
            shares[kernel.name] = pruned / scores.size
            zeros, total = zeros + pruned, total + scores.size
        blank = (kernel.name for kernel in self._kernels if kernel.name not in shares)
        skipped = self._skipped | dict.fromkeys(blank, "it still has its initial, constant value")
        return SparsityResult(kernels=shares, sparsity=zeros / max(total, 1), skipped=skipped)

    def _pattern_of(self, kernel: Kernel) -> dict[str, Any]:
        if self._pattern is None:
            return {}
        every_input = np.ones(kernel.variable.shape[-2], bool)
        is_live = self._live_inputs.get(id(kernel.variable), every_input)
        return {"pattern": self._pattern, "pattern_inputs": is_live}
