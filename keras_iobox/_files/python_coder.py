"""The format's range coder in plain Python, for platforms on which constriction has no build.

It has the methods of `native_coder`, and writes the same words. The stream is one long number
that lies in the interval [low, low + width). Symbol s owns the part from edges[s] to edges[s + 1]
of TOTAL, and narrows the interval to that:

    scale = width // TOTAL
    low += scale * edges[s]
    width = scale * (edges[s + 1] - edges[s])

Once `width` fits in one word, both move up by a word. Each step needs the one before, so NumPy
can only prepare the loops.
"""

import functools
import itertools
from array import array
from bisect import bisect_right
from collections.abc import Iterable

import numpy as np

from keras_iobox._methods.entropy import TOTAL

_PRECISION = TOTAL.bit_length() - 1
_WORD_BITS = 32
_LARGEST_WORD = 2**_WORD_BITS - 1
_FIRST_WIDTH = 2 ** (2 * _WORD_BITS) - 1
# Symbols become Python integers this many at a time, since those take ten times the memory.
_BLOCK = 2**14


def _edges(shares: np.ndarray) -> np.ndarray:
    """Cumulative frequencies from 0 to TOTAL, of shape (..., K + 1), for shares of (..., K)."""
    return np.insert(np.cumsum(shares.astype(np.int64) + 1, axis=-1), 0, 0, axis=-1)


@functools.lru_cache(maxsize=32)  # The same few counts recur for every tensor's header.
def _uniform_edges(count: int) -> np.ndarray:
    """Equal parts, of which the last also takes the remainder."""
    return np.append(np.arange(count) * (TOTAL // count), TOTAL)


class Encoder:
    def __init__(self) -> None:
        self._low, self._width = 0, _FIRST_WIDTH
        # The words that have left `low`, each with its carry into the word before.
        self._digits = array("Q")

    def uniform(self, symbols: np.ndarray, count: int) -> None:
        self._encode(_uniform_edges(count), symbols)

    def categorical(self, symbols: np.ndarray, shares: np.ndarray) -> None:
        self._encode(_edges(shares), symbols)

    def conditional(self, symbols: np.ndarray, shares: np.ndarray, contexts: np.ndarray) -> None:
        edges = _edges(shares)
        self._encode(edges.ravel(), contexts * edges.shape[1] + symbols)

    def _encode(self, edges: np.ndarray, symbols: np.ndarray) -> None:
        low, width = self._low, self._width
        for first in range(0, len(symbols), _BLOCK):
            block = symbols[first : first + _BLOCK]
            starts = edges[block]
            frequencies = edges[block + 1] - starts
            for start, frequency in zip(starts.tolist(), frequencies.tolist(), strict=True):
                scale = width >> _PRECISION
                low += scale * start
                width = scale * frequency
                if width <= _LARGEST_WORD:
                    self._digits.append(low >> _WORD_BITS)
                    low = (low & _LARGEST_WORD) << _WORD_BITS
                    width <<= _WORD_BITS
        self._low, self._width = low, width

    def words(self) -> np.ndarray:
        if self._width == _FIRST_WIDTH:
            return np.zeros(0, np.uint32)
        # End on `low` rounded up to a word, and on a zero if what follows could leave the interval.
        ending = [(self._low + _LARGEST_WORD) >> _WORD_BITS]
        if ending[0] == (self._low + self._width) >> _WORD_BITS:
            ending.append(0)
        return _carried(np.array(self._digits + array("Q", ending)))


def _carried(digits: np.ndarray) -> np.ndarray:
    """Words from digits that may overflow a word, by one addition of long integers."""

    def as_number(words: np.ndarray) -> int:
        return int.from_bytes(words.astype(">u4").tobytes())

    number = as_number(digits & _LARGEST_WORD) + (as_number(digits >> _WORD_BITS) << _WORD_BITS)
    return np.frombuffer(number.to_bytes(4 * len(digits)), ">u4").astype(np.uint32)


class Decoder:
    def __init__(self, words: np.ndarray) -> None:
        self._words = itertools.chain(words.data, itertools.repeat(0))
        # How far the stream's number lies above `low`.
        self._offset = next(self._words) << _WORD_BITS | next(self._words)
        self._width = _FIRST_WIDTH

    def uniform(self, size: int, count: int) -> np.ndarray:
        edges = _uniform_edges(count)
        # A list is quicker to search, which pays for making it only if there are many symbols.
        return self._decode(itertools.repeat(edges.tolist() if size > count else edges.data, size))

    def categorical(self, size: int, shares: np.ndarray) -> np.ndarray:
        return self._decode(itertools.repeat(_edges(shares).tolist(), size))

    def conditional(self, shares: np.ndarray, contexts: np.ndarray) -> np.ndarray:
        edges = _edges(shares).tolist()
        return self._decode([edges[context] for context in contexts.tolist()])

    def _decode(self, edges_by_symbol: Iterable[list[int] | memoryview]) -> np.ndarray:
        offset, width, symbols = self._offset, self._width, array("i")
        for edges in edges_by_symbol:
            scale = width >> _PRECISION
            quantile = offset // scale
            if quantile >= TOTAL:
                raise ValueError("the range coder's words stand for no symbol")
            symbol = bisect_right(edges, quantile) - 1
            symbols.append(symbol)
            start = edges[symbol]
            offset -= scale * start
            width = scale * (edges[symbol + 1] - start)
            if width <= _LARGEST_WORD:
                offset = offset << _WORD_BITS | next(self._words)
                width <<= _WORD_BITS
        self._offset, self._width = offset, width
        return np.frombuffer(symbols, np.int32)
