"""The levels of a tensor on a grid: all together, or in blocks that each have a wider step."""

import math
from typing import NamedTuple

import numpy as np

from keras_iobox._files.bitstream import Reader, Writer
from keras_iobox._methods.entropy import order_zero_bits
from keras_iobox._methods.grids import block_bits, blocks, count_levels, level_bits

# Part of the format: the most levels that a grid may span, and doublings of its step.
GRID_LEVELS, _MOST_DOUBLINGS = 2**12, 11
# Blocks are written if they save this share of the bits, after this many for each block.
_LEAST_SAVING, _BITS_A_BLOCK = 0.03, 256


class Split(NamedTuple):
    """A tensor as a matrix whose columns start at `axis`, and a class for each row and column."""

    axis: int
    rows: np.ndarray
    columns: np.ndarray


def write_grid(writer: Writer, levels: np.ndarray) -> None:
    lowest = min(int(levels.min()), 0)
    writer.number(-lowest)
    writer.symbols(levels - lowest)


def read_grid(
    reader: Reader, step: np.ndarray, shape: tuple[int, ...], doublings: int = 0
) -> np.ndarray:
    levels = np.arange(GRID_LEVELS) - reader.number(most=GRID_LEVELS)
    return multiples(levels << doublings, step).take(reader.symbols(shape))


def multiples(levels: np.ndarray, step: np.ndarray) -> np.ndarray:
    """As the bit patterns of float32."""
    with np.errstate(all="ignore"):
        return (levels.astype("<f4") * step).view("<u4")


def write_blocks(writer: Writer, levels: np.ndarray, split: Split) -> None:
    writer.choice(split.axis - 1, levels.ndim - 1)
    writer.symbols(split.rows)
    writer.symbols(split.columns)
    matrix = levels.reshape(len(split.rows), -1)
    for block in blocks(split.rows, split.columns):
        part = matrix[block]
        doublings = max(int(_doublings(part, axis=None)), 0)
        writer.choice(doublings, _MOST_DOUBLINGS + 1)
        write_grid(writer, part >> doublings)


def read_blocks(reader: Reader, step: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    axis = 1 + reader.choice(len(shape) - 1)
    rows, columns = (_read_classes(reader, math.prod(own)) for own in (shape[:axis], shape[axis:]))
    patterns = np.empty((len(rows), len(columns)), "<u4")
    for block in blocks(rows, columns):
        doublings = reader.choice(_MOST_DOUBLINGS + 1)
        patterns[block] = read_grid(reader, step, (block[0].size, block[1].size), doublings)
    return patterns


def read_row_grids(reader: Reader, step: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """What version 2 has in place of blocks."""
    doublings, patterns = _read_classes(reader, shape[0]), np.empty(shape, "<u4")
    for own, rows in zip(*np.unique(doublings, return_counts=True), strict=True):
        patterns[doublings == own] = read_grid(reader, step, (int(rows), *shape[1:]), own)
    return patterns


def _read_classes(reader: Reader, count: int) -> np.ndarray:
    classes = reader.symbols((count,))
    if classes.max() > _MOST_DOUBLINGS:
        raise ValueError("a step is too wide")
    return classes


def best_split(levels: np.ndarray) -> Split | None:
    """Rows and columns by how often their step can be doubled. None unless that saves bits."""
    best, most = None, _LEAST_SAVING
    for axis in range(1, levels.ndim):
        matrix = levels.reshape(math.prod(levels.shape[:axis]), -1)
        rows, columns = _doublings(matrix, axis=1), _doublings(matrix, axis=0)
        if (saving := _saving(matrix, rows, columns)) > most:
            # Zeros lie on every grid, so they join the widest.
            classes = (np.where(own < 0, own.max(), own) for own in (rows, columns))
            best, most = Split(axis, *classes), saving
    return best


def _saving(matrix: np.ndarray, rows: np.ndarray, columns: np.ndarray) -> float:
    """As a share of the bits. Lines of zeros are left out: the adaptive model skips those too."""
    if max(rows.max(), columns.max()) < 1:
        return 0
    matrix = matrix[rows >= 0][:, columns >= 0]
    rows, columns = rows[rows >= 0], columns[columns >= 0]
    bits = block_bits(matrix, rows, columns)
    bits += order_zero_bits(count_levels(rows)) + order_zero_bits(count_levels(columns))
    bits += _BITS_A_BLOCK * len(np.unique(rows)) * len(np.unique(columns))
    return 1 - bits / max(level_bits(matrix), 1)


def _doublings(levels: np.ndarray, axis: int | None) -> np.ndarray:
    """The zero bits that all levels along `axis` end in, or -1 if all are zero."""
    ones = np.bitwise_or.reduce(levels, axis=axis)
    return np.frexp(ones & -ones)[1] - 1
