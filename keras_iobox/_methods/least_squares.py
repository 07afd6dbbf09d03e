"""Which units the others rebuild best, and the refit that does the rebuilding.

Each layer that reads a set of units gives a `View` of them. If the layer is refitted, dropping
the units R moves the model's outputs by about

    residual(R) = trace(inverse(P[R, R]) @ S[R, R])

in squared distance, where P is the inverse covariance of the units' activations and S is the Gram
matrix of the outputs' gradient with respect to them.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

RIDGE = 0.01  # As a share of the mean activation variance.
_SHORTLIST = 64


class View(NamedTuple):
    precision: np.ndarray
    sensitivity: np.ndarray

    def of(self, units: np.ndarray) -> "View":
        return View(self.precision[np.ix_(units, units)], self.sensitivity[np.ix_(units, units)])


def make_view(second_moment: np.ndarray, sensitivity: np.ndarray, rebuilt: bool) -> View:
    """With `rebuilt=False` no unit stands in for another, so each costs its own energy."""
    moment = second_moment if rebuilt else np.diag(np.diag(second_moment))
    ridge = 0.1 * RIDGE * np.trace(moment) / len(moment) or 1e-12
    return View(np.linalg.inv(moment + ridge * np.eye(len(moment))), sensitivity)


def _without(view: View, dropped: np.ndarray, rest: np.ndarray) -> View:
    """The view of `rest` once they have taken over the work of `dropped`."""
    precision, sensitivity = view
    cross = np.ix_(dropped, rest)
    lost, kept = view.of(dropped), view.of(rest)
    shares = np.linalg.solve(lost.precision, precision[cross])
    half = shares.T @ (sensitivity[cross] - lost.sensitivity @ shares / 2)
    return View(kept.precision - precision[cross].T @ shares, kept.sensitivity - half - half.T)


def _single_costs(views: Sequence[View]) -> np.ndarray:
    return np.sum([np.diag(view.sensitivity) / np.diag(view.precision) for view in views], axis=0)


def greedy_order(views: Sequence[View]) -> np.ndarray:
    """All units, each the cheapest to drop once those before it are gone.

    Wide layers choose a batch at a time from a shortlist of the cheapest, so that the large
    matrices are updated once a batch.
    """

    def choose(views: Sequence[View], count: int) -> np.ndarray:
        units = np.arange(len(views[0].precision))
        order: list[int] = []
        while len(order) < count:
            cheapest = np.argsort(_single_costs(views), kind="stable")
            dropped = cheapest[:1]
            if len(units) > _SHORTLIST:
                shortlist = cheapest[:_SHORTLIST]
                batch = _SHORTLIST // (2 if len(units) > 8 * _SHORTLIST else 8)
                dropped = shortlist[choose([view.of(shortlist) for view in views], batch)]
            rest = np.setdiff1d(np.arange(len(units)), dropped)
            views = [_without(view, dropped, rest) for view in views]
            order.extend(units[dropped])
            units = units[rest]
        return np.array(order)

    return choose(views, len(views[0].precision))


def costs_along(views: Sequence[View], order: np.ndarray) -> np.ndarray:
    """What each unit adds to the residual when they are dropped in `order`."""
    from scipy.linalg import solve_triangular

    costs = np.zeros(len(order))
    for view in views:
        precision, sensitivity = view.of(order)
        whiten = solve_triangular(np.linalg.cholesky(precision), np.eye(len(order)), lower=True)
        costs += np.sum((whiten @ sensitivity) * whiten, axis=1)
    return np.maximum(costs, 0)


def residuals(views: Sequence[View], keep: np.ndarray) -> np.ndarray:
    """The residual of each row of the boolean masks `keep`."""
    found = np.zeros(len(keep))
    counts = (~keep).sum(axis=1)
    for count in np.unique(counts[counts > 0]):
        rows = np.flatnonzero(counts == count)
        for chunk in np.array_split(rows, min(len(rows), 1 + len(rows) * count**2 // 2**18)):
            dropped = np.nonzero(~keep[chunk])[1].reshape(len(chunk), count)
            block = dropped[:, :, None] * keep.shape[1] + dropped[:, None, :]
            for precision, sensitivity in views:
                solved = np.linalg.solve(precision.take(block), sensitivity.take(block))
                found[chunk] += np.trace(solved, axis1=1, axis2=2)
    return found


def refit(
    inputs: np.ndarray,
    errors: np.ndarray,
    intercept: bool,
    allowed: Callable[[np.ndarray], np.ndarray] | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """The changes to a kernel and a bias that best explain `errors`, by ridge regression.

    Minimises |inputs @ kernel + bias - errors|^2 + ridge * |kernel|^2. `allowed` projects
    orthogonally on the kernels that may be used, such as those with given zeros.
    """
    from scipy.linalg import solve

    mean = inputs.mean(axis=0)
    centred = inputs - mean
    rows, width = inputs.shape
    ridge = RIDGE * float(np.vdot(centred, centred)) / width or 1e-12
    design = centred if intercept else inputs
    if not intercept:
        # Keeps float32 well conditioned when the means dwarf the variances.
        ridge += 1e-6 * rows * float(mean @ mean)
    if allowed is not None:
        kernel = _restricted_ridge(design, errors, ridge, allowed)
    elif rows < width:
        gram = design @ design.T + ridge * np.eye(rows)
        kernel = design.T @ solve(gram, errors, assume_a="pos").astype(design.dtype)
    else:
        kernel = solve(design.T @ design + ridge * np.eye(width), design.T @ errors, assume_a="pos")
    bias = errors.mean(axis=0) - mean @ kernel if intercept else np.zeros(errors.shape[1])
    return kernel, bias


def _restricted_ridge(
    design: np.ndarray,
    errors: np.ndarray,
    ridge: float,
    allowed: Callable[[np.ndarray], np.ndarray],
) -> np.ndarray:
    from scipy.sparse.linalg import LinearOperator, cg

    shape = (design.shape[1], errors.shape[1])
    gram = design.T @ design if len(design) > shape[0] else None

    def normal(flat: np.ndarray) -> np.ndarray:
        kernel = flat.reshape(shape)
        product = design.T @ (design @ kernel) if gram is None else gram @ kernel
        return (allowed(product) + ridge * kernel).ravel()

    target = allowed(design.T @ errors).ravel()
    operator = LinearOperator((len(target),) * 2, normal, dtype=target.dtype)
    return allowed(cg(operator, target, rtol=1e-4, maxiter=100)[0].reshape(shape))
