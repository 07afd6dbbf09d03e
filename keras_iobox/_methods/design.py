"""A numeric table as the light network reads it: standardized, with columns grouped in features."""

from dataclasses import dataclass
from typing import Any

import numpy as np

_CLIP = 5  # Standard deviations.
_SPARSE_BELOW = 0.05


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

    @classmethod
    def standardize(
        cls, matrix: Any, rows: np.ndarray, features: np.ndarray, count: int
    ) -> "Design":
        """Of the given rows. Outliers are clipped, lest they flatten the rest of their column."""
        from scipy import sparse

        if not sparse.issparse(matrix) and np.count_nonzero(matrix) >= _SPARSE_BELOW * matrix.size:
            matrix = _into_float32(matrix, rows)
        else:
            matrix = sparse.csr_array(matrix, dtype=np.float64)[rows]
            largest = abs(matrix).max(axis=0).toarray().ravel()
            matrix.data /= np.where(largest > 0, largest, 1)[matrix.indices]
        mean, sd = _moments(matrix)
        for _ in range(8):
            _clip(matrix, mean - _CLIP * sd, mean + _CLIP * sd)
            before, (mean, sd) = sd, _moments(matrix)
            if (sd >= 0.9 * before).all():
                break
        varying = np.flatnonzero(sd > 1e-7 * abs(mean))
        if len(varying) < len(sd):
            matrix, mean, sd = matrix[:, varying], mean[varying], sd[varying]
        if isinstance(matrix, np.ndarray):
            matrix = np.ascontiguousarray(matrix)
            matrix -= mean.astype(np.float32)
            matrix /= sd.astype(np.float32)
            return cls(matrix, np.zeros(len(varying)), features[varying], count)
        matrix.data /= sd[matrix.indices]
        return cls(matrix.astype(np.float32), mean / sd, features[varying], count)

    def columns(self, keep: np.ndarray) -> "Design":
        matrix = self.matrix
        matrix = (
            matrix.compress(keep, axis=1) if isinstance(matrix, np.ndarray) else matrix[:, keep]
        )
        return Design(matrix, self.offsets[keep], self.features[keep], self.count)

    def with_decoys(self, count: int, rng: np.random.Generator) -> "Design":
        """Append `count` features: copies of real ones with their rows shuffled."""
        from scipy import sparse

        real = np.unique(self.features)
        blocks, offsets, features = [self.matrix], [self.offsets], [self.features]
        for first in range(0, count, len(real)):
            copied = np.sort(rng.permutation(real)[: count - first])
            copy = self.columns(np.isin(self.features, copied))
            blocks.append(copy.matrix[rng.permutation(self.matrix.shape[0])])
            offsets.append(copy.offsets)
            features.append(self.count + first + np.searchsorted(copied, copy.features))
        dense = isinstance(self.matrix, np.ndarray)
        matrix = np.hstack(blocks) if dense else sparse.hstack(blocks, format="csr")
        return Design(matrix, np.concatenate(offsets), np.concatenate(features), self.count + count)


def _into_float32(matrix: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Shifted and scaled on the way, since float32 cannot hold every offset and magnitude."""
    some = matrix[rows[:: len(rows) // 1000 + 1]].astype(float)
    low, middle, high = np.quantile(some, [0.05, 0.5, 0.95], axis=0, method="nearest")
    span = np.where(high > low, high - low, np.ptp(some, axis=0))
    span[span == 0] = 1
    scaled = np.empty((len(rows), matrix.shape[1]), np.float32)
    for part in np.array_split(np.arange(len(rows)), scaled.size // 2**20 + 1):
        scaled[part] = ((matrix[rows[part]] - middle) / span).clip(-100, 100)
    return scaled


def _moments(matrix: Any) -> tuple[np.ndarray, np.ndarray]:
    if isinstance(matrix, np.ndarray):
        mean = matrix.mean(axis=0, dtype=float)
        square = np.einsum("ij,ij->j", matrix, matrix, dtype=float) / len(matrix)
    else:
        mean, square = (
            np.bincount(matrix.indices, values, matrix.shape[1]) / matrix.shape[0]
            for values in (matrix.data, matrix.data**2)
        )
    return mean, np.sqrt(np.maximum(square - mean**2, 0))


def _clip(matrix: Any, low: np.ndarray, high: np.ndarray) -> None:
    if isinstance(matrix, np.ndarray):
        matrix.clip(low.astype(np.float32), high.astype(np.float32), out=matrix)
    else:
        matrix.data.clip(low[matrix.indices], high[matrix.indices], out=matrix.data)
