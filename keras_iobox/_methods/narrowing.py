"""Training the light network so that its first layer tells which features matter.

After each step, every feature's weights are shrunk together (a group lasso), and the weakest
features are dropped on a geometric schedule. Then the box is set on what is left.
"""

from dataclasses import dataclass

import numpy as np

from keras_iobox._methods import box
from keras_iobox._methods.design import Design
from keras_iobox._methods.importance import Evidence, feature_norms
from keras_iobox._methods.light_network import WIDTHS, LightNetwork, Target

FEWEST_DECOYS = 30
_FOLDS = 4
_SMALLEST_BATCH, _LARGEST_BATCH = 32, 256
_PEAK_LEARNING_RATE = 0.01
_NARROWING = (0.1, 0.8)  # When it starts and ends, as shares of the steps.
_STEPS_BETWEEN_DROPS = 10
_STRENGTH_UPDATE = 0.05  # A feature's strength averages its norm over about 20 steps.
# The box's two probabilities, and a variance floor that keeps the zeros' group from collapsing.
_ALPHA, _BETA, _VARIANCE_FLOOR = 0.8, 0.6, 0.005
# Held-out predictions must correlate with the target by this many standard errors.
_SIGNAL = 2.5


@dataclass(frozen=True)
class Schedule:
    """How a run narrows.

    Attributes:
        steps: Updates of the network.
        shrinkage: A feature survives if its gradient stays above this share of the typical one.
        goal: How many features to end with. None narrows until the last decoy is gone.
    """

    steps: int
    shrinkage: float
    goal: int | None = None


class _Run:
    """One training of the light network, and the features that are still live."""

    def __init__(
        self,
        design: Design,
        target: Target,
        schedule: Schedule,
        required: np.ndarray,
        rng: np.random.Generator,
    ) -> None:
        self._first_decoy = design.count
        if schedule.goal is None:
            design = design.with_decoys(max(design.count // 4, FEWEST_DECOYS), rng)
        self.design, self.network = design, LightNetwork(design.offsets, target, rng)
        self._schedule, self._required, self._rng = schedule, required, rng
        self._weights = target.weights
        self._strengths = np.zeros(design.count)

    def train(self, rows: np.ndarray) -> Evidence:
        """Narrow on `rows`, then set the box and train on with the weights held to it."""
        steps, goal = self._schedule.steps, self._schedule.goal or 0
        start, end = (round(share * steps) for share in _NARROWING)
        initial = len(np.unique(self.design.features))
        size = int(np.clip(len(rows), _SMALLEST_BATCH, _LARGEST_BATCH))
        chances = self._weights[rows] / self._weights[rows].sum()
        bounds = (1.0, 1.0)
        for step, batch in enumerate(self._rng.choice(rows, (steps, size), p=chances)):
            if not self.design.features.size:
                break
            learning_rate = _PEAK_LEARNING_RATE * float(1 + np.cos(np.pi * step / steps)) / 2
            self.network.step(self.design.matrix[batch], batch, learning_rate)
            self._shrink(learning_rate)
            if step > end:
                self.network.kernel[:] = box.project(self.network.kernel, *bounds)
            elif step == end:
                self._narrow_to(goal)
                if self.network.kernel.any():
                    bounds = _bounds(self.network.kernel)
            elif step > start and (end - step) % _STEPS_BETWEEN_DROPS == 0:
                progress = (step - start) / (end - start)
                self._narrow_to(round(initial * (max(goal, 1) / initial) ** progress))
        kernel, design = self.network.kernel, self.design
        return Evidence.from_kernel(kernel, *bounds, design.features, design.count)

    def _shrink(self, learning_rate: float) -> None:
        """The group lasso's proximal step: W_j *= max(1 - t / |W_j|, 0) for each feature j."""
        features, kernel = self.design.features, self.network.kernel
        norms = feature_norms(kernel, features, self.design.count)
        # Taken before shrinking, this also ranks the features that are shrunk to zero.
        self._strengths += _STRENGTH_UPDATE * (norms - self._strengths)
        if self._schedule.goal is None and features.max() < self._first_decoy:
            return  # With the decoys gone, weak features may grow to their true size.
        threshold = self._schedule.shrinkage * learning_rate * WIDTHS[0] ** 0.5
        kernel *= np.maximum(1 - threshold / (norms[features, None] + 1e-12), 0).astype(np.float32)

    def _narrow_to(self, count: int) -> None:
        """Drop the weakest features until `count` are left, but none that beats every decoy."""
        live = np.unique(self.design.features)
        optional = np.setdiff1d(live, self._required)
        weakest = optional[np.argsort(self._strengths[optional], kind="stable")]
        if self._schedule.goal is None:
            best_decoy = np.flatnonzero(weakest >= self._first_decoy).max(initial=-1)
            weakest = weakest[: best_decoy + 1]
        dropped = weakest[: max(len(live) - count, 0)]
        if dropped.size:
            keep = ~np.isin(self.design.features, dropped)
            self.design = self.design.columns(keep)
            self.network.keep_inputs(keep)


def _bounds(kernel: np.ndarray) -> tuple[float, float]:
    """p1 and p2, rounded as the kernel is, so that a weight on an edge compares equal to it."""
    # Zeros stand for the dropped features, or the mixture would split the live ones among them.
    sizes = np.append(np.abs(kernel), np.zeros(kernel.size))
    bounds = box.fit_bounds(sizes, _ALPHA, _BETA, _VARIANCE_FLOOR)
    return float(np.float32(bounds.p1)), float(np.float32(bounds.p2))


def to_count(
    design: Design, target: Target, count: int, required: np.ndarray, rng: np.random.Generator
) -> Evidence:
    """One long run down to `count` features, so that they complement each other."""
    run = _Run(design, target, Schedule(steps=1200, shrinkage=0.3, goal=count), required, rng)
    return run.train(np.arange(len(target.values)))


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
    run = _Run(design, target, Schedule(steps=600, shrinkage=0.25), required, rng)
    evidence = run.train(np.flatnonzero(~held))
    weights = target.weights[held]
    predicted, actual = (
        values - np.average(values, axis=0, weights=weights)
        for values in (
            run.network.predict(run.design.matrix[np.flatnonzero(held)]),
            target.values[held],
        )
    )
    return evidence, weights * (predicted * actual).sum(axis=1)
