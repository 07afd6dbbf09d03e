"""IOW-FI: scoring features by their weights in a boxed first layer."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Evidence:
    """For each feature, its share of weights outside the box and inside it, and their norm."""

    outer: np.ndarray
    inner: np.ndarray
    norms: np.ndarray

    @classmethod
    def from_kernel(
        cls, kernel: np.ndarray, p1: float, p2: float, features: np.ndarray, count: int
    ) -> "Evidence":
        """outer_j = mean_u(|w_ju| >= p1) and inner_j = mean_u(|w_ju| <= p2), over the units u.

        `kernel` is (columns, units), and `features` gives each column's feature, below `count`.
        A feature of several columns counts its largest weight to each unit.
        """
        sizes = np.zeros((count, kernel.shape[1]), kernel.dtype)
        np.maximum.at(sizes, features, np.abs(kernel))
        outer = (sizes >= p1) & (sizes > 0)
        inner = (sizes <= p2) & ~outer
        return cls(outer.mean(axis=1), inner.mean(axis=1), feature_norms(kernel, features, count))

    def scores(self, lam: float) -> np.ndarray:
        """IOW-FI = (1 - lambda) * outer - lambda * inner. Rounded, so that ties are exact."""
        return np.round((1 - lam) * self.outer - lam * self.inner, 12)


def feature_norms(kernel: np.ndarray, features: np.ndarray, count: int) -> np.ndarray:
    """sqrt(mean_i |w_i|^2) over each feature's rows i of `kernel`. The result is (count,)."""
    squares = np.bincount(features, np.einsum("ij,ij->i", kernel, kernel), count)
    return np.sqrt(squares / np.maximum(np.bincount(features, minlength=count), 1))
