"""Which rows are held out together, and which rows depend on each other."""

from dataclasses import dataclass

import numpy as np

type Splits = list[tuple[np.ndarray, np.ndarray]]


@dataclass(frozen=True)
class Folds:
    """Splits of the rows, and what they say about the rows' dependence.

    Attributes:
        splits: Pairs of training rows and held-out rows.
        blocks: Each row's subject or stretch of time, from 0. Blocks count as independent.
        order: The rows block by block, each block in its order in the table.
        strata: Each row's subject, if they are too few to be the blocks, or else 0. Only
            differences within a stratum can be told from chance.
        is_series: Whether `order` is one series, in which neighbouring blocks are alike too.
    """

    splits: Splits
    blocks: np.ndarray
    order: np.ndarray
    strata: np.ndarray
    is_series: bool

    def shuffle(self, rng: np.random.Generator) -> np.ndarray:
        """A permutation of the rows that keeps their dependence on each other.

        A decoy that is made with it fits the target by chance as well as a real column would.
        """
        count = len(self.order)
        if self.is_series:
            shuffled = np.roll(self.order, rng.integers(count // 5, count - count // 5))
        else:
            places = rng.permutation(self.blocks.max() + 1)[self.blocks[self.order]]
            shuffled = self.order[np.argsort(places, kind="stable")]
        permutation = np.empty(count, int)
        permutation[self.order] = shuffled
        return permutation


def standard_error(terms: np.ndarray, blocks: np.ndarray) -> np.ndarray:
    """Of the sum of `terms`, which are (rows, ...) and have a mean of zero: sqrt(sum_b t_b^2).

    t_b is the total of block b, so rows that depend on each other do not count as many.
    """
    from scipy import sparse

    rows = np.arange(len(blocks))
    membership = sparse.csc_array(
        (np.ones(len(rows), terms.dtype), blocks, np.append(rows, len(rows)))
    )
    return np.linalg.norm(membership @ terms, axis=0)
