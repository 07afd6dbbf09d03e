"""How far the outputs may move, when the budget leaves that to us."""

import keras
import numpy as np

from keras_iobox._data import Batch, rebatch
from keras_iobox._pruning.calibration import Calibration, spread
from keras_iobox._pruning.settings import Budget

# A change of this share of a regressor's error adds 6% to its mean squared error, before any
# training wins that back.
_SHARE_OF_ERROR = 0.25


def allowed_distance(budget: Budget, calibration: Calibration, labelled: Batch | None) -> float:
    """The default distance suits a classifier, but can exceed a good regressor's whole error."""
    is_default = budget.fraction is None and budget.distance == Budget().distance
    if not is_default or labelled is None:
        return budget.distance
    targets = [labels for labels in keras.tree.flatten(labelled.y) if _are_quantities(labels)]
    if not targets:
        return budget.distance
    distances = [budget.distance]
    try:
        outputs = calibration.outputs(rebatch([labelled], calibration.batches[0].size))
    except Exception:  # A `train_step` of the user's may take other inputs than the model does.
        return budget.distance
    for output, usual in zip(outputs, calibration.reference, strict=True):
        # Labels and outputs may be nested differently, so any labels of the right size are tried.
        for labels in targets:
            if labels.size == output.size:
                error = np.sqrt(np.nanmean(np.square(labels.reshape(output.shape) - output)))
                distances.append(_SHARE_OF_ERROR * float(error) / spread(usual))
    return float(np.nanmin(distances))


def _are_quantities(labels: object) -> bool:
    is_numeric = isinstance(labels, np.ndarray) and labels.dtype.kind in "fiu"
    return is_numeric and not np.isin(np.asarray(labels), (0, 1)).all()
