"""From a table and labels to the chosen columns. The layer and the selector both call this."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from keras_iobox._arguments import check_between, check_choice, check_integer
from keras_iobox._methods import narrowing
from keras_iobox._methods.design import Design
from keras_iobox._methods.importance import Evidence
from keras_iobox._selection.posterior import Posterior, SwitchPoint
from keras_iobox._selection.table import encode
from keras_iobox._selection.targets import TASKS, check_labels, check_weights, make_target

NO_SIGNAL = (
    "No feature predicts `y` better than chance on held-out rows, so none is selected. "
    "Check that the labels line up with the rows, or ask for a fixed number of features."
)
# Whole sample weights count as repeated rows, unless that makes the table this much longer.
_MOST_REPEATS = 8


@dataclass(frozen=True)
class Settings:
    count: int | None
    lam: float
    switch_point: SwitchPoint | None
    task: str

    def check(self, count_name: str) -> "Settings":
        if self.count is not None:
            check_integer(count_name, self.count, 1)
        if self.lam != 1:
            check_between("lam", self.lam, 0, 1)
        if not isinstance(self.switch_point, SwitchPoint | None):
            raise ValueError(
                f"`switch_point` must be a `SwitchPoint` or None. Received: {self.switch_point!r}"
            )
        check_choice("task", self.task, TASKS)
        return self


@dataclass(frozen=True, eq=False)
class Selection:
    """For each column: whether it is chosen, and its score."""

    support: np.ndarray
    scores: np.ndarray
    posterior: Posterior | None


def select(
    table: Any,
    y: Any,
    sample_weight: Any,
    settings: Settings,
    rng: np.random.Generator,
    features: np.ndarray | None = None,
    required: np.ndarray | None = None,
) -> Selection:
    """`features` numbers each column's group from 0, and `required` lists groups that must stay."""
    matrix, sources = encode(table)
    features = np.arange(table.shape[1]) if features is None else features
    required = np.array([], int) if required is None else required
    count = int(features.max()) + 1
    _check_count(settings.count, count, len(required))
    labels = check_labels(y, matrix.shape[0])
    rows, weights = _rows(matrix, labels, check_weights(sample_weight, matrix.shape[0]))
    target = make_target(labels[rows], weights, settings.task)
    design = Design.standardize(matrix, rows, features[sources], count)
    if settings.count is None:
        evidence = narrowing.against_decoys(design, target, required, rng)
    else:
        evidence = narrowing.to_count(design, target, settings.count, required, rng)
    # Decoys end with no weight outside the box; their scores tell the switch point what noise is.
    unwanted = np.full(narrowing.FEWEST_DECOYS, -settings.lam)
    found = decide(evidence, settings, rng, required, unwanted)
    posterior = found.posterior and replace(
        found.posterior, probabilities=found.posterior.probabilities[features]
    )
    return Selection(found.support[features], found.scores[features], posterior)


def decide(
    evidence: Evidence,
    settings: Settings,
    rng: np.random.Generator,
    required: np.ndarray,
    unwanted: np.ndarray,
) -> Selection:
    """Keep the best `count` features, or those that more likely than not precede the switch."""
    scores, posterior = evidence.scores(settings.lam), None
    support = np.isin(np.arange(len(scores)), required)
    _check_count(settings.count, len(scores), len(required))
    if settings.count is not None:
        best_last = np.lexsort((rng.random(len(scores)), evidence.norms, scores, support))
        support[best_last[-settings.count :]] = True
    elif np.ptp(np.append(scores, unwanted := unwanted.round(12))) > 0:
        posterior = Posterior.infer(scores, unwanted, settings.switch_point or SwitchPoint(), rng)
        support |= posterior.probabilities >= 0.5
    else:
        support |= evidence.outer > 0
    return Selection(support, scores, posterior)


def _check_count(wanted: int | None, count: int, required: int) -> None:
    if wanted is not None and not required <= wanted <= count:
        raise ValueError(
            f"{wanted} features were asked for, but there are {count} feature(s), of which "
            f"{required} must stay. Ask for a number from {max(required, 1)} to {count}."
        )


def _rows(matrix: Any, labels: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The rows to use and their weights, in an order that depends on their content alone."""
    direction = np.random.default_rng(0).standard_normal(matrix.shape[1], np.float32)
    rows = np.lexsort((*labels.T, matrix @ direction))
    if (weights == np.round(weights)).all() and weights.mean() <= _MOST_REPEATS:
        rows = rows.repeat(weights[rows].astype(int))
        return rows, np.ones(len(rows))
    rows = rows[weights[rows] > 0]
    return rows, weights[rows]
