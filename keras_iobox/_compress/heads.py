"""What an output says about its labels: class probabilities, yes-or-no probabilities or numbers."""

from dataclasses import dataclass
from typing import Any, Protocol

import keras
import numpy as np

from keras_iobox._keras_internals.data import declared_output_names
from keras_iobox._pruning.calibration import as_table

# A logit at which a probability rounds to one in float32.
_CERTAIN_LOGIT = 20.0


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
            sizes = np.maximum(outputs, 1e-12)
        return sizes / sizes.sum(axis=-1, keepdims=True)

    def draw(self, outputs: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        below = self.probabilities(outputs)[..., :-1].cumsum(axis=-1)
        classes = (below < rng.random((*outputs.shape[:-1], 1))).sum(axis=-1)
        labels = _one_hot(classes, outputs.shape) if self.one_hot else classes
        return labels.reshape(*outputs.shape[:-1], *self.label_tail).astype(self.dtype)

    def constant(self, outputs: np.ndarray) -> np.ndarray:
        mean = as_table(self.probabilities(outputs)).mean(axis=0)
        return np.log(mean + 1e-12) if self.logits else mean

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
        mean = as_table(self.probabilities(outputs)).mean(axis=0).clip(1e-7, 1 - 1e-7)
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

    options: list[Classes] | list[Flags]
    if columns > 1 and tail != (columns,):
        # Most labels, since one value outside the classes may stand for "ignore".
        if np.isin(values, np.arange(columns)).mean() < 0.1 or (values % 1).any():
            return None
        options = [Classes(logits, False, tail, label.dtype) for logits in (False, True)]
        truth = _one_hot(values, table.shape)
    else:
        truth = values.reshape(table.shape).astype(np.float32)
        if not np.isin(values, (0, 1)).all():
            explains = np.nanmean((truth - table) ** 2) < np.nanmean(np.nanvar(truth, axis=0))
            return Numbers(truth - table, squeezed=not tail) if explains else None
        if columns > 1 and (truth.sum(axis=1) == 1).all():
            options = [Classes(logits, True, tail, label.dtype) for logits in (False, True)]
        else:
            options = [Flags(logits, not tail, label.dtype) for logits in (False, True)]
    if table.min() >= 0 and table.max() <= 1:
        return options[0]
    # Mostly logits, but a linear output that was trained by squared error is a probability.
    errors = [np.mean((head.probabilities(table) - truth) ** 2) for head in options]
    return options[0] if errors[0] < errors[1] and abs(table).max() < 2 else options[1]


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
