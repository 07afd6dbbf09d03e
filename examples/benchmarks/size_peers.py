"""The peers of the file size benchmark. Each runs in a process of its own."""

import gzip
import itertools
import lzma
import sys
from pathlib import Path
from unittest.mock import MagicMock

import numpy as np
import size_workloads as workloads
from common import timed

PRUNING_RATE, CLUSTERING_RATE = 5e-3, 1e-3
NARROW_RATES = (3e-3, 1e-2)


def narrow_int8(name, seed):
    """Narrower networks, trained from scratch for twice the epochs, with int8 kernels.

    The bytes are the architecture and raw weights under xz, which is less than a LiteRT file.
    """
    import keras

    workload, rows = workloads.WORKLOADS[name], []
    for widths, rate in itertools.product(workload.narrow_widths, NARROW_RATES):
        keras.utils.set_random_seed(seed)
        model = workloads.build(keras, name, widths=widths)
        workloads.anneal(keras, model, name, 2 * workload.epochs, rate)
        content = model.to_json().encode()
        for variable, values in zip(model.weights, model.get_weights(), strict=True):
            if values.ndim > 1:
                scale = np.abs(values).max() / 127
                values = np.rint(values / scale).astype(np.int8)
                variable.assign(values * scale)
                content += scale.tobytes()
            content += values.tobytes()
        row = {"setting": f"{widths}, rate {rate}", "bytes": len(lzma.compress(content))}
        rows.append(row | workloads.accuracies(model, name))
    return rows


def smallest_container(model):
    """The fewest bytes among raw weights and LiteRT (float or int8), under gzip or xz."""
    import tensorflow as tf

    contents = [model.to_json().encode() + b"".join(w.tobytes() for w in model.get_weights())]
    for optimizations in ([], [tf.lite.Optimize.DEFAULT]):
        converter = tf.lite.TFLiteConverter.from_keras_model(model)
        converter.optimizations = optimizations
        contents.append(converter.convert())
    return min(
        min(len(gzip.compress(content, 6)), len(lzma.compress(content, preset=6)))
        for content in contents
    )


def tfmot(name, seed, dense, sparsities, pruned_path):
    """Prune for 70% of the epochs, then cluster for the rest, or go on unclustered for NNCodec."""
    import tf_keras as keras
    from tensorflow_model_optimization import clustering, sparsity
    from tensorflow_model_optimization.python.core.clustering.keras.experimental import cluster

    pruning = sparsity.keras
    keras.utils.set_random_seed(seed)
    workload = workloads.WORKLOADS[name]
    steps = workloads.steps_per_epoch(name)
    first = round(0.7 * workload.epochs)
    rest = workload.epochs - first

    def train(model, epochs, rate):
        callbacks = [pruning.UpdatePruningStep()]
        return timed(workloads.anneal, keras, model, name, epochs, rate, callbacks)[0]

    def wrapped(weights, schedule):
        targets, model = iter(sparsities), workloads.build(keras, name, weights)

        def wrap(layer):
            has_kernel = hasattr(layer, "kernel")
            return (
                pruning.prune_low_magnitude(layer, schedule(next(targets))) if has_kernel else layer
            )

        return keras.models.clone_model(model, clone_function=wrap)

    def gradual(target):
        return pruning.PolynomialDecay(
            target / 2, target, 0, int(0.6 * first * steps) // 20 * 20, frequency=20
        )

    seconds = train(model := wrapped(dense, gradual), first, PRUNING_RATE)
    np.savez(pruned_path, *pruning.strip_pruning(model).get_weights())
    rows = []
    # The least pruned models serve the high end of the curve, which needs more values.
    for count in (4, 8) if max(sparsities) > 0.9 else (8, 16):
        init = clustering.keras.CentroidInitialization.KMEANS_PLUS_PLUS
        model = workloads.build(keras, name, pruned_path)
        setup, model = timed(cluster.cluster_weights, model, count, init, preserve_sparsity=True)
        row = {"setting": f"{sparsities}, {count} clusters"}
        row["seconds"] = seconds + setup + train(model, rest, CLUSTERING_RATE)
        row |= workloads.accuracies(model, name)
        rows.append({**row, "bytes": smallest_container(clustering.keras.strip_clustering(model))})
    if name != "mlp":
        return rows
    model = wrapped(pruned_path, lambda target: pruning.ConstantSparsity(target, 0, frequency=1000))
    train(model, rest, CLUSTERING_RATE)
    np.savez(pruned_path, *pruning.strip_pruning(model).get_weights())
    return rows


def nncodec(path, folder):
    """Code the weights at many step sizes. Gives each setting, its bytes and the decoded file."""
    # Its coder needs none of the frameworks that it imports for its own training loops.
    sys.modules["nncodec.framework"] = MagicMock()
    from nncodec import nnc

    weights, rows = {key[4:]: array for key, array in np.load(path).items()}, []
    for qp in range(-26, -5, 2):
        for dependent in (True, False):
            stream, decoded = Path(folder, "stream.nnc"), Path(folder, f"{qp}{dependent}.npz")
            options = {"qp": qp, "nonweight_qp": -32, "use_dq": dependent, "opt_qp": dependent}
            nnc.compress(dict(weights), str(stream), row_skipping=True, **options)
            back = nnc.decompress(str(stream))
            np.savez(decoded, *(back[key] for key in weights))
            rows.append((f"qp {qp}, dependent {dependent}", stream.stat().st_size, str(decoded)))
    return rows
