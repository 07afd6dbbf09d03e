"""Whether held-out predictions follow the target more closely than chance explains."""

import numpy as np

from keras_iobox._methods.folds import Folds, standard_error
from keras_iobox._methods.light_network import Target

# Standard errors. On noise the statistic's sd is about 1.4, not 1, because each fold trains on the
# others' held-out rows. A series gets a second test, which must be stricter.
_SIGNAL, _SIGNAL_IN_BLOCKS = 3, 3.5


def beats_chance(predictions: list[np.ndarray], target: Target, folds: Folds) -> bool:
    """`predictions` holds an array of (held-out rows, outputs) for each split."""
    outputs, terms, correlations = target.outputs(), [], []
    for predicted, (train, held) in zip(predictions, folds.splits, strict=True):
        both, weights = np.array([predicted, outputs[held]]), target.weights[held]
        if np.ptp(folds.blocks[held]):
            # Centred within the fold, so that a drift between folds does not pass for signal.
            centred = _centred(both, weights, folds.strata[held])
        else:
            centred = both - np.average(outputs[train], axis=0, weights=target.weights[train])
        terms.append(weights * centred.prod(axis=0).sum(axis=1))
        if folds.is_series:
            correlations.append(_correlation_terms(both, weights, folds.blocks[held]))
    blocks = np.concatenate([folds.blocks[held] for _, held in folds.splits])

    def exceeds(parts: list[np.ndarray], errors: float) -> bool:
        joined = np.concatenate(parts)
        return bool(joined.sum() > errors * standard_error(joined, blocks))

    # Series that drift have few independent levels, but what happens within each block is new.
    return exceeds(terms, _SIGNAL) or (folds.is_series and exceeds(correlations, _SIGNAL_IN_BLOCKS))


def _centred(both: np.ndarray, weights: np.ndarray, strata: np.ndarray) -> np.ndarray:
    """Predictions and targets, (2, rows, outputs), less their means within each stratum."""
    centred = both.copy()
    for stratum in np.unique(strata):
        rows = strata == stratum
        centred[:, rows] -= np.average(both[:, rows], axis=1, weights=weights[rows], keepdims=True)
    return centred


def _correlation_terms(both: np.ndarray, weights: np.ndarray, blocks: np.ndarray) -> np.ndarray:
    """A term for each row. Those of a block add up to the correlation within it."""
    centred = _centred(both, weights, blocks)
    squares = [np.bincount(blocks, weights * np.square(part).sum(axis=1)) for part in centred]
    norms = np.sqrt(squares[0] * squares[1])[blocks]
    return weights * centred.prod(axis=0).sum(axis=1) / (norms + 1e-6)
