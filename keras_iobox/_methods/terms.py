"""The inputs of the additive model, in terms: each is one feature, or needs a pair of them."""

from dataclasses import dataclass

import numpy as np

from keras_iobox._methods.additive import KNOTS, basis
from keras_iobox._methods.design import CLIP, Design
from keras_iobox._methods.encoding import Inputs

_MOST_COLUMNS_TO_BEND = 250  # The search's cost grows as the cube of its inputs.
_MOST_COLUMNS_TO_MULTIPLY = 16  # They have 120 products.
_PRODUCT_SCALE = 0.5  # Products are smaller inputs, so that the penalty prefers additive effects.


@dataclass(frozen=True)
class Terms:
    """The table's features are the first terms, then come differences, and then products.

    Attributes:
        matrix: (rows, columns).
        owners: Each column's term.
        is_bend: Which columns are bends.
        pairs: (differences + products, 2). The two features that each of those terms needs.
    """

    matrix: np.ndarray
    owners: np.ndarray
    is_bend: np.ndarray
    pairs: np.ndarray

    @classmethod
    def build(
        cls, inputs: Inputs, features: np.ndarray, interacting: np.ndarray, train: np.ndarray
    ) -> Terms:
        """For `features` of the design, with products among the first of `interacting`."""
        design = inputs.design.columns(np.isin(inputs.design.features, features))
        x, factors = design.dense(), _factors(design, interacting)
        bent = x.shape[1] <= _MOST_COLUMNS_TO_BEND
        most_columns = x.shape[1] * (1 + bent * len(KNOTS)) + len(factors)
        matrix = np.empty((len(x), most_columns), np.float32, order="F")
        owners: list[int] = []
        is_bend: list[bool] = []
        for feature in np.unique(design.features):
            columns, bends = basis(x[:, design.features == feature], train, bent)
            matrix[:, len(owners) : len(owners) + len(bends)] = columns
            owners += [feature] * len(bends)
            is_bend += list(bends)
        for term, pair in enumerate(factors, design.count):
            product = (x[:, pair] - design.offsets[pair]).prod(axis=1)
            matrix[:, len(owners)] = _PRODUCT_SCALE * product.clip(-CLIP, CLIP)
            owners.append(term)
            is_bend.append(False)
        pairs = np.vstack([inputs.pairs, design.features[factors]])
        return cls(matrix[:, : len(owners)], np.array(owners, int), np.array(is_bend, bool), pairs)


def _factors(design: Design, features: np.ndarray) -> np.ndarray:
    """(products, 2): the first columns of `features`, each with each of another feature's."""
    columns = [
        column for feature in features for column in np.flatnonzero(design.features == feature)
    ]
    first = np.array(columns[:_MOST_COLUMNS_TO_MULTIPLY], int)
    pairs = first[np.column_stack(np.triu_indices(len(first), 1))]
    return pairs[design.features[pairs[:, 0]] != design.features[pairs[:, 1]]]
