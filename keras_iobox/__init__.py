"""Make Keras 3 models small, and find the inputs that matter."""

from typing import TYPE_CHECKING, Any

from keras_iobox import plots
from keras_iobox._compress.compress import compress
from keras_iobox._compress.result import BudgetError, Compression
from keras_iobox._compress.target import Target
from keras_iobox._device.aware import quantize_aware
from keras_iobox._device.export import Export, export
from keras_iobox._files.compact import load_compact, save_compact
from keras_iobox._graph.flow import Flow
from keras_iobox._graph.rules import register_rule
from keras_iobox._graph.surgery import remove_dead_units
from keras_iobox._pruning.settings import Badness, Budget, Genetic
from keras_iobox._report import Report, compare
from keras_iobox._selection.layer import IOWFI
from keras_iobox._selection.posterior import Posterior, SwitchPoint
from keras_iobox._training.box_callback import InOutBoxCallback
from keras_iobox._training.cluster_after import ClusterAfter
from keras_iobox._training.in_out_box import InOutBox
from keras_iobox._training.one_shot import cluster_weights, prune_units
from keras_iobox._training.prune_units import PruneHiddenUnits
from keras_iobox._training.prune_weights import PruneWeights
from keras_iobox._training.rate_aware import RateAware

if TYPE_CHECKING:
    from keras_iobox._selection.selector import IOWFISelector

__all__ = [
    "IOWFI",
    "Badness",
    "Budget",
    "BudgetError",
    "ClusterAfter",
    "Compression",
    "Export",
    "Flow",
    "Genetic",
    "IOWFISelector",
    "InOutBox",
    "InOutBoxCallback",
    "Posterior",
    "PruneHiddenUnits",
    "PruneWeights",
    "RateAware",
    "Report",
    "SwitchPoint",
    "Target",
    "cluster_weights",
    "compare",
    "compress",
    "export",
    "load_compact",
    "plots",
    "prune_units",
    "quantize_aware",
    "register_rule",
    "remove_dead_units",
    "save_compact",
]


def __getattr__(name: str) -> Any:
    # The selector's base classes would make every import of this package load scikit-learn.
    if name == "IOWFISelector":
        from keras_iobox._selection.selector import IOWFISelector

        return IOWFISelector
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
