"""One process of a fit under the engine in argv. Prints a checksum for each of its replicas."""

import contextlib
import json
import os
import sys
import zlib

import numpy as np

engine, rank, port = sys.argv[1], *map(int, sys.argv[2:])
address = f"127.0.0.1:{port}"
if engine in ("DataParallel", "ModelParallel"):
    os.environ["XLA_FLAGS"] = "--xla_force_host_platform_device_count=2"
if engine == "jax workers":
    import jax

    jax.distributed.initialize(address, 2, rank, coordinator_bind_address=address)
if engine == "DDP":
    import torch

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.distributed.init_process_group("gloo", f"tcp://{address}", world_size=2, rank=rank)

import keras  # noqa: E402

import keras_iobox as iobox  # noqa: E402


def scope():
    if engine == "MirroredStrategy":
        import tensorflow as tf

        cpu = tf.config.list_physical_devices("CPU")[0]
        tf.config.set_logical_device_configuration(
            cpu, [tf.config.LogicalDeviceConfiguration()] * 2
        )
        return tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]).scope()
    if engine == "ModelParallel":
        layouts = keras.distribution.LayoutMap(
            keras.distribution.DeviceMesh((1, 2), ["batch", "model"])
        )
        layouts[".*dense(_1)?/kernel"] = (None, "model")
        return keras.distribution.ModelParallel(layout_map=layouts, batch_dim_name="batch").scope()
    if engine == "DDP":
        return contextlib.nullcontext()
    return keras.distribution.DataParallel().scope()


def replicas(variable):
    """Each local replica's copy of a variable. One that is sharded counts as a single copy."""
    value = variable.value
    if getattr(value, "is_fully_replicated", False) and engine != "ModelParallel":
        return [np.asarray(shard.data) for shard in value.addressable_shards]
    if engine == "MirroredStrategy":
        return [np.asarray(part) for part in value.values]
    return [variable.numpy()]


def training_data(x, y):
    """The arguments of `fit`, and its steps an epoch. Keras shards only a dataset by itself."""
    if engine not in ("MirroredStrategy", "jax workers"):
        return (x, y), None
    import tensorflow as tf

    rows = tf.data.Dataset.from_tensor_slices((x, y)).batch(32).repeat()
    if engine == "MirroredStrategy":
        rows = tf.distribute.get_strategy().experimental_distribute_dataset(rows)
    return (rows,), 4


rng = np.random.default_rng(rank)  # Each process has rows of its own.
y = rng.integers(3, size=128)
x = (2 * np.eye(3, 8)[y] + rng.normal(size=(128, 8))).astype("float32")
with scope():
    keras.utils.set_random_seed(0)
    hidden = [keras.layers.Dense(16, "relu") for _ in range(2)]
    model = keras.Sequential([keras.Input((8,)), *hidden, keras.layers.Dense(3, "softmax")])
    model.compile(keras.optimizers.Adam(0.02), "sparse_categorical_crossentropy")
    data, steps = training_data(x, y)
    stages = [
        iobox.InOutBoxCallback(),
        iobox.PruneHiddenUnits(x, fraction=0.25),
        iobox.PruneWeights(0.5),
        iobox.ClusterAfter(4, layers=hidden),
        iobox.RateAware(3, layers=model.layers[-1]),
    ]
    history = model.fit(*data, epochs=8, steps_per_epoch=steps, callbacks=stages, verbose=0)
    losses = history.history["loss"]

copies = list(zip(*map(replicas, model.weights), strict=True))
found = {
    "checksums": [zlib.crc32(b"".join(w.tobytes() for w in weights)) for weights in copies],
    "distinct": [len(np.unique(kernel)) for kernel in copies[0][::2]],
    "zeros": float(np.mean(np.concatenate([kernel.ravel() == 0 for kernel in copies[0][::2]]))),
    "dead": int((~copies[0][2].any(axis=1)).sum()),
    "losses": losses,
    "layout": str(getattr(hidden[0].kernel.value, "sharding", "")),
}
print("\nFOUND", json.dumps(found), flush=True)
