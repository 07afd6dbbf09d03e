import numpy as np
import pytest
from helpers import once
from scipy.special import ndtr

from keras_iobox._methods.switch_point import RESOLUTION
from keras_iobox._selection.posterior import Posterior, SwitchPoint

pytestmark = once


def infer(scores, **settings):
    return Posterior.infer(scores, np.array([]), SwitchPoint(**settings), np.random.default_rng(0))


def exact(scores, shared):
    """P(switch point = k): the means in closed form, the sds by quadrature."""
    x = (np.sort(scores)[::-1] - scores.min()) / np.ptp(scores)
    sd = np.geomspace(1e-4, 20, 4000)
    prior = np.exp(-sd / x.std()) * sd  # The grid is even in log(sd).

    def likelihood(part):
        error = sd / np.sqrt(len(part))
        mass = ndtr((1 - part.mean()) / error) - ndtr(-part.mean() / error)
        squares = part.var() * len(part) + RESOLUTION**2
        return np.exp(-len(part) * np.log(sd) - squares / (2 * sd**2)) * error * mass

    chances = np.zeros(len(x))
    for k in np.flatnonzero(np.diff(x)) + 1:
        head, tail = likelihood(x[:k]), likelihood(x[k:])
        chances[k] = (head * tail) @ prior if shared else (head @ prior) * (tail @ prior)
    return chances / chances.sum()


@pytest.mark.parametrize("shared", [True, False])
@pytest.mark.parametrize("count", [3, 8, 30])
def test_draws_match_the_exact_posterior(shared, count):
    scores = np.random.default_rng(count).normal(size=count).round(1)
    draws = infer(scores, shared_variance=shared, chains=256, draws=100).draws["switch_point"]
    found = np.bincount(draws.ravel(), minlength=count) / draws.size
    assert found == pytest.approx(exact(scores, shared), abs=0.02)


@pytest.mark.parametrize(("count", "high"), [(2, 1), (5, 2), (100, 10), (100_000, 3000)])
def test_the_defaults_converge_on_a_planted_switch_point(count, high):
    planted = np.random.default_rng(0).permutation(count) < high
    posterior = infer(planted + np.random.default_rng(1).normal(0, 0.05, count))
    summary = posterior.summary()
    assert ((posterior.probabilities > 0.5) == planted).all()
    assert (summary["r_hat"] < 1.01).all()
    assert (summary["ess_bulk"] > 400).all()
    assert (
        summary.loc["mean_1", "hdi_3%"]
        < summary.loc["mean_1", "mean"]
        < summary.loc["mean_1", "hdi_97%"]
    )


def test_equal_scores_share_a_probability():
    scores = np.array([0.5, 1, 0.5, 0, 0.5, 1, 0])
    chances = infer(scores).probabilities
    assert [set(chances[scores == level]) for level in (1, 0)] == [{1}, {0}]
    assert len(set(chances[scores == 0.5])) == 1
    assert chances[0] == pytest.approx(0.5, abs=0.05)
