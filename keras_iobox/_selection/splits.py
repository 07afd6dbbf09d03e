"""From `cv` and `groups`, as scikit-learn takes them, to folds."""

from numbers import Integral
from typing import Any

import numpy as np

from keras_iobox._arguments import check_integer
from keras_iobox._methods.folds import Folds, Splits
from keras_iobox._methods.light_network import Target

_DEFAULT_FOLDS = 4
# Long stretches of rows are cut to give this many held-out blocks, enough for a standard error.
_BLOCKS = 24
# n equal blocks show at most sqrt(n) standard errors, so fewer subjects could prove nothing.
_FEWEST_SUBJECTS = 16


def make_folds(
    cv: Any,
    groups: Any,
    table: Any,
    labels: np.ndarray,
    rows: np.ndarray,
    target: Target,
    rng: np.random.Generator,
) -> Folds:
    """Folds over `rows` of `table`. `groups` and `labels` have an entry for every row of it."""
    blocks = np.arange(len(rows)) if groups is None else _subjects(groups, len(labels), rows)
    strata, is_series = np.zeros(len(rows), int), False
    if cv is None or isinstance(cv, Integral):
        count = _DEFAULT_FOLDS if cv is None else cv
        check_integer("cv", count, 2)
        splits = _random_splits(int(count), blocks, target, rng)
    else:
        splits = _given_splits(cv, groups, table, labels, rows)
        if groups is None:
            stretches = _stretches(splits, rows)
            is_series = bool(stretches.max() < min(_BLOCKS, len(rows) / 4))
            blocks = _cut(stretches, rows, splits)
    if groups is not None and _are_few(blocks, target):
        strata, blocks = blocks, _cut(blocks, rows, splits)
    return Folds(splits, blocks, np.lexsort((rows, blocks)), strata, is_series)


def _subjects(groups: Any, count: int, rows: np.ndarray) -> np.ndarray:
    import pandas as pd

    groups = np.asarray(groups)
    if groups.shape != (count,):
        raise ValueError(
            f"The data has {count} rows, but `groups` has the shape {groups.shape}. Pass `fit` "
            "one subject id for each row. Groups of columns go to the constructor."
        )
    subjects = pd.factorize(groups[rows])[0]
    if subjects.min() < 0 or subjects.max() == 0:
        raise ValueError(
            f"`groups` names {subjects.max() + 1} subject(s), and is missing in "
            f"{np.count_nonzero(subjects < 0)} rows. Give every row the id of one of two or more."
        )
    return subjects


def _random_splits(
    count: int, blocks: np.ndarray, target: Target, rng: np.random.Generator
) -> Splits:
    """Deal the blocks out class by class, so that each fold gets its share of a rare class."""
    classes = np.zeros(blocks.max() + 1, int)
    if target.kind == "classes":
        classes[blocks] = target.values.argmax(axis=1)
    dealt = np.lexsort((rng.random(len(classes)), classes))
    folds = (np.argsort(dealt) % count)[blocks]
    return [(np.flatnonzero(folds != f), np.flatnonzero(folds == f)) for f in np.unique(folds)]


def _given_splits(cv: Any, groups: Any, table: Any, labels: np.ndarray, rows: np.ndarray) -> Splits:
    from sklearn.model_selection import check_cv

    splits, positions = [], np.arange(len(labels))
    y = labels[:, 0] if labels.shape[1] == 1 else labels
    for split in check_cv(cv).split(table, y, groups):
        try:
            train, test = (np.isin(rows, positions[np.asarray(part)]) for part in split)
        except (IndexError, TypeError, ValueError) as error:
            raise ValueError(
                f"Each split of `cv` must be a pair of arrays of row positions below "
                f"{len(labels)}, for training and for testing. Received: {split!r}"
            ) from error
        if (train & test).any():
            raise ValueError(
                f"A split of `cv` has row {rows[train & test].min()} for both training and "
                "testing. Pass splits whose two parts have no row in common."
            )
        if train.any() and test.any():
            splits.append((np.flatnonzero(train), np.flatnonzero(test)))
    if not splits:
        raise ValueError(
            "`cv` gave no split with rows for both training and testing. A generator is used up "
            "by one fit: pass a splitter, or a list of splits."
        )
    return splits


def _stretches(splits: Splits, rows: np.ndarray) -> np.ndarray:
    """Number the runs of neighbouring rows that no split parts.

    Shuffled splits part most neighbours. Splits by time, or by subject, keep them together.
    """
    in_table_order = np.argsort(rows)
    starts = np.zeros(len(rows), bool)
    for _, test in splits:
        starts[1:] |= np.diff(np.isin(in_table_order, test))
    return np.cumsum(starts)[np.argsort(in_table_order)]


def _cut(blocks: np.ndarray, rows: np.ndarray, splits: Splits) -> np.ndarray:
    """Cut each long block into equal pieces of neighbouring rows, and number them all again."""
    sizes = np.bincount(blocks)
    held_out = len(np.unique(np.concatenate([held for _, held in splits])))
    pieces = np.ceil(_BLOCKS * sizes / held_out).astype(int).clip(max=sizes)
    place_in_block = np.argsort(np.lexsort((rows, blocks))) - (np.cumsum(sizes) - sizes)[blocks]
    return (np.cumsum(pieces) - pieces)[blocks] + place_in_block * pieces[blocks] // sizes[blocks]


def _are_few(subjects: np.ndarray, target: Target) -> bool:
    """Whether subjects are few, as sites are, and have labels that vary within them."""
    totals = np.bincount(subjects, target.weights)
    firsts = np.unique(subjects, return_index=True)[1]
    varies = (target.values != target.values[firsts[subjects]]).any()
    return bool(varies and totals.sum() ** 2 / (totals**2).sum() < _FEWEST_SUBJECTS)
