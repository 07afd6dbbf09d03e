"""From a table's values to the network's inputs, some of which depend on the training labels."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from keras_iobox._methods.design import Design, standardize, standardize_sparse
from keras_iobox._methods.light_network import Target

_MOST_INDICATORS = 8  # A category with more levels gets its levels' mean targets instead.
_INNER_FOLDS = 5
_PRIOR_ROWS = 5  # A level's mean is shrunk as if this many average rows were added to it.
# Out-of-fold means correlate with the target by chance sqrt(2) times as much as a column does.
_MEANS_SCALE = 0.5**0.5
_NEAR_EQUAL = 0.9  # A correlation.
# Each column is paired with its few nearest, and the nearest pairs of all are tried.
_NEIGHBOURS, _MOST_PAIRS = 3, 100
# Correlations this large show in a sample of the rows. Their matrix grows as the columns' square.
_ROWS_FOR_CORRELATIONS, _MOST_COLUMNS_TO_PAIR = 1000, 3000
# Standard errors by which an added input must correlate with the target; many are tried.
_CLEAR = 4
_QUARTILES = (-0.67, 0, 0.67)  # Of a normal variable.
_CODE_ADVANTAGE = 1.5
_MOST_COLUMNS_FOR_CODES = 300  # Wider tables hold measurements, and each test takes time.


@dataclass(frozen=True)
class Inputs:
    """The design for one set of training rows.

    Attributes:
        pairs: (differences, 2). The design's last features are differences, and each needs these
            two of the table's features.
        codes: The numeric columns that were also read as categories.
    """

    design: Design
    pairs: np.ndarray
    codes: list[int]

    @property
    def count(self) -> int:
        """The number of the table's own features."""
        return self.design.count - len(self.pairs)


class Encoder:
    """Holds what does not depend on the labels, so that the folds share it.

    Args:
        values: (rows, columns), dense with NaN for gaps, or CSR.
        kinds: For each column, "number", "date", "category" or "id".
        features: Each column's feature, from 0.

    Attributes:
        count: The number of features.
        readings: How each column is read, in words.
    """

    def __init__(self, values: Any, kinds: np.ndarray, features: np.ndarray) -> None:
        self._features, self.count = features, int(features.max()) + 1
        self.readings = kinds.copy()
        self._levels: dict[int, np.ndarray] = {}
        self._numbers: dict[int, np.ndarray] = {}
        self._differences: dict[tuple[int, int], np.ndarray] = {}
        if isinstance(values, np.ndarray):
            self._shared, sources = self._encode_dense(values, np.isin(kinds, ["category", "id"]))
        else:
            columns = standardize_sparse(values, np.arange(len(features)), len(features))
            sources = columns.features.tolist()
            self._shared = Design(columns.matrix, columns.offsets, features[sources], self.count)
        self.readings[~np.isin(np.arange(len(features)), [*sources, *self._levels])] = "constant"

    def _encode_dense(self, values: np.ndarray, is_category: np.ndarray) -> tuple[Design, list]:
        inputs: list[tuple[int, np.ndarray]] = []
        for index, column in enumerate(values.T):
            levels = np.unique(column, return_inverse=True)[1]
            many = levels.max() >= _MOST_INDICATORS
            may_be_code = (
                levels.max() < len(levels) / 2 and values.shape[1] <= _MOST_COLUMNS_FOR_CODES
            )
            if many and (is_category[index] or may_be_code):
                self._levels[index] = levels
            if not is_category[index]:
                numbers, ranked = standardize(column)
                if ranked:
                    self.readings[index] += ", by rank"
                inputs.append((index, numbers))
                if (gaps := np.isnan(column)).any():
                    inputs.append((index, standardize(gaps)[0]))
                    self.readings[index] += ", with gaps"
                if many:
                    self._numbers[index] = numbers
            elif not many:
                # Of two levels, one says all.
                wanted = [1] if levels.max() == 1 else range(levels.max() + 1)
                inputs += [(index, standardize(levels == level)[0]) for level in wanted]
        inputs = [(index, column) for index, column in inputs if column.any()]
        for first, second in _near_equal_pairs(self._numbers):
            self._differences[first, second] = _difference(values[:, first], values[:, second])
        sources = [index for index, _ in inputs]
        matrix = np.array([column for _, column in inputs], np.float32).reshape(-1, len(values))
        offsets = np.zeros(len(sources))
        return Design(matrix.T.copy(), offsets, self._features[sources], self.count), sources

    def encode(
        self, target: Target, train: np.ndarray, blocks: np.ndarray, rng: np.random.Generator
    ) -> Inputs:
        """Inputs for all rows. Only the labels of the rows `train` are looked at."""
        labels = _TrainingLabels(target, train, blocks, rng)
        added, features, codes = [], [], []
        pairs: list[np.ndarray] = []
        for index, levels in self._levels.items():
            means = labels.level_means(levels)
            if index in self._numbers:
                if not labels.is_code(self._numbers[index], means):
                    continue
                codes.append(index)
            if means.any():
                added.append(means * (_MEANS_SCALE / means.std()))
                features += [self._features[index]] * means.shape[1]
        for pair, difference in self._differences.items():
            alone = max(labels.association(self._numbers[index]) for index in pair)
            if labels.association(difference) > max(_CLEAR, alone):
                added.append(difference[:, None])
                features.append(self.count + len(pairs))
                pairs.append(self._features[list(pair)])
        design = self._shared
        if added:
            matrix = np.hstack([design.matrix, *added], dtype=np.float32)
            all_features = np.append(design.features, features)
            design = Design(
                matrix, np.zeros(len(all_features)), all_features, self.count + len(pairs)
            )
        return Inputs(design, np.array(pairs, int).reshape(-1, 2), codes)


