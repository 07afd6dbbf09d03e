"""The public function: its checks, and what the search needs."""

import math
from typing import Any, Literal

import keras
import numpy as np

from keras_iobox._arguments import check_between, check_choice, check_integer, list_reasons
from keras_iobox._compress.budgets import Budget, QualityBudget, SizeBudget
from keras_iobox._compress.data import LARGE_MODEL, Data, Training, prepare
from keras_iobox._compress.evaluator import Evaluator
from keras_iobox._compress.integer_formats import EthosUFormat, IntegerFormat, check_target
from keras_iobox._compress.metrics import checked_readings
from keras_iobox._compress.result import Compression, Original, conclude
from keras_iobox._compress.rows import Rows, reset_states
from keras_iobox._compress.scope import Scope
from keras_iobox._compress.search import search
from keras_iobox._compress.target import CompactFormat, Format, Name, Target
from keras_iobox._compress.trials import ORIGINAL, Trials
from keras_iobox._compress.variables import sort_kernels, usable_kernels
from keras_iobox._data import Batch, has_call
from keras_iobox._graph.equivalence import check_copy
from keras_iobox._graph.layers import LayerChoice, kernels
from keras_iobox._graph.surgery import check_built_and_finite, narrow_copy
from keras_iobox._pruning.calibration import Calibration
from keras_iobox._training.adoption import adopt

# By default a run has enough steps for the weights to settle on their grids, within these epochs.
_ENOUGH_STEPS, _FEWEST_EPOCHS, _MOST_EPOCHS = 2000, 10, 100
# Checks before the search need only a few rows.
_ROWS_TO_CHECK = 4
_INTEGER_FORMATS = {"litert": IntegerFormat, "onnx": IntegerFormat, "ethos-u": EthosUFormat}


def compress(
    model: keras.Model,
    train_data: Any,
    *,
    validation_data: Any = None,
    target: Name | Target = "iobox",
    max_drop: float | None = None,
    max_bytes: int | None = None,
    min_speedup: float | None = None,
    monitor: str | None = None,
    mode: Literal["auto", "min", "max"] = "auto",
    layers: LayerChoice = None,
    epochs: int | None = None,
    learning_rate: float | None = None,
    verbose: int = 1,
    **fit_options: Any,
) -> Compression:
    """The smallest model within `max_drop`, or the best one within `max_bytes` and `min_speedup`.

    It removes units, rounds the weights that remain, and fine-tunes a few candidates.
    Each is judged by what it will lose on new rows, in every compiled metric and
    every output. Frozen layers are compressed like any other and come back frozen, and LoRA
    adapters are merged. `model` stays as it is. After Ctrl-C, or a failure in the search, it warns
    and returns the best model so far.

    For an int8 `target` it finds the widths by measuring untrained files, and trains those under
    the original as a teacher: once for `max_bytes` and `min_speedup`, and up to four times for
    `max_drop`. Every score then comes from running the file.

    Args:
        model: A trained model. If it is not compiled, or the data has no labels, it is its own
            teacher, and the metric is the outputs' relative change, `"distance"`, up to 0.1.
        train_data: What `fit` takes: `(x, y)`, `(x, y, sample_weight)`, a dataset or a generator.
        validation_data: The same, best of rows that `model` was not trained on. Without it, a
            shuffled fifth of the arrays is held out, up to 10,000 rows.
        target: The file: `"iobox"`, `"keras"`, `"litert"`, `"onnx"`, `"ethos-u"` or a `Target`.
            The last three are int8, and need the `export` or the `ethos-u` extra.
        max_drop: How much worse `monitor` may get on new rows, in its units. By default 5% of the
            model's gain over a constant prediction, and at most a point of accuracy or 5% of
            an error.
        max_bytes: The size of the file, in place of `max_drop`. It is never exceeded.
        min_speedup: How many times as fast as the original's file it must run one example, in the
            target's runtime on this machine. Alone or with `max_bytes`, in place of `max_drop`.
        monitor: The one compiled metric to guard. By default all are guarded, and `max_drop`
            refers to accuracy, or to the loss if the model has no accuracy or several outputs.
        mode: `"min"` or `"max"`, for a metric whose direction Keras cannot tell.
        layers: Layers, names or a predicate: the only ones to change. By default, all.
        epochs: Of fine-tuning, for each candidate. By default 10, or up to 100 for a small model
            on small data; for `max_bytes`, a tiny model's last run may take up to ten times as
            many. With 0 nothing is trained.
        learning_rate: Adam's peak rate in fine-tuning. By default a few steps find one.
        verbose: 1 shows a progress bar, 2 a line for each model tried, and 0 nothing.
        **fit_options: `batch_size`, `steps_per_epoch`, `validation_steps` and `class_weight`.

    Raises:
        BudgetError: If no model meets the budget.

    Example:

    ```python
    result = iobox.compress(model, (x, y), validation_data=(x_val, y_val), max_drop=0.01)
    result.save("model.iobox")
    ```
    """
    _check_model(model)
    budget = _checked_budget(max_drop, max_bytes, min_speedup)
    settings = target if isinstance(target, Target) else Target(target)
    is_integer = settings.name in _INTEGER_FORMATS
    if is_integer:
        check_target(settings, model)
    check_choice("mode", mode, ("auto", "min", "max"))
    check_choice("verbose", verbose, (0, 1, 2))
    if epochs is not None:
        check_integer("epochs", epochs, 0)
    if learning_rate is not None:
        check_between("learning_rate", learning_rate, 0, math.inf)

    scope = Scope(model, layers)
    start = narrow_copy(scope.with_adapters_merged(model))
    skipped = _check_weights(start, scope.apply(start))
    adopted = adopt(usable_kernels(start))
    withhold = isinstance(budget, QualityBudget)
    data = prepare(start, train_data, validation_data, fit_options, withhold)
    calibration = Calibration(start, data.train, False, np.random.default_rng(0), "train_data")
    inputs = _few_rows(calibration).x
    check_copy(model, start, inputs)
    reset_states(start)
    if epochs is None:
        training = Training(_default_epochs(start, data), learning_rate, may_train_longer=True)
    else:
        training = Training(epochs, learning_rate)

    # An integer file takes inputs of one shape.
    to_score = data.less_padding() if not is_integer and _may_trim(start, calibration) else data
    with scope.as_given(start):
        labelled = _check_labels(start, data, calibration, monitor, training.epochs > 0)
        evaluator = Evaluator(start, to_score, labelled, monitor, mode, max_drop)
    file_format: Format
    if is_integer:
        _check_scores_plainly(start, evaluator)
        file_format = _INTEGER_FORMATS[settings.name](settings, start, calibration, data.validation)
    else:
        example = calibration.limits.batches(calibration.batches[:1], 1)[0]
        file_format = CompactFormat(settings, example if min_speedup else None)
    trials = Trials(file_format, evaluator, budget, scope, verbose)
    trials.add(ORIGINAL, start)
    try:
        search(start, data, calibration, trials, training)
    except (Exception, KeyboardInterrupt) as error:
        if len(trials.all) == 1:
            raise
        trials.notes.append(
            f"The search was cut short by {error!r}; this is the best model so far."
        )
    trials.progress.close()
    return conclude(Original(model, inputs, skipped, adopted), trials)


