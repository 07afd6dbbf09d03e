"""IOW-FI against its peers: accuracy at a fixed k, F1 with automatic k, and shuffled labels.

Selection sees training rows only. A peer's setting is the best of its list on a quarter of those
rows. With automatic k, it is the best by true F1 on the first seed, and the peer also gets the
better of its own rule and a two-means cut of its scores; mRMR, which has no rule, is told k.
The peers take hours, so their results are kept in `output/`; empty it to measure again.
`--ours-only` and `--peers-only` run one side.
"""

import sys

import joblib
import numpy as np
import pandas as pd
import selection_problems as problems
from selection_peers import PEERS, f1s, top
from sklearn.model_selection import train_test_split

SEEDS = range(5)
cached = joblib.Memory("output/selection", verbose=0).cache


@cached
def best_setting(peer, name):
    select, settings, _ = PEERS[peer]
    x, _, y, _ = problems.real(name, 0)
    parts = train_test_split(x, y, stratify=y, random_state=0)

    def validation_score(setting):
        columns = top(select(parts[0], parts[2], 0, setting)[0], problems.REAL[name])
        return problems.held_out_score(columns, *parts, trees=100)

    return max(settings, key=validation_score) if len(settings) > 1 else settings[0]


@cached
def peer_columns(peer, name, seed):
    x, _, y, _ = problems.real(name, seed)
    return top(PEERS[peer][0](x, y, seed, best_setting(peer, name))[0], problems.REAL[name])


@cached
def peer_accuracy(peer, name, seed):
    columns = peer_columns(peer, name, seed if PEERS[peer][2] or name == "colon" else 0)
    return problems.held_out_score(columns, *problems.real(name, seed), seed)


@cached
def peer_f1s(peer, name, seed, setting):
    x, y, truth = problems.planted(name, seed)
    return f1s(*PEERS[peer][0](x, y, seed, setting), truth)


def peer_f1(peer, name):
    setting = max(PEERS[peer][1], key=lambda setting: max(peer_f1s(peer, name, 0, setting)))
    seeds = SEEDS if PEERS[peer][2] or name != "madelon" else [0]
    return np.mean([peer_f1s(peer, name, seed, setting) for seed in seeds], axis=0).max()


def our_columns(x, y, seed, count=None):
    from keras_iobox import IOWFISelector

    return IOWFISelector(count, random_state=seed).fit(x, y).get_support(indices=True)


def our_accuracy(name, seed):
    x, _, y, _ = parts = problems.real(name, seed)
    return problems.held_out_score(our_columns(x, y, seed, problems.REAL[name]), *parts, seed)


def our_f1(name, seed):
    x, y, truth = problems.planted(name, seed)
    return problems.f1(our_columns(x, y, seed), truth)


def colon_against_the_f_test(splits=50):
    """Five splits of 62 rows tell little, so take many."""
    scores = []
    for seed in range(splits):
        x, _, y, _ = parts = problems.real("colon", seed)
        chosen = our_columns(x, y, seed, 50), top(PEERS["F-test"][0](x, y, seed, None)[0], 50)
        scores.append([problems.held_out_score(columns, *parts, seed) for columns in chosen])
    print("colon, {} splits: IOW-FI {:.3f}, F-test {:.3f}".format(splits, *np.mean(scores, axis=0)))


def selects_from_shuffled(name, seed):
    x, y, _ = problems.planted(name, seed)
    return len(our_columns(x, np.random.default_rng(seed).permutation(y), seed)) > 0


def table(title, names, ours, theirs):
    peers = () if "--ours-only" in sys.argv else PEERS
    rows = {peer: [theirs(peer, name) for name in names] for peer in peers}
    if "--peers-only" not in sys.argv:
        rows["IOW-FI"] = [np.mean([ours(name, seed) for seed in SEEDS]) for name in names]
    found = pd.DataFrame(rows, list(names)).T
    print(title, found.assign(mean=found.mean(axis=1)).round(3).to_string(), sep="\n", flush=True)


def main():
    def accuracy(peer, name):
        return np.mean([peer_accuracy(peer, name, seed) for seed in SEEDS])

    table("Held-out accuracy at a fixed k", problems.REAL, our_accuracy, accuracy)
    table("F1 with automatic k", ["madelon", *problems.PLANTED], our_f1, peer_f1)
    if "--peers-only" not in sys.argv:
        colon_against_the_f_test()
        for name in ("madelon", "four XOR pairs", "Friedman"):
            wrong = sum(selects_from_shuffled(name, seed) for seed in range(10))
            print(f"Shuffled labels, {name}: nothing selected in {10 - wrong} runs of 10")


main()
