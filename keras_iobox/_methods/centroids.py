"""First centroids for weight clustering."""

import os
from typing import Any

import numpy as np

_TFMOT_NAMES = {"linear": "LINEAR", "density": "DENSITY_BASED", "kmeans++": "KMEANS_PLUS_PLUS"}
INITS = ("optimal", *_TFMOT_NAMES)

# Exact k-means fills a table of values x clusters; this bounds its time and memory. With many
# clusters it may grow further, since too few values would miss the tails.
_LARGEST_TABLE, _FEWEST_VALUES = 2**20, 2**14
_MOST_EXACT_CLUSTERS = 255  # The limit of ckmeans.
_LLOYD_ROUNDS = 100  # From a good start, later rounds gain next to nothing.


def initial_centroids(
    values: np.ndarray, count: int, init: str, importance: np.ndarray | None = None
) -> np.ndarray:
    """At most `count` distinct centroids for 1-D `values`, in rising order.

    `"optimal"` minimises the sum of `importance` * (value - centroid)^2. The others ignore it.
    """
    distinct = np.unique(values)
    if len(distinct) <= count:
        return distinct
    if init == "optimal" and importance is not None:
        return _weighted(values, importance, count)
    if init == "optimal":
        return _optimal(np.sort(values).astype(np.float64), count)
    clustering = _tfmot_clustering()
    method = clustering.CentroidInitialization[_TFMOT_NAMES[init]]
    initializer = clustering.CentroidsInitializerFactory.get_centroid_initializer(method)
    return np.unique(initializer(values.astype(np.float32), count).get_cluster_centroids())


def _optimal(ordered: np.ndarray, count: int) -> np.ndarray:
    """Exact k-means. Past either limit: exact on a smaller problem, then Lloyd on the whole."""
    import ckmeans

    exact = min(count, _MOST_EXACT_CLUSTERS)
    stride = -(-len(ordered) // max(_LARGEST_TABLE // exact, _FEWEST_VALUES))
    points = ordered[stride // 2 :: stride]
    clusters = ckmeans.ckmeans(points, min(exact, len(np.unique(points))))
    centroids = np.array([cluster.mean() for cluster in clusters])
    if count > exact:
        places = np.arange(len(centroids))
        centroids = np.interp(np.linspace(0, places[-1], count), places, centroids)
    if stride > 1 or count > exact:
        sums = np.concatenate([[0.0], np.cumsum(ordered)])
        for _ in range(_LLOYD_ROUNDS):
            cuts = np.searchsorted(ordered, (centroids[1:] + centroids[:-1]) / 2)
            edges = np.unique([0, *cuts, len(ordered)])
            centroids = np.diff(sums[edges]) / np.diff(edges)
    return centroids


def _weighted(values: np.ndarray, importance: np.ndarray, count: int) -> np.ndarray:
    """Weighted k-means, by Lloyd's algorithm from Panter and Dite's spacing.

    That spacing makes the centroids' density go with the cube root of the importance's density.
    """
    order = np.argsort(values)
    points, masses = values[order].astype(np.float64), importance[order].astype(np.float64)
    # Neighbours are merged, which bounds the time and smooths the density.
    starts = np.arange(0, len(points), -(-len(points) // _FEWEST_VALUES))
    moments, masses = np.add.reduceat(points * masses, starts), np.add.reduceat(masses, starts)
    points = moments / masses
    shares = np.cbrt((masses[1:] + masses[:-1]) * np.diff(points) ** 2)
    places = np.concatenate([[0], np.cumsum(shares)])
    centroids = np.interp((np.arange(count) + 0.5) / count * places[-1], places, points)
    for _ in range(_LLOYD_ROUNDS):
        groups = np.searchsorted((centroids[1:] + centroids[:-1]) / 2, points)
        _, groups = np.unique(groups, return_inverse=True)
        totals = np.bincount(groups, masses)
        means = np.bincount(groups, moments) / totals
        # A centroid that lay in a gap got no weights. It goes to split one of the worst groups.
        errors = np.bincount(groups, masses * (points - means[groups]) ** 2)
        worst = np.argsort(-errors)[: count - len(means)]
        centroids = np.unique([*means, *(means + np.sqrt(errors / totals))[worst]])
    return means


def _tfmot_clustering() -> Any:
    """Import TFMOT without letting it turn the user's `tf.keras` into Keras 2."""
    import tensorflow as tf

    _ = tf.keras.Model  # `tf.keras` is resolved on first use, from the variable below.
    before = os.environ.get("TF_USE_LEGACY_KERAS")
    try:
        from tensorflow_model_optimization.python.core.clustering.keras import clustering_centroids
    finally:
        os.environ.pop("TF_USE_LEGACY_KERAS", None)
        if before is not None:
            os.environ["TF_USE_LEGACY_KERAS"] = before
    return clustering_centroids
