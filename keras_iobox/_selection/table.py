"""Tables as users hold them, turned into numbers."""

import warnings
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    import pandas as pd

_MOST_CATEGORIES = 32
_FEWEST_ROWS_A_CATEGORY = 3
# A text column is read as numbers if this share of it parses; the rest are marks such as "?".
_NUMERIC_SHARE = 0.8


def check_shape(shape: tuple[int, ...]) -> None:
    if len(shape) != 2 or 0 in shape:
        raise ValueError(
            "Feature selection needs a table of rows and columns that is not empty. "
            f"Received the shape {shape}."
        )


def encode(table: Any) -> tuple[Any, np.ndarray]:
    """A numeric matrix without gaps, and the column of `table` behind each of its columns.

    A gap becomes its column's median, and a further column says where the gaps were.
    """
    import pandas as pd
    from scipy import sparse

    check_shape(table.shape)
    names = getattr(table, "columns", range(table.shape[1]))
    sources = np.arange(table.shape[1])
    if isinstance(table, pd.DataFrame) and all(isinstance(t, pd.SparseDtype) for t in table.dtypes):
        table = (
            table.sparse.to_coo()
            if (table.dtypes.map(lambda t: t.fill_value) == 0).all()
            else table
        )
    if sparse.issparse(table):
        matrix = sparse.csr_array(table)
        _check_finite(names, matrix.indices[np.isinf(matrix.data)])
        if np.isnan(matrix.data).any():
            matrix = sparse.csr_array(
                (np.nan_to_num(matrix.data), matrix.indices, matrix.indptr), matrix.shape
            )
        return matrix, sources
    kinds = (
        {dtype.kind for dtype in table.dtypes} if hasattr(table, "dtypes") else {table.dtype.kind}
    )
    if kinds <= set("biuf"):
        plain = isinstance(table, np.ndarray) or all(isinstance(t, np.dtype) for t in table.dtypes)
        matrix = np.asarray(table) if plain else None
        if matrix is None or matrix.dtype == object:
            matrix = table.to_numpy(float, na_value=np.nan)
    else:
        blocks = [_encode_column(column) for _, column in pd.DataFrame(table).items()]
        matrix, sources = np.hstack(blocks), sources.repeat([block.shape[1] for block in blocks])
    if matrix.dtype.kind != "f" or np.isfinite(matrix).all():
        return matrix, sources
    _check_finite(names, sources[np.isinf(matrix).any(axis=0)])
    gaps = np.isnan(matrix)
    gappy = np.flatnonzero(gaps.any(axis=0))
    matrix = np.hstack([matrix, gaps[:, gappy]])
    for column in gappy:
        known = matrix[~gaps[:, column], column]
        matrix[gaps[:, column], column] = np.median(known) if known.size else 0
    return matrix, np.append(sources, sources[gappy])


def _check_finite(names: Any, infinite: np.ndarray) -> None:
    if infinite.size:
        raise ValueError(
            f"The column {names[infinite[0]]!r} holds infinite values, where finite numbers or "
            "gaps are expected. Replace them, with NaN for example."
        )


def plain_text(column: "pd.Series") -> "pd.Series":
    """Text without letter case and outer spaces. Empty text is a gap."""
    text = column.astype("string").str.strip().str.casefold()
    return text.mask(text.isin(["", "nan"]))


def _encode_column(column: "pd.Series") -> np.ndarray:
    import pandas as pd

    column = column.infer_objects()
    if pd.api.types.infer_dtype(column) in ("date", "datetime"):
        column = pd.to_datetime(column, utc=True)
    if column.dtype.kind in "Mm":
        return ((column - column.min()) / pd.Timedelta(seconds=1)).to_numpy(float)[:, None]
    if column.dtype.kind in "biuf":
        return column.to_numpy(float, na_value=np.nan)[:, None]
    text = plain_text(column)
    if not isinstance(column.dtype, pd.CategoricalDtype):
        numbers = pd.to_numeric(text, errors="coerce")
        if numbers.count() >= _NUMERIC_SHARE * text.count():
            return numbers.to_numpy(float, na_value=np.nan)[:, None]
        dates = pd.to_datetime(column, format="ISO8601", errors="coerce", utc=True)
        if dates.count() >= _NUMERIC_SHARE * text.count():
            return _encode_column(dates)
    return _one_hot(column, text)


def _one_hot(column: "pd.Series", text: "pd.Series") -> np.ndarray:
    """An indicator for each common category, and one for all the rare ones."""
    from sklearn.preprocessing import OneHotEncoder

    encoder = OneHotEncoder(
        drop="if_binary",
        sparse_output=False,
        min_frequency=_FEWEST_ROWS_A_CATEGORY,
        max_categories=_MOST_CATEGORIES + 1,
    )
    levels = text.fillna("").to_numpy(object)[:, None]
    indicators = encoder.fit_transform(levels)
    rare = encoder.infrequent_categories_[0]
    if rare is not None and text.fillna("").isin(rare).mean() > 0.5:
        warnings.warn(
            f"Most rows of the column {column.name!r} hold a text that is rare in it, such as "
            f"{column.dropna().iloc[0]!r}, as in an id. Rare texts all count as one category. If "
            "they are numbers or dates, convert the column.",
            stacklevel=6,
        )
    return indicators
