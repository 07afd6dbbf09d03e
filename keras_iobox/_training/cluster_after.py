"""The stage that ties weights to shared values."""

import functools
from typing import Any, Literal

import numpy as np

from keras_iobox._arguments import check_choice, check_integer
from keras_iobox._graph.layers import LayerChoice
from keras_iobox._methods import structure
from keras_iobox._methods.centroids import INITS
from keras_iobox._methods.channel_gains import weight_gains
from keras_iobox._methods.clustering import Ties
from keras_iobox._training.gains import measure_gains
from keras_iobox._training.hold import Hold
from keras_iobox._training.results import ClusteringResult
from keras_iobox._training.stage import Stage
from keras_iobox._training.state import FitState


class ClusterAfter(Stage[ClusteringResult]):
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
        per_channel: Give each slice along a kernel's last axis its own `num_clusters` values.
        verbose: Print a line when the kernels are tied. `"auto"` follows `fit`.

    Example:

    ```python
    model.fit(x, y, epochs=20, callbacks=[iobox.ClusterAfter(16)])
    iobox.save_compact(model, "model.keras")
    ```
    """

    order = 3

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

    def prepare(self, fit: FitState) -> None:
        self._kernels, self._skipped = fit.eligible(self.layers)
        fit.claim_values(self._kernels, type(self).__name__, alone=False)
        self._batch = fit.batch if self.init == "optimal" else None  # For measuring gains.

    def is_met(self, fit: FitState) -> bool:
        def is_tied(hold: Hold) -> bool:
            if hold.ties is None:
                return False
            values = hold.read()
            columns = values.reshape(-1, values.shape[-1] if self.per_channel else 1)
            return all(len(np.unique(column)) <= self.num_clusters for column in columns.T)

        return all(is_tied(fit.hold(kernel)) for kernel in self._kernels)

    def apply(self, fit: FitState) -> ClusteringResult:
        counts, gains = {}, measure_gains(fit, self._batch, self._kernels)
        for kernel in self._kernels:
            hold = fit.hold(kernel)
            values = hold.read()
            if structure.is_initial(values):
                hold.tie_later = functools.partial(self._ties, hold)
            else:
                hold.tie(self._ties(hold, values, gains.get(kernel.name)))
            counts[kernel.name] = hold.ties.count if hold.ties else len(np.unique(values))
        return ClusteringResult(kernels=counts, skipped=self._skipped)

    def _ties(self, hold: Hold, values: np.ndarray, gains: list[np.ndarray] | None = None) -> Ties:
        # In a kernel that started blank, a zero may only be waiting for its first gradient.
        zeros = hold.zeros if hold.started_blank else structure.pruned(values)
        keep_groups = hold.ties is not None
        importance = None if gains is None else np.square(weight_gains(gains))
        return Ties.cluster(
            values, zeros, self.num_clusters, self.init, self.per_channel, keep_groups, importance
        )

    def resume(self, fit: FitState, result: ClusteringResult) -> None:
        self.apply(fit)
