"""What `import keras_iobox` adds to `import keras`: the median of five fresh processes."""

import importlib
import statistics

from common import BACKENDS, dispatch, in_process, timed


def added_seconds():
    importlib.import_module("keras")
    return timed(importlib.import_module, "keras_iobox")[0]


def main():
    for backend in BACKENDS:
        runs = [in_process(added_seconds, backend=backend) for _ in range(5)]
        print(f"{backend}: {statistics.median(runs):.3f} s")


dispatch(main)
