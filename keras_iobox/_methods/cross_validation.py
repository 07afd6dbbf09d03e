"""The selection on each fold's training rows, and what it predicts for the held-out ones."""

from dataclasses import dataclass, replace

import numpy as np

from keras_iobox._methods.curve import Curve, Scores, metric_name, sizes_to_try
from keras_iobox._methods.encoding import Encoder, Inputs
from keras_iobox._methods.folds import Folds
from keras_iobox._methods.importance import Evidence
from keras_iobox._methods.light_network import Target
from keras_iobox._methods.narrowing import Narrowed, Schedule, narrow
from keras_iobox._methods.noise_check import beats_chance
from keras_iobox._methods.ranking import Ranking

# A fold's run takes two steps a row, within these bounds. The run for a fixed number takes more.
_STEPS_A_ROW, _FEWEST_STEPS, _MOST_STEPS = 2, 100, 600
_SHRINKAGE, _SHRINKAGE_AGAINST_DECOYS = 0.3, 0.25


@dataclass(frozen=True)
class Problem:
    """What to select from, and for what. `goal` is the number of features, if that is fixed."""

    encoder: Encoder
    target: Target
    folds: Folds
    required: np.ndarray
    goal: int | None

    def narrow(
        self, inputs: Inputs, rows: np.ndarray, rng: np.random.Generator, length: int = 1
    ) -> Narrowed:
        """Train the network on `rows`, for `length` times the steps of a fold's run."""
        steps = length * int(np.clip(_STEPS_A_ROW * len(rows), _FEWEST_STEPS, _MOST_STEPS))
        shrinkage = _SHRINKAGE if self.goal else _SHRINKAGE_AGAINST_DECOYS
        schedule = Schedule(steps, shrinkage, self.required, self.goal)
        narrowed = narrow(inputs.design, self.target, self.folds, rows, schedule, rng)
        return replace(narrowed, evidence=narrowed.evidence.with_pairs(inputs.pairs))

    def rank(self, inputs: Inputs, rows: np.ndarray, proposed: np.ndarray) -> Ranking:
        """With a goal, the proposed features are the answer, and the search fills what is left."""
        blocks, proposed_first = self.folds.blocks, self.goal is not None
        return Ranking(inputs, self.target, rows, blocks, proposed, self.required, proposed_first)


@dataclass(frozen=True)
class CrossValidation:
    """What the folds found.

    Attributes:
        evidence: Each fold's.
        places: (folds, features). Each feature's place in each fold's ranking, from 0.
        has_signal: Whether the held-out rows were predicted better than by chance.
    """

    evidence: list[Evidence]
    places: np.ndarray
    curve: Curve
    has_signal: bool


def cross_validate(problem: Problem, rng: np.random.Generator) -> CrossValidation:
    target, folds = problem.target, problem.folds
    sizes = sizes_to_try(max(len(problem.required), 1), problem.encoder.count, problem.goal)
    evidences, places, own_sizes, by_size, by_significant, blends = [], [], [], [], [], []
    for train, held in folds.splits:
        inputs = problem.encoder.encode(target, train, folds.blocks, rng)
        narrowed = problem.narrow(inputs, train, rng)
        evidence = narrowed.evidence
        ranking = problem.rank(inputs, train, evidence.outside_the_box())
        own_size = problem.goal or max(ranking.significant, sizes[0])
        tried = np.union1d(sizes, [own_size])
        predicted = ranking.predictions(narrowed, held, tried)
        evidences.append(evidence)
        places.append(np.argsort(ranking.order))
        own_sizes.append(own_size)
        by_size.append(predicted[np.isin(tried, sizes)])
        by_significant.append(predicted[tried == own_size])
        # A few features show a sparse signal best, and all of them one that is spread thin.
        blends.append((by_significant[-1][0] + predicted[-1]) / 2)

    rows = np.concatenate([held for _, held in folds.splits])
    scores, of_significant = (
        Scores.measure(np.concatenate(predictions, axis=1), target, rows, folds.blocks)
        for predictions in (by_size, by_significant)
    )
    curve = Curve(sizes, scores, of_significant, float(np.mean(own_sizes)), metric_name(target))
    return CrossValidation(evidences, np.array(places), curve, beats_chance(blends, target, folds))
