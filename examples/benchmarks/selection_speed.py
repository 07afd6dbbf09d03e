"""Seconds for automatic selection against LassoNet's path and Boruta, and how ours scales.

The peers run with their default path and stopping rule on both cores. Our time is that of the
first call in a fresh process, MCMC included, with the imports timed apart.
"""

import importlib
import tracemalloc

import numpy as np
import selection_peers as peers
import selection_problems as problems
from common import dispatch, in_process, timed
from scipy import sparse


def first_call(name):
    def load():
        importlib.import_module("tensorflow_probability.substrates.numpy.mcmc")
        importlib.import_module("sklearn.mixture")
        return importlib.import_module("keras_iobox").IOWFISelector

    imports, selector = timed(load)
    return imports, timed(selector(random_state=0).fit, *problems.planted(name, 0)[:2])[0]


def scaling(rows, columns, density):
    from keras_iobox import IOWFISelector

    rng = np.random.default_rng(0)
    x = rng.standard_normal((rows, columns if density == 1 else 5), np.float32)
    y = x[:, :5].sum(axis=1) > 0
    if density < 1:
        noise = sparse.random_array((rows, columns - 5), density=density, dtype="f", rng=rng)
        x = sparse.hstack([sparse.csr_array(x), noise], format="csr")
    IOWFISelector(random_state=0).fit(x[:200, :5], y[:200])
    tracemalloc.start()
    seconds, fitted = timed(IOWFISelector(random_state=0).fit, x, y)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return seconds, peak / 1e6, problems.f1(fitted.get_support(indices=True), range(5))


def main():
    for name in ("madelon", "four XOR pairs"):
        imports, ours = in_process(first_call, name, backend="tensorflow")
        x, y, _ = problems.planted(name, 0)
        lassonet, _ = timed(peers.lassonet, x, y, 0, 10, multiplier=1.02)
        boruta, _ = timed(peers.boruta, x, y, 0, 5, jobs=2, iterations=100, trees="auto")
        print(
            f"{name}: {ours:.1f} s after {imports:.1f} s of imports; LassoNet {lassonet:.0f} s "
            f"({lassonet / ours:.1f}x), Boruta {boruta:.0f} s ({boruta / ours:.1f}x)"
        )
    for shape in ((20_000, 100, 1), (200_000, 100, 1), (5000, 5000, 0.002), (5000, 50_000, 0.002)):
        print("{} rows x {} columns, density {}:".format(*shape), end=" ")
        print("{:.1f} s, {:.0f} MB, F1 {:.2f}".format(*scaling(*shape)), flush=True)


dispatch(main)
