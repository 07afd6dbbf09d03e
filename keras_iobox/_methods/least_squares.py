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
# Dropped units stay in the matrices until only this share is left, since taking them out is slow.
_SHARE_LEFT = 0.7
_CHUNK_NUMBERS = 2**18  # Of the blocks solved in one call, so that they stay in a CPU's cache.


class Moments:
    """The running Gram matrix of some columns, in the precision of the rows given."""

    def __init__(self) -> None:
        self._gram: Any = 0
        self.rows = 0

    def add(self, rows: np.ndarray) -> None:
        """All axes after the first count as columns."""
        table = rows.reshape(len(rows), -1)
        self._gram += table.T @ table
        self.rows += len(rows)

    def mean_product(self) -> np.ndarray:
        """E[x x'], with shape (columns, columns)."""
        return self._gram / self.rows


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

    def of(self, units: np.ndarray) -> InputStatistics:
        own = self.channels(units)
        blocks = (matrix[np.ix_(own, own)] for matrix in (self.precision, self.sensitivity))
        return InputStatistics(next(blocks), next(blocks), self.span)


def input_statistics(
    second_moment: np.ndarray, sensitivity: np.ndarray, rebuilt: bool, span: int = 1
) -> InputStatistics:
    """With `rebuilt=False` no unit stands in for another, so each costs its own energy.

    `second_moment` is overwritten.
    """
    from scipy.linalg import lapack

    unit = np.arange(len(second_moment)) // span
    moment = second_moment.astype(float, copy=False)
    if not rebuilt:
        moment *= unit == unit[:, None]
    moment[np.diag_indices_from(moment)] += _CHOICE_RIDGE * moment.diagonal().mean() or _TINY
    factor, has_failed = lapack.dpotrf(moment.T)
    if has_failed:  # Rounding has left it short of positive definite.
        return InputStatistics(np.linalg.inv(moment), sensitivity, span)
    return InputStatistics(symmetric(lapack.dpotri(factor, overwrite_c=True)[0]), sensitivity, span)


def symmetric(triangle: np.ndarray) -> np.ndarray:
    """The symmetric matrix, from one that is zero on one side of its diagonal."""
    whole = np.add(triangle, triangle.T, order="C")
    np.fill_diagonal(whole, triangle.diagonal())
    return whole


def _drop(reader: InputStatistics, dropped: np.ndarray) -> None:
    """In place: the other units take over the work of the `dropped` R, whose entries become zero.

    With A = inverse(P[R, R]) @ P[R, :]:

        P -= P[:, R] A
        S -= A' S[R, :] + S[:, R] A - A' S[R, R] A
    """
    from scipy.linalg import get_blas_funcs

    own, (precision, sensitivity, _) = reader.channels(dropped), reader
    rows, slopes = precision[own], sensitivity[own]
    shares = np.linalg.inv(rows[:, own]) @ rows
    half = slopes - slopes[:, own] @ shares / 2
    multiply_add = get_blas_funcs("gemm", [precision])
    updates = (precision, rows, shares), (sensitivity, shares, half), (sensitivity, half, shares)
    for matrix, left, right in updates:
        multiply_add(-1, right.T, left.T, 1, matrix.T, trans_b=True, overwrite_c=True)


def _single_costs(statistics: Sequence[InputStatistics], units: np.ndarray) -> np.ndarray:
    """residual({i}) for each of `units`, summed over the readers. With one channel it is S / P."""
    costs = np.zeros(len(units))
    for reader in statistics:
        if reader.span == 1:
            costs += reader.sensitivity.diagonal()[units] / reader.precision.diagonal()[units]
        else:
            costs += _residuals_of(reader, units[:, None])
    return costs


def _residuals_of(reader: InputStatistics, dropped: np.ndarray) -> np.ndarray:
    """The residual of each row of `dropped`, which lists units."""
    channels = reader.channels(dropped)
    block = channels[:, :, None] * len(reader.precision) + channels[:, None, :]
    solved = np.linalg.solve(reader.precision.take(block), reader.sensitivity.take(block))
    return np.trace(solved, axis1=1, axis2=2)


def greedy_order(statistics: Sequence[InputStatistics]) -> tuple[np.ndarray, np.ndarray]:
    """All units, each the cheapest to drop once those before it are gone; and `costs_along` them.

    The ridge bounds how far an entry of P can shrink, so that float32 does for wide layers.
    """
    dtype = np.float32 if statistics[0].units > _SHORTLIST else float
    copies = [
        InputStatistics(precision.astype(dtype, "C"), sensitivity.astype(dtype, "C"), span)
        for precision, sensitivity, span in statistics
    ]
    order, costs = _drop_cheapest(copies, statistics[0].units)
    return order, np.maximum(costs, 0)


def _drop_cheapest(statistics: list[InputStatistics], count: int) -> tuple[np.ndarray, np.ndarray]:
    """The first `count` units and their costs. It uses up `statistics`.

    Wide layers choose a batch at a time from a shortlist of the cheapest, so that the large
    matrices are updated once a batch.
    """
    units = np.arange(statistics[0].units)
    is_left = np.ones(len(units), bool)
    order: list[int] = []
    costs: list[float] = []
    while len(order) < count:
        left = np.flatnonzero(is_left)
        if _SHORTLIST < len(left) < _SHARE_LEFT * len(units):
            statistics[:] = [reader.of(left) for reader in statistics]
            units, is_left, left = units[left], is_left[left], np.arange(len(left))
        single = _single_costs(statistics, left)
        cheapest = np.argsort(single, kind="stable")
        dropped, own = left[cheapest[:1]], single[cheapest[:1]]
        if len(left) > _SHORTLIST:
            shortlist = left[cheapest[: max(_SHORTLIST, len(left) // 8)]]
            # A batch is at most an eighth of the units, so the costs are not far out of date.
            batch = len(shortlist) // (2 if len(left) > 8 * _SHORTLIST else 8)
            chosen, own = _drop_cheapest([reader.of(shortlist) for reader in statistics], batch)
            dropped = shortlist[chosen]
        for reader in statistics:
            _drop(reader, dropped)
        is_left[dropped] = False
        order.extend(units[dropped])
        costs.extend(own)
    return np.array(order[:count]), np.array(costs[:count])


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
    squared error. `inputs` and `errors` are overwritten, since they are large.
    """
    rows, width = inputs.shape
    weights = np.ones(rows) if row_weights is None else row_weights / row_weights.mean()
    weights = weights.astype(inputs.dtype)
    mean, mean_error = weights @ inputs / rows, weights @ errors / rows
    design, roots = inputs, np.sqrt(weights)[:, None]
    design -= mean
    if row_weights is not None:
        design *= roots
        errors *= roots
    ridge = RIDGE * float(np.vdot(design, design)) / max(width, 1) or _TINY
    if not intercept:
        design += mean if row_weights is None else roots * mean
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
