"""The public function, its result and its error."""

import math
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

import keras
import numpy as np

from keras_iobox._arguments import check_between, check_choice, check_integer
from keras_iobox._compress.data import Data, prepare
from keras_iobox._compress.judges import (
    DistanceJudge,
    Judge,
    MetricJudge,
    checked_metrics,
    has_metrics,
)
from keras_iobox._compress.search import Search, sort_kernels
from keras_iobox._compress.trials import Trials
from keras_iobox._compress.widths import Widths, copy
from keras_iobox._data import stream
from keras_iobox._graph.layers import non_finite
from keras_iobox._graph.surgery import check_built
from keras_iobox._pruning.calibration import Calibration
from keras_iobox._report import Report, compare

if TYPE_CHECKING:
    import pandas as pd

_FEWEST_EPOCHS, _MOST_EPOCHS, _ENOUGH_STEPS = 10, 100, 2000


@dataclass(frozen=True, eq=False)
class Compression:
    """What `compress` found.

    Attributes:
        model: The new model, compiled like the original.
        bytes: The size of its `.iobox` file.
        monitor: The name of the metric that judged it.
        baseline: That metric for the original, on the validation data.
        score: That metric for `model`.
        report: The two models side by side.
        trials: A DataFrame of every model tried: its `method`, `parameters`, `bytes`, `score`,
            `drop` from the baseline, and whether it was `within_budget`.
        skipped: Why each kernel that was left alone was, by name.
    """

    model: keras.Model = field(repr=False)
    bytes: int
    monitor: str
    baseline: float
    score: float
    report: Report = field(repr=False)
    trials: "pd.DataFrame" = field(repr=False)
    skipped: dict[str, str]


class BudgetError(ValueError):
    """No model met the budget. `closest` is the `Compression` that came nearest."""

    closest: Compression


def compress(
    model: keras.Model,
    train_data: Any,
    *,
    validation_data: Any = None,
    max_drop: float | None = None,
    max_bytes: int | None = None,
    monitor: str | None = None,
    mode: Literal["auto", "min", "max"] = "auto",
    epochs: int | None = None,
    verbose: int = 1,
    **fit_options: Any,
) -> Compression:
    """The smallest model within `max_drop`, or the best one within `max_bytes`.

    It removes units, rounds the weights that remain, and fine-tunes up to five candidates under
    `RateAware`. Validation data decides between them. `model` and its frozen layers stay as
    they are.

    Args:
        model: A trained, compiled model.
        train_data: What `fit` takes: `(x, y)`, `(x, y, sample_weight)`, a dataset or a generator.
        validation_data: The same, best of rows that `model` was not trained on. Without it, a
            shuffled fifth of the arrays is held out, up to 10,000 rows.
        max_drop: How much worse `monitor` may get, in its own units. By default 0.01 of an
            accuracy, or 5% of any other metric.
        max_bytes: The size of the `.iobox` file, in place of `max_drop`. It is never exceeded.
        monitor: A compiled metric. By default accuracy, or the loss if the model has no accuracy
            or several outputs.
        mode: `"min"` or `"max"`, for a metric whose direction Keras cannot tell.
        epochs: Of fine-tuning, for each candidate. By default 10, or up to 100 on small data.
            With 0 nothing is trained; if there are no labels or the model is not compiled, the
            metric is then the outputs' relative change, `"distance"`, and may reach 0.1.
        verbose: 1 shows progress bars and a line for each model tried, 2 the lines, 0 nothing.
        **fit_options: `batch_size`, `steps_per_epoch`, `validation_steps` and `class_weight`.

    Raises:
        BudgetError: If no model fits in `max_bytes`.

    Example:

    ```python
    result = iobox.compress(model, (x, y), validation_data=(x_val, y_val), max_drop=0.01)
    iobox.save_compact(result.model, "model.iobox")
    ```
    """
    check_built(model)
    _check_budget(max_drop, max_bytes)
    check_choice("mode", mode, ("auto", "min", "max"))
    check_choice("verbose", verbose, (0, 1, 2))
    if epochs is not None:
        check_integer("epochs", epochs, 0)
    skipped = _check_weights(model)
    data = prepare(train_data, validation_data, fit_options)
    if epochs is None:
        epochs = min(max(math.ceil(_ENOUGH_STEPS / data.steps), _FEWEST_EPOCHS), _MOST_EPOCHS)

    start = copy(model)
    calibration = Calibration(start, data.train, False, np.random.default_rng(0), "train_data")
    judge = _judge(start, data, monitor, mode, trains=epochs > 0)
    trials = Trials(judge, judge.default_drop if max_drop is None else max_drop, max_bytes, verbose)
    trials.add("original", start)
    search = Search(Widths(start, data.train), data, calibration, trials)
    search.by_rounding(thorough=epochs == 0)
    if epochs:
        search.by_fine_tuning(epochs)
        if trials.best.method == "rounded":  # Tuning did not pay, as when the model overfits.
            search.by_rounding(thorough=True)
    return _conclude(model, trials, data, skipped)


