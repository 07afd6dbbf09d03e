"""The user's data, in a form that can be read again and again."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np

from keras_iobox._arguments import check_integer
from keras_iobox._data import Replayed, batch_count, is_in_memory, map_arrays, stream, unpack

_FIT_OPTIONS = ("batch_size", "steps_per_epoch", "validation_steps", "class_weight")
_HELD_OUT_SHARE, _MOST_HELD_OUT = 0.2, 10_000
# A source of unknown length that goes beyond either of these is taken to be endless.
_MOST_BATCHES, _MOST_BYTES = 20_000, 2**31


@dataclass(frozen=True)
class Data:
    """`steps` is the number of batches in an epoch, and `fit_options` go to each `fit`."""

    train: Any
    validation: Any
    steps: int
    fit_options: dict[str, Any]

    @property
    def batch_size(self) -> int | None:
        """For validation; datasets come in batches already."""
        return self.fit_options.get("batch_size") if is_in_memory(self.validation) else None


def prepare(train: Any, validation: Any, options: dict[str, Any]) -> Data:
    if unknown := sorted(set(options) - set(_FIT_OPTIONS)):
        raise TypeError(
            f"`compress` got the unknown argument {unknown[0]!r}. "
            f"The arguments that it takes from `fit` are {list(_FIT_OPTIONS)}."
        )
    options = {name: value for name, value in options.items() if value is not None}
    for name in set(options) - {"class_weight"}:
        check_integer(name, options[name], 1)
    if validation is None:
        train, validation = _hold_out(train)
    elif isinstance(validation, list) and unpack(train).y is not None:
        validation = tuple(validation)  # `fit` takes `[x, y]` here too.
    steps = options.pop("validation_steps", None)
    validation = _repeatable(validation, "validation_data", steps, "validation_steps")
    steps = options.pop("steps_per_epoch", None)
    if is_in_memory(train):
        rows = _rows(train)
        options.setdefault("batch_size", int(np.clip(rows // 256 // 32 * 32, 32, 128)))
        batches = math.ceil(rows / options["batch_size"])
    else:
        options |= {
            "shuffle": isinstance(train, keras.utils.PyDataset | Iterator),
            "batch_size": None,
        }
        if not steps or isinstance(train, Iterator):
            train = _repeatable(train, "train_data", steps, "steps_per_epoch")
        batches = batch_count(train) or steps
    if steps and batches and steps <= batches:
        options["steps_per_epoch"] = batches = steps
    return Data(train, validation, batches, options)


def _rows(data: Any) -> int:
    sizes = {array.shape[0] for array in unpack(data).arrays}
    if len(sizes) != 1 or 0 in sizes:
        raise ValueError(
            "The arrays of `train_data` must all have the same number of rows, and at least one. "
            f"Received: arrays of {sorted(sizes)} rows"
        )
    return sizes.pop()


def _hold_out(data: Any) -> tuple[Any, Any]:
    if not is_in_memory(data):
        raise ValueError(
            "Rows can be held out only from arrays, such as `(x, y)`, and `train_data` is a "
            f"{type(data).__name__}. Pass `validation_data=` too."
        )
    order = np.random.default_rng(0).permutation(_rows(data))
    held = min(math.ceil(_HELD_OUT_SHARE * len(order)), _MOST_HELD_OUT)

    def take(rows: np.ndarray, array: Any) -> Any:
        if hasattr(array, "iloc"):
            return array.iloc[rows]
        return (array.tocsr() if hasattr(array, "tocsr") else keras.ops.convert_to_numpy(array))[
            rows
        ]

    def part(rows: np.ndarray) -> Any:
        return map_arrays(lambda array: take(rows, array), unpack(data)).as_tuple()

    return part(order[held:]), part(order[:held])


def _repeatable(data: Any, name: str, steps: int | None, steps_name: str) -> Any:
    """`data` if its length is known, or else a list of its batches: all, or the first `steps`."""
    if is_in_memory(data) or not (steps or isinstance(data, Iterator) or not batch_count(data)):
        return data
    kept, size = [], 0
    for batch in stream(data)[0]:
        kept.append(batch.as_tuple())
        size += sum(array.nbytes for array in batch.arrays)
        if len(kept) == steps:
            break
        if not steps and (len(kept) > _MOST_BATCHES or size > _MOST_BYTES):
            raise ValueError(
                f"`{name}` has no known length, and had not ended after {len(kept):,} batches. "
                f"Pass `{steps_name}=`."
            )
    if not kept:
        raise ValueError(f"`{name}` gave no batches. Pass data that has not been used up.")
    return Replayed(kept)
