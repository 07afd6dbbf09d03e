"""Weight sharing: each weight takes its value from a small codebook, which goes on training."""

from typing import NamedTuple

import numpy as np
from keras import ops

from keras_iobox._methods.centroids import initial_centroids
from keras_iobox._methods.device import Tensor, chained, compiled, look_up, sum_by_index, widened

# Up to this many weights, an update takes less time than starting its steps one by one would.
_SMALL_KERNEL = 2**16
# Few weights change their centroid at a time, so a large kernel's are counted only now and then.
_COUNTING_INTERVAL = 8


class Codebook(NamedTuple):
    """K centroids for N weights. Centroid 0 is zero, and holds the pruned weights.

    Attributes:
        centroids: (K,) Zero, then each channel's centroids in rising order.
        assignments: (N,) Each weight's index into `centroids`.
        channels: (K,) The channel of each centroid; weights never leave their channel.
        latent: (N,) The weights as they would be if they were not shared. With None, the
            assignments are frozen.
        importance: (N,) What each weight's squared error counts for, from 1 up. None if all alike.
        totals: (K,) The number of each centroid's weights, or their importance, when last counted.
            None in a small kernel, which counts them at each update.
        uses_left: How many more times the assignments may change before `totals` is counted anew.
    """

    centroids: Tensor
    assignments: Tensor
    channels: Tensor | None = None
    latent: Tensor | None = None
    importance: Tensor | None = None
    totals: Tensor | None = None
    uses_left: int = 0


def existing(values: np.ndarray) -> Codebook:
    """The codebook in which the weights that are equal now stay so."""
    values = values.ravel()
    distinct = np.unique(values[values != 0])
    assignments = np.where(values == 0, 0, np.searchsorted(distinct, values) + 1)
    return _on_device(np.insert(distinct, 0, 0), assignments)


def cluster(
    values: np.ndarray,
    count: int,
    init: str = "optimal",
    pruned: np.ndarray | None = None,
    channels: np.ndarray | None = None,
    importance: np.ndarray | None = None,
) -> Codebook:
    """`count` centroids for each channel. Where weights are `pruned`, zero is one of them.

    `channels` numbers each weight's channel, all of one size; None puts all weights in one.
    It broadcasts to `values`, as `importance` does.
    """
    flat = values.ravel()
    if importance is not None:
        importance = np.broadcast_to(importance, values.shape).ravel().astype(flat.dtype)
    assignments = np.zeros(flat.shape, np.int32)
    centroids, centroid_channels = [0.0], [-1]
    positions = np.arange(flat.size, dtype=np.int32).reshape(values.shape)
    for channel, members in enumerate(by_channel(positions, channels)):
        live = members if pruned is None else members[~pruned.ravel()[members]]
        room = count if len(live) == len(members) else count - 1
        masses = None if importance is None else importance[live]
        found = initial_centroids(flat[live], room, init, masses)
        midpoints = (found[1:].astype(np.float64) + found[:-1]) / 2
        assignments[live] = len(centroids) + np.searchsorted(midpoints, flat[live])
        centroids.extend(found)
        centroid_channels.extend([channel] * len(found))
    table, owners = np.array(centroids, flat.dtype), np.array(centroid_channels, np.int32)
    return _on_device(table, assignments, owners, flat.copy(), importance)


def by_channel(array: np.ndarray, channels: np.ndarray | None) -> np.ndarray:
    """An array of a kernel's shape as (channels, weights in each)."""
    if channels is None:
        return array.reshape(1, -1)
    order = np.argsort(np.broadcast_to(channels, array.shape), axis=None, kind="stable")
    return array.ravel()[order].reshape(channels.max() + 1, -1)


def _on_device(
    centroids: np.ndarray, assignments: np.ndarray, *others: np.ndarray | None
) -> Codebook:
    # One byte a weight where that does, as the memory's speed limits an update.
    assignments = assignments.astype(np.uint8 if len(centroids) <= 256 else np.int32)
    arrays = (centroids, assignments, *others)
    tensors: list[Tensor] = [None if own is None else ops.convert_to_tensor(own) for own in arrays]
    return Codebook(*tensors)


def decode(codebook: Codebook) -> np.ndarray:
    """(N,) w_i = c[a_i], on the host."""
    return ops.convert_to_numpy(codebook.centroids)[ops.convert_to_numpy(codebook.assignments)]


