"""The format's range coder, from constriction. `python_coder` writes the same words without it.

Symbols are flat int32 arrays. Shares come from `entropy.shares`: each is a frequency less one.
"""

import constriction
import numpy as np

_models = constriction.stream.model


class Encoder:
    def __init__(self) -> None:
        self._coder = constriction.stream.queue.RangeEncoder()

    def uniform(self, symbols: np.ndarray, count: int) -> None:
        """All `count` symbols are equally likely."""
        self._coder.encode(symbols, _models.Uniform(count))

    def categorical(self, symbols: np.ndarray, shares: np.ndarray) -> None:
        """All symbols follow the same `shares`, of shape (K,)."""
        self._coder.encode(symbols, _models.Categorical(shares, perfect=False))

    def conditional(self, symbols: np.ndarray, shares: np.ndarray, contexts: np.ndarray) -> None:
        """Each symbol follows its context's row of `shares`, of shape (contexts, K)."""
        self._coder.encode(symbols, _models.Categorical(perfect=False), shares[contexts])

    def words(self) -> np.ndarray:
        return self._coder.get_compressed()


class Decoder:
    """Undoes `Encoder`, call for call. `size` is the number of symbols to read."""

    def __init__(self, words: np.ndarray) -> None:
        self._coder = constriction.stream.queue.RangeDecoder(words)

    def uniform(self, size: int, count: int) -> np.ndarray:
        return self._coder.decode(_models.Uniform(count), size)

    def categorical(self, size: int, shares: np.ndarray) -> np.ndarray:
        return self._coder.decode(_models.Categorical(shares, perfect=False), size)

    def conditional(self, shares: np.ndarray, contexts: np.ndarray) -> np.ndarray:
        return self._coder.decode(_models.Categorical(perfect=False), shares[contexts])
