"""Before and after, as tables."""

import math
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import keras
import numpy as np

from keras_iobox._data import Replayed, evaluate, first_inputs, to_numpy
from keras_iobox._files.compact import file_size
from keras_iobox._graph.copying import compile_like
from keras_iobox._graph.flops import multiplications
from keras_iobox._graph.layers import kernels, own_weights, walk
from keras_iobox._graph.surgery import check_built
from keras_iobox._keras_internals.layers import as_function

if TYPE_CHECKING:
    import pandas as pd

_COUNTS = ["parameters", "non-zeros", "distinct values", "FLOPs", "bytes"]
# The rows of the totals that are counts, and come before the metrics: those, and the other file.
_COUNT_ROWS = len(_COUNTS) + 1
_SIDES = ["before", "after"]
# A large weight is deflated in this many evenly spaced pieces, each several of zlib's windows long.
_PIECES, _PIECE_BYTES = 4, 2**18
# Deflate takes a second for about this many weights, so a larger `.keras` file is not written.
_MOST_DEFLATED = 5_000_000


@dataclass(frozen=True, repr=False, eq=False)
class Report:
    """Two models side by side. Print it, or show it in a notebook.

    Attributes:
        totals: A DataFrame with a row for each count and metric, and the columns `before`,
            `after` and `ratio` (before over after). Its `bytes` are those of a `.keras` file
            from `save_compact`, and its `.iobox bytes` those of the other format. Beyond five
            million parameters, `bytes` is the sum of the layers' estimates.
        layers: A DataFrame with a row for each layer that has weights, and the columns
            `(count, "before" | "after")`. Its bytes are the layer's deflated weights, estimated
            from a sample if a weight has over a megabyte.
    """

    totals: "pd.DataFrame"
    layers: "pd.DataFrame"

    def _as_text(self) -> tuple["pd.DataFrame", "pd.DataFrame"]:
        totals = self.totals[_SIDES].map(lambda value: _number(value, ".4g"))
        counts = self.totals.index[:_COUNT_ROWS]
        totals.loc[counts, _SIDES] = self.totals.loc[counts, _SIDES].map(_number)
        totals["ratio"] = [f"{r:.1f}x" if math.isfinite(r) else "" for r in self.totals["ratio"]]
        return self.layers.map(_number), totals

    def __repr__(self) -> str:
        return "\n\n".join(table.to_string() for table in self._as_text())

    def _repr_html_(self) -> str:
        return "\n".join(table.to_html(escape=True) for table in self._as_text())


def _number(value: float, style: str = ",.0f") -> str:
    return "-" if math.isnan(value) else format(value, style)


def compare(before: keras.Model, after: keras.Model, data: Any = None) -> Report:
    """Compare two models' sizes, costs and, given `data`, compiled metrics.

    Distinct values are counted in each kernel and added up. FLOPs are two for each multiply-add
    of the kernels and of attention, for one example, with zeros counted like any weight.

    Args:
        before: The original model.
        after: The compressed one. If only one of the two is compiled, its settings serve both.
        data: What `evaluate` takes, such as `(x, y)`. It also gives the input shape for the FLOPs
            of a model that does not declare one.

    Example:

    ```python
    print(iobox.compare(baseline, small, (x_test, y_test)))
    ```
    """
    check_built(before, "before")
    check_built(after, "after")
    models = before, after
    if isinstance(data, Iterator):
        data = Replayed(list(data))
    metrics = [{} if data is None else _evaluate(model, models, data) for model in models]
    inputs = None if data is None else first_inputs(before, data)
    return side_by_side(before, after, metrics, inputs, [{}, {}])


