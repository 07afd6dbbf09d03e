"""Tables as users hold them, turned into one column of numbers for each of their columns."""

import warnings
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    import pandas as pd

# A text column is read as numbers if this share of it parses; the rest are marks such as "?".
_NUMERIC_SHARE = 0.8
# With fewer values than this share that are not zero, a sparse matrix is the faster one.
_SPARSE_BELOW = 0.05


@dataclass(frozen=True)
class Table:
    """`values` is (rows, columns), dense with NaN for gaps or CSR. A category is its level's index.

    Attributes:
        kinds: For each column, "number", "date", "category" or "id".
    """

    values: Any
    kinds: np.ndarray


def is_foreign_frame(table: Any) -> bool:
    """Whether this is a data frame of another library than pandas, such as Polars or Arrow."""
    import pandas as pd

    if isinstance(table, pd.DataFrame) or not hasattr(table, "columns"):
        return False
    import narwhals

    return narwhals.dependencies.is_into_dataframe(table)


def to_pandas(table: Any) -> pd.DataFrame:
    """Column by column, since Polars's own conversion needs PyArrow."""
    import narwhals
    import pandas as pd

    columns = {}
    for column in narwhals.from_native(table, eager_only=True).iter_columns():
        if column.dtype in (narwhals.Categorical, narwhals.Enum):
            columns[column.name] = pd.Categorical(column.cast(narwhals.String).to_numpy())
        elif column.dtype in (narwhals.Boolean, narwhals.Decimal):
            columns[column.name] = column.cast(narwhals.Float64).to_numpy()
        else:
            columns[column.name] = column.to_numpy()
    return pd.DataFrame(columns)


def check_shape(shape: tuple[int, ...]) -> None:
    if len(shape) != 2 or 0 in shape:
        raise ValueError(
            "Feature selection needs a table of rows and columns that is not empty. "
            f"Received the shape {shape}."
        )


def read(table: Any) -> Table:
    """From an array, a pandas DataFrame or a sparse matrix, in which a gap counts as zero."""
    import pandas as pd
    from scipy import sparse

    check_shape(table.shape)
    names = getattr(table, "columns", range(table.shape[1]))
    kinds = np.full(table.shape[1], "number", object)
    if isinstance(table, pd.DataFrame) and all(map(_is_sparse_around_zero, table.dtypes)):
        table = table.sparse.to_coo()
    if sparse.issparse(table):
        values = sparse.csr_array(table, dtype=float, copy=True)
        _check_finite(names, values.indices[np.isinf(values.data)])
        values.data[np.isnan(values.data)] = 0
        return Table(values, kinds)
    if isinstance(table, np.ndarray) and table.dtype.kind in "biuf":
        values = table
    else:
        values = np.empty(table.shape, order="F")
        for index, (_, column) in enumerate(pd.DataFrame(table).items()):
            values[:, index], kinds[index] = _read_column(column)
    _check_finite(names, np.flatnonzero(np.isinf(values).any(axis=0)))
    mostly_zero = np.count_nonzero(values) < _SPARSE_BELOW * values.size
    if mostly_zero and (kinds == "number").all() and not np.isnan(values).any():
        values = sparse.csr_array(values.astype(float))
    return Table(values, kinds)


def _is_sparse_around_zero(dtype: Any) -> bool:
    return getattr(dtype, "fill_value", None) == 0


def _check_finite(names: Any, infinite: np.ndarray) -> None:
    if infinite.size:
        raise ValueError(
            f"The column {names[infinite[0]]!r} holds infinite values, where finite numbers or "
            "gaps are expected. Replace them, with NaN for example."
        )


def plain_text(column: pd.Series) -> pd.Series:
    """Text without letter case and outer spaces. Empty text is a gap."""
    text = column.astype("string").str.strip().str.casefold()
    return text.mask(text.isin(["", "nan"]))


def _read_column(column: pd.Series) -> tuple[np.ndarray, str]:
    import pandas as pd

    column = column.infer_objects()
    if pd.api.types.infer_dtype(column) in ("date", "datetime"):
        column = pd.to_datetime(column, utc=True)
    if column.dtype.kind in "Mm":
        seconds = (column - column.min()) / pd.Timedelta(seconds=1)
        return seconds.to_numpy(float, na_value=np.nan), "date"
    if column.dtype.kind in "biuf":
        return column.to_numpy(float, na_value=np.nan), "number"
    text = plain_text(column)
    levels, names = pd.factorize(text, sort=True, use_na_sentinel=False)
    if not isinstance(column.dtype, pd.CategoricalDtype):
        numbers = pd.to_numeric(pd.Series(names), errors="coerce")
        numbers = numbers.to_numpy(float, na_value=np.nan)[levels]
        if np.count_nonzero(~np.isnan(numbers)) >= _NUMERIC_SHARE * text.count():
            return numbers, "number"
        dates = pd.to_datetime(column, format="ISO8601", errors="coerce", utc=True)
        if dates.count() >= _NUMERIC_SHARE * text.count():
            return _read_column(dates)
    if np.count_nonzero(np.bincount(levels) == 1) <= len(column) / 2:
        return levels, "category"
    warnings.warn(
        f"Most rows of the column {column.name!r} hold a text that no other row has, such as "
        f"{column.iloc[np.bincount(levels)[levels].argmin()]!r}, as in an id. Such a text predicts "
        "nothing. If these are numbers or dates, convert the column.",
        stacklevel=5,
    )
    return levels, "id"
