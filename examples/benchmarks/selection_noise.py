"""How often the selector keeps anything from pure noise, and whether its probabilities hold."""

import warnings

import numpy as np
import pandas as pd
from sklearn.model_selection import GroupKFold, TimeSeriesSplit

from keras_iobox import IOWFISelector

SEEDS = range(20)
COLUMNS = 30


def noise(rng):
    """By name: a table, labels that it does not predict, `cv`, and the arguments of `fit`."""
    x, y = rng.normal(size=(300, COLUMNS)), rng.integers(2, size=300)
    yield "independent rows", x, y, None, {}
    yield "whole weights", x, y, None, {"sample_weight": rng.integers(1, 6, 300)}
    yield "uneven weights", x, y, None, {"sample_weight": rng.lognormal(size=300)}
    x, y = rng.normal(size=(1000, COLUMNS)), rng.random(1000) < 0.05
    rows = np.append(np.flatnonzero(~y), rng.choice(np.flatnonzero(y), 950))
    yield "oversampled", x[rows], y[rows], None, {}
    subjects = np.repeat(np.arange(60), 20)
    x = rng.normal(size=(60, COLUMNS))[subjects] + 0.3 * rng.normal(size=(1200, COLUMNS))
    y = rng.integers(2, size=60)[subjects]
    yield "subjects", x, y, GroupKFold(5), {"groups": subjects}
    yield "subjects, as a list of splits", x, y, list(GroupKFold(5).split(x, y, subjects)), {}
    walks = rng.normal(size=(1000, COLUMNS + 1)).cumsum(axis=0)
    yield "random walks", walks[:, 1:], walks[:, 0], TimeSeriesSplit(), {}


def false_alarms():
    found = [
        (name, IOWFISelector(cv=cv, random_state=seed).fit(x, y, **arguments).support_.any())
        for seed in SEEDS
        for name, x, y, cv, arguments in noise(np.random.default_rng(seed))
    ]
    runs = pd.DataFrame(found, columns=["noise", "selected"]).groupby("noise", sort=False)
    print(f"Runs of {len(SEEDS)} that select anything", runs.sum().to_string(), sep="\n")


def calibration():
    """Fresh samples of one problem, with effects from none to clear and two redundant columns."""
    effects, reports = np.append(np.linspace(0.05, 0.6, 12), np.zeros(COLUMNS - 12)), []
    for seed in SEEDS:
        rng = np.random.default_rng(seed)
        x = rng.normal(size=(600, COLUMNS))
        x[:, -2:] = x[:, 10:12] + 0.5 * x[:, -2:]
        y = x @ effects + rng.logistic(size=600) > 0
        reports.append(IOWFISelector(random_state=seed).fit(x, y).report_)
    claimed = np.array([report["probability"] for report in reports])
    selected = np.array([report["selected"] for report in reports])
    in_the_others = (selected.sum(axis=0) - selected) / (len(SEEDS) - 1)
    pairs = pd.DataFrame({"claimed": claimed.ravel(), "selected again": in_the_others.ravel()})
    print(pairs.groupby(pd.cut(pairs["claimed"], np.linspace(0, 1, 6))).mean().round(2))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    false_alarms()
    calibration()
