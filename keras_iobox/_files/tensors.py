"""One tensor as symbols, in the layout that suits what was done to it. Only bit patterns matter."""

import math

import numpy as np

from keras_iobox._files import grid
from keras_iobox._files.bitstream import MOST_SYMBOLS, Reader, Writer

_LAYOUTS, _LAYOUTS_OF_VERSION_1 = 6, 5
_PLAIN, _SPARSE, _TABLE, _GRID, _COLUMN_TABLES, _BLOCKS = range(_LAYOUTS)

# The numbers from here on only guide the writer's choice of layout.
# A mask of the zeros, or a search for repeats, pays only if fewer than this share are the others.
_NEARLY_ALL = 0.95
# The values that are looked at for repeats. With under an eighth of them non-zero, they say little.
_SAMPLE, _FEWEST_SAMPLED = 2**14, 2**11
# A table pays if each of its values is used this often on average.
_USES_A_VALUE = 3
# Columns have tables of their own if those are this short, and repeat each other this little.
_COLUMN_LEVELS, _COLUMN_OVERLAP = 2**8, 1.5
# A grid's unused levels cost bits too. It may span so many for each value in use, and so many more.
_LEVELS_A_VALUE, _SPARE_LEVELS = 8, 256
# Smaller steps come near the subnormal numbers, which some processes flush to zero.
_SMALLEST_STEP = 1e-30
# A step is sought down to this many bits below the largest value: twice a float32's precision.
_STEP_BITS = 48
# The leading bits of plain values go through the range coder while they span fewer than this.
_PLAIN_LEVELS = 2**10


def _pattern_form(dtype: np.dtype, shape: tuple[int, ...]) -> tuple[np.dtype, tuple[int, ...]]:
    if dtype.itemsize in (1, 2, 4, 8):
        return np.dtype(f"<u{dtype.itemsize}"), shape or (1,)
    return np.dtype("u1"), (math.prod(shape), dtype.itemsize)


def write(writer: Writer, tensor: np.ndarray) -> None:
    dtype, shape = _pattern_form(tensor.dtype, tensor.shape)
    patterns = np.ascontiguousarray(tensor).reshape(-1).view(dtype).reshape(shape)
    if not patterns.size:
        return
    if dtype.itemsize > 1 and _may_repeat(patterns) and _write_shared(writer, patterns):
        return
    if np.count_nonzero(patterns) < _NEARLY_ALL * patterns.size:
        writer.choice(_SPARSE, _LAYOUTS)
        used = patterns != 0
        writer.symbols(used.view(np.uint8))
        _write_plain(writer, patterns[used])
    else:
        writer.choice(_PLAIN, _LAYOUTS)
        _write_plain(writer, patterns)


def read(reader: Reader, dtype: np.dtype, shape: tuple[int, ...], version: int) -> np.ndarray:
    if not math.prod(shape):
        return np.empty(shape, dtype)
    layout = reader.choice(_LAYOUTS_OF_VERSION_1 if version == 1 else _LAYOUTS)
    patterns = _read_patterns(reader, layout, *_pattern_form(dtype, shape), version)
    return np.ascontiguousarray(patterns).reshape(-1).view(dtype).reshape(shape)


def _read_patterns(
    reader: Reader, layout: int, dtype: np.dtype, shape: tuple[int, ...], version: int
) -> np.ndarray:
    if layout == _PLAIN:
        return _read_plain(reader, dtype, shape)
    if layout == _SPARSE:
        used = reader.symbols(shape) != 0
        patterns = np.zeros(shape, dtype)
        patterns[used] = _read_plain(reader, dtype, (int(used.sum()),))
        return patterns
    if layout == _TABLE:
        table = _read_plain(reader, dtype, (reader.number(1, MOST_SYMBOLS),))
        return table.take(reader.symbols(shape))
    if layout in (_GRID, _BLOCKS):
        step = _read_plain(reader, np.dtype("<u4"), (1,)).view("<f4")
        if layout == _GRID:
            return grid.read_grid(reader, step, shape)
        return (grid.read_row_grids if version == 2 else grid.read_blocks)(reader, step, shape)
    sizes = reader.symbols(shape[-1:])
    if sizes.sum() > math.prod(shape):
        raise ValueError("a tensor has more shared values than weights")
    table = np.append(_read_plain(reader, dtype, (int(sizes.sum()),)), dtype.type(0))
    ranks = reader.symbols(shape)
    return table.take(np.where(ranks == 0, -1, np.cumsum(sizes) - sizes + ranks - 1))


