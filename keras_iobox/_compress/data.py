"""The user's data: rows to train on, and rows that the search never trains on."""

import functools
import itertools
import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import keras
import numpy as np

from keras_iobox._arguments import check_integer
from keras_iobox._compress.rows import has_state
from keras_iobox._compress.sources import USUAL_BATCH_SIZE, Source, row_count, take
from keras_iobox._data import (
    Batch,
    as_arrays,
    by_shape,
    concatenate,
    fixed_batch_size,
    has_preprocessor,
    is_in_memory,
    sample,
    stream,
)
from keras_iobox._pruning import padding
from keras_iobox._pruning.calibration import Limits, blaming, measure_limits

# Beyond this many parameters, a run takes minutes on a CPU.
LARGE_MODEL = 10**6
_FIT_OPTIONS = ("batch_size", "steps_per_epoch", "validation_steps", "class_weight")
# What is held out if there is no `validation_data`. More rows would add only time.
_VALIDATION_SHARE, _MOST_VALIDATION_ROWS = 0.2, 10_000
# Beyond this much validation data, an even sample of it is used.
_MOST_VALIDATION_BYTES = 2**31
# With this many rows, a drop of a point of accuracy is about three standard errors.
_ENOUGH_ROWS = 4096
# The most training rows to withhold in their place: a share, and a number for large models.
_WITHHELD_SHARE, _WITHHELD_ROWS = 0.25, 512
# Fewer than this share of the validation rows would cost training more than they tell.
_LEAST_GAIN = 0.5
# Larger batches are quicker, but an epoch should keep this many steps.
_STEPS_AN_EPOCH, _LARGEST_BATCH_SIZE = 256, 128


@dataclass(frozen=True)
class Data:
    """Everything here is preprocessed, so that the model's call takes it.

    Attributes:
        train: What `fit` gets, with `fit_options`, for `steps` batches an epoch.
        validation: The validation rows, in one batch for each shape.
        withheld: Rows that were taken out of `train`, likewise.
        limits: How many rows the model can take at a time.
    """

    train: Any
    steps: int
    fit_options: dict[str, Any]
    validation: list[Batch]
    withheld: list[Batch]
    limits: Limits

    @functools.cached_property
    def batch_size(self) -> int:
        return self.fit_options.get("batch_size") or next(stream(self.train)[0]).size

    def validation_sample(self, rows: int) -> list[Batch]:
        """About that many validation rows, at most."""
        share = max(rows, 0) / sum(part.size for part in self.validation)
        parts = (part.take(slice(math.ceil(share * part.size))) for part in self.validation)
        return [part for part in parts if part.size]

    def less_padding(self) -> Data:
        """For a model that ignores it. Rows with a label at each position stay as they are."""
        parts = [*self.validation, *self.withheld]
        if not all(map(padding.can_be_trimmed, parts)):
            return self
        longest = max(padding.lengths(part).max() for part in parts)
        validation, withheld = (
            padding.in_few_lengths(own, longest) for own in (self.validation, self.withheld)
        )
        return replace(self, validation=validation, withheld=withheld)

    def unseen(self) -> list[Batch]:
        """A sample of inputs that the search does not train on, in one batch for each shape."""
        room = self.limits.rows - sum(part.size for part in self.withheld)
        parts = [*self.withheld, *self.validation_sample(room)]
        weighted = all(part.sample_weight is not None for part in parts)
        return by_shape(
            Batch(part.x, None, part.sample_weight if weighted else None) for part in parts
        )


class Training(NamedTuple):
    """The epochs of each fine-tuning run, and Adam's peak learning rate if the user gave one.

    With `may_train_longer`, the epochs are only a default.
    """

    epochs: int
    learning_rate: float | None
    may_train_longer: bool = False


def prepare(
    model: keras.Model, train: Any, validation: Any, options: dict[str, Any], withhold: bool
) -> Data:
    """With `withhold`, training rows are set aside to make up for too few validation rows."""
    options = _checked(options)
    if isinstance(validation, list) and type(train) is tuple and len(train) > 1:
        validation = tuple(validation)  # `fit` takes `[x, y]` here too.
    if has_preprocessor(model):
        train, validation = as_arrays(train), as_arrays(validation)
    if validation is None:
        train, validation = _split(model, train)
    if is_in_memory(train):
        usual = _default_batch_size(row_count(train, "train_data"))
        options.setdefault("batch_size", fixed_batch_size(model) or usual)
    batch_size = options.pop("batch_size", None)

    steps = options.pop("steps_per_epoch", None)
    source = Source(model, train, "train_data", batch_size, steps, "steps_per_epoch")
    with blaming("train_data", model):
        limits = measure_limits(model, next(source.batches()))
    steps = options.pop("validation_steps", None)
    checks = Source(model, validation, "validation_data", batch_size, steps, "validation_steps")
    with blaming("validation_data", model):
        rows = _validation_rows(checks, in_order=has_state(model))

    if not limits.batches(rows):
        raise ValueError(
            f"`validation_data` has fewer rows than the model's batch size of {limits.batch_size}. "
            "Pass at least one whole batch."
        )

    count, withheld = sum(part.size for part in rows), []
    spare = _WITHHELD_SHARE * row_count(train, "train_data") if is_in_memory(train) else count
    if withhold and count < _ENOUGH_ROWS and spare > _LEAST_GAIN * count and not has_state(model):
        most = min(_ENOUGH_ROWS - count, max(limits.rows, _WITHHELD_ROWS), limits.output_rows)
        withheld = source.withhold(most, _WITHHELD_SHARE)
    train, own_options = source.for_fit()
    return Data(train, source.steps, options | own_options, rows, withheld, limits)


def _default_batch_size(rows: int) -> int:
    """Keras's own, or a multiple of it for many rows."""
    multiple = max(rows // (_STEPS_AN_EPOCH * USUAL_BATCH_SIZE), 1)
    return min(multiple * USUAL_BATCH_SIZE, _LARGEST_BATCH_SIZE)


def _checked(options: dict[str, Any]) -> dict[str, Any]:
    if unknown := sorted(set(options) - set(_FIT_OPTIONS)):
        raise TypeError(
            f"`compress` got the unknown argument {unknown[0]!r}. "
            f"The arguments that it takes from `fit` are {list(_FIT_OPTIONS)}."
        )
    options = {name: value for name, value in options.items() if value is not None}
    for name in set(options) - {"class_weight"}:
        check_integer(name, options[name], 1)
    return options


def _split(model: keras.Model, data: Any) -> tuple[Any, Any]:
    """Training and validation rows. A stateful model's stay in order, in whole batches."""
    if not is_in_memory(data):
        raise ValueError(
            "Rows can be held out only from arrays, such as `(x, y)`, and `train_data` is a "
            f"{type(data).__name__}. Pass `validation_data=` too."
        )
    count, multiple = row_count(data, "train_data"), fixed_batch_size(model) or 1
    held = min(_VALIDATION_SHARE * count, _MOST_VALIDATION_ROWS)
    held = math.ceil(held / multiple) * multiple
    if has_state(model):
        return take(data, np.arange(count - held)), take(data, np.arange(count - held, count))
    order = np.random.default_rng(0).permutation(count)
    return take(data, order[held:]), take(data, order[:held])


def _validation_rows(source: Source, in_order: bool) -> list[Batch]:
    batches = source.epoch()
    if in_order:
        return [concatenate(batches)]
    first = next(batches)
    most = _MOST_VALIDATION_BYTES * first.size // sum(array.nbytes for array in first.arrays)
    return sample(itertools.chain([first], batches), True, most, np.random.default_rng(0))
