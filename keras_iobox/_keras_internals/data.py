"""How Keras reads batches, and runs `evaluate` on them."""

from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any

import keras
import numpy as np
from keras.src.trainers.data_adapters import get_data_adapter

from keras_iobox._keras_internals.layers import replaced

# On TensorFlow, an axis may vary between a PyDataset's batches only if it does among the first few.
BATCHES_THAT_SET_SHAPES = 2


def numpy_batches(x: Any, y: Any, sample_weight: Any, batch_size: int) -> tuple[Any, int | None]:
    """Batches of anything that `fit` takes, and their number if it is known."""
    # With several processes, a distribution would refuse arrays and shard anything else.
    distribution = keras.distribution.distribution()
    keras.distribution.set_distribution(None)
    try:
        adapter = get_data_adapter(x, y, sample_weight, batch_size=batch_size)
    finally:
        keras.distribution.set_distribution(distribution)
    return numpy_iterator(adapter), adapter.num_batches


def numpy_iterator(adapter: Any) -> Iterator[Any]:
    """Keras's own fails on a `tf.distribute` dataset, whose batches have a part a replica."""
    dataset: Any = getattr(adapter, "_dataset", None)
    if not type(dataset).__name__.startswith("DistributedDataset"):
        return iter(adapter.get_numpy_iterator())

    def joined(value: Any) -> np.ndarray:
        return np.concatenate([part.numpy() for part in getattr(value, "values", [value])])

    return (keras.tree.map_structure(joined, batch) for batch in dataset)


def reporting_each_batch(model: keras.Model) -> AbstractContextManager:
    """Callbacks hear of every batch, whatever `steps_per_execution` the model was compiled with."""
    return replaced(model, "steps_per_execution", 1)


def declared_output_names(model: keras.Model) -> list[str]:
    """What a Functional model calls its outputs in losses and metrics. Other models have none."""
    return list(getattr(model, "output_names", None) or [])
