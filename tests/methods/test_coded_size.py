import numpy as np
import pytest
from helpers import array, once

from keras_iobox._methods import coded_size


@once
@pytest.mark.parametrize("spread", [0, 0.7])
def test_the_adaptive_coders_saving_is_estimated_from_sums(spread):
    rng = np.random.default_rng(0)
    latent = rng.laplace(size=(400, 80)) * 0.2 * rng.lognormal(0, spread, (400, 1))
    levels = np.rint(latent).astype("int32")
    exact = coded_size.exact_bits(levels, True) / coded_size.exact_bits(levels, False)
    sums = list(map(array, coded_size.activities(latent.astype("float32"))))
    assert sums[0].tolist() == abs(levels).sum(axis=1).tolist()
    assert coded_size.adaptive_share(sums) == pytest.approx(exact, abs=0.01 + (1 - exact) / 2)
    assert (exact < 0.9) == bool(spread)