def _default_epochs(model: keras.Model, data: Data) -> int:
    """A large model's steps take long, so it gets fewer."""
    steps = _ENOUGH_STEPS * min(LARGE_MODEL / model.count_params(), 1)
    return min(max(math.ceil(steps / data.steps), _FEWEST_EPOCHS), _MOST_EPOCHS)


def _few_rows(calibration: Calibration) -> Batch:
    return calibration.limits.batches(calibration.batches[:1], _ROWS_TO_CHECK)[0]


def _may_trim(model: keras.Model, calibration: Calibration) -> bool:
    """Whether padding is nothing to its outputs. A small model runs quicker than it compiles."""
    if model.count_params() <= LARGE_MODEL or calibration.trimmed is calibration:
        return False
    rows = _few_rows(calibration)
    return all(len(output) == rows.size for output in calibration.outputs([rows]))


def _check_model(model: keras.Model) -> None:
    if isinstance(model, keras.Model) and not has_call(model):
        raise ValueError(
            f"The model {model.name!r} has no `call`, so it makes no predictions to keep. Give it "
            "one, or compress the part that you will ship, such as its encoder."
        )
    check_built_and_finite(model)


def _checked_budget(
    max_drop: float | None, max_bytes: int | None, min_speedup: float | None
) -> Budget:
    if max_bytes is None and min_speedup is None:
        if max_drop is not None:
            check_between("max_drop", max_drop, 0, math.inf)
        return QualityBudget()
    if max_drop is not None:
        raise ValueError(
            "Pass either `max_drop`, or `max_bytes` and `min_speedup`: one is the budget, and the "
            f"other is what gets minimised. Received: max_drop={max_drop!r}, "
            f"max_bytes={max_bytes!r}, min_speedup={min_speedup!r}"
        )
    if max_bytes is not None:
        check_integer("max_bytes", max_bytes, 1)
    if min_speedup is not None:
        check_between("min_speedup", min_speedup, 1, math.inf)
    return SizeBudget(max_bytes or math.inf, min_speedup)


def _check_scores_plainly(model: keras.Model, evaluator: Evaluator) -> None:
    if type(model).test_step is not keras.Model.test_step and evaluator.monitor != "distance":
        raise ValueError(
            f"The model {model.name!r} has its own `test_step`, which cannot score a file. Pass "
            'the network inside it, compiled with a loss and metrics, or `monitor="distance"`.'
        )


def _check_weights(model: keras.Model, held: dict[str, str]) -> dict[str, str]:
    """Why each kernel that is left alone is. `held` says that for some layers, by their paths."""
    usable, skipped = sort_kernels(model)
    for kernel in kernels(model):
        if kernel.layer_path.path in held:
            skipped[kernel.name] = held[kernel.layer_path.path]
    if not usable:
        raise ValueError(
            f"The model {model.name!r} has no kernel that can be compressed. Pass one with a "
            f"Dense, convolution, recurrent or embedding layer.{list_reasons(skipped)}"
        )
    return skipped


def _check_labels(
    model: keras.Model, data: Data, calibration: Calibration, monitor: str | None, trains: bool
) -> bool:
    """Whether `evaluate` can score the model: it is compiled, and has labels if it needs any."""
    labelled = _has_labels(model, data.validation)
    if not labelled and monitor not in (None, "distance"):
        cause = "the data has no labels" if model.compiled else "the model is not compiled"
        raise ValueError(
            f"`monitor` needs a compiled model and labelled data, but {cause}. Call "
            "`compile(loss=..., metrics=...)` and pass `(x, y)`, or leave `monitor` out."
        )
    if trains and _has_labels(model, calibration.batches):
        if not labelled and monitor is None:
            raise ValueError(
                "`train_data` has labels, but `validation_data` has no labels to judge by. Pass "
                '`(x, y)` for both, or `monitor="distance"`.'
            )
        for batch in (_few_rows(calibration), *calibration.gaps):
            checked_readings(model, Rows([batch]), "train_data")
    return labelled


def _has_labels(model: keras.Model, batches: list[Batch]) -> bool:
    return model.compiled and (model.loss is None or batches[0].y is not None)
