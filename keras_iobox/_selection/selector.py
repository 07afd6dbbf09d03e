"""IOW-FI as a scikit-learn transformer."""

import warnings
from collections.abc import Sequence
from typing import Any, ClassVar, Literal, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator
from sklearn.feature_selection import SelectorMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted, validate_data

from keras_iobox._arguments import check_integer
from keras_iobox._selection.posterior import SwitchPoint
from keras_iobox._selection.report import ranking
from keras_iobox._selection.select import Data, no_signal, select
from keras_iobox._selection.settings import Settings
from keras_iobox._selection.table import is_foreign_frame, to_pandas

type Column = str | int


class IOWFISelector(SelectorMixin, BaseEstimator):
    """Selects the columns that matter, and how many, from a table as you hold it.

    Numbers at any scale, gaps, booleans, dates, text and categories, and sparse matrices all
    serve. A categorical column is kept or dropped whole. If nothing predicts `y`, it warns and
    selects nothing.

    Args:
        n_features_to_select: How many to keep, a group counting as one. By default, as many as it
            takes to predict held-out rows as well as all columns do.
        tolerance: How much held-out AUC or R2 to give up for fewer columns, such as 0.01.
        cv: The number of folds, a scikit-learn splitter, or a list of splits. By default four
            shuffled folds, which keep each subject whole if `fit` is given `groups`.
        groups: Lists of columns, by name or position, that are kept or dropped together.
        keep: Columns that must stay. The others are judged by what they add to these.
        lam: The paper's lambda; see `IOWFI`.
        switch_point: A `SwitchPoint`, to change the model or the MCMC settings.
        task: `"auto"` takes numbers as ordered, unless the table shows that they name classes.
        random_state: A seed or generator. NumPy's global state is never used.

    Attributes:
        report_: A DataFrame by column name: `selected`, `rank`, `score`, `fold_share` (of folds
            that chose it), `probability` (of being selected again) and `read_as`.
        curve_: A DataFrame by number of features: the held-out `score` and its `std_error`.
        ranking_: 1 for each selected column, then 2, 3 and so on for the dropped ones.
        task_: How `y` was read, in words.
        scores_: Each column's IOW-FI score; a Series by name if fitted on a DataFrame.
        posterior_: The switch point's `Posterior`, or None for a fixed number or no signal.

    Example:

    ```python
    selector = iobox.IOWFISelector(random_state=0).fit(frame, labels)
    print(selector.get_feature_names_out())
    ```
    """

    # With metadata routing on, subject ids arrive unasked, as they do at a group splitter.
    __metadata_request__fit: ClassVar = {"groups": True}

    def __init__(
        self,
        n_features_to_select: int | None = None,
        *,
        tolerance: float = 0.0,
        cv: Any = None,
        groups: Sequence[Sequence[Column]] | None = None,
        keep: Sequence[Column] | None = None,
        lam: float = 0.5,
        switch_point: SwitchPoint | None = None,
        task: Literal["auto", "classification", "regression"] = "auto",
        random_state: int | np.random.Generator | np.random.RandomState | None = None,
    ) -> None:
        self.n_features_to_select = n_features_to_select
        self.tolerance = tolerance
        self.cv = cv
        self.groups = groups
        self.keep = keep
        self.lam = lam
        self.switch_point = switch_point
        self.task = task
        self.random_state = random_state

    def fit(self, X: Any, y: Any, sample_weight: Any = None, *, groups: Any = None) -> Self:
        """Choose the columns. `groups` gives each row's subject, as it does to `RFECV.fit`."""
        settings = Settings(
            self.n_features_to_select, self.lam, self.switch_point, self.task, self.tolerance
        )
        settings.check("n_features_to_select")
        # On a blank copy, so that a failed fit leaves an earlier one whole.
        blank = IOWFISelector()
        table = _as_table(blank, to_pandas(X) if is_foreign_frame(X) else X, reset=True)
        columns = table.columns if isinstance(table, pd.DataFrame) else None
        features = np.arange(table.shape[1])
        for group in self.groups or ():
            members = features[_positions("groups", group, columns, len(features))]
            features[np.isin(features, members)] = members.min(initial=len(features))
        features = np.unique(features, return_inverse=True)[1]
        keep = [self.keep] if isinstance(self.keep, str) else self.keep
        required = features[
            _positions("keep", () if keep is None else keep, columns, len(features))
        ]
        data = Data(table, y, sample_weight, self.cv, groups)
        rng = np.random.default_rng(self.random_state)
        found = select(data, settings, rng, features, np.unique(required))
        assert found.report is not None
        if not found.has_signal:
            warnings.warn(no_signal(settings.count), stacklevel=2)

        self.__dict__.pop("feature_names_in_", None)
        self.__dict__.update(
            {name: value for name, value in vars(blank).items() if name.endswith("_")}
        )
        self.support_, self.posterior_ = found.support, found.posterior
        self.scores_ = found.scores if columns is None else pd.Series(found.scores, columns)
        self.report_, self.curve_ = found.report, found.curve
        self.ranking_, self.task_ = ranking(found.report), found.report.attrs["task"]
        return self

    def transform(self, X: Any) -> Any:
        """The chosen columns of `X`, unchanged. A data frame stays one of its own library."""
        check_is_fitted(self)
        if is_foreign_frame(X):
            import narwhals

            frame = narwhals.from_native(X, eager_only=True)
            _as_table(self, pd.DataFrame(columns=frame.columns), reset=False)
            return frame[:, np.flatnonzero(self.support_).tolist()].to_native()
        table = _as_table(self, X, reset=False)
        if not isinstance(table, pd.DataFrame):
            return table[:, self.support_]
        # scikit-learn only compares names that are text.
        if isinstance(self.scores_, pd.Series) and not table.columns.equals(self.scores_.index):
            raise ValueError(
                f"The columns {list(table.columns)} are not those seen in `fit`, "
                f"{list(self.scores_.index)}, in the same order. Reorder them."
            )
        return table.loc[:, self.support_]

    def _get_support_mask(self) -> np.ndarray:
        check_is_fitted(self)
        return self.support_

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = tags.target_tags.multi_output = True
        tags.input_tags.sparse = tags.input_tags.allow_nan = tags.input_tags.string = True
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags


def _as_table(selector: IOWFISelector, X: Any, reset: bool) -> Any:
    if isinstance(X, pd.DataFrame):
        return validate_data(selector, X, reset=reset, skip_check_array=True)
    options = {"dtype": None, "accept_sparse": "csr", "ensure_all_finite": False}
    return validate_data(selector, X, reset=reset, **options)


def _positions(argument: str, wanted: Any, columns: pd.Index | None, count: int) -> list[int]:
    if isinstance(wanted, str) or not hasattr(wanted, "__iter__"):
        raise ValueError(f"`{argument}` needs a list of columns here. Received: {wanted!r}")
    found: list[int] = []
    for column in wanted:
        if columns is not None and column in columns:
            found.extend(np.flatnonzero(columns == column))
            continue
        if isinstance(column, str) or column >= count:
            known = f"positions below {count}" if columns is None else list(columns[:30])
            raise ValueError(
                f"`{argument}` names the column {column!r}, which the data does not have. "
                f"Use one of: {known}"
            )
        check_integer(argument, column, 0)
        found.append(column)
    return found
