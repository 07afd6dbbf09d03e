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
    def none(cls, count: int) -> Evidence:
        """Every weight inside the box."""
        return cls(np.zeros(count), np.ones(count), np.zeros(count))

    @classmethod
    def mean(cls, runs: list[Evidence]) -> Evidence:
        return cls(*np.mean([(run.outer, run.inner, run.norms) for run in runs], axis=0))

    @classmethod
    def from_kernel(
        cls, kernel: np.ndarray, p1: float, p2: float, features: np.ndarray, count: int
    ) -> Evidence:
        """outer_j = mean_u(|w_ju| >= p1) and inner_j = mean_u(|w_ju| <= p2), over the units u.

        `kernel` is (columns, units), and `features` gives each column's feature. Those from
        `count` on are left out. One of several columns counts its largest weight to each unit.
        """
        kernel, features = kernel[features < count], features[features < count]
        sizes = np.zeros((count, kernel.shape[1]), kernel.dtype)
        np.maximum.at(sizes, features, np.abs(kernel))
        outer = (sizes >= p1) & (sizes > 0)
        inner = (sizes <= p2) & ~outer
        return cls(outer.mean(axis=1), inner.mean(axis=1), feature_norms(kernel, features, count))

    def with_pairs(self, pairs: np.ndarray) -> Evidence:
        """Fold in the last features, each the difference of a pair: both take on its evidence."""
        count = len(self.outer) - len(pairs)
        source = np.arange(count)
        for difference, pair in enumerate(pairs, count):
            weaker = pair[self.norms[source[pair]] < self.norms[difference]]
            source[weaker] = difference
        return Evidence(self.outer[source], self.inner[source], self.norms[source])

    def best_first(self) -> np.ndarray:
        """The features by their scores, which no lambda reorders, and then by their norms."""
        return np.lexsort((-self.norms, -self.scores(0.5)))

    def outside_the_box(self) -> np.ndarray:
        """The features with any weight outside the box, the largest norm first."""
        order = np.argsort(-self.norms, kind="stable")
        return order[self.outer[order] > 0]

    def scores(self, lam: float) -> np.ndarray:
        """IOW-FI = (1 - lambda) * outer - lambda * inner. Rounded, so that ties are exact."""
        return np.round((1 - lam) * self.outer - lam * self.inner, 12)


def feature_norms(kernel: np.ndarray, features: np.ndarray, count: int) -> np.ndarray:
    """sqrt(mean_i |w_i|^2) over each feature's rows i of `kernel`. The result is (count,)."""
    squares = np.bincount(features, np.einsum("ij,ij->i", kernel, kernel), count)
    return np.sqrt(squares / np.maximum(np.bincount(features, minlength=count), 1))
