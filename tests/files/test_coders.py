"""The Python range coder against constriction, and both against the format's specification."""

import numpy as np
import pytest
from helpers import once

from keras_iobox._files import python_coder
from keras_iobox._methods import entropy

pytestmark = once


@pytest.fixture
def native_coder():
    pytest.importorskip("constriction")
    return pytest.importorskip("keras_iobox._files.native_coder")


def random_calls(rng, size):
    """A call of each method, as its name, its symbols and its model."""
    count = int(rng.choice([2, 3, 17, 1000]))
    weights = rng.random((4, count)) ** rng.choice([1, 50])
    shares = entropy.shares(weights, weights.sum(axis=1, keepdims=True))
    symbols = rng.integers(count, size=size, dtype=np.int32)
    calls = [
        ("uniform", symbols, (int(rng.choice([count, 2**16, 2**20 + 1])),)),
        ("categorical", symbols, (shares[0],)),
        ("conditional", symbols, (shares, rng.integers(4, size=size))),
    ]
    return [calls[index] for index in rng.permutation(3)]


def encoded(coder, calls):
    encoder = coder.Encoder()
    for method, symbols, model in calls:
        getattr(encoder, method)(symbols, *model)
    return encoder.words()


def test_both_coders_write_the_same_words_and_read_them(native_coder):
    rng = np.random.default_rng(0)
    # Short streams try the ways in which a stream ends, and a long one spans several blocks.
    for size in [*rng.integers(1, 9, size=300), 40_000]:
        calls = random_calls(rng, size)
        words = encoded(native_coder, calls)
        assert np.array_equal(encoded(python_coder, calls), words)
        decoder = python_coder.Decoder(words)
        for method, symbols, model in calls:
            arguments = model if method == "conditional" else (size, *model)
            assert np.array_equal(getattr(decoder, method)(*arguments), symbols)
    assert len(encoded(python_coder, [])) == len(encoded(native_coder, [])) == 0


@pytest.mark.parametrize("words", [[7, 0, 0, 0, 0, 1], [7, *[2**32 - 1] * 5], [2**31]])
def test_a_carry_runs_through_many_words(words, native_coder):
    """Symbols read from beside a round number keep the interval astride it."""
    for size in range(1, 150):
        symbols = native_coder.Decoder(np.array(words, np.uint32)).uniform(size, 3)
        calls = [("uniform", symbols, (3,))]
        assert np.array_equal(encoded(python_coder, calls), encoded(native_coder, calls))


def test_words_that_stand_for_no_symbol_are_refused():
    with pytest.raises(ValueError, match="no symbol"):
        python_coder.Decoder(np.full(2, 2**32 - 1, np.uint32)).uniform(1, 3)


def test_the_frequencies_are_those_that_the_format_specifies(native_coder):
    shares = entropy.shares(np.array([1.0, 0, 9, 4]), np.array(14.0))
    edges = np.cumsum(np.floor(np.array([1, 0, 9]) / 14 * (2**24 - 4)) + 1).astype(int).tolist()
    for symbol, edge in enumerate(edges):
        for quantile, expected in ((edge - 1, symbol), (edge, symbol + 1)):
            words = np.array(divmod(quantile * (2**40 - 1), 2**32), np.uint32)
            for coder in (native_coder, python_coder):
                assert coder.Decoder(words).categorical(1, shares) == [expected]
