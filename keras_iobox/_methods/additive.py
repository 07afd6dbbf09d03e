"""An additive model, y = sum_j f_j(x_j), fitted by ridge regression.

It is solved from one Gram matrix, so trying a feature or a subset of features costs very little.
"""

import numpy as np

from keras_iobox._methods.folds import standard_error

KNOTS = (0.0, -0.8, 0.8)  # In standard deviations: about the median and the outer quintiles.
_BEND_SCALE = 0.5  # Bends are smaller inputs, so that the penalty prefers straight lines.
_BEND_SHARE = 0.25  # Of a feature's chance of a false alarm, which its two tests divide.
_TINY = 1e-4  # Of a column's variance. What is left below this is rounding error.
_REPEATED = 1e-3  # A column with less of its variance left only repeats others.
_LARGEST_NOISE_RATIO = 5
_ENTRIES_AT_ONCE = 2**20  # A long table is worked through in slices, to spare copies of it.


def basis(columns: np.ndarray, train: np.ndarray, bent: bool) -> tuple[np.ndarray, np.ndarray]:
    """One feature's inputs, (rows, n), and which are bends: |x - knot| for each of its columns x.

    Over the rows `train` the inputs are orthogonal, so that their gains add up. Beyond those rows'
    range the bends are flat, so only straight lines are extrapolated.
    """
    inputs = columns.T.astype(float, order="C")
    if bent:
        seen = inputs.take(train, axis=1)
        x = _within_training_range(inputs, train)
        x = (x - seen.mean(axis=1, keepdims=True)) / (seen.std(axis=1, keepdims=True) + 1e-12)
        inputs = np.vstack([inputs, *(np.abs(x - knot) for knot in KNOTS)])
    inputs -= inputs.take(train, axis=1).mean(axis=1, keepdims=True)
    seen = inputs.take(train, axis=1)
    factor = np.linalg.cholesky(seen @ seen.T / len(train) + _TINY**2 * np.eye(len(seen)))
    sds, is_bend = np.diag(factor), np.arange(len(seen)) >= columns.shape[1]
    mixing = np.where(is_bend, _BEND_SCALE, sds)[:, None] * np.linalg.inv(factor)
    is_new = sds**2 > _TINY
    inputs, is_bend = mixing[is_new] @ inputs, is_bend[is_new]
    # A bend that hardly varies in training is scaled up, and could be huge on other rows.
    inputs[is_bend] = _within_training_range(inputs[is_bend], train)
    return inputs.T, is_bend


def _within_training_range(inputs: np.ndarray, train: np.ndarray) -> np.ndarray:
    """`inputs` is (n, rows)."""
    seen = inputs.take(train, axis=1)
    return inputs.clip(seen.min(axis=1, keepdims=True), seen.max(axis=1, keepdims=True))


def ridge_penalty(columns: int, unexplained: float, rows: int) -> float:
    """noise variance / prior variance, if `columns` share the explained variance alike."""
    noise_ratio = min(unexplained / max(1 - unexplained, 1e-6), _LARGEST_NOISE_RATIO)
    return max(columns * noise_ratio, _TINY * rows)


