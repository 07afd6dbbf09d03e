"""Removing units, against Torch-Pruning on the same weights and data. Run with KERAS_BACKEND=torch.

Fashion-MNIST, 20,000 training rows, 3 seeds. Both sides calibrate on the same 2,048 rows, and one
PyTorch loop trains and fine-tunes both. The share removable within one point is found by
bisection on validation rows. The peer recalibrates BatchNorm, and for each network and table gets
the best of its criteria, global or by layer, on the first seed's validation rows.
"""

import copy
import functools
import itertools
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from common import datasets, dispatch, in_process

import exported  # isort: skip
import keras
import networks
import torch
import torch.utils.flop_counter
import torch_pruning as tp
from torch_twin import Twin, accuracy, train

import keras_iobox as iobox

SEEDS = range(3)
CRITERIA = {
    "L2": lambda: tp.importance.GroupMagnitudeImportance(p=2),
    "Taylor": tp.importance.GroupTaylorImportance,
    "LAMP": tp.importance.LAMPImportance,
    "FPGM": tp.importance.FPGMImportance,
}
PEER_SETTINGS = list(itertools.product(CRITERIA, ("global", "by layer")))
(X, Y), VALIDATION, TEST = datasets.fashion_mnist((28, 28, 1))
TRAIN, CALIBRATION = (X[:20_000], Y[:20_000]), (X[:2048], Y[:2048])
IMAGES, LABELS = torch.from_numpy(CALIBRATION[0]), torch.from_numpy(CALIBRATION[1]).long()


def parameters(twin):
    return sum(tensor.numel() for tensor in twin.parameters())


def flops(twin):
    with torch.utils.flop_counter.FlopCounterMode(display=False) as counter:
        twin.eval()(IMAGES[:1])
    return counter.get_total_flops()


def ours(model, fraction, of, multiple=1):
    budget = iobox.Budget(fraction, of=of, multiple_of=multiple)
    return iobox.prune_units(model, CALIBRATION[0], fraction=budget, verbose=0)


class Peer:
    def __init__(self, twin):
        self.twin = twin
        twin.eval().zero_grad()
        for x, y in zip(IMAGES.split(128), LABELS.split(128), strict=True):
            torch.nn.functional.cross_entropy(twin(x), y).backward()

    def cut(self, setting, ratio):
        twin = copy.deepcopy(self.twin)
        for new, old in zip(twin.parameters(), self.twin.parameters(), strict=True):
            new.grad = old.grad.clone()
        tp.pruner.BasePruner(
            twin,
            IMAGES[:2],
            CRITERIA[setting[0]](),
            global_pruning=setting[1] == "global",
            pruning_ratio=ratio,
            ignored_layers=[twin.parts[-1]],
        ).step()
        return twin

    def pruned(self, setting, ratio):
        twin = self.cut(setting, ratio)
        torch.optim.swa_utils.update_bn(IMAGES.split(128), twin)
        return twin

    def at_flops(self, setting, share):
        most = share * flops(self.twin)
        _, high = bisect(lambda ratio: flops(self.cut(setting, ratio)) > most, 8)
        return self.pruned(setting, high)


def bisect(holds, steps):
    low, high = 0.0, 1.0
    for _ in range(steps):
        middle = (low + high) / 2
        low, high = (middle, high) if holds(middle) else (low, middle)
    return low, high


def within_a_point(twin, prune):
    """The share of parameters removed, and the drop on test rows."""
    floor, prune = accuracy(twin, VALIDATION) - 1, functools.cache(prune)
    amount, _ = bisect(lambda amount: accuracy(prune(amount), VALIDATION) >= floor, 6)
    small = prune(amount) if amount else twin
    return 1 - parameters(small) / parameters(twin), accuracy(twin, TEST) - accuracy(small, TEST)


def litert_microseconds(*paths):
    runs = [exported.litert(keras.models.load_model(path), f"{path}.tflite") for path in paths]
    rounds = [[exported.microseconds(run, TEST[0][:500]) for run in runs] for _ in range(5)]
    return np.min(rounds, axis=0).tolist()


def trained(build, seed):
    keras.utils.set_random_seed(seed)
    model, path = build(), Path("output", f"{build.__name__}_{seed}.npz")
    if not path.exists():
        train(Twin(model), TRAIN, 4, 2e-3 if build is networks.mlp else 5e-3, seed).copy_to(model)
        path.parent.mkdir(exist_ok=True)
        np.savez(path, *model.get_weights())
    model.set_weights(list(np.load(path).values()))
    return model


def measure(build, seed, best, folder):
    """`best` remembers the peer's settings from the first seed."""
    twin = Twin(model := trained(build, seed))
    peer, row = Peer(twin), {"unpruned accuracy": accuracy(twin, TEST)}

    found = within_a_point(twin, lambda share: Twin(ours(model, share, "parameters")))
    row["removed: ours"], row["test drop: ours"] = found
    options = {
        setting: within_a_point(twin, functools.partial(peer.pruned, setting))
        for setting in best.get("removed", PEER_SETTINGS)
    }
    best["removed"] = [max(options, key=lambda setting: options[setting][0])]
    row["removed: peer"], row["test drop: peer"] = options[best["removed"][0]]

    for share in (0.5, 0.25):
        tuned = train(Twin(ours(model, 1 - share, "flops")), TRAIN, 1, 2e-3, seed)
        row[f"{share} of the FLOPs: ours"] = accuracy(tuned, TEST)
        options = {
            setting: train(peer.at_flops(setting, share), TRAIN, 1, 2e-3, seed)
            for setting in best.get(share, PEER_SETTINGS)
        }
        best[share] = [max(options, key=lambda setting: accuracy(options[setting], VALIDATION))]
        row[f"{share} of the FLOPs: peer"] = accuracy(options[best[share][0]], TEST)

    if build is networks.residual_cnn:
        floor = accuracy(twin, VALIDATION) - 1
        for fraction in (0.8, 0.75, 0.7, 0.6, 0.5):
            tuned = train(Twin(small := ours(model, fraction, "flops", 8)), TRAIN, 3, 5e-3, seed)
            if accuracy(tuned, VALIDATION) >= floor:
                break
        tuned.copy_to(small)
        paths = [str(Path(folder, name)) for name in ("before.keras", "after.keras")]
        for saved, path in zip((model, small), paths, strict=True):
            iobox.save_compact(saved, path)
        before, after = in_process(litert_microseconds, *paths, backend="tensorflow")
        row["LiteRT: FLOPs removed"], row["LiteRT: accuracy"] = fraction, accuracy(tuned, TEST)
        row["LiteRT: us before"], row["LiteRT: speed-up"] = before, before / after
    print(seed, row, file=sys.stderr, flush=True)
    return row


def main():
    for name in sys.argv[1:] or ("mlp", "plain_cnn", "residual_cnn"):
        build, best = getattr(networks, name), {}
        with tempfile.TemporaryDirectory() as folder:
            table = pd.DataFrame([measure(build, seed, best, folder) for seed in SEEDS]).T
        print(f"{build.__name__}; the peer's settings: {best}")
        print(table.assign(mean=table.mean(axis=1)).round(3).to_string(), "\n", flush=True)


dispatch(main)
