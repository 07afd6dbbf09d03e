"""Estimating how much worse a model will do on new rows, from few labelled ones."""

import math
from typing import NamedTuple

import numpy as np

# Labels drawn from the original take it to be right. A real drop is smaller where the original
# errs and the new model does not, and larger where the original is too sure of itself. This is
# the standard deviation of the real drop, as a share of the simulated one.
_SIMULATION_ERROR = 0.8
# The validation rows prove the part of a drop that lies beyond this many standard errors.
_PROOF_ERRORS = 2


class Estimate(NamedTuple):
    """A mean and its standard error."""

    mean: float
    error: float


class Measured(NamedTuple):
    """A drop, its standard error, and the variance of the drop on a single row."""

    drop: float
    error: float
    row_variance: float


def row_variance(means: np.ndarray, sizes: np.ndarray) -> float:
    """sum_i n_i (m_i - m)^2 / (batches - 1), from each batch's mean m_i and size n_i."""
    deviations = means - np.average(means, weights=sizes)
    return float(sizes @ deviations**2) / max(len(means) - 1, 1)


def measure(drop: float, batch_drops: np.ndarray, sizes: np.ndarray, draws: int = 1) -> Measured:
    """From batches that hold the same rows `draws` times over, each time with new labels."""
    by_batch = batch_drops.reshape(draws, -1).mean(axis=0)
    own_sizes = sizes[: len(by_batch)]
    error = math.sqrt(row_variance(by_batch, own_sizes) / own_sizes.sum())
    return Measured(drop, error, row_variance(batch_drops, sizes))


def combine(validation: Measured, rows: int, simulated: Measured, least: float) -> Estimate:
    """The Gaussian posterior of the drop, with `simulated` as the prior.

        trust = prior variance / (prior variance + validation variance)
        mean = prior + trust * (validation drop - prior)

    Many validation `rows` decide alone, and few hardly count, so a search cannot profit from
    their luck. A score moves only when a row crosses a threshold, and may show no change at all;
    `least` is the drop to expect of it all the same.
    """
    prior = max(simulated.drop, least, 0)
    variance = max(validation.row_variance, simulated.row_variance, least) / rows
    # A drop that the validation rows prove must count, even if the simulation saw none.
    proven = validation.drop - _PROOF_ERRORS * math.sqrt(variance)
    prior_variance = (_SIMULATION_ERROR * max(prior, proven)) ** 2 + simulated.error**2
    if not variance + prior_variance:
        return Estimate(validation.drop, 0.0)
    trust = prior_variance / (variance + prior_variance)
    return Estimate(prior + trust * (validation.drop - prior), math.sqrt(trust * variance))