def update(codebook: Codebook, weights: Tensor) -> tuple[Codebook, Tensor]:
    """Take in the `weights` that some free steps reached, and give the shared weights again.

    With the drift d_i = w_i - c[a_i], each centroid moves by the mean drift of its weights. Each
    latent weight moves by its own, and joins a neighbouring centroid once that one is nearer.
    This is the straight-through estimator, paid for once in several steps. Weights that are not
    finite are given back as they are, and leave the codebook unchanged.
    """
    is_small = codebook.assignments.shape[0] <= _SMALL_KERNEL
    if not is_small and codebook.uses_left <= 0:
        totals = _totals(codebook.assignments, codebook.importance, count=len(codebook.centroids))
        codebook = codebook._replace(totals=totals, uses_left=_COUNTING_INTERVAL)
    *tensors, uses_left = codebook
    updated = _updated_at_once if is_small else _updated_in_steps
    centroids, assignments, latent, shared = updated(weights, *tensors)
    if latent is not None:
        uses_left -= 1
    changed = codebook._replace(centroids=centroids, assignments=assignments, latent=latent)
    return changed._replace(uses_left=uses_left), shared


def release_zeros(codebook: Codebook, weights: Tensor) -> Codebook:
    """Assign each weight that is zero to centroid 0, for good."""
    assignments = _zeros_released(codebook.assignments, weights)
    return codebook._replace(assignments=assignments, uses_left=codebook.uses_left - 1)


def _flat(weights: Tensor) -> Tensor:
    return ops.reshape(widened(weights), (-1,))


@compiled
def _zeros_released(assignments: Tensor, weights: Tensor) -> Tensor:
    return assignments * ops.cast(_flat(weights) != 0, assignments.dtype)


@compiled
def _totals(assignments: Tensor, importance: Tensor | None, *, count: int) -> Tensor:
    masses = ops.ones_like(assignments, "float32") if importance is None else importance
    return ops.maximum(sum_by_index(masses, ops.cast(assignments, "int32"), count), 1)


def _updated(
    weights: Tensor,
    centroids: Tensor,
    assignments: Tensor,
    channels: Tensor | None,
    latent: Tensor | None,
    importance: Tensor | None,
    totals: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor | None, Tensor]:
    """The new centroids, assignments, latent weights and shared weights."""
    if totals is None:
        totals = _totals(assignments, importance, count=centroids.shape[0])
    drift = _drift(weights, centroids, assignments)
    centroids, is_finite = _moved(centroids, assignments, importance, totals, drift)
    if latent is not None:
        latent = _drifted(latent, drift, is_finite)
        assignments = _reassigned(assignments, latent, *_borders(centroids, channels))
    return centroids, assignments, latent, _shared(centroids, assignments, weights, is_finite)


_updated_at_once, _updated_in_steps = compiled(_updated), chained(_updated)


@compiled
def _drift(weights: Tensor, centroids: Tensor, assignments: Tensor) -> Tensor:
    return _flat(weights) - look_up(centroids, ops.cast(assignments, "int32"))


@compiled
def _moved(
    centroids: Tensor, assignments: Tensor, importance: Tensor | None, totals: Tensor, drift: Tensor
) -> tuple[Tensor, Tensor]:
    """The new centroids, and whether the drift is finite."""
    indices, count = ops.cast(assignments, "int32"), centroids.shape[0]
    sums = sum_by_index(drift if importance is None else drift * importance, indices, count)
    is_finite = ops.all(ops.isfinite(sums))
    means = sums / ops.cast(totals, sums.dtype)
    return centroids + ops.where(is_finite & (ops.arange(count) > 0), means, 0), is_finite


@compiled
def _drifted(latent: Tensor, drift: Tensor, is_finite: Tensor) -> Tensor:
    return ops.where(is_finite, latent + drift, latent)


@compiled
def _borders(centroids: Tensor, channels: Tensor) -> tuple[Tensor, Tensor]:
    """(K,) Each centroid's lower and upper border: a midpoint, or infinite at a channel's end."""
    midpoints = (centroids[1:] + centroids[:-1]) / 2
    are_neighbours = channels[1:] == channels[:-1]
    infinity = ops.full_like(centroids[:1], np.inf)
    lower = ops.concatenate([-infinity, ops.where(are_neighbours, midpoints, -infinity)])
    upper = ops.concatenate([ops.where(are_neighbours, midpoints, infinity), infinity])
    return lower, upper


@compiled
def _reassigned(assignments: Tensor, latent: Tensor, lower: Tensor, upper: Tensor) -> Tensor:
    """Few weights cross a border at a time, so one step up or down beats a search."""
    indices = ops.cast(assignments, "int32")
    up = ops.cast(latent > look_up(upper, indices), "int32")
    down = ops.cast(latent < look_up(lower, indices), "int32")
    return ops.cast(indices + up - down, assignments.dtype)


@compiled
def _shared(centroids: Tensor, assignments: Tensor, weights: Tensor, is_finite: Tensor) -> Tensor:
    shared = look_up(centroids, ops.cast(assignments, "int32"))
    return ops.reshape(ops.where(is_finite, shared, _flat(weights)), weights.shape)
