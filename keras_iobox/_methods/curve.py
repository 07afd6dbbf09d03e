"""The held-out score against the number of features, and how many features that calls for."""

from dataclasses import dataclass

import numpy as np

from keras_iobox._methods.folds import standard_error
from keras_iobox._methods.light_network import Target

# Each size is this many times the last, rounded down, so every size up to 20 is tried.
_GROWTH, _SLOW_GROWTH_UP_TO, _LATE_GROWTH = 1.1, 100, 2
# The most score that is given up for fewer features. Near a perfect score it is less, or a dominant
# feature would hide the others: at most this share of 1 - score.
_NEGLIGIBLE, _NEGLIGIBLE_SHARE = 0.0075, 0.075
# Below this, even a near-perfect score's loss is noise. An AUC moves in steps of single pairs.
_ALWAYS_NEGLIGIBLE = {"AUC": 1e-3, "R2": 1e-5}
# The AUC or R2 that a feature must earn. In a wide table one more matters less, so all features
# together have a highest price.
_PRICE, _PRICE_OF_ALL = 0.001, 0.1
_SURE_GAIN = 2.5  # Standard errors.
_FEWEST_ROWS_A_CLASS = 5


def sizes_to_try(smallest: int, largest: int, wanted: int | None) -> np.ndarray:
    """Each small number of features, then ever fewer, and `wanted`."""
    sizes = [smallest]
    while sizes[-1] < largest:
        growth = _GROWTH if sizes[-1] < _SLOW_GROWTH_UP_TO else _LATE_GROWTH
        sizes.append(min(max(int(sizes[-1] * growth), sizes[-1] + 1), largest))
    return np.unique([*sizes, wanted or largest])


def metric_name(target: Target) -> str:
    return "R2" if target.kind == "numbers" else "AUC"


@dataclass(frozen=True)
class Scores:
    """R2 or AUC of several predictions for the same rows, averaged over the outputs.

    Attributes:
        values: (predictions,).
        influence: (rows, predictions). Each row's share in the scores' errors, with a sum of zero.
        blocks: (rows,). Rows of one block depend on each other.
    """

    values: np.ndarray
    influence: np.ndarray
    blocks: np.ndarray

    @classmethod
    def measure(
        cls, predictions: np.ndarray, target: Target, rows: np.ndarray, blocks: np.ndarray
    ) -> Scores:
        """`predictions` is (predictions, rows, outputs), for the target's `rows`."""
        metric = {"R2": _r2, "AUC": _auc}[metric_name(target)]
        outputs, weights = target.outputs()[rows].astype(float), target.weights[rows]
        scored = _outputs_to_score(outputs)
        values, influence = np.zeros(len(predictions)), np.zeros((len(rows), len(predictions)))
        for index, predicted in enumerate(predictions):
            for output in scored:
                value, terms = metric(outputs[:, output], predicted[:, output], weights)
                values[index] += value / len(scored)
                influence[:, index] += terms / len(scored)
        return cls(values, influence, blocks[rows])

    def errors(self) -> np.ndarray:
        return standard_error(self.influence, self.blocks)

    def at(self, index: int) -> Scores:
        return Scores(self.values[[index]], self.influence[:, [index]], self.blocks)

    def __sub__(self, other: Scores) -> Scores:
        """Paired row by row, so the noise that both share cancels."""
        return Scores(self.values - other.values, self.influence - other.influence, self.blocks)


@dataclass(frozen=True)
class Curve:
    """Scores of the held-out rows of all folds together, each fold with its own ranking.

    Attributes:
        sizes: Numbers of features, rising.
        scores: One for each size.
        metric: "R2" or "AUC".
    """

    sizes: np.ndarray
    scores: Scores
    metric: str

    def enough(self, significant: int, explained: np.ndarray, tolerance: float) -> int:
        """How many features to keep, starting from the `significant` ones.

        Add more until no larger number is surely better. Then drop those that are not worth their
        price, if the loss is negligible, and then give up `tolerance` more.

        `explained` is the R2 of the final ranking's first 1, 2, ... features, on its training rows.
        """
        negligible = min(_NEGLIGIBLE, _NEGLIGIBLE_SHARE * (1 - self.scores.values.max()))
        negligible = max(negligible, _ALWAYS_NEGLIGIBLE[self.metric])
        most, last = significant, int(np.searchsorted(self.sizes, significant))
        while self._is_beaten(last, negligible):
            last += 1
            most = int(self.sizes[last])
        # A dip is the luck of the folds' rankings, and no reason to stop before it.
        reached = np.maximum.accumulate(self.scores.values[: last + 1])
        price = min(_PRICE, _PRICE_OF_ALL / self.sizes[-1])
        profits = (self._worth(explained) - price * self.sizes)[: last + 1]
        chosen = int(np.where(reached >= reached[-1] - negligible, profits, -np.inf).argmax())
        if tolerance:
            chosen = int(np.argmax(reached >= reached[chosen] - tolerance))
        return min(int(self.sizes[chosen]), most)

    def _worth(self, explained: np.ndarray) -> np.ndarray:
        """For each size, the mean of the held-out score and the training score.

        The first understates a weak feature, which the folds rank and fit from fewer rows. The
        second overstates it. The standard error of the loss against all features is taken off, so
        that features stay when in doubt.
        """
        fitted = explained[self.sizes - 1]
        if self.metric == "AUC":
            # An AUC's lead over chance grows about as the square root of the R2.
            lead = max(self.scores.values.max() - 0.5, 0)
            fitted = 0.5 + lead * np.sqrt(fitted / (fitted[-1] + 1e-30))
        return (self.scores.values + fitted) / 2 - (self.scores - self.scores.at(-1)).errors()

    def _is_beaten(self, index: int, negligible: float) -> bool:
        """Whether some larger size surely scores better than the one at `index`."""
        gains = self.scores - self.scores.at(index)
        is_better = gains.values > np.maximum(_SURE_GAIN * gains.errors(), negligible)
        return bool(is_better[index:].any())


def _outputs_to_score(outputs: np.ndarray) -> np.ndarray:
    """Those that vary, less the classes too rare for an AUC, unless there are no others."""
    unusual_rows = np.count_nonzero(outputs != np.median(outputs, axis=0), axis=0)
    return np.flatnonzero(unusual_rows >= unusual_rows.max().clip(1, _FEWEST_ROWS_A_CLASS))


def _r2(y: np.ndarray, predicted: np.ndarray, weights: np.ndarray) -> tuple[float, np.ndarray]:
    """R2 = 1 - sum(w e^2) / sum(w d^2), for errors e and deviations d, and each row's influence."""
    errors = weights * (y - predicted) ** 2
    deviations = weights * (y - np.average(y, weights=weights)) ** 2
    unexplained = errors.sum() / deviations.sum()
    return 1 - unexplained, (unexplained * deviations - errors) / deviations.sum()


def _auc(y: np.ndarray, predicted: np.ndarray, weights: np.ndarray) -> tuple[float, np.ndarray]:
    """The AUC, and each row's influence: its share of rightly ordered pairs, less the AUC."""
    values, places = np.unique(predicted, return_inverse=True)
    positive, negative = (part / part.sum() for part in (weights * y, weights * (1 - y)))

    def share_below(shares: np.ndarray) -> np.ndarray:
        equal = np.bincount(places, shares, len(values))
        return (np.cumsum(equal) - equal / 2)[places]

    beaten, beaten_by = share_below(negative), 1 - share_below(positive)
    auc = float(positive @ beaten)
    return auc, positive * (beaten - auc) + negative * (beaten_by - auc)