def _slices(length: int, width: int) -> list[slice]:
    """Of the first axis of an array of (length, width)."""
    step = max(_ENTRIES_AT_ONCE // max(width, 1), 1)
    return [slice(start, start + step) for start in range(0, length, step)]


class Regression:
    """Weighted least squares of `y` (rows, outputs) on columns of `x`, over the rows `train`.

    `x` is centred in place.

    Attributes:
        weights: (rows, 1). Their mean over `train` is 1, and other rows have 0.
        total: Each output's weighted sum of squares.
    """

    def __init__(
        self, x: np.ndarray, y: np.ndarray, weights: np.ndarray, train: np.ndarray
    ) -> None:
        self.rows, self.weights = len(train), np.zeros((len(x), 1), np.float32)
        self.weights[train, 0] = weights[train] / weights[train].mean()
        x -= self._mean(x)
        self.x, self._y_mean = x, self._mean(y)
        self._y = y - self._y_mean
        self.gram = np.zeros((x.shape[1], x.shape[1]))
        for rows in _slices(self.rows, x.shape[1]):
            weighted = x[train[rows]] * np.sqrt(self.weights[train[rows]])
            self.gram += weighted.T @ weighted
        self.moments = (x.T @ (self.weights * self._y)).astype(float)
        self.total = self.sum_of_squares(self._y) + 1e-30

    def _mean(self, values: np.ndarray) -> np.ndarray:
        return self.weights.T @ values / self.rows

    def sum_of_squares(self, values: np.ndarray) -> np.ndarray:
        return self.weights[:, 0] @ np.square(values, dtype=float)

    def residuals(self, columns: np.ndarray, values: np.ndarray | None = None) -> np.ndarray:
        """What a mask of `columns` leaves of `y`, or of other `values`, which are (rows, n).

        The penalty is only what collinear columns need.
        """
        values = self._y if values is None else values - self._mean(values)
        x, gram = self.x[:, columns], self.gram[np.ix_(columns, columns)]
        gram += np.eye(len(gram)) * (1 + _TINY * self.rows)
        return values - x @ np.linalg.solve(gram, x.T @ (self.weights * values)).astype(np.float32)

    def predictions(
        self, subsets: list[np.ndarray], extra: np.ndarray, rows: np.ndarray, unexplained: float
    ) -> list[np.ndarray]:
        """For `rows`, from each mask of columns in `subsets` and the centred inputs `extra`."""
        weighted = extra * self.weights
        cross = self.x.T @ weighted
        gram = np.block([[self.gram, cross], [cross.T, weighted.T @ extra]])
        moments = np.vstack([self.moments, weighted.T @ self._y])
        inputs, found = np.hstack([self.x[rows], extra[rows]]), []
        for subset in subsets:
            used = np.append(subset, np.ones(extra.shape[1], bool))
            penalty = ridge_penalty(used.sum(), unexplained, self.rows) * np.eye(used.sum())
            slopes = np.zeros_like(moments, np.float32)
            slopes[used] = np.linalg.solve(gram[np.ix_(used, used)] + penalty, moments[used])
            found.append(self._y_mean + inputs @ slopes)
        return found


class ForwardSelection:
    """Tests what each term, a group of columns, would add to those that are in the model.

    Args:
        terms: Each column's term, below `count`.
        is_bend: Which columns are bends. A term is tested with them and without.
        residuals: Of a fair model. With `blocks`, they show how far weights, uneven noise and
            dependence between rows widen each column's chance correlation.
    """

    def __init__(
        self,
        regression: Regression,
        terms: np.ndarray,
        count: int,
        is_bend: np.ndarray,
        residuals: np.ndarray,
        blocks: np.ndarray,
    ) -> None:
        self._terms, self._count, self._is_bend = terms, count, is_bend
        self._gram, self._moments = regression.gram, regression.moments.copy()
        self._rows, self._total = regression.rows, regression.total.sum()
        self._floor = 1 + _TINY * self._rows
        self._variances, self._errors = np.diag(self._gram).copy(), regression.total.copy()
        self._cholesky, self._used = np.zeros_like(self._gram), 0
        observed = np.zeros_like(self._moments)
        for output, weighted in enumerate((regression.weights * residuals).T):
            for columns in _slices(len(terms), len(weighted)):
                products = regression.x[:, columns] * weighted[:, None]
                observed[columns, output] = standard_error(products, blocks) ** 2
        noise = regression.sum_of_squares(residuals) / self._rows
        expected = np.outer(self._variances + self._floor, noise)
        self._design_effects = np.maximum(observed / (expected + 1e-30), 1)

    def test(self) -> tuple[np.ndarray, np.ndarray]:
        """Each term's p-value, and its gain: the R2 that it adds, less what chance would.

        Its column x explains (x . r)^2 / |x|^2 of the targets r, both less what the model's
        columns explain. By chance that is var(r) times the design effect.
        """
        from scipy.special import chdtrc

        noise = np.maximum(self._errors, 1e-30) / max(self._rows - self._used, 1)
        by_chance = noise * self._design_effects
        variances = np.maximum(self._variances, 0)[:, None]
        explained = self._moments**2 / (variances + self._floor)
        degrees = np.broadcast_to(variances / (variances + self._floor), explained.shape)
        by_column = np.sum([explained / by_chance, degrees, explained - degrees * by_chance], -1)
        p_values, gains = [], []
        for columns, share in ((~self._is_bend, 1 - _BEND_SHARE), (slice(None), _BEND_SHARE)):
            chi_square, total_degrees, gain = (
                np.bincount(self._terms[columns], part[columns], self._count) for part in by_column
            )
            p_values.append(chdtrc(np.maximum(total_degrees, 1), chi_square) / share)
            gains.append(gain / self._total)
        return np.minimum(*p_values), np.maximum(*gains)

    def is_repeated(self) -> np.ndarray:
        """For each term, whether those in the model already hold all its columns."""
        is_new = self._variances > _REPEATED * np.diag(self._gram) + self._floor
        return np.bincount(self._terms, is_new, self._count) == 0

    def explained(self) -> float:
        """The R2 of the terms that are in the model."""
        return max(1 - self._errors.sum() / self._total, 0)

    def add(self, term: int) -> None:
        """One step of a Cholesky factorization for each of the term's columns."""
        for column in np.flatnonzero(self._terms == term):
            earlier = self._cholesky[: self._used]
            pivot = np.sqrt(max(self._variances[column], 0) + self._floor)
            overlap = (self._gram[column] - earlier[:, column] @ earlier) / pivot
            explained = self._moments[column] / pivot
            self._cholesky[self._used] = overlap
            self._used += 1
            self._variances -= overlap**2
            self._moments -= np.outer(overlap, explained)
            self._errors -= explained**2