def _check_budget(max_drop: float | None, max_bytes: int | None) -> None:
    if max_drop is not None and max_bytes is not None:
        raise ValueError(
            "Pass either `max_drop` or `max_bytes`: one is the budget, and the other is what gets "
            f"minimised. Received: max_drop={max_drop!r}, max_bytes={max_bytes!r}"
        )
    if max_drop is not None:
        check_between("max_drop", max_drop, 0, math.inf)
    if max_bytes is not None:
        check_integer("max_bytes", max_bytes, 1)


def _check_weights(model: keras.Model) -> dict[str, str]:
    usable, skipped = sort_kernels(model)
    if not usable:
        details = "".join(f"\n  {name}: {reason}" for name, reason in skipped.items())
        raise ValueError(
            f"The model {model.name!r} has no kernel that can be compressed. Pass one with a "
            f"trainable Dense, convolution, recurrent or embedding layer.{details}"
        )
    if broken := non_finite(model):
        raise ValueError(
            f"`compress` needs finite weights, but {broken[0]} holds NaN or infinite values. "
            "Train the model again."
        )
    return skipped


def _judge(model: keras.Model, data: Data, monitor: str | None, mode: str, trains: bool) -> Judge:
    if has_metrics(model, data.validation):
        judge = MetricJudge(model, data, monitor, mode)
        if trains:
            first = next(stream(data.train)[0]).take(slice(2))
            checked_metrics(model, first.as_tuple(), "train_data")
        return judge
    if trains or monitor not in (None, "distance"):
        cause = "the data has no labels" if model.compiled else "the model is not compiled"
        raise ValueError(
            f"Fine-tuning and `monitor` need a compiled model and labelled data, but {cause}. "
            "Call `compile(loss=..., metrics=...)` and pass `(x, y)`, or pass `epochs=0`."
        )
    rng = np.random.default_rng(0)
    return DistanceJudge(model, Calibration(model, data.validation, False, rng, "validation_data"))


def _conclude(model: keras.Model, trials: Trials, data: Data, skipped: dict) -> Compression:
    import pandas as pd

    best, small, judge = trials.best, trials.best_model(), trials.judge
    report = compare(model, small, data.validation if isinstance(judge, MetricJudge) else None)
    table = pd.DataFrame(trials.all)
    result = Compression(
        small, best.bytes, judge.monitor, judge.baseline, best.score, report, table, skipped
    )
    summary = (
        f"{best.bytes:,} bytes, with {judge.monitor} {best.score:.4g} against the original's "
        f"{judge.baseline:.4g}"
    )
    if not best.within_budget:
        left = "".join(f"\n  Left alone: {name}: {reason}" for name, reason in skipped.items())
        error = BudgetError(
            f"No model fits in max_bytes={trials.max_bytes:,}. The closest has {summary}, and is "
            f"this error's `closest`. Allow more bytes.{left}"
        )
        error.closest = result
        raise error
    if trials.verbose:
        print(f"Kept {summary}" + f"; left {len(skipped)} kernels alone" * bool(skipped))
    return result
