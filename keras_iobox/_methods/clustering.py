"""Weights tied to shared values, and how the ties follow training."""

import numpy as np

from keras_iobox._methods.centroids import initial_centroids


class Ties:
    """Groups of weights that share a value. Group 0 holds the pruned weights, at zero.

    Training runs freely for a few steps from `weights()`, and `follow` then takes in what it
    did: each centroid moves by its group's mean change. Each weight also adds its own change to
    a latent, untied value, and joins a neighbouring group once that value is nearer to it. This
    is the straight-through estimator, paid for once in several steps.

    Args:
        groups: Each weight's index into `centroids`, in the tensor's shape.
        centroids: Zero, then each channel's centroids in rising order.
        channels: The channel of each centroid; weights never leave their channel.
        latent: The untied weights, or None to keep the groups as they are.
        importance: What each weight's squared error counts for, from 1 up, or None if all alike.
    """

    def __init__(
        self,
        groups: np.ndarray,
        centroids: np.ndarray,
        channels: np.ndarray | None = None,
        latent: np.ndarray | None = None,
        importance: np.ndarray | None = None,
    ) -> None:
        self.shape = groups.shape
        self.groups = groups.ravel().astype(np.min_scalar_type(len(centroids)))
        self.centroids = centroids
        self._channels = channels
        self._latent = None if latent is None else latent.flatten()
        self._importance = None if importance is None else importance.ravel()
        self._sizes = np.bincount(self.groups, minlength=len(centroids))

    @classmethod
    def existing(cls, weights: np.ndarray) -> "Ties":
        """Fixed groups of the weights that are equal now."""
        values = np.unique(weights[weights != 0])
        groups = np.where(weights == 0, 0, np.searchsorted(values, weights) + 1)
        return cls(groups, np.insert(values, 0, 0))

    @classmethod
    def on_grid(cls, levels: np.ndarray, step: float) -> "Ties":
        """Fixed groups of the weights `levels * step`."""
        low = levels.min()
        values = np.arange(low, levels.max() + 1, dtype=np.float32) * step
        return cls((levels - (low - 1)) * (levels != 0), np.insert(values, 0, 0))

    @classmethod
    def cluster(
        cls,
        weights: np.ndarray,
        zeros: np.ndarray | None,
        count: int,
        init: str,
        per_channel: bool,
        keep_groups: bool,
        importance: np.ndarray | None = None,
    ) -> "Ties":
        """Tie `weights` to `count` values. If any are pruned, zero is one of those values."""
        columns = weights.reshape(-1, weights.shape[-1] if per_channel else 1)
        live = np.ones(columns.shape, bool) if zeros is None else ~zeros.reshape(columns.shape)
        groups = np.zeros(columns.shape, np.int32)
        centroids, channels = [0.0], [-1]
        for channel, (column, rows) in enumerate(zip(columns.T, live.T, strict=True)):
            own = None if importance is None else importance.reshape(columns.shape)[rows, channel]
            found = initial_centroids(column[rows], count - (not rows.all()), init, own)
            middles = (found[1:].astype(np.float64) + found[:-1]) / 2
            groups[rows, channel] = len(centroids) + np.searchsorted(middles, column[rows])
            centroids.extend(found)
            channels.extend([channel] * len(found))
        return cls(
            groups.reshape(weights.shape),
            np.array(centroids, weights.dtype),
            np.array(channels),
            None if keep_groups else weights,
            importance,
        )

    @property
    def count(self) -> int:
        """How many values the weights may take."""
        return len(self.centroids) - int(self._sizes[0] == 0)

    def weights(self) -> np.ndarray:
        return self.centroids.take(self.groups).reshape(self.shape)

    def nearest(self, weights: np.ndarray) -> np.ndarray:
        """The closest tensor to `weights` that has these groups."""
        means = self._group_means(self.groups, weights.ravel())
        return means.take(self.groups).reshape(self.shape)

    def follow(self, trained: np.ndarray, regroup: bool) -> None:
        """Take in the weights that training reached from `weights()`."""
        groups = self.groups.astype(np.intp)
        change = trained.ravel() - self.centroids.take(groups)
        self.centroids = self.centroids + self._group_means(groups, change)
        if not regroup:
            self._latent = None
        if self._latent is not None and self._channels is not None:
            self._latent += change
            self._regroup(groups, self._latent, self._channels)

    def scale(self, factor: float) -> None:
        self.centroids = self.centroids * factor
        if self._latent is not None:
            self._latent *= factor

    def _group_means(self, groups: np.ndarray, values: np.ndarray) -> np.ndarray:
        count = len(self.centroids)
        totals: np.ndarray = self._sizes
        if self._importance is not None:
            values, totals = values * self._importance, np.bincount(groups, self._importance, count)
        means = np.bincount(groups, values, count) / np.maximum(totals, 1)
        means[0] = 0
        return means.astype(self.centroids.dtype)

    def _regroup(self, groups: np.ndarray, latent: np.ndarray, channels: np.ndarray) -> None:
        middles = (self.centroids[1:] + self.centroids[:-1]) / 2
        neighbours = channels[1:] == channels[:-1]
        upper = np.append(np.where(neighbours, middles, np.inf), np.inf).astype(latent.dtype)
        lower = np.insert(np.where(neighbours, middles, -np.inf), 0, -np.inf)
        # Few weights cross a border at a time, so this beats searching for each one's group.
        moves = (latent > upper.take(groups)).view(np.int8)
        moves -= (latent < lower.take(groups)).view(np.int8)
        moved = np.flatnonzero(moves.view(bool))
        left, joined = groups[moved], groups[moved] + moves[moved]
        self.groups[moved] = joined
        count = len(self.centroids)
        self._sizes += np.bincount(joined, minlength=count) - np.bincount(left, minlength=count)
