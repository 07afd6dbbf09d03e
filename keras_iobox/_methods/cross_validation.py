"""The selection on each fold's training rows, and what it predicts for the held-out ones."""

from dataclasses import dataclass, replace

import numpy as np

from keras_iobox._methods.boosting import boosted, is_affordable
from keras_iobox._methods.curve import Curve, Scores, metric_name, sizes_to_try
from keras_iobox._methods.encoding import Encoder, Inputs
from keras_iobox._methods.folds import Folds
from keras_iobox._methods.importance import Evidence
from keras_iobox._methods.light_network import Target
from keras_iobox._methods.narrowing import Narrowed, Schedule, narrow
from keras_iobox._methods.noise_check import beats_chance
from keras_iobox._methods.ranking import Ranking

# A run usually takes two steps a row, within these bounds.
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
        self, inputs: Inputs, rows: np.ndarray, rng: np.random.Generator, length: float
    ) -> Narrowed:
        """Train the network on `rows`, for `length` times the usual steps."""
        steps = int(np.clip(_STEPS_A_ROW * len(rows), _FEWEST_STEPS, _MOST_STEPS))
        steps = max(round(length * steps), _FEWEST_STEPS)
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


def cross_validate(problem: Problem, rng: np.random.Generator, length: float) -> CrossValidation:
    """`length` scales the steps of each fold's run."""
    target, folds = problem.target, problem.folds
    sizes = sizes_to_try(max(len(problem.required), 1), problem.encoder.count, problem.goal)
    found = [_run_fold(problem, split, sizes, rng, length) for split in folds.splits]
    evidence, places, by_size, blends = map(list, zip(*found, strict=True))
    rows = np.concatenate([held for _, held in folds.splits])
    scores = Scores.measure(np.concatenate(by_size, axis=1), target, rows, folds.blocks)
    curve = Curve(sizes, scores, metric_name(target))
    return CrossValidation(evidence, np.array(places), curve, beats_chance(blends, target, folds))


def _run_fold(
    problem: Problem,
    split: tuple[np.ndarray, np.ndarray],
    sizes: np.ndarray,
    rng: np.random.Generator,
    length: float,
) -> tuple[Evidence, np.ndarray, np.ndarray, np.ndarray]:
    """Its evidence, its features' places, and its predictions: by size, and to test for signal."""
    train, held = split
    inputs = problem.encoder.encode(problem.target, train, problem.folds.blocks, rng)
    narrowed = problem.narrow(inputs, train, rng, length)
    ranking = problem.rank(inputs, train, narrowed.evidence.outside_the_box())
    # With a goal, the curve decides nothing, and is not worth the trees' time.
    if problem.goal or not is_affordable(inputs.count, problem.target):
        by_size = smooth = ranking.predictions(narrowed, held, sizes)
    else:
        smooth = ranking.predictions(narrowed, np.arange(len(problem.target.values)), sizes)
        by_size = boosted(smooth, sizes, ranking.order, inputs.design, problem.target, train)
        by_size, smooth = by_size[:, held], smooth[:, held]
    # A few features show a sparse signal best, and all of them one that is spread thin.
    few = np.searchsorted(sizes, problem.goal or ranking.significant)
    return narrowed.evidence, np.argsort(ranking.order), by_size, (smooth[few] + smooth[-1]) / 2
