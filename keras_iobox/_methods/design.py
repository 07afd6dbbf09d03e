"""A numeric table as the light network reads it: standardized, with columns grouped in features."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

CLIP = 5  # Standard deviations.
_MOST_CLIPPINGS = 8
# Values that correlate less than this with their normal scores have very heavy tails.
_LEAST_CORRELATION = 0.7
# A range this many times what the typical step between values spans comes from a wild value, or
# from a code such as -999.
_MOST_STRETCH = 10


@dataclass(frozen=True)
class Design:
    """Columns of unit variance, dense and centred, or CSR with their means in `offsets`.

    Attributes:
        features: The feature of each column, from 0 to `count`. Constant columns are left out,
            so a feature may have none.
    """

    matrix: Any
    offsets: np.ndarray
    features: np.ndarray
    count: int

    def columns(self, keep: np.ndarray) -> Design:
        matrix = self.matrix
        matrix = (
            matrix.compress(keep, axis=1) if isinstance(matrix, np.ndarray) else matrix[:, keep]
        )
        return Design(matrix, self.offsets[keep], self.features[keep], self.count)

    def dense(self) -> np.ndarray:
        return self.matrix if isinstance(self.matrix, np.ndarray) else self.matrix.toarray()

    def with_decoys(
        self,
        count: int,
        shuffle: Callable[[np.random.Generator], np.ndarray],
        rng: np.random.Generator,
    ) -> Design:
        """Append `count` features: copies of real ones, with their rows permuted by `shuffle`."""
        from scipy import sparse

        real = np.unique(self.features)
        blocks, offsets, features = [self.matrix], [self.offsets], [self.features]
        for first in range(0, count, len(real)):
            copied = np.sort(rng.permutation(real)[: count - first])
            copy = self.columns(np.isin(self.features, copied))
            blocks.append(copy.matrix[shuffle(rng)])
            offsets.append(copy.offsets)
            features.append(self.count + first + np.searchsorted(copied, copy.features))
        dense = isinstance(self.matrix, np.ndarray)
        matrix = np.hstack(blocks) if dense else sparse.hstack(blocks, format="csr")
        return Design(matrix, np.concatenate(offsets), np.concatenate(features), self.count + count)


def standardize(column: np.ndarray) -> tuple[np.ndarray, bool]:
    """The column with mean 0 and sd 1, and whether its ranks took the place of its values.

    Ranks become normal scores, the normal quantiles of (rank - 1/2) / n. A gap becomes the median,
    and a constant column zeros.
    """
    from scipy.special import ndtri

    known = ~np.isnan(column)
    values, inverse, counts = np.unique(column[known], return_inverse=True, return_counts=True)
    if len(values) < 2:
        return np.zeros(len(column), np.float32), False
    values = values.astype(float)
    values = _z_scores(values / np.abs(values).max(), counts)
    normal_scores = _z_scores(ndtri((np.cumsum(counts) - counts / 2) / counts.sum()), counts)
    steps = np.sort(np.diff(values))
    is_stretched = steps.mean() > _MOST_STRETCH * steps[(len(steps) - 1) // 2]
    correlation = (values * normal_scores) @ counts / counts.sum()
    ranked = bool(len(values) > 2 and (is_stretched or correlation < _LEAST_CORRELATION))
    scores = (normal_scores if ranked else values).clip(-CLIP, CLIP)
    scores = _z_scores(scores, counts)
    median = scores[np.searchsorted(np.cumsum(counts), counts.sum() / 2)]
    result = np.full(len(column), median, np.float32)
    result[known] = scores[inverse]
    return result, ranked


def _z_scores(values: np.ndarray, counts: np.ndarray) -> np.ndarray:
    centred = values - values @ counts / counts.sum()
    return centred / np.sqrt(centred**2 @ counts / counts.sum())


def standardize_sparse(matrix: Any, features: np.ndarray, count: int) -> Design:
    """Zeros stay zeros. Outliers are clipped, lest they flatten the rest of their column."""
    largest = abs(matrix).max(axis=0).toarray().ravel()
    matrix = matrix.copy()
    columns = matrix.indices
    matrix.data /= np.where(largest > 0, largest, 1)[columns]
    mean, sd = _moments(matrix)
    # Clipping lowers the sd, which may show further outliers.
    for _ in range(_MOST_CLIPPINGS):
        matrix.data.clip((mean - CLIP * sd)[columns], (mean + CLIP * sd)[columns], out=matrix.data)
        before, (mean, sd) = sd, _moments(matrix)
        if (sd >= 0.9 * before).all():
            break
    varying = np.flatnonzero(sd > 1e-7 * abs(mean))
    matrix, mean, sd = matrix[:, varying], mean[varying], sd[varying]
    matrix.data /= sd[matrix.indices]
    matrix.sort_indices()
    return Design(matrix.astype(np.float32), mean / sd, features[varying], count)


def _moments(matrix: Any) -> tuple[np.ndarray, np.ndarray]:
    mean, square = (
        np.bincount(matrix.indices, values, matrix.shape[1]) / matrix.shape[0]
        for values in (matrix.data, matrix.data**2)
    )
    return mean, np.sqrt(np.maximum(square - mean**2, 0))
