"""The In-and-Out Weight Box: a gap between the weights that matter and those that do not."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from keras import ops

from keras_iobox._methods.device import Tensor, compiled, widened
from keras_iobox._methods.grids import rms

# The mixture is fitted to this many quantiles, which bounds its time.
_MIXTURE_POINTS = 20_000
# In units of the mean square. Without it, a component collapses onto the weights nearest zero.
_VARIANCE_FLOOR = 4e-4
# Weights form two groups once their median is below this many rms. A Gaussian's is 0.67.
_SEPARATED = 0.25
# Shrinking stops near this many rms, short of zero, which would read as pruning in a saved file.
_FLOOR = 0.005


@dataclass(frozen=True)
class Mixture:
    """Two Gaussians over |w|. Each pair is (outer group, inner group)."""

    weights: tuple[float, float]
    means: tuple[float, float]
    sds: tuple[float, float]

    def log_densities(self, x: Any) -> tuple[Any, Any]:
        """The log of each group's weighted density at `x`."""
        outer, inner = (
            np.log(weight / (sd * np.sqrt(2 * np.pi))) - 0.5 * ((x - mean) / sd) ** 2
            for weight, mean, sd in zip(self.weights, self.means, self.sds, strict=True)
        )
        return outer, inner

    def log_odds(self, x: Any) -> Any:
        """log(P(outer | x) / P(inner | x)), a quadratic in `x`."""
        outer, inner = self.log_densities(x)
        return outer - inner


def fit_mixture(weights: np.ndarray, variance_floor: float = _VARIANCE_FLOOR) -> Mixture:
    """Fit the mixture to |weights| / rms, so that the result scales with the weights."""
    from sklearn.mixture import GaussianMixture

    sizes = np.sort(np.abs(weights, dtype=np.float64), axis=None)
    scale = rms(sizes)
    points = min(len(sizes), _MIXTURE_POINTS)
    quantiles = sizes[((np.arange(points) + 0.5) * len(sizes) / points).astype(int)] / scale
    halves = np.array_split(quantiles, 2)
    fitted = GaussianMixture(
        2,
        covariance_type="spherical",
        reg_covar=variance_floor,
        max_iter=500,
        init_params="random",
        random_state=0,
        weights_init=[0.5, 0.5],
        means_init=[[half.mean()] for half in halves],
        precisions_init=[1 / (half.var() + variance_floor) for half in halves],
    ).fit(quantiles[:, None])
    outer, inner = np.argsort(-fitted.means_[:, 0])

    def pair(values: np.ndarray) -> tuple[float, float]:
        return float(values[outer]), float(values[inner])

    return Mixture(
        pair(fitted.weights_),
        pair(fitted.means_[:, 0] * scale),
        pair(np.sqrt(fitted.covariances_) * scale),
    )


def bound(mixture: Mixture, outer_probability: float, largest: float) -> tuple[float, bool]:
    """The |w| at which P(outer | w) rises through `outer_probability`, and whether it does.

    Where it never does in [0, largest], the point at which it comes closest.
    """
    from scipy.optimize import brentq

    outer_precision, inner_precision = (sd**-2 for sd in mixture.sds)
    low, high = 0.0, largest
    if curvature := inner_precision - outer_precision:
        outer_mean, inner_mean = mixture.means
        vertex = (inner_mean * inner_precision - outer_mean * outer_precision) / curvature
        vertex = min(max(vertex, low), high)
        low, high = (vertex, high) if curvature > 0 else (low, vertex)
    target = np.log(outer_probability / (1 - outer_probability))
    if mixture.log_odds(low) > target:
        return low, False
    if mixture.log_odds(high) < target:
        return high, False
    return brentq(lambda x: mixture.log_odds(x) - target, low, high, xtol=1e-12 * largest), True


class Bounds(NamedTuple):
    """The box's edges, the mixture behind them, and the names of those that are no exact root."""

    p1: float
    p2: float
    mixture: Mixture
    inexact: list[str]


def fit_bounds(
    sizes: np.ndarray, alpha: float, beta: float, variance_floor: float = _VARIANCE_FLOOR
) -> Bounds:
    """p1 and p2 with P(outer | p1) = `beta` and P(inner | p2) = `alpha`, for the magnitudes."""
    mixture, largest = fit_mixture(sizes, variance_floor), float(np.abs(sizes).max())
    p1, p1_exact = bound(mixture, beta, largest)
    p2, p2_exact = bound(mixture, 1 - alpha, largest)
    inexact = [name for name, exact in (("p1", p1_exact), ("p2", p2_exact)) if not exact]
    return Bounds(p1, p2, mixture, inexact)


def project(weights: Any, p1: float, p2: float, xp: Any = np) -> Any:
    """Move each weight with p2 < |w| < p1 to the nearer edge. `xp` is an array library."""
    size = xp.abs(weights)
    # Negative or zero up to the gap's middle, so the maximum picks the inner value there.
    # On a CPU this is several times faster than `where`.
    outer = xp.clip(size, p1, np.inf)
    outer *= xp.sign(size - (p1 + p2) / 2)
    size = xp.maximum(xp.clip(size, 0.0, p2), outer)
    size *= xp.sign(weights)
    return size


@compiled
def shrink(weights: Tensor, amount: Tensor) -> tuple[Tensor, Tensor]:
    """Pull small weights to zero by `amount` times the rms, and large ones hardly at all.

    A proximal step of the penalty arctan(|w| / rms), rescaled to keep the rms. Gives the weights,
    and whether it changed them: those that already form two groups are left as they are.
    """
    weights = widened(weights)
    amount = ops.cast(amount, weights.dtype)
    scale = ops.sqrt(ops.mean(ops.square(weights)))
    sizes = ops.abs(weights) / scale
    is_one_group = ops.mean(ops.cast(sizes >= _SEPARATED, "float32")) > 0.5
    shrunk = ops.maximum(sizes - amount / (1 + sizes * sizes), sizes / (1 + sizes / _FLOOR))
    shrunk = ops.sign(weights) * shrunk * (scale / ops.sqrt(ops.mean(ops.square(shrunk))))
    return ops.where(is_one_group, shrunk, weights), is_one_group
