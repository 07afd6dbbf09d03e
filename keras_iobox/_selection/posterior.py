"""The switch point's settings and its posterior."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from keras_iobox._arguments import check_choice, check_integer
from keras_iobox._methods import switch_point

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True, kw_only=True)
class SwitchPoint:
    """The model and the MCMC settings that split the IOW-FI scores into high and low.

    The paper's are `SwitchPoint(shared_variance=False, chains=2, draws=5000, tune=1000)`.

    Args:
        shared_variance: One variance for the high and the low scores. With two, the switch
            tends to land where a run of equal low scores begins.
        chains: Independent chains.
        draws: Draws kept from each chain.
        tune: Draws dropped from the start of each chain.
    """

    shared_variance: bool = True
    chains: int = 16
    draws: int = 200
    tune: int = 20

    def __post_init__(self) -> None:
        check_choice("shared_variance", self.shared_variance, (False, True))
        check_integer("chains", self.chains, 2)
        check_integer("draws", self.draws, 4)
        check_integer("tune", self.tune, 0)


@dataclass(frozen=True, eq=False)
class Posterior:
    """The posterior of the switch point, which is the number of features that IOW-FI proposes.

    Attributes:
        draws: An array of shape (chains, draws) for each parameter, by name.
        probabilities: Each input column's probability of being selected again from other rows,
            estimated from the folds. After `IOWFI.from_model`, which sees no rows, its
            probability of lying before the switch point.
    """

    draws: dict[str, np.ndarray]
    probabilities: np.ndarray

    @classmethod
    def infer(
        cls,
        scores: np.ndarray,
        unwanted: np.ndarray,
        settings: SwitchPoint,
        rng: np.random.Generator,
    ) -> Posterior:
        """`unwanted` are further scores, none above the lowest, that stand for noise."""
        draws = switch_point.sample(np.append(scores, unwanted), **vars(settings), rng=rng)
        points = np.sort(draws["switch_point"], axis=None)
        better = len(scores) - np.searchsorted(np.sort(scores), scores, side="right")
        return cls(draws, 1 - np.searchsorted(points, better, side="right") / points.size)

    def summary(self) -> "pd.DataFrame":
        """Each parameter's mean, sd, 94% highest-density interval, bulk ESS and R-hat."""
        import pandas as pd
        from arviz_stats.base import array_stats

        rows = {}
        for name, draws in self.draws.items():
            draws = draws.astype(float)
            low, high = array_stats.hdi(draws.ravel(), 0.94)
            # A certain switch point has no variance for the chains to disagree on.
            mixing = (
                (array_stats.ess(draws), array_stats.rhat(draws))
                if np.ptp(draws)
                else (draws.size, 1)
            )
            rows[name] = [draws.mean(), draws.std(), low, high, *map(float, mixing)]
        return pd.DataFrame(rows, ["mean", "sd", "hdi_3%", "hdi_97%", "ess_bulk", "r_hat"]).T
