"""From a table and labels to the chosen columns. The layer and the selector both call this."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from keras_iobox._methods.cross_validation import Problem
from keras_iobox._methods.encoding import Encoder
from keras_iobox._methods.light_network import Target
from keras_iobox._selection import report
from keras_iobox._selection.canonical import canonical
from keras_iobox._selection.posterior import Posterior
from keras_iobox._selection.search import search
from keras_iobox._selection.settings import Settings
from keras_iobox._selection.splits import make_folds
from keras_iobox._selection.table import read
from keras_iobox._selection.targets import (
    check_labels,
    check_weights,
    infer_task,
    make_target,
)

if TYPE_CHECKING:
    import pandas as pd

# More rows cost time and memory, and show no effect that is large enough to keep a feature for.
_MOST_ROWS = 50_000


@dataclass(frozen=True)
class Data:
    """A table and what the user said about its rows, not yet checked."""

    table: Any
    y: Any
    sample_weight: Any
    cv: Any
    groups: Any


@dataclass(frozen=True, eq=False)
class Selection:
    """For each column: whether it is chosen, and its score. The frames come from data only."""

    support: np.ndarray
    scores: np.ndarray
    posterior: Posterior | None = None
    report: pd.DataFrame | None = None
    curve: pd.DataFrame | None = None
    has_signal: bool = True


def no_signal(count: int | None) -> str:
    """The message for labels that nothing predicts, with a fixed `count` or without."""
    start = "No feature predicts `y` better than chance on held-out rows, so"
    advice = "Check that the labels line up with the rows"
    if count is None:
        return f"{start} none is selected. {advice}, or ask for a fixed number of features."
    return f"{start} the {count} selected may be arbitrary. {advice}."


def select(
    data: Data,
    settings: Settings,
    rng: np.random.Generator,
    features: np.ndarray | None = None,
    required: np.ndarray | None = None,
) -> Selection:
    """`features` numbers each column's group from 0, and `required` lists groups that must stay."""
    import pandas as pd

    table = read(data.table)
    length, width = table.values.shape
    names = getattr(data.table, "columns", pd.RangeIndex(width))
    features = np.arange(width) if features is None else features
    required = np.array([], int) if required is None else required
    settings.check_count(int(features.max()) + 1, len(required))
    labels = check_labels(data.y, length)
    form = canonical(table.values, labels, check_weights(data.sample_weight, length), names)
    task = settings.task
    if task == "auto":
        task = infer_task(data.y, labels, table.values, form.rows)
    target, task = make_target(labels[form.rows], form.weights, task)
    rows, target = _subsample(form.rows, target, rng)
    folds = make_folds(data.cv, data.groups, data.table, labels, rows, target, rng)

    # From here on, columns are in their canonical order and features are numbered by it.
    numbers, given_numbers = pd.factorize(features[form.columns])
    kinds = table.kinds[form.columns]
    encoder = Encoder(table.values[rows][:, form.columns], kinds, numbers)
    required = np.flatnonzero(np.isin(given_numbers, required))
    found = search(Problem(encoder, target, folds, required, settings.count), settings, rng)

    as_given = np.argsort(form.columns)
    by_column = report.by_column(found, encoder, numbers).iloc[as_given].set_axis(names)
    by_column.attrs["task"] = task
    posterior = found.posterior
    if posterior is not None:
        posterior = replace(posterior, probabilities=by_column["probability"].to_numpy())
    support, scores = (by_column[name].to_numpy(copy=True) for name in ("selected", "score"))
    has_signal = found.validation.has_signal and found.count > 0
    curve = report.by_size(found)
    return Selection(support, scores, posterior, by_column, curve, has_signal)


def _subsample(
    rows: np.ndarray, target: Target, rng: np.random.Generator
) -> tuple[np.ndarray, Target]:
    """About `_MOST_ROWS` rows, each with a chance that follows its weight, so rare classes stay."""
    if len(rows) <= _MOST_ROWS:
        return rows, target
    chances = np.minimum(_MOST_ROWS * target.weights / target.weights.sum(), 1)
    kept = rng.random(len(rows)) < chances
    weights = (target.weights / chances)[kept]
    return rows[kept], Target(target.values[kept], target.kind, weights / weights.mean())
