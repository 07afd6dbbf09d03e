"""Where sorted scores switch from high to low: a Bayesian model, sampled by MCMC.

The first k scores are N(mean_1, sd_1) and the rest N(mean_2, sd_2). The priors are the paper's:
k and the means are uniform, and each sd is exponential with the scores' own sd as its mean.
k never falls between equal scores.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

# Added to each sum of squares, in units of the scores' range, so that ties leave sd above zero.
RESOLUTION = 0.01
_PROPOSAL_DEGREES = 5


@dataclass(frozen=True)
class _Proposal:
    """For each k, a Laplace approximation of log(sd), and the chance that this gives k."""

    modes: np.ndarray
    scales: np.ndarray
    chances: np.ndarray


class SwitchModel:
    """The posterior for scores in falling order, scaled to lie in [0, 1].

    A state is a row (index into `cuts`, mean_1, mean_2, log sd_1, log sd_2).
    """

    def __init__(self, ordered: np.ndarray, shared_variance: bool) -> None:
        self.cuts = np.flatnonzero(np.diff(ordered)) + 1
        self._shared, self._prior_sd = shared_variance, ordered.std()

        def both_sides(values: np.ndarray) -> np.ndarray:
            head = np.cumsum(values)[self.cuts - 1]
            return np.column_stack([head, values.sum() - head])

        self._sizes = both_sides(np.ones(len(ordered)))
        self._centres = both_sides(ordered) / self._sizes
        squares = both_sides(ordered**2) - self._sizes * self._centres**2
        self._squares = np.maximum(squares, 0) + RESOLUTION**2
        self._proposal = self._approximate()

    def _by_sd(self, values: np.ndarray) -> np.ndarray:
        return values.sum(axis=1, keepdims=True) if self._shared else values

    def log_density(self, states: np.ndarray) -> np.ndarray:
        cut, means, log_sds = states[:, 0].astype(int), states[:, 1:3], states[:, 3:]
        sizes = self._sizes[cut]
        squares = self._squares[cut] + sizes * (means - self._centres[cut]) ** 2
        likelihood = -sizes * log_sds - squares / (2 * np.exp(2 * log_sds))
        prior = log_sds - np.exp(log_sds) / self._prior_sd
        return likelihood.sum(axis=1) + prior[:, : 1 if self._shared else 2].sum(axis=1)

    def _approximate(self) -> _Proposal:
        # With unbounded means integrated out, u = log(sd) has the log density
        # (1 - degrees) * u - squares * exp(-2u) / 2 - exp(u) / prior_sd.
        power, squares = 1 - self._by_sd(self._sizes - 1), self._by_sd(self._squares)
        modes = 0.5 * np.log(squares / np.maximum(-power, 1))
        for _ in range(30):
            data, prior = squares * np.exp(-2 * modes), np.exp(modes) / self._prior_sd
            curvature = 2 * data + prior
            modes += np.clip((power + data - prior) / curvature, -1, 1)
        heights = power * modes - data / 2 - prior - 0.5 * np.log(curvature)
        evidence = heights.sum(axis=1) - 0.5 * np.log(self._sizes).sum(axis=1)
        chances = np.exp(evidence - evidence.max())
        return _Proposal(modes, np.minimum(1.1 * curvature**-0.5, 1.5), chances / chances.sum())

    def _mean_range(self, cut: np.ndarray, log_sds: np.ndarray) -> tuple[Any, Any, Any]:
        """The means' standard errors, and the normal quantiles of their prior's two ends."""
        from scipy.special import ndtr

        errors = np.exp(log_sds) / np.sqrt(self._sizes[cut])
        return errors, ndtr(-self._centres[cut] / errors), ndtr((1 - self._centres[cut]) / errors)

    def propose(self, count: int, rng: np.random.Generator) -> np.ndarray:
        from scipy.special import ndtri

        proposal = self._proposal
        cut = rng.choice(len(self.cuts), count, p=proposal.chances)
        noise = rng.standard_t(_PROPOSAL_DEGREES, proposal.modes[cut].shape).clip(-12, 12)
        log_sds = np.broadcast_to(proposal.modes[cut] + proposal.scales[cut] * noise, (count, 2))
        errors, low, high = self._mean_range(cut, log_sds)
        means = self._centres[cut] + errors * ndtri(rng.uniform(low, high))
        return np.column_stack([cut, means, log_sds])

    def log_proposal(self, states: np.ndarray) -> np.ndarray:
        cut, means, log_sds = states[:, 0].astype(int), states[:, 1:3], states[:, 3:]
        modes, scales = self._proposal.modes[cut], self._proposal.scales[cut]
        noise = (log_sds[:, : modes.shape[1]] - modes) / scales
        of_sds = -(_PROPOSAL_DEGREES + 1) / 2 * np.log1p(noise**2 / _PROPOSAL_DEGREES)
        errors, low, high = self._mean_range(cut, log_sds)
        of_means = -0.5 * ((means - self._centres[cut]) / errors) ** 2 - np.log(
            errors * (high - low)
        )
        of_cut = np.log(self._proposal.chances[cut])
        return of_cut + (of_sds - np.log(scales)).sum(axis=1) + of_means.sum(axis=1)


def sample(
    scores: np.ndarray,
    shared_variance: bool,
    chains: int,
    draws: int,
    tune: int,
    rng: np.random.Generator,
) -> dict[str, np.ndarray]:
    """Draws with shape (chains, draws), by name. `scores` must not all be equal.

    The sampler is independence Metropolis-Hastings. A random walk crosses between distant
    switch points too rarely; proposals from an approximate posterior cross at once.
    """
    from tensorflow_probability.substrates import numpy as tfp

    low, span = scores.min(), np.ptp(scores)
    model = SwitchModel((np.sort(scores)[::-1] - low) / span, shared_variance)
    start, *later = model.propose(chains * (tune + draws + 1), rng).reshape(-1, chains, 5)
    proposals = iter(later)
    # For proposals that ignore the state, the Hastings ratio is a ratio of importance weights.
    kernel = tfp.mcmc.RandomWalkMetropolis(
        lambda states: model.log_density(states) - model.log_proposal(states),
        new_state_fn=lambda state_parts, seed: [next(proposals)],
    )
    states, results, kept = start, kernel.bootstrap_results(start), []
    for seed in rng.integers(2**31, size=tune + draws).tolist():
        states, results = kernel.one_step(states, results, seed=seed)
        kept.append(states)
    cut, mean_1, mean_2, log_sd_1, log_sd_2 = np.array(kept[tune:]).T
    sds = {"sd": log_sd_1} if shared_variance else {"sd_1": log_sd_1, "sd_2": log_sd_2}
    return {
        "switch_point": model.cuts[cut.astype(int)],
        "mean_1": low + span * mean_1,
        "mean_2": low + span * mean_2,
        **{name: span * np.exp(log_sd) for name, log_sd in sds.items()},
    }
