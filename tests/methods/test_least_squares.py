import numpy as np
import pytest
from sklearn.linear_model import Ridge

from keras_iobox._methods import least_squares as ls


def layer(width, rows=2000):
    rng = np.random.default_rng(0)
    units = np.maximum(rng.normal(size=(rows, 10)) @ rng.normal(size=(10, width)), 0)
    return units - units.mean(axis=0), rng.normal(size=(width, 5))


def statistics_of(units, kernel):
    return ls.InputStatistics(np.linalg.inv(units.T @ units), kernel @ kernel.T)


def test_residual_is_the_error_of_a_real_refit():
    units, kernel = layer(12)
    keep = np.random.default_rng(1).random((20, 12)) < 0.6
    expected = [np.linalg.lstsq(units[:, mask], units @ kernel)[1].sum() for mask in keep]
    assert ls.residuals([statistics_of(units, kernel)], keep) == pytest.approx(expected)


def test_greedy_takes_the_cheapest_unit_each_time_and_its_costs_add_up():
    statistics = [statistics_of(*layer(12))]
    (order, costs), keep = ls.greedy_order(statistics), np.ones(12, bool)
    for unit, total in zip(order, np.cumsum(costs), strict=True):
        options = np.where(keep, ls.residuals(statistics, keep & ~np.eye(12, dtype=bool)), np.inf)
        assert (unit, total) == (options.argmin(), pytest.approx(options.min()))
        keep[unit] = False


@pytest.mark.parametrize("width", [10, 100, 600])
def test_only_one_of_two_twins_goes_early(width):
    units, kernel = layer(width // 2)
    twins, kernel = np.tile(units, 2), np.tile(kernel, (2, 1))
    twins += np.random.default_rng(1).normal(size=(2000, 1)) * 1e-3
    statistics = [ls.input_statistics(twins.T @ twins, kernel @ kernel.T, True)]
    order, costs = ls.greedy_order(statistics)
    assert costs.cumsum() == pytest.approx(ls.costs_along(statistics, order).cumsum(), rel=0.01)
    early = order[: max(width // 8, 4)] % (width // 2)
    assert sorted(order) == list(range(width))
    assert len(set(early)) >= 0.85 * len(early)


@pytest.mark.parametrize("rows", [30, 500])
def test_refit_matches_scikit_learn(rows):
    units, kernel = layer(40, rows)
    errors = np.tanh(units @ kernel) + 2
    peer = Ridge(ls.RIDGE * units.var(axis=0).mean() * rows).fit(units + 1, errors)
    for allowed in (None, lambda change: change):
        change, bias = ls.refit(units + 1, errors, True, allowed)
        assert (units + 1) @ change + bias == pytest.approx(peer.predict(units + 1), abs=5e-3)


def test_restricted_refit_recovers_a_change_of_centroids():
    units, kernel = layer(20)
    allowed = ls.keeping_ties(np.round(kernel))
    change, _ = ls.refit(units.copy(), units @ np.round(kernel) * 0.5, True, allowed)
    assert change == pytest.approx(np.round(kernel) * 0.5, abs=0.03)
    assert len(np.unique(change)) == len(np.unique(np.round(kernel)))


def test_moments_add_up_over_batches():
    moments = ls.Moments()
    moments.add(np.array([[[1.0], [0]], [[10], [0]]]))
    moments.add(np.array([[3.0, 4], [10, 0]]))
    assert moments.mean_product().tolist() == [[210 / 4, 3], [3, 4]]
