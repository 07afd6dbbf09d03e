"""The stage that ties weights to shared values."""

from typing import Any, Literal

import numpy as np

from keras_iobox._arguments import check_choice, check_integer
from keras_iobox._graph.geometry import output_channels
from keras_iobox._graph.layers import Kernel, LayerChoice
from keras_iobox._methods import codebook
from keras_iobox._methods.centroids import INITS
from keras_iobox._methods.channel_gains import weight_gains
from keras_iobox._methods.structure import is_blank
from keras_iobox._projections.mask import Mask
from keras_iobox._projections.shared_values import SharedValues
from keras_iobox._training.callback import StageCallback
from keras_iobox._training.gains import measure_gains
from keras_iobox._training.results import ClusteringResult
from keras_iobox._training.state import FitState


class ClusterAfter(StageCallback[ClusteringResult]):
    """Ties each kernel to a few shared values, and goes on fine-tuning them.

    The ties hold exactly at each validation, checkpoint and epoch's end. Pruned weights stay
    zero, boxed weights stay out of the gap, and weights that were already tied stay together.
    Channels that are small only because the model amplifies them get their share of the values.

    Args:
        num_clusters: The most distinct values in a kernel. In a pruned kernel, zero is one.
        layers: Layers, names or a predicate. By default, every trainable kernel.
        start_from_epoch: When to cluster. By default the stages spread over the fit.
        init: `"optimal"` is exact 1-D k-means; in a large kernel, on a sample and then refined.
            `"linear"` (the paper's), `"density"` and `"kmeans++"` are TFMOT's initializers.
        per_channel: Give each output channel of a kernel its own `num_clusters` values.
        verbose: Print a line when the kernels are tied. `"auto"` follows `fit`.

    Example:

    ```python
    model.fit(x, y, epochs=20, callbacks=[iobox.ClusterAfter(16)])
    iobox.save_compact(model, "model.keras")
    ```
    """

    order = 40

    def __init__(
        self,
        num_clusters: int = 20,
        *,
        layers: LayerChoice = None,
        start_from_epoch: int | None = None,
        init: Literal["optimal", "linear", "density", "kmeans++"] = "optimal",
        per_channel: bool = False,
        verbose: int | str = "auto",
    ) -> None:
        super().__init__(layers, start_from_epoch, verbose)
        check_integer("num_clusters", num_clusters, 2)
        check_choice("init", init, INITS)
        check_choice("per_channel", per_channel, (False, True))
        self.num_clusters, self.init, self.per_channel = int(num_clusters), init, per_channel

    @property
    def settings(self) -> tuple[Any, ...]:
        return self.num_clusters, self.per_channel

    def prepare(self, fit: FitState) -> list[Kernel]:
        self._kernels, self._skipped = fit.eligible(fit.chosen_kernels(self.layers))
        fit.claim_values(self._kernels, type(self).__name__, alone=False)
        self._batch = fit.batch if self.init == "optimal" else None  # For measuring gains.
        return self._kernels

    def _channels(self, kernel: Kernel) -> np.ndarray | None:
        return output_channels(kernel) if self.per_channel else None

    def is_met(self, fit: FitState) -> bool:
        def has_few_values(kernel: Kernel) -> bool:
            rows = codebook.by_channel(fit[kernel].values(), self._channels(kernel))
            return all(len(np.unique(row)) <= self.num_clusters for row in rows)

        return all(fit[kernel].is_tied and has_few_values(kernel) for kernel in self._kernels)

    def apply(self, fit: FitState) -> ClusteringResult:
        gains = measure_gains(fit, self._batch, self._kernels)
        for kernel in self._kernels:
            self._cluster(fit, kernel, gains.get(kernel.name))
        counts = {kernel.name: len(np.unique(fit[kernel].values())) for kernel in self._kernels}
        return ClusteringResult(kernels=counts, skipped=self._skipped)

    def update(self, fit: FitState, is_ending: bool) -> None:
        """A kernel that was still blank is clustered once it has trained."""
        for kernel in self._kernels:
            if not fit[kernel].is_tied:
                self._cluster(fit, kernel, None)

    def _cluster(self, fit: FitState, kernel: Kernel, gains: list[np.ndarray] | None) -> None:
        state = fit[kernel]
        values, mask = state.values(), state.find(Mask)
        if is_blank(values) or not np.isfinite(values).all():
            return
        pruned = None if mask is None else mask.pruned
        if state.is_tied:
            pruned = values == 0
        importance = None if gains is None else np.square(weight_gains(gains))
        found = codebook.cluster(
            values, self.num_clusters, self.init, pruned, self._channels(kernel), importance
        )
        if state.is_tied:  # Weights that were tied together stay so.
            found = found._replace(latent=None)
        state.add(SharedValues(found.centroids.shape[0] - 1), found)
        state.assign(codebook.decode(found).reshape(values.shape))
