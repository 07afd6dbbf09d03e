"""What an output says about its labels: class probabilities, yes-or-no probabilities or numbers."""

from dataclasses import dataclass, replace
from typing import Any, Protocol

import keras
import numpy as np

from keras_iobox._keras_internals.data import declared_output_names
from keras_iobox._pruning.calibration import as_table

# A logit at which a probability rounds to one in float32.
_CERTAIN_LOGIT = 20.0
# Probabilities stay this far from 0, so that logarithms are finite, and from 1 as float32 allows.
_LEAST_PROBABILITY, _LEAST_DOUBT = 1e-12, 1e-7
# Labels are classes if this share of them is, since a value outside them may stand for "ignore".
_LEAST_CLASS_SHARE = 0.1
# A linear output that stands for a probability overshoots, but stays below this in size.
_LARGEST_LINEAR_PROBABILITY = 2


class Head(Protocol):
    """Outputs have the shape (rows, ..., columns), and labels the shape that the user gave them."""

    def draw(self, outputs: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Labels as they would fall if `outputs` were right."""

    def constant(self, outputs: np.ndarray) -> np.ndarray:
        """The best single output, with shape (columns,), if `outputs` were right."""

    def perfect(self, labels: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        """Outputs of that shape which predict `labels` exactly."""


@dataclass(frozen=True)
class Classes:
    """`label_tail` is what the labels' shape has in place of the outputs' columns."""

    logits: bool
    one_hot: bool
    label_tail: tuple[int, ...]
    dtype: np.dtype

    def probabilities(self, outputs: np.ndarray) -> np.ndarray:
        if self.logits:
            sizes = np.exp(outputs - outputs.max(axis=-1, keepdims=True))
        else:
            sizes = np.maximum(outputs, _LEAST_PROBABILITY)
        return sizes / sizes.sum(axis=-1, keepdims=True)

    def draw(self, outputs: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        below = self.probabilities(outputs)[..., :-1].cumsum(axis=-1)
        classes = (below < rng.random((*outputs.shape[:-1], 1))).sum(axis=-1)
        labels = _one_hot(classes, outputs.shape) if self.one_hot else classes
        return labels.reshape(*outputs.shape[:-1], *self.label_tail).astype(self.dtype)

    def constant(self, outputs: np.ndarray) -> np.ndarray:
        mean = as_table(self.probabilities(outputs)).mean(axis=0)
        return np.log(mean + _LEAST_PROBABILITY) if self.logits else mean

    def perfect(self, labels: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        certain = labels.reshape(shape) if self.one_hot else _one_hot(labels, shape)
        return certain * np.float32(_CERTAIN_LOGIT if self.logits else 1)


def _one_hot(classes: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    return classes.reshape(*shape[:-1], 1) == np.arange(shape[-1])


@dataclass(frozen=True)
class Flags:
    """Each column is a yes or a no. With `squeezed`, the labels lack the axis of one column."""

    logits: bool
    squeezed: bool
    dtype: np.dtype

    def probabilities(self, outputs: np.ndarray) -> np.ndarray:
        return (1 + np.tanh(outputs / 2)) / 2 if self.logits else outputs.clip(0, 1)

    def draw(self, outputs: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        labels = (rng.random(outputs.shape) < self.probabilities(outputs)).astype(self.dtype)
        return labels[..., 0] if self.squeezed else labels

    def constant(self, outputs: np.ndarray) -> np.ndarray:
        mean = (
            as_table(self.probabilities(outputs)).mean(axis=0).clip(_LEAST_DOUBT, 1 - _LEAST_DOUBT)
        )
        return np.log(mean / (1 - mean)) if self.logits else mean

    def perfect(self, labels: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        flags = labels.reshape(shape).astype(np.float32)
        return (2 * flags - 1) * _CERTAIN_LOGIT if self.logits else flags


@dataclass(frozen=True)
class Numbers:
    """`errors` are the model's on the validation rows, with shape (rows, columns)."""

    errors: np.ndarray
    squeezed: bool

    def draw(self, outputs: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        # With random signs, so that a chance bias of few rows is not taken for the model's.
        rows = len(as_table(outputs))
        errors = rng.choice(self.errors, rows) * rng.choice([-1, 1], (rows, 1))
        labels = (outputs + errors.reshape(outputs.shape)).astype(np.float32)
        return labels[..., 0] if self.squeezed else labels

    def constant(self, outputs: np.ndarray) -> np.ndarray:
        return as_table(outputs).mean(axis=0)

    def perfect(self, labels: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        return np.nan_to_num(labels.reshape(shape).astype(np.float32))


def recognise(labels: list[np.ndarray], outputs: list[np.ndarray]) -> Head | None:
    """The kind of one output, from some batches. None for any other, such as a mean and scale."""
    label, output = labels[0], outputs[0]
    if output.ndim < 2 or label.dtype.kind not in "biuf":
        return None
    table, columns = np.concatenate(list(map(as_table, outputs))), output.shape[-1]
    values = np.concatenate([batch.ravel() for batch in labels])
    tail = label.shape[output.ndim - 1 :]
    if label.shape[: output.ndim - 1] != output.shape[:-1] or tail not in ((), (1,), (columns,)):
        return None

    has_class_indices = columns > 1 and tail != (columns,)
    if has_class_indices:
        in_range = np.isin(values, np.arange(columns))
        if in_range.mean() < _LEAST_CLASS_SHARE or (values % 1).any():
            return None
        head = Classes(False, False, tail, label.dtype)
        return _on_its_scale(head, table, _one_hot(values, table.shape))

    truth = values.reshape(table.shape).astype(np.float32)
    if not np.isin(values, (0, 1)).all():
        beats_the_mean = np.nanmean((truth - table) ** 2) < np.nanmean(np.nanvar(truth, axis=0))
        return Numbers(truth - table, squeezed=not tail) if beats_the_mean else None
    is_one_hot = columns > 1 and (truth.sum(axis=1) == 1).all()
    if is_one_hot:
        return _on_its_scale(Classes(False, True, tail, label.dtype), table, truth)
    return _on_its_scale(Flags(False, not tail, label.dtype), table, truth)


def _on_its_scale(head: Classes | Flags, outputs: np.ndarray, truth: np.ndarray) -> Head:
    """`head`, which takes probabilities, or the same for logits. Arrays are (rows, columns)."""
    if outputs.min() >= 0 and outputs.max() <= 1:
        return head
    # Mostly logits, but a linear output that was trained by squared error is a probability.
    for_logits = replace(head, logits=True)
    error, logits_error = (
        np.mean((option.probabilities(outputs) - truth) ** 2) for option in (head, for_logits)
    )
    is_linear = error < logits_error and abs(outputs).max() < _LARGEST_LINEAR_PROBABILITY
    return head if is_linear else for_logits


def output_names(model: keras.Model, outputs: Any) -> list[str]:
    """A name for each flat output, as Keras uses it in the names of losses and metrics."""
    paths = [path for path, _ in keras.tree.flatten_with_path(outputs)]
    own = declared_output_names(model)
    if not isinstance(outputs, dict) and len(own) == len(paths):
        return own
    return ["/".join(map(str, path)) or "output" for path in paths]


def label_places(labels: Any, names: list[str]) -> list[int] | None:
    """For each flat label, the index of its flat output; None if they do not pair up."""
    if isinstance(labels, dict) and set(labels) <= set(names):
        return [names.index(path[0]) for path, _ in keras.tree.flatten_with_path(labels)]
    if labels is not None and len(keras.tree.flatten(labels)) == len(names):
        return list(range(len(names)))
    return None
