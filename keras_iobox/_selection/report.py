"""What a selection found, as the two tables that users see."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from keras_iobox._methods.cross_validation import CrossValidation
from keras_iobox._methods.encoding import Encoder
from keras_iobox._selection.posterior import Posterior

if TYPE_CHECKING:
    import pandas as pd

# Folds share most of their rows, so however many there are, they count as this many samples.
_FOLD_VOTES = 4
# They also share those rows' luck, so two votes go to features drawn at random.
_RANDOM_VOTES = 2


@dataclass(frozen=True)
class Findings:
    """`scores` has an entry for each feature, and the first `count` of `order` are selected.

    Attributes:
        codes: The numeric columns that were also read as categories.
    """

    scores: np.ndarray
    posterior: Posterior | None
    order: np.ndarray
    count: int
    validation: CrossValidation
    codes: list[int]


def by_column(found: Findings, encoder: Encoder, features: np.ndarray) -> pd.DataFrame:
    """A row for each column; `features` gives each one's feature.

    The probability of being selected again is the mean of the folds' votes, the final
    selection's vote, and the random ones.
    """
    import pandas as pd

    places = np.argsort(found.order)
    selected = places < found.count
    fold_share = np.mean(found.validation.places < found.count, axis=0)
    votes = _FOLD_VOTES * fold_share + selected + _RANDOM_VOTES * selected.mean()
    by_feature = pd.DataFrame(
        {
            "selected": selected,
            "rank": places + 1,
            "score": found.scores,
            "fold_share": fold_share,
            "probability": votes / (_FOLD_VOTES + 1 + _RANDOM_VOTES),
        }
    )
    readings = encoder.readings.copy()
    readings[found.codes] += ", and as a category"
    return by_feature.iloc[features].assign(read_as=readings)


def by_size(found: Findings) -> pd.DataFrame:
    """A row for each number of features that was tried."""
    import pandas as pd

    curve = found.validation.curve
    columns = {"score": curve.scores.values, "std_error": curve.scores.errors()}
    frame = pd.DataFrame(columns, pd.Index(curve.sizes, name="n_features"))
    frame.attrs.update(metric=curve.metric, selected=found.count)
    return frame


def ranking(report: pd.DataFrame) -> np.ndarray:
    """As scikit-learn's: 1 for each selected column, then 2, 3 and so on for the dropped ones."""
    ranks = report["rank"].to_numpy()
    last_selected = ranks[report["selected"].to_numpy()].max(initial=0)
    return np.maximum(ranks - last_selected, 0) + 1
