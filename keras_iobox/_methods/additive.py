"""An additive model, y = sum_j f_j(x_j), fitted by ridge regression.

It is solved from one Gram matrix, so trying a feature or a subset of features costs very little.
"""

import numpy as np

from keras_iobox._methods.folds import standard_error

_KNOTS = (0.0, -0.8, 0.8)  # In standard deviations: about the median and the outer quintiles.
_BEND_SCALE = 0.5  # Bends are smaller inputs, so that the penalty prefers straight lines.
_BEND_SHARE = 0.25  # Of a feature's chance of a false alarm, which its two tests divide.
_TINY = 1e-4  # Of a column's variance. What is left below this is rounding error.
_LARGEST_NOISE_RATIO = 5


def bends(matrix: np.ndarray, train: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """|x - knot| for each column x, and whose they are.

    Over the rows `train` they are orthogonal to x and to each other. Beyond those rows' range they
    are flat, so only straight lines are extrapolated.
    """
    seen = matrix[train]
    x = (matrix.clip(seen.min(axis=0), seen.max(axis=0)) - seen.mean(axis=0)) / (
        seen.std(axis=0) + 1e-12
    )
    shares = np.bincount(train, minlength=len(x)).astype("f") / len(train)
    basis = [np.ones_like(x), x]
    for knot in _KNOTS:
        bend = np.abs(x - np.float32(knot))
        for earlier in basis:
            bend -= earlier * (shares @ (bend * earlier))
        variance = shares @ bend**2
        basis.append(bend * (variance > _TINY) / np.sqrt(variance + 1e-12))
    found = np.hstack(basis[2:])
    real = found.any(axis=0)
    return _BEND_SCALE * found[:, real], np.tile(np.arange(matrix.shape[1]), len(_KNOTS))[real]


def ridge_penalty(columns: int, unexplained: float, rows: int) -> float:
    """noise variance / prior variance, if `columns` share the explained variance alike."""
    noise_ratio = min(unexplained / max(1 - unexplained, 1e-6), _LARGEST_NOISE_RATIO)
    return max(columns * noise_ratio, _TINY * rows)


class Regression:
    """Weighted least squares of `y` (rows, outputs) on columns of `x`, over the rows `train`."""

    def __init__(
        self, x: np.ndarray, y: np.ndarray, weights: np.ndarray, train: np.ndarray
    ) -> None:
        self._train, self._shares = train, (weights[train] / weights[train].sum()).astype("f")
        self._roots = np.sqrt(self._shares * len(train))[:, None]
        self._x, self.mean = self._centred(x), self._shares @ y[train]
        self.x, self.y = self._x[train] * self._roots, (y[train] - self.mean) * self._roots
        self.gram = (self.x.T @ self.x).astype(float)
        self.moments = (self.x.T @ self.y).astype(float)
        self.total = np.square(self.y, dtype=float).sum(axis=0) + 1e-30

    def _centred(self, x: np.ndarray) -> np.ndarray:
        return x - self._shares @ x[self._train]

    def _slopes(self, columns: np.ndarray, moments: np.ndarray) -> np.ndarray:
        """On a mask of `columns`, with only the penalty that collinear ones need."""
        gram = self.gram[np.ix_(columns, columns)]
        gram += np.eye(len(gram)) * (1 + _TINY * len(self.x))
        return np.linalg.solve(gram, moments).astype(np.float32)

    def residuals(self, columns: np.ndarray) -> np.ndarray:
        """Of the training rows, times the roots of their weights."""
        return self.y - self.x[:, columns] @ self._slopes(columns, self.moments[columns])

    def beyond(self, columns: np.ndarray, extra: np.ndarray) -> np.ndarray:
        """What is left of further inputs, (rows, n), once `columns` have explained them."""
        extra = self._centred(extra)
        moments = self.x[:, columns].T @ (extra[self._train] * self._roots)
        return extra - self._x[:, columns] @ self._slopes(columns, moments)

    def predictions(
        self, subsets: list[np.ndarray], extra: np.ndarray, rows: np.ndarray, unexplained: float
    ) -> list[np.ndarray]:
        """For `rows`, from each mask of columns in `subsets` and the centred inputs `extra`."""
        weighted = extra[self._train] * self._roots
        cross = self.x.T @ weighted
        gram = np.block([[self.gram, cross], [cross.T, weighted.T @ weighted]])
        moments = np.vstack([self.moments, weighted.T @ self.y])
        inputs, found = np.hstack([self._x[rows], extra[rows]]), []
        for subset in subsets:
            used = np.append(subset, np.ones(extra.shape[1], bool))
            penalty = ridge_penalty(used.sum(), unexplained, len(self.x)) * np.eye(used.sum())
            slopes = np.zeros_like(moments, np.float32)
            slopes[used] = np.linalg.solve(gram[np.ix_(used, used)] + penalty, moments[used])
            found.append(self.mean + inputs @ slopes)
        return found


class ForwardSelection:
    """Tests what each feature would add to those that are in the model.

    Args:
        features: Each column's feature, below `count`.
        is_bend: Which columns are bends. A feature is tested with them and without.
        residuals: Of a fair model. With `blocks`, they show how far weights, uneven noise and
            dependence between rows widen each column's chance correlation.
    """

    def __init__(
        self,
        regression: Regression,
        features: np.ndarray,
        count: int,
        is_bend: np.ndarray,
        residuals: np.ndarray,
        blocks: np.ndarray,
    ) -> None:
        self._features, self._count, self._is_bend = features, count, is_bend
        self._gram, self._moments = regression.gram, regression.moments.copy()
        self._rows = len(regression.x)
        self._floor = 1 + _TINY * self._rows
        self._variances, self._errors = np.diag(self._gram).copy(), regression.total.copy()
        self._cholesky, self._used = np.zeros_like(self._gram), 0
        errors = [standard_error(regression.x * output[:, None], blocks) for output in residuals.T]
        observed = np.column_stack(errors) ** 2
        expected = np.outer(self._variances + self._floor, np.square(residuals).mean(axis=0))
        self._design_effects = np.maximum(observed / (expected + 1e-30), 1)

    def test(self) -> tuple[np.ndarray, np.ndarray]:
        """Each feature's p-value and chi-square, sum_i (x_i . r)^2 / (|x_i|^2 var(r)).

        x_i are its columns and r the targets, both less what the model's columns explain.
        """
        from scipy.special import chdtrc

        noise = np.maximum(self._errors, 1e-30) / max(self._rows - self._used, 1)
        variances = np.maximum(self._variances, 0)
        squares = (self._moments**2 / noise / self._design_effects).sum(axis=1)
        squares /= variances + self._floor
        degrees = len(noise) * variances / (variances + self._floor)
        p_values = []
        for columns, share in ((~self._is_bend, 1 - _BEND_SHARE), (slice(None), _BEND_SHARE)):
            chi_square, total_degrees = (
                np.bincount(self._features[columns], terms[columns], self._count)
                for terms in (squares, degrees)
            )
            p_values.append(chdtrc(np.maximum(total_degrees, 1), chi_square) / share)
        return np.minimum(*p_values), chi_square.astype(float)

    def add(self, feature: int) -> None:
        """One step of a Cholesky factorization for each of the feature's columns."""
        for column in np.flatnonzero(self._features == feature):
            earlier = self._cholesky[: self._used]
            pivot = np.sqrt(max(self._variances[column], 0) + self._floor)
            overlap = (self._gram[column] - earlier[:, column] @ earlier) / pivot
            explained = self._moments[column] / pivot
            self._cholesky[self._used] = overlap
            self._used += 1
            self._variances -= overlap**2
            self._moments -= np.outer(overlap, explained)
            self._errors -= explained**2