class _TrainingLabels:
    """The training rows' targets, centred, and what they say about a column.

    scikit-learn's `TargetEncoder` takes neither weights nor subjects, so it does not serve here.
    """

    def __init__(
        self, target: Target, train: np.ndarray, blocks: np.ndarray, rng: np.random.Generator
    ) -> None:
        values = target.outputs()[train]
        self._train, self._weights = train, target.weights[train] / target.weights[train].mean()
        centred = values - np.average(values, axis=0, weights=self._weights)
        self._weighted = centred * self._weights[:, None]
        self._inner_folds = (rng.permutation(blocks.max() + 1) % _INNER_FOLDS)[blocks[train]]

    def level_means(self, levels: np.ndarray) -> np.ndarray:
        """Each row's level's mean target, (rows, outputs).

        A training row gets the mean of the other inner folds, so it never meets its own label,
        and a level that occurs once, as an id does, gets zero.
        """
        shape = (levels.max() + 1, _INNER_FOLDS)
        cells = np.ravel_multi_index((levels[self._train], self._inner_folds), shape)
        terms = (self._weights, *self._weighted.T)
        by_fold = np.stack([np.bincount(cells, term, np.prod(shape)) for term in terms], axis=-1)
        by_fold = by_fold.reshape(*shape, -1)
        totals = by_fold.sum(axis=1)
        sums = totals[levels]
        sums[self._train] -= by_fold.reshape(-1, len(terms))[cells]
        return sums[:, 1:] / (sums[:, :1] + _PRIOR_ROWS)

    def is_code(self, numbers: np.ndarray, means: np.ndarray) -> bool:
        """Whether a number's exact value, with `means`, says far more than its quartile does."""
        by_value = self._agreement(means)
        if by_value < _CLEAR:
            return False
        by_quartile = self._agreement(self.level_means(np.searchsorted(_QUARTILES, numbers)))
        return by_value > _CODE_ADVANTAGE * by_quartile

    def _agreement(self, predictions: np.ndarray) -> float:
        """The covariance of `predictions` (rows, outputs) with the targets, in standard errors."""
        terms = (predictions[self._train] * self._weighted).sum(axis=1)
        return float(terms.sum() / (np.linalg.norm(terms) + 1e-30))

    def association(self, column: np.ndarray) -> float:
        """The largest covariance of `column` with an output, in standard errors."""
        terms = column[self._train, None] * self._weighted
        return float((np.abs(terms.sum(axis=0)) / (np.linalg.norm(terms, axis=0) + 1e-30)).max())


def _near_equal_pairs(columns: dict[int, np.ndarray]) -> list[tuple[int, int]]:
    """Each standardized column with the few that it correlates with most, if they are near it."""
    if not 2 <= len(columns) <= _MOST_COLUMNS_TO_PAIR:
        return []
    indices = list(columns)
    sample = np.array([column[:_ROWS_FOR_CORRELATIONS] for column in columns.values()])
    sample /= np.linalg.norm(sample, axis=1, keepdims=True) + 1e-30
    sizes = np.abs(sample @ sample.T)
    np.fill_diagonal(sizes, 0)
    pairs = set()
    for first in np.flatnonzero(sizes.max(axis=1) > _NEAR_EQUAL):
        for second in np.argsort(-sizes[first])[:_NEIGHBOURS]:
            if sizes[first, second] > _NEAR_EQUAL:
                pairs.add((min(first, second), max(first, second)))
    nearest = sorted(pairs, key=lambda pair: (-sizes[pair], pair))[:_MOST_PAIRS]
    return [(indices[first], indices[second]) for first, second in nearest]


def _difference(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """first - slope * second, standardized. The slope comes from rows with no extreme value."""
    both = np.array([first, second], float)
    low, high = np.nanquantile(both, [0.05, 0.95], axis=1, keepdims=True)
    central = both[:, ((both >= low) & (both <= high)).all(axis=0)]
    if central.size == 0 or not np.ptp(central, axis=1).all():
        return np.zeros(len(first), np.float32)
    slope = np.sign(np.corrcoef(central)[0, 1]) * central[0].std() / central[1].std()
    return standardize(both[0] - slope * both[1])[0]
