"""The held-out score against the number of features, and how many features that calls for."""

from dataclasses import dataclass

import numpy as np

from keras_iobox._methods.folds import standard_error
from keras_iobox._methods.light_network import Target

# Each size is this many times the last, rounded down, so every size up to 20 is tried.
_GROWTH, _SLOW_GROWTH_UP_TO, _LATE_GROWTH = 1.1, 100, 2
# A loss of score that is too small to keep features for. Near a perfect score less is
# negligible, or a dominant feature would hide the others: at most this share of 1 - score.
_NEGLIGIBLE, _NEGLIGIBLE_SHARE = 0.005, 0.05
# Below this, even a near-perfect score's loss is noise. An AUC moves in steps of single pairs.
_ALWAYS_NEGLIGIBLE = {"AUC": 1e-3, "R2": 1e-5}
# The loss that is risked grows with the number of features that it saves, up to a limit.
_RISK, _RISK_A_FEATURE, _MOST_RISK = 0.002, 0.0005, 0.015
# Standard errors by which a gain must be above zero, and a loss below the risk.
_SURE_GAIN, _SURE_LOSS = 2.5, 2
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
    ) -> "Scores":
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

    def at(self, index: int) -> "Scores":
        return Scores(self.values[[index]], self.influence[:, [index]], self.blocks)

    def __sub__(self, other: "Scores") -> "Scores":
        """Paired row by row, so the noise that both share cancels."""
        return Scores(self.values - other.values, self.influence - other.influence, self.blocks)


@dataclass(frozen=True)
class Curve:
    """Scores of the held-out rows of all folds together, each fold with its own ranking.

    Attributes:
        sizes: Numbers of features, rising.
        scores: One for each size.
        of_significant: The score when each fold keeps the features that it finds significant.
        mean_significant: How many that is, on average.
        metric: "R2" or "AUC".
    """

    sizes: np.ndarray
    scores: Scores
    of_significant: Scores
    mean_significant: float
    metric: str

    def enough(self, significant: int, tolerance: float) -> int:
        """How many features to keep, starting from the `significant` ones.

        Add more while that surely gains. Then keep the fewest whose loss is negligible, and is
        surely small for the features that it saves. Then give up at most `tolerance` more.
        """
        negligible = min(_NEGLIGIBLE, _NEGLIGIBLE_SHARE * (1 - self.scores.values.max()))
        negligible = max(negligible, _ALWAYS_NEGLIGIBLE[self.metric])
        count, kept = significant, self.of_significant
        while True:
            gains = self.scores - kept
            is_better = gains.values > np.maximum(_SURE_GAIN * gains.errors(), negligible)
            is_larger = self.sizes > max(count, self.mean_significant)
            if not (is_better & is_larger).any():
                break
            # The first sure gain may lie far out, where a smaller size does about as well.
            sure_gain = gains.values[is_better & is_larger][0]
            index = int(np.argmax(is_larger & (gains.values >= sure_gain - negligible)))
            count, kept = int(self.sizes[index]), self.scores.at(index)
        risks = np.minimum(_RISK + _RISK_A_FEATURE * (count - self.sizes), _MOST_RISK)
        # Noise among the significant features lowers their score, so the best is compared too.
        best = self.scores.at(
            int(np.where(self.sizes <= count, self.scores.values, -np.inf).argmax())
        )
        is_enough = np.ones(len(self.sizes), bool)
        for losses in (kept - self.scores, best - self.scores):
            is_enough &= losses.values <= negligible
            is_enough &= losses.values + _SURE_LOSS * losses.errors() <= risks
        count = int(self.sizes[is_enough].min(initial=count))
        if tolerance:
            at_default = np.interp(count, self.sizes, self.scores.values)
            count = int(self.sizes[self.scores.values >= at_default - tolerance].min(initial=count))
        return count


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
