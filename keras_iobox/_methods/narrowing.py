"""Training the light network so that its first layer tells which features matter.

After each step, every feature's weights are shrunk together (a group lasso), and the weakest
features are dropped on a geometric schedule. Then the box is set on what is left.
"""

from dataclasses import dataclass

import numpy as np

from keras_iobox._methods import box
from keras_iobox._methods.design import Design
from keras_iobox._methods.folds import Folds
from keras_iobox._methods.importance import Evidence, feature_norms
from keras_iobox._methods.light_network import WIDTHS, LightNetwork, Target

FEWEST_DECOYS = 30
_SMALLEST_BATCH, _LARGEST_BATCH = 32, 256
_PEAK_LEARNING_RATE = 0.01
_NARROWING = (0.1, 0.8)  # When it starts and ends, as shares of the steps.
_STEPS_BETWEEN_DROPS = 10
_STRENGTH_UPDATE = 0.05  # A feature's strength averages its norm over about 20 steps.
# The box's two probabilities, and a variance floor that keeps the zeros' group from collapsing.
_ALPHA, _BETA, _VARIANCE_FLOOR = 0.8, 0.6, 0.005


@dataclass(frozen=True)
class Schedule:
    """How a run narrows.

    Attributes:
        steps: Updates of the network.
        shrinkage: A feature survives if its gradient stays above this share of the typical one.
        required: Features that are never dropped.
        goal: How many features to end with. None narrows until the last decoy is gone.
    """

    steps: int
    shrinkage: float
    required: np.ndarray
    goal: int | None = None


@dataclass(frozen=True)
class Narrowed:
    """A trained network, the inputs that it still reads, and what its first layer says."""

    network: LightNetwork
    design: Design
    evidence: Evidence


def narrow(
    design: Design,
    target: Target,
    folds: Folds,
    rows: np.ndarray,
    schedule: Schedule,
    rng: np.random.Generator,
) -> Narrowed:
    """Train on `rows`. With no goal, shuffled copies of some features join in as decoys."""
    count = design.count
    if schedule.goal is None and design.features.size:
        design = design.with_decoys(max(count // 4, FEWEST_DECOYS), folds.shuffle, rng)
    run = _Run(design, target, schedule, count, rng)
    bounds = run.train(rows)
    evidence = Evidence.from_kernel(run.network.kernel, *bounds, run.design.features, count)
    return Narrowed(run.network, run.design, evidence)


class _Run:
    """One training of the light network, and the inputs that are still live."""

    def __init__(
        self,
        design: Design,
        target: Target,
        schedule: Schedule,
        first_decoy: int,
        rng: np.random.Generator,
    ) -> None:
        self.design, self.network = design, LightNetwork(design.offsets, target, rng)
        self._schedule, self._first_decoy, self._rng = schedule, first_decoy, rng
        self._weights = target.weights
        self._strengths = np.zeros(design.count)

    def train(self, rows: np.ndarray) -> tuple[float, float]:
        """Narrow on `rows`, then set the box and train on within it. Returns p1 and p2."""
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
        return bounds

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
        optional = np.setdiff1d(live, self._schedule.required)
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
