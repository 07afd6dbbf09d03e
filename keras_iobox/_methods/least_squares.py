"""Which units the others rebuild best, and the refit that does the rebuilding.

Each layer that reads a set of units gives `InputStatistics` of them. If the layer is refitted,
dropping the units R moves the model's outputs by about

    residual(R) = trace(inverse(P[R, R]) @ S[R, R])

in squared distance, where P is the inverse covariance of the units' activations and S is the Gram
matrix of the outputs' gradient with respect to them.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

# Ridges, as shares of the mean activation variance. The refit's keeps it from fitting the sample's
# noise. The choice needs only an inverse that exists, and a larger ridge would hide twin units.
RIDGE, _CHOICE_RIDGE = 0.01, 0.001
_TINY = 1e-12  # In place of a ridge of zero, when no unit ever varies.
# A wide layer chooses among an eighth of its units, or this many, which are cheap to update.
_SHORTLIST = 64
_CHUNK_NUMBERS = 2**18  # Of the blocks solved in one call, so that they stay in a CPU's cache.


class Moments:
    """The running Gram matrix of some columns, in the precision of the rows given."""

    def __init__(self) -> None:
        self._gram: Any = 0
        self._rows = 0

    def add(self, rows: np.ndarray) -> None:
        """All axes after the first count as columns."""
        table = rows.reshape(len(rows), -1)
        self._gram += table.T @ table
        self._rows += len(rows)

    def mean_product(self) -> np.ndarray:
        """E[x x'], with shape (columns, columns)."""
        return self._gram / self._rows


class InputStatistics(NamedTuple):
    """P and S of the formula above, each with shape (units * span, units * span).

    A unit has `span` channels in a row, as an attention head has, which go together.
    """

    precision: np.ndarray
    sensitivity: np.ndarray
    span: int = 1

    @property
    def units(self) -> int:
        return len(self.precision) // self.span

    def channels(self, units: np.ndarray) -> np.ndarray:
        """The channels of `units`, along the last axis."""
        channels = units[..., None] * self.span + np.arange(self.span)
        return channels.reshape(*units.shape[:-1], -1)

    def of(self, units: np.ndarray) -> "InputStatistics":
        own = self.channels(units)
        blocks = (matrix.take(own, 0).take(own, 1) for matrix in (self.precision, self.sensitivity))
        return InputStatistics(next(blocks), next(blocks), self.span)


def input_statistics(
    second_moment: np.ndarray, sensitivity: np.ndarray, rebuilt: bool, span: int = 1
) -> InputStatistics:
    """With `rebuilt=False` no unit stands in for another, so each costs its own energy."""
    unit = np.arange(len(second_moment)) // span
    moment = second_moment if rebuilt else second_moment * (unit == unit[:, None])
    ridge = _CHOICE_RIDGE * np.trace(moment) / len(moment) or _TINY
    return InputStatistics(np.linalg.inv(moment + ridge * np.eye(len(moment))), sensitivity, span)


def _without(reader: InputStatistics, dropped: np.ndarray, rest: np.ndarray) -> InputStatistics:
    """The statistics of the `rest` K once they have taken over the work of the `dropped` R.

    With A = inverse(P[R, R]) @ P[R, K]:

        P' = P[K, K] - P[K, R] A
        S' = S[K, K] - A' S[R, K] - S[K, R] A + A' S[R, R] A
    """
    cross = np.ix_(reader.channels(dropped), reader.channels(rest))
    lost, (precision, sensitivity, span) = reader.of(dropped), reader.of(rest)
    shares = np.linalg.solve(lost.precision, reader.precision[cross])
    half = reader.sensitivity[cross] - lost.sensitivity @ shares / 2
    precision -= reader.precision[cross].T @ shares
    sensitivity -= np.vstack([shares, half]).T @ np.vstack([half, shares])
    return InputStatistics(precision, sensitivity, span)


def _single_costs(statistics: Sequence[InputStatistics]) -> np.ndarray:
    """residual({i}) for each unit i, summed over the readers. With one channel it is S / P."""
    costs = np.zeros(statistics[0].units)
    for reader in statistics:
        if reader.span == 1:
            costs += np.diag(reader.sensitivity) / np.diag(reader.precision)
        else:
            costs += _residuals_of(reader, np.arange(reader.units)[:, None])
    return costs


def _residuals_of(reader: InputStatistics, dropped: np.ndarray) -> np.ndarray:
    """The residual of each row of `dropped`, which lists units."""
    channels = reader.channels(dropped)
    block = channels[:, :, None] * len(reader.precision) + channels[:, None, :]
    solved = np.linalg.solve(reader.precision.take(block), reader.sensitivity.take(block))
    return np.trace(solved, axis1=1, axis2=2)


def greedy_order(statistics: Sequence[InputStatistics]) -> np.ndarray:
    """All units, each the cheapest to drop once those before it are gone.

    Wide layers choose a batch at a time from a shortlist of the cheapest, so that the large
    matrices are updated once a batch.
    """

    def choose(statistics: Sequence[InputStatistics], count: int) -> np.ndarray:
        units = np.arange(statistics[0].units)
        order: list[int] = []
        while len(order) < count:
            cheapest = np.argsort(_single_costs(statistics), kind="stable")
            dropped = cheapest[:1]
            if len(units) > _SHORTLIST:
                shortlist = cheapest[: max(_SHORTLIST, len(units) // 8)]
                # A batch is at most an eighth of the units, so the costs are not far out of date.
                batch = len(shortlist) // (2 if len(units) > 8 * _SHORTLIST else 8)
                dropped = shortlist[choose([reader.of(shortlist) for reader in statistics], batch)]
            rest = np.setdiff1d(np.arange(len(units)), dropped)
            statistics = [_without(reader, dropped, rest) for reader in statistics]
            order.extend(units[dropped])
            units = units[rest]
        return np.array(order[:count])

    return choose(statistics, statistics[0].units)


def costs_along(statistics: Sequence[InputStatistics], order: np.ndarray) -> np.ndarray:
    """What each unit adds to the residual when they are dropped in `order`.

    With P = L L' in that order, these are the diagonal of inverse(L) S inverse(L)'.
    """
    from scipy.linalg import blas, lapack

    costs = np.zeros(len(order))
    for reader in statistics:
        precision, sensitivity, span = reader.of(order)
        whiten, _ = lapack.dtrtri(np.linalg.cholesky(precision), lower=True)
        whitened = blas.dtrmm(1, whiten, sensitivity, lower=True)
        costs += np.einsum("ij,ij->i", whitened, whiten).reshape(-1, span).sum(axis=1)
    return np.maximum(costs, 0)


def residuals(statistics: Sequence[InputStatistics], keep: np.ndarray) -> np.ndarray:
    """The residual of each boolean mask in `keep`, which has shape (masks, units)."""
    found = np.zeros(len(keep))
    counts = (~keep).sum(axis=1)
    for count in np.unique(counts[counts > 0]):
        rows = np.flatnonzero(counts == count)
        channels = count * max(reader.span for reader in statistics)
        chunks = min(len(rows), 1 + len(rows) * channels**2 // _CHUNK_NUMBERS)
        for chunk in np.array_split(rows, chunks):
            dropped = np.nonzero(~keep[chunk])[1].reshape(len(chunk), count)
            for reader in statistics:
                found[chunk] += _residuals_of(reader, dropped)
    return found


def refit(
    inputs: np.ndarray,
    errors: np.ndarray,
    intercept: bool,
    allowed: Callable[[np.ndarray], np.ndarray] | None = None,
    row_weights: np.ndarray | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """The changes to a kernel and a bias that best explain `errors`, by ridge regression.

    Minimises |inputs @ kernel + bias - errors|^2 + ridge * |kernel|^2, for inputs of shape
    (rows, width) and errors of shape (rows, outputs). `allowed` projects orthogonally on the
    kernels that may be used, such as those with given zeros. `row_weights` multiply each row's
    squared error.
    """
    rows, width = inputs.shape
    weights = np.ones(rows) if row_weights is None else row_weights / row_weights.mean()
    weights = weights.astype(inputs.dtype)
    mean, mean_error = weights @ inputs / rows, weights @ errors / rows
    design = inputs - mean
    if row_weights is not None:
        design *= np.sqrt(weights)[:, None]
        errors = errors * np.sqrt(weights)[:, None]
    ridge = RIDGE * float(np.vdot(design, design)) / max(width, 1) or _TINY
    if not intercept:
        np.multiply(inputs, np.sqrt(weights)[:, None], out=design)
        # Keeps float32 well conditioned when the means dwarf the variances.
        ridge += 1e-6 * rows * float(mean @ mean)
    if not width:
        kernel = np.zeros((0, errors.shape[1]), inputs.dtype)
    elif allowed is not None:
        kernel = _restricted_ridge(design, errors, ridge, allowed)
    elif rows < width:
        kernel = design.T @ _solve_with_ridge(design.T, ridge, errors).astype(design.dtype)
    else:
        kernel = _solve_with_ridge(design, ridge, design.T @ errors)
    bias = mean_error - mean @ kernel if intercept else np.zeros(errors.shape[1])
    return kernel, bias


def _solve_with_ridge(table: np.ndarray, ridge: float, right: np.ndarray) -> np.ndarray:
    """inverse(table' table + ridge I) @ right. Only the product is in the table's precision."""
    from scipy.linalg import cho_factor, cho_solve, get_blas_funcs

    gram = get_blas_funcs("syrk", [table])(1, table.T).astype(float)  # Its upper half.
    gram[np.diag_indices_from(gram)] += ridge
    return cho_solve(cho_factor(gram, overwrite_a=True, check_finite=False), right)


def _restricted_ridge(
    design: np.ndarray,
    errors: np.ndarray,
    ridge: float,
    allowed: Callable[[np.ndarray], np.ndarray],
) -> np.ndarray:
    """Conjugate gradients on the normal equations, within the range of `allowed`."""
    from scipy.sparse.linalg import LinearOperator, cg

    shape = (design.shape[1], errors.shape[1])
    gram = design.T @ design if len(design) > shape[0] else None

    def normal(flat: np.ndarray) -> np.ndarray:
        kernel = flat.reshape(shape)
        product = design.T @ (design @ kernel) if gram is None else gram @ kernel
        return (allowed(product) + ridge * kernel).ravel()

    target = allowed(design.T @ errors).ravel()
    operator = LinearOperator((len(target),) * 2, normal, dtype=target.dtype)
    # Far more exact than the sample is, and each step lowers the error, so stopping early is safe.
    solution, _ = cg(operator, target, rtol=1e-4, maxiter=100)
    return allowed(solution.reshape(shape))


def keeping_ties(weights: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
    """The projection on changes that leave equal `weights` equal, and zeros zero."""
    values, groups, sizes = np.unique(weights.ravel(), return_inverse=True, return_counts=True)

    def project(change: np.ndarray) -> np.ndarray:
        means = np.bincount(groups, change.ravel()) / sizes * (values != 0)
        return means.astype(weights.dtype)[groups].reshape(weights.shape)

    return project
