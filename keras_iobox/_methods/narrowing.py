"""Training the light network so that its first layer tells which features matter.

After each step, every feature's weights are shrunk together (a group lasso), and the weakest
features are dropped on a geometric schedule. Then the box is set on what is left.
"""

from collections.abc import Callable

import numpy as np

from keras_iobox._methods import box
from keras_iobox._methods.design import Design
from keras_iobox._methods.importance import Evidence, feature_norms
from keras_iobox._methods.light_network import WIDTHS, LightNetwork, Target

FEWEST_DECOYS = 30
_FOLDS = 4
_BATCH, _RATE = 256, 0.01
_NARROWING = (0.1, 0.8)  # When it starts and ends, as shares of the steps.
# A feature survives if its gradient is consistently above this share of the typical one.
_SHRINKAGE, _SHRINKAGE_AGAINST_DECOYS = 0.3, 0.25
_VARIANCE_FLOOR = 0.005
# Held-out predictions must correlate with the target by this many standard errors.
_SIGNAL = 2.5


class _Run:
    """One training of the light network on `rows`, and the features that are still live."""

    def __init__(
        self, design: Design, target: Target, rows: np.ndarray, rng: np.random.Generator
    ) -> None:
        self.design, self.network = design, LightNetwork(design.offsets, target, rng)
        self._rows, self._rng = rows, rng
        self._chances = target.weights[rows] / target.weights[rows].sum()

    def train(
        self,
        steps: int,
        shrinkage: Callable[[], float],
        required: np.ndarray,
        goal: int,
        droppable: Callable[[np.ndarray], int],
    ) -> Evidence:
        """Narrow toward `goal` features, but drop only the first `droppable(weakest first)`."""
        start, end = (round(share * steps) for share in _NARROWING)
        first, count = len(np.unique(self.design.features)), self.design.count
        size = int(np.clip(len(self._rows), 32, _BATCH))
        strength, bounds = np.zeros(count), (1.0, 1.0)
        for step, batch in enumerate(self._rng.choice(self._rows, (steps, size), p=self._chances)):
            features, kernel = self.design.features, self.network.kernel
            if not features.size:
                break
            rate = _RATE * float(1 + np.cos(np.pi * step / steps)) / 2
            self.network.step(self.design.matrix[batch], batch, rate)
            norms = feature_norms(kernel, features, count)
            # Taken before shrinking, this also ranks the features that are shrunk to zero.
            strength += 0.05 * (norms - strength)
            pull = shrinkage() * rate * WIDTHS[0] ** 0.5
            kernel *= np.maximum(1 - pull / (norms[features, None] + 1e-12), 0).astype(np.float32)
            if step > end:
                kernel[:] = box.project(kernel, *bounds)
            elif step > start and (end - step) % 10 == 0:
                live = np.unique(features)
                wanted = round(first * (max(goal, 1) / first) ** ((step - start) / (end - start)))
                optional = np.setdiff1d(live, required)
                weakest = optional[np.argsort(strength[optional], kind="stable")]
                surplus = len(live) - (goal if step == end else wanted)
                self._drop(weakest[: min(max(surplus, 0), droppable(weakest))])
            if step == end and self.network.kernel.any():
                bounds = _bounds(self.network.kernel)
        return Evidence.from_kernel(self.network.kernel, *bounds, self.design.features, count)

    def _drop(self, features: np.ndarray) -> None:
        if features.size:
            keep = ~np.isin(self.design.features, features)
            self.design = self.design.columns(keep)
            self.network.keep_inputs(keep)


def _bounds(kernel: np.ndarray) -> tuple[float, float]:
    # Zeros stand for the dropped features, or the mixture would split the live ones among them.
    weights = np.append(kernel, np.zeros(kernel.size))
    mixture, largest = box.fit_mixture(weights, _VARIANCE_FLOOR), float(np.abs(kernel).max())
    p1, p2 = (float(np.float32(box.bound(mixture, outer, largest)[0])) for outer in (0.6, 0.2))
    return p1, p2


def to_count(
    design: Design, target: Target, count: int, required: np.ndarray, rng: np.random.Generator
) -> Evidence:
    """One long run down to `count` features, so that they complement each other."""
    run = _Run(design, target, np.arange(len(target.values)), rng)
    return run.train(1200, lambda: _SHRINKAGE, required, count, len)


def against_decoys(
    design: Design, target: Target, required: np.ndarray, rng: np.random.Generator
) -> Evidence:
    """The mean of several runs that narrow until no shuffled copy of a feature is left.

    Each run holds out a fold. If the runs cannot predict those rows, no feature has any evidence.
    """
    count = design.count
    nothing = Evidence(np.zeros(count), np.ones(count), np.zeros(count))
    if not design.features.size:
        return nothing
    folds = rng.permutation(len(target.values)) % _FOLDS
    runs = [_hold_out(design, target, folds == fold, required, rng) for fold in np.unique(folds)]
    agreement = np.concatenate([terms for _, terms in runs])
    if agreement.sum() <= _SIGNAL * np.linalg.norm(agreement):
        return nothing
    tables = [(found.outer, found.inner, found.norms) for found, _ in runs]
    return Evidence(*np.mean(tables, axis=0)[:, :count])


def _hold_out(
    design: Design, target: Target, held: np.ndarray, required: np.ndarray, rng: np.random.Generator
) -> tuple[Evidence, np.ndarray]:
    """One run's evidence, and each held-out row's term in the covariance with the target."""
    real = design.count
    decoyed = design.with_decoys(max(real // 4, FEWEST_DECOYS), rng)
    run = _Run(decoyed, target, np.flatnonzero(~held), rng)

    def up_to_the_best_decoy(weakest: np.ndarray) -> int:
        return int(np.flatnonzero(weakest >= real).max(initial=-1)) + 1

    def shrinkage() -> float:
        """None once the decoys are gone, so that weak features can grow to their true size."""
        return _SHRINKAGE_AGAINST_DECOYS if run.design.features.max() >= real else 0.0

    evidence = run.train(600, shrinkage, required, 0, up_to_the_best_decoy)
    weights = target.weights[held]
    predicted, actual = (
        values - np.average(values, axis=0, weights=weights)
        for values in (
            run.network.predict(run.design.matrix[np.flatnonzero(held)]),
            target.values[held],
        )
    )
    return evidence, weights * (predicted * actual).sum(axis=1)
