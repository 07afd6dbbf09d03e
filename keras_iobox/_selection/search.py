"""The steps of a selection, from encoded data to the ranking and the number to keep."""

import numpy as np

from keras_iobox._methods.cross_validation import CrossValidation, Problem, cross_validate
from keras_iobox._methods.encoding import Inputs
from keras_iobox._methods.importance import Evidence
from keras_iobox._methods.narrowing import FEWEST_DECOYS
from keras_iobox._methods.ranking import screen
from keras_iobox._selection.posterior import Posterior, SwitchPoint
from keras_iobox._selection.report import Findings
from keras_iobox._selection.settings import Settings

# With fewer rows, one run fits their luck. Only features that most runs agree on are taken, and
# the rest of a fixed number goes to those that predict best alone.
_FEW_ROWS = 100
# For a fixed number, a long run on all rows decides. The folds only check it, with short ones.
_LONG_RUN, _SHORT_RUN = 2, 0.25


def search(problem: Problem, settings: Settings, rng: np.random.Generator) -> Findings:
    """IOW-FI proposes features, a forward search ranks all, and held-out rows say how many stay."""
    validation = _validate(problem, rng)
    rows = np.arange(len(problem.target.values))
    inputs = problem.encoder.encode(problem.target, rows, problem.folds.blocks, rng)
    if settings.count is None:
        evidence, posterior, proposed = _propose(validation, settings, rng)
    else:
        posterior = None
        evidence, proposed = _propose_count(problem, inputs, validation, rng)
    ranking = problem.rank(inputs, rows, proposed)

    if settings.count is not None:
        count = settings.count
    elif validation.has_signal:
        count = validation.curve.enough(ranking.significant, ranking.explained, settings.tolerance)
    else:
        count = len(problem.required)
    scores = evidence.scores(settings.lam)
    return Findings(scores, posterior, ranking.order, count, validation, inputs.codes)


def _validate(problem: Problem, rng: np.random.Generator) -> CrossValidation:
    """Short runs can miss a signal, so only full ones may say that there is none."""
    if problem.goal is not None and len(problem.target.values) >= _FEW_ROWS:
        validation = cross_validate(problem, rng, _SHORT_RUN)
        if validation.has_signal:
            return validation
    return cross_validate(problem, rng, length=1)


def _propose(
    validation: CrossValidation, settings: Settings, rng: np.random.Generator
) -> tuple[Evidence, Posterior | None, np.ndarray]:
    """The evidence, the switch point's posterior, and the features before the switch."""
    evidence = Evidence.mean(validation.evidence)
    if not validation.has_signal:
        evidence = Evidence.none(len(evidence.outer))
    # Decoys end with no weight outside the box; their scores tell the switch point what noise is.
    is_before, posterior = switch(
        evidence, settings, rng, unwanted=np.full(FEWEST_DECOYS, -settings.lam)
    )
    # On a small table, a noise column can outlast the decoys in a fold or two.
    is_proposed = is_before & _in_most(validation.evidence)
    order = evidence.best_first()
    return evidence, posterior, order[is_proposed[order]]


def _propose_count(
    problem: Problem, inputs: Inputs, validation: CrossValidation, rng: np.random.Generator
) -> tuple[Evidence, np.ndarray]:
    """The evidence and the features of one long run on all rows, which complement each other."""
    rows = np.arange(len(problem.target.values))
    evidence = problem.narrow(inputs, rows, rng, _LONG_RUN).evidence
    if len(rows) >= _FEW_ROWS:
        return evidence, evidence.outside_the_box()
    runs = [evidence, *validation.evidence]
    alone = screen(inputs.design, problem.target, rows, known=np.array([], int))
    alone = alone[alone < inputs.count]
    agreed_first = alone[np.argsort(~_in_most(runs)[alone], kind="stable")]
    return Evidence.mean(runs), agreed_first[: problem.goal]


def _in_most(runs: list[Evidence]) -> np.ndarray:
    """Whether each feature has weights outside the box in more than half of the runs."""
    return np.mean([run.outer > 0 for run in runs], axis=0) > 0.5


def switch(
    evidence: Evidence, settings: Settings, rng: np.random.Generator, unwanted: np.ndarray
) -> tuple[np.ndarray, Posterior | None]:
    """A mask of the best `count` features, or of those that likely precede the switch point.

    `unwanted` are further scores that stand for noise.
    """
    scores, unwanted = evidence.scores(settings.lam), unwanted.round(12)
    if settings.count is not None:
        return np.argsort(evidence.best_first()) < settings.count, None
    if np.ptp(np.append(scores, unwanted)) == 0:
        return evidence.outer > 0, None
    posterior = Posterior.infer(scores, unwanted, settings.switch_point or SwitchPoint(), rng)
    return posterior.probabilities >= 0.5, posterior
