import numpy as np
import pytest
from helpers import array
from scipy.special import expit

from keras_iobox._methods import box

TABLE_I = box.Mixture((0.53, 0.47), (0.0494, 0.0007), (3.749e-3**0.5, 3.159e-6**0.5))


def test_bounds_of_the_papers_mixture():
    assert box.bound(TABLE_I, 0.6, 1.0) == (pytest.approx(0.00578, abs=1e-5), True)
    assert box.bound(TABLE_I, 0.2, 1.0) == (pytest.approx(0.00451, abs=1e-5), True)


def test_every_mixture_has_ordered_bounds_that_are_roots_or_closest():
    rng, fallbacks = np.random.default_rng(0), 0
    for _ in range(300):
        share = rng.uniform(0.02, 0.98)
        means = tuple(np.sort(rng.uniform(0, 1, 2))[::-1])
        mixture = box.Mixture((share, 1 - share), means, tuple(rng.uniform(0.02, 0.6, 2)))
        bounds = []
        for target in (0.2, 0.6):
            point, exact = box.bound(mixture, target, 2.0)
            reached = expit(mixture.log_odds(point))
            if exact:
                assert reached == pytest.approx(target)
                assert mixture.log_odds(point + 1e-6) > mixture.log_odds(point)
            else:
                grid = np.linspace(0, 2, 2001)
                rising = grid[:-1][np.diff(mixture.log_odds(grid)) > 0]
                assert (
                    abs(reached - target)
                    <= abs(expit(mixture.log_odds(rising)) - target).min() + 1e-3
                )
            fallbacks += not exact
            bounds.append(point)
        assert 0 <= bounds[0] <= bounds[1] <= 2
    assert fallbacks > 20


@pytest.mark.parametrize("scale", [1e-6, 1, 1e4])
def test_mixture_recovers_planted_groups_at_any_scale(scale):
    rng = np.random.default_rng(0)
    weights = np.append(rng.normal(1, 0.2, 3000), rng.normal(0.1, 0.03, 7000))
    mixture = box.fit_mixture(weights * rng.choice([-scale, scale], 10_000))
    assert mixture.weights == pytest.approx((0.3, 0.7), abs=0.01)
    assert np.divide(mixture.means, scale) == pytest.approx((1, 0.1), rel=0.02)


def test_projection_moves_only_the_gap():
    weights = np.array([-9, -3.5, -2.5, -1, 0, 2, 2.9, 3, 3.1, 4, 5])
    assert box.project(weights, 4, 2).tolist() == [-9, -4, -2, -1, 0, 2, 2, 2, 4, 4, 5]


def test_shrinking_separates_a_gaussian_and_keeps_its_rms():
    weights = shrunk = np.random.default_rng(0).normal(size=5000).astype("float32")
    changes = []
    for _ in range(30):
        shrunk, has_changed = map(array, box.shrink(shrunk, np.array(0.05, "float32")))
        changes.append(bool(has_changed))
    assert changes[0] and not changes[-1]
    assert np.median(abs(shrunk)) < 0.25 < np.median(abs(weights))
    assert shrunk.all()
    assert np.mean(shrunk**2) == pytest.approx(np.mean(weights**2), rel=1e-4)
