"""Automatic selection on everyday tables, against all columns, RFECV and L1.

Selection sees training rows only, and HistGradientBoosting scores it on the test rows of 5 splits.
Seconds are CPU seconds: set OMP_NUM_THREADS=1 and OPENBLAS_NUM_THREADS=1. The peers' results are
kept in `output/`; empty it to measure again.
"""

import numpy as np
import pandas as pd
import selection_everyday as everyday

from keras_iobox import IOWFISelector

SEEDS = range(5)


def ours(x, y, seed):
    return IOWFISelector(random_state=seed).fit(x, y).support_


def among_copies(name, seed):
    """How many columns are kept, and how many of them are shuffled copies, with one for each."""
    x, _, y, _ = everyday.split(name, seed)
    rng = np.random.default_rng(seed)
    copies = {f"{column} copy": x[column].array[rng.permutation(len(x))] for column in x}
    support = ours(pd.concat([x, pd.DataFrame(copies, x.index)], axis=1), y, seed)
    return support.sum(), support[x.shape[1] :].sum()


def measure(name, seed):
    columns = list(everyday.load(name)[0])
    with_all = everyday.held_out_score(name, seed, columns)
    row = {("all", "columns"): len(columns), ("all", "score"): with_all}
    choices = {peer: everyday.peer_choice(peer, name, seed) for peer in ("RFECV", "L1")}
    for method, (kept, seconds) in ({"ours": everyday.choose(ours, name, seed)} | choices).items():
        row[method, "columns"], row[method, "seconds"] = len(kept), seconds
        row[method, "loss"] = with_all - everyday.held_out_score(name, seed, kept)
    row["with copies", "columns"], row["with copies", "copies"] = among_copies(name, seed)
    return pd.Series(row)


def main():
    among_copies("ISLR/OJ", 0)  # So that the imports are not timed.
    parts = {"Development": everyday.DEVELOPMENT, "Set aside": everyday.SET_ASIDE}
    for title, names in parts.items():
        means = {name: sum(measure(name, seed) for seed in SEEDS) / len(SEEDS) for name in names}
        table = pd.DataFrame(means).T
        table.loc["mean"] = table.mean()
        print(title, table.round(4).to_string(), sep="\n", flush=True)


if __name__ == "__main__":
    main()
