"""CPU seconds for automatic selection against LassoNet's path and Boruta, and how ours scales.

Set OMP_NUM_THREADS=1 and OPENBLAS_NUM_THREADS=1. Each peer runs with the settings of
`selection_quality.py`, and the time is that of the run with the best F1. Ours is that of the first
call in a fresh process, MCMC included, with the imports timed apart.
"""

import importlib
import time
import tracemalloc

import numpy as np
import selection_peers as peers
import selection_problems as problems
from common import dispatch, in_process
from scipy import sparse


def timed(function, *args):
    start = time.process_time()
    result = function(*args)
    return time.process_time() - start, result


def first_call(name):
    def load():
        importlib.import_module("tensorflow_probability.substrates.numpy.mcmc")
        importlib.import_module("sklearn.mixture")
        return importlib.import_module("keras_iobox").IOWFISelector

    imports, selector = timed(load)
    x, y, truth = problems.planted(name, 0)
    seconds, fitted = timed(selector(random_state=0).fit, x, y)
    return imports, seconds, problems.f1(fitted.get_support(indices=True), truth)


def best_run(peer, name):
    """The F1 and the seconds of the peer's best setting."""
    (x, y, truth), (select, settings, _) = problems.planted(name, 0), peers.PEERS[peer]
    runs = [timed(select, x, y, 0, setting) for setting in settings]
    scored = [(max(peers.f1s(*found, truth)), seconds) for seconds, found in runs]
    return max(scored, key=lambda run: (run[0], -run[1]))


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
        imports, ours, f1 = in_process(first_call, name, backend="tensorflow")
        print(f"{name}: F1 {f1:.2f} in {ours:.1f} s, after {imports:.1f} s of imports")
        for peer in ("LassoNet", "Boruta"):
            f1, seconds = best_run(peer, name)
            print(f"  {peer}: F1 {f1:.2f} in {seconds:.1f} s ({seconds / ours:.1f}x)", flush=True)
    for shape in ((20_000, 100, 1), (200_000, 100, 1), (5000, 5000, 0.002), (5000, 50_000, 0.002)):
        print("{} rows x {} columns, density {}:".format(*shape), end=" ")
        print("{:.1f} s, {:.0f} MB, F1 {:.2f}".format(*scaling(*shape)), flush=True)


dispatch(main)
