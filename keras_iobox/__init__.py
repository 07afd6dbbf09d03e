"""Make Keras 3 models small, and find the inputs that matter."""

from keras_iobox import plots
from keras_iobox._files.compact import save_compact
from keras_iobox._graph.flow import Flow
from keras_iobox._graph.rules import register_rule
from keras_iobox._graph.surgery import remove_dead_units
from keras_iobox._pruning.settings import Badness, Budget, Genetic
from keras_iobox._report import Report, compare
from keras_iobox._training.box_callback import InOutBoxCallback
from keras_iobox._training.cluster_after import ClusterAfter
from keras_iobox._training.in_out_box import InOutBox
from keras_iobox._training.prune_units import PruneHiddenUnits

__all__ = [
    "Badness",
    "Budget",
    "ClusterAfter",
    "Flow",
    "Genetic",
    "InOutBox",
    "InOutBoxCallback",
    "PruneHiddenUnits",
    "Report",
    "compare",
    "plots",
    "register_rule",
    "remove_dead_units",
    "save_compact",
]
