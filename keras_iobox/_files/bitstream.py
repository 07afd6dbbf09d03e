"""Numbers and arrays of symbols, through one range coder."""

import math

import numpy as np

from keras_iobox._methods import entropy
from keras_iobox._methods.grids import count_levels, pieces

try:
    from keras_iobox._files.native_coder import Decoder, Encoder
except ImportError:  # constriction has no build for Linux on Arm.
    from keras_iobox._files.python_coder import Decoder, Encoder  # type: ignore[assignment]

MOST_SYMBOLS = 2**16
_METHODS = 3
_UNIFORM, _HISTOGRAM, _ADAPTIVE = range(_METHODS)
# A number has a bit length from 0 to 64, and its bits are coded this many at a time.
_BIT_LENGTHS, _BITS_A_CHOICE = 65, 16
# A count of 2^40 has this root, and no tensor is so large.
_LARGEST_ROOT = 2**20


def _histogram_shares(roots: np.ndarray) -> np.ndarray:
    weights = roots.astype(float) ** 2
    return entropy.shares(weights, weights.sum())


class Writer:
    """With `adaptive`, it also tries the slow model on each array, and keeps the shorter code."""

    def __init__(self, adaptive: bool) -> None:
        self._adaptive = adaptive
        self._encoder = Encoder()
        self.raw_parts: list[bytes] = []

    def words(self) -> bytes:
        return self._encoder.words().astype("<u4").tobytes()

    def choice(self, value: int, count: int) -> None:
        if count > 1:
            self._encoder.uniform(np.array([value], np.int32), count)

    def number(self, value: int) -> None:
        """Up to 64 bits: the bit length, then the bits after the leading one, 16 at a time."""
        length = value.bit_length()
        self.choice(length, _BIT_LENGTHS)
        for shift in range(0, length - 1, _BITS_A_CHOICE):
            count = 2 ** min(_BITS_A_CHOICE, length - 1 - shift)
            self.choice((value >> shift) % count, count)

    def symbols(self, symbols: np.ndarray) -> None:
        """Integers from 0 to below MOST_SYMBOLS, in an array that is not empty."""
        counts = np.pad(count_levels(symbols), (int(symbols.min()), 0))
        count = len(counts)
        self.number(count - 1)
        if count == 1:
            return
        flat = symbols.ravel()
        roots = np.rint(np.sqrt(counts)).astype(np.int32)
        # The roots, and about a quarter of a bit lost to the rounding of each, and their largest.
        table_bits = count * (math.log2(roots.max() + 1) + 0.25) + 8
        costs = [len(flat) * math.log2(count), entropy.order_zero_bits(counts) + table_bits]
        if self._adaptive and entropy.can_adapt(len(flat), count):
            flat = flat.astype(np.int32)
            bits = entropy.adaptive_bits(flat.reshape(symbols.shape), counts)
            costs.append(bits + math.log2(count))
        method = int(np.argmin(costs))
        self.choice(method, _METHODS)
        if method == _UNIFORM:
            for piece in pieces(flat):
                self._encoder.uniform(piece.astype(np.int32), count)
        elif method == _HISTOGRAM:
            self.number(int(roots.max()))
            self._encoder.uniform(roots, int(roots.max()) + 1)
            shares = _histogram_shares(roots)
            for piece in pieces(flat):
                self._encoder.categorical(piece.astype(np.int32), shares)
        else:
            centre = entropy.median_symbol(counts)
            self.choice(centre, count)
            model = entropy.AdaptiveModel(symbols.shape, count, centre)
            for positions, contexts, table in model.chunks(flat):
                self._encoder.conditional(flat[positions], table, contexts)


class Reader:
    """Undoes `Writer`, call for call. Damage gives a ValueError or wrong values, never a crash."""

    def __init__(self, words: memoryview, raw: memoryview) -> None:
        native = np.frombuffer(words, "<u4").astype(np.uint32)
        self._decoder = Decoder(native)
        self._raw = raw

    def raw(self, size: int) -> np.ndarray:
        taken, self._raw = np.frombuffer(self._raw, np.uint8, size), self._raw[size:]
        return taken

    def choice(self, count: int) -> int:
        return int(self._decoder.uniform(1, count)[0]) if count > 1 else 0

    def number(self, least: int = 0, most: int = 2**64) -> int:
        length = self.choice(_BIT_LENGTHS)
        value = 2**length // 2
        for shift in range(0, length - 1, _BITS_A_CHOICE):
            value += self.choice(2 ** min(_BITS_A_CHOICE, length - 1 - shift)) << shift
        if not least <= value <= most:
            raise ValueError(f"{value} stands where a number from {least} to {most} belongs")
        return value

    def symbols(self, shape: tuple[int, ...]) -> np.ndarray:
        size, count = math.prod(shape), self.number(most=MOST_SYMBOLS - 1) + 1
        if count == 1:
            return np.zeros(shape, np.int32)
        method = self.choice(_METHODS)
        if method == _UNIFORM:
            flat = self._decoder.uniform(size, count)
        elif method == _HISTOGRAM:
            roots = self._decoder.uniform(count, self.number(1, _LARGEST_ROOT) + 1)
            if not roots.any():
                raise ValueError("a histogram is empty")
            flat = self._decoder.categorical(size, _histogram_shares(roots))
        elif entropy.can_adapt(size, count):
            flat = np.zeros(size, np.int32)
            model = entropy.AdaptiveModel(shape, count, self.choice(count))
            for positions, contexts, table in model.chunks(flat):
                flat[positions] = self._decoder.conditional(table, contexts)
        else:
            raise ValueError("a tensor is too large for adaptive coding")
        return flat.reshape(shape)