def _may_repeat(patterns: np.ndarray) -> bool:
    """A quick look, which spares a large uncompressed tensor the search for shared values."""
    if patterns.size <= _SAMPLE:
        return True
    sample = patterns.ravel()[:: patterns.size // _SAMPLE]
    sample = np.sort(sample[sample != 0])
    distinct = int(np.count_nonzero(np.diff(sample)))
    return len(sample) < _FEWEST_SAMPLED or distinct < _NEARLY_ALL * len(sample)


def _write_shared(writer: Writer, patterns: np.ndarray) -> bool:
    """Write the tensor as indices of its distinct values, if it has few enough."""
    import pandas as pd

    table = pd.unique(patterns.ravel())
    if _write_on_grid(writer, patterns, table):
        return True
    if len(table) - 1 > np.count_nonzero(patterns) / _USES_A_VALUE:
        return False
    if len(table) > _COLUMN_LEVELS and _write_column_tables(writer, patterns, len(table)):
        return True
    if len(table) > MOST_SYMBOLS:
        return False
    # In the order of floating-point values, so that a symbol's distance from the middle is a size.
    sign = table.dtype.type(2 ** (8 * table.itemsize - 1))
    order = np.argsort(np.where(table >= sign, ~table, table | sign))
    writer.choice(_TABLE, _LAYOUTS)
    writer.number(len(table))
    _write_plain(writer, table[order])
    writer.symbols(pd.Index(table[order]).get_indexer(patterns.ravel()).reshape(patterns.shape))
    return True


def _write_on_grid(writer: Writer, patterns: np.ndarray, table: np.ndarray) -> bool:
    """Write the tensor as levels, if its distinct values, `table`, lie on a grid that pays."""
    if (step := _grid_step(table)) is None:
        return False
    levels = np.empty(patterns.shape, np.int16)
    np.divide(patterns.view("<f4"), step, out=levels, casting="unsafe")  # It is exact.
    split = grid.best_split(levels)
    most = min(_LEVELS_A_VALUE * len(table) + _SPARE_LEVELS, _SPARE_LEVELS * levels.size)
    if split is None and _span(levels) >= most:
        return False
    writer.choice(_GRID if split is None else _BLOCKS, _LAYOUTS)
    _write_plain(writer, step.view("<u4"))
    if split is None:
        grid.write_grid(writer, levels)
    else:
        grid.write_blocks(writer, levels, split)
    return True


def _span(levels: np.ndarray) -> int:
    return max(int(levels.max()), 0) - min(int(levels.min()), 0)


def _grid_step(table: np.ndarray) -> np.ndarray | None:
    """The step of which all values are small whole multiples."""
    if table.itemsize != 4 or len(table) > grid.GRID_LEVELS:
        return None
    values = table.view("<f4")
    sizes = np.abs(values[values != 0])
    if not len(sizes) or not (np.isfinite(sizes).all() and sizes.min() > _SMALLEST_STEP):
        return None
    unit = 2.0 ** (math.frexp(sizes.max())[1] - _STEP_BITS)
    whole = (values.astype(float) / unit).astype(np.int64)
    divisor = int(np.gcd.reduce(whole))
    levels, step = whole // divisor, np.array([divisor * unit], "<f4")
    fits = _span(levels) < grid.GRID_LEVELS
    return step if fits and (grid.multiples(levels, step) == table).all() else None


def _write_column_tables(writer: Writer, patterns: np.ndarray, distinct: int) -> bool:
    """Give each slice along the last axis its own table, if they were clustered apart."""
    columns = np.ascontiguousarray(patterns.reshape(-1, patterns.shape[-1]).T)
    ordered = np.sort(columns)
    new = np.diff(ordered, prepend=ordered.dtype.type(0)) != 0
    sizes = new.sum(axis=1)
    if sizes.max() > _COLUMN_LEVELS or sizes.sum() > _COLUMN_OVERLAP * distinct:
        return False
    tables = np.split(ordered[new], np.cumsum(sizes)[:-1])
    ranks = [np.searchsorted(*pair, side="right") for pair in zip(tables, columns, strict=True)]
    writer.choice(_COLUMN_TABLES, _LAYOUTS)
    writer.symbols(sizes)
    _write_plain(writer, ordered[new])
    writer.symbols(np.array(ranks, np.int32).T.reshape(patterns.shape))
    return True


def _write_plain(writer: Writer, patterns: np.ndarray) -> None:
    """Without the zero bits that all end in: leading bits as symbols, the rest as raw bytes."""
    if not patterns.size:
        return
    ones = int(np.bitwise_or.reduce(patterns, axis=None))
    lowest_one = ones & -ones
    shift = max(lowest_one.bit_length() - 1, 0)
    patterns = patterns >> shift
    low, high, raw = int(patterns.min()), int(patterns.max()), 0
    while (high >> 8 * raw) - (low >> 8 * raw) >= _PLAIN_LEVELS:
        raw += 1
    writer.choice(shift, 8 * patterns.itemsize)
    writer.choice(raw, patterns.itemsize)
    writer.number(low >> 8 * raw)
    writer.symbols(((patterns >> 8 * raw) - (low >> 8 * raw)).astype(np.int32))
    writer.raw_parts += [(patterns >> 8 * byte).astype(np.uint8).tobytes() for byte in range(raw)]


def _read_plain(reader: Reader, dtype: np.dtype, shape: tuple[int, ...]) -> np.ndarray:
    size = math.prod(shape)
    if not size:
        return np.empty(shape, dtype)
    shift, raw = reader.choice(8 * dtype.itemsize), reader.choice(dtype.itemsize)
    low = reader.number(most=np.iinfo(dtype).max)
    patterns = (reader.symbols(shape).astype(dtype) + low) << 8 * raw
    for byte in range(raw):
        patterns |= reader.raw(size).reshape(shape).astype(dtype) << 8 * byte
    return patterns << shift