def side_by_side(
    before: keras.Model,
    after: keras.Model,
    metrics: list[dict[str, float]],
    inputs: Any,
    written: list[dict[str, int]],
) -> Report:
    """The report, given each model's `metrics`. `inputs` is a batch of them, or None.

    `written` has the sizes of each model's files that are already known, by suffix.
    """
    import pandas as pd

    models = before, after
    tables = [_layer_table(model, inputs) for model in models]
    if list(tables[0]["type"]) == list(tables[1]["type"]):
        tables[0].index = tables[1].index  # The same architecture, built twice.
    sums = [
        {**table[_COUNTS].sum(skipna=False), **_file_sizes(model, table, known), **found}
        for table, model, known, found in zip(tables, models, written, metrics, strict=True)
    ]
    totals = pd.DataFrame(dict(zip(_SIDES, map(pd.Series, sums), strict=True)))
    totals = totals.loc[list({**sums[0], **sums[1]})]
    totals["ratio"] = (totals["before"] / totals["after"]).iloc[:_COUNT_ROWS]
    layers = pd.concat([table[_COUNTS] for table in tables], axis=1, keys=_SIDES, sort=False)
    return Report(totals, layers.swaplevel(axis=1)[_COUNTS])


class _Borrower(keras.Model):
    """Lets an uncompiled model be evaluated without compiling it."""

    def __init__(self, inner: keras.Model) -> None:
        super().__init__(name="borrower", autocast=False)
        self.inner = inner

    def call(self, inputs: Any) -> Any:
        return self.inner(inputs)


def _evaluate(model: keras.Model, both: tuple[keras.Model, ...], data: Any) -> dict[str, float]:
    if not model.compiled:
        lender = next((other for other in both if other.compiled), None)
        if lender is None:
            raise ValueError(
                "`data` was given, but neither model is compiled, so there is nothing to measure "
                "on it. Call `compile(loss=..., metrics=...)` on one of them, or leave `data` out."
            )
        function = as_function(model)
        model = keras.Model(function.input, function.output) if function else _Borrower(model)
        compile_like(model, lender)
    return evaluate(model, data)


def _file_sizes(model: keras.Model, table: "pd.DataFrame", known: dict[str, int]) -> dict[str, int]:
    if table["parameters"].sum() > _MOST_DEFLATED:
        known = {".keras": table["bytes"].sum(), **known}
    suffixes = {"bytes": ".keras", ".iobox bytes": ".iobox"}
    return {row: known.get(own) or file_size(model, own) for row, own in suffixes.items()}


def _layer_table(model: keras.Model, inputs: Any) -> "pd.DataFrame":
    import pandas as pd

    function = as_function(model)
    uses = None
    if function is not None and all(None not in tensor.shape[1:] for tensor in function.inputs):
        uses = multiplications(model, function.input)
    elif inputs is not None:
        uses = multiplications(model, inputs)
    kernel_ids = {id(kernel.variable) for kernel in kernels(model)}
    places = walk(model)
    paths = {id(model): model.name, **{id(place.layer): place.path for place in places}}
    rows: dict[str, dict[str, Any]] = {}
    for layer, owner in [(model, model), *((place.layer, place.owner) for place in places)]:
        for weight in own_weights(layer):
            values = to_numpy(weight)
            blank = {"type": type(owner).__name__, **dict.fromkeys(_COUNTS, 0)}
            row = rows.setdefault(paths[id(owner)], blank)
            row["parameters"] += values.size
            row["non-zeros"] += np.count_nonzero(values)
            row["distinct values"] += len(np.unique(values)) if id(weight) in kernel_ids else 0
            row["FLOPs"] += math.nan if uses is None else 2 * values.size * uses.get(id(weight), 0)
            row["bytes"] += _deflated_size(values.astype(weight.dtype, copy=False))
    return pd.DataFrame(list(rows.values()), list(rows), ["type", *_COUNTS])


def _deflated_size(values: np.ndarray) -> int:
    content = values.reshape(-1).view(np.uint8)
    if len(content) <= _PIECES * _PIECE_BYTES:
        return len(zlib.compress(content.tobytes()))
    pieces = [part[:_PIECE_BYTES].tobytes() for part in np.array_split(content, _PIECES)]
    share = sum(len(zlib.compress(piece)) for piece in pieces) / (_PIECES * _PIECE_BYTES)
    return round(share * len(content))
