"""Training a model on the original's predictions, as well as on the labels or in their place."""

import math
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_iobox._compress.augmentation import augmented
from keras_iobox._compress.heads import Classes, Flags, Head, label_places
from keras_iobox._compress.references import Outputs
from keras_iobox._data import Batch, has_preprocessor, to_numpy, to_tensors
from keras_iobox._graph.copying import compile_like
from keras_iobox._graph.surgery import whole_copy
from keras_iobox._keras_internals.data import declared_output_names
from keras_iobox._methods.device import Tensor
from keras_iobox._pruning.calibration import as_table

# Softer probabilities also teach which wrong classes are nearly right (Hinton et al., 2015).
_TEMPERATURE = 2.0
# With labels, the teacher's share of the loss. The labels let a student correct its teacher.
_TEACHER_SHARE = 0.5
# Probabilities stay this far from 0, so that logarithms are finite, and from 1 as float32 allows.
_LEAST_PROBABILITY, _LEAST_DOUBT = 1e-30, 1e-7
_SUM_TOLERANCE = 1e-2  # A half-precision softmax sums to one within this.


class _SquaredError(keras.losses.Loss):
    """mean((student - teacher)^2) over the columns."""

    def __init__(self) -> None:
        super().__init__(name="squared_error")

    def call(self, teacher: Tensor, student: Tensor) -> Tensor:
        squares = ops.square(student - teacher)
        return ops.mean(squares, axis=-1) if len(squares.shape) > 1 else squares

    def of_a_constant(self, table: np.ndarray) -> float:
        """What the best constant student loses, on outputs with the shape (rows, columns)."""
        return float(table.var(axis=0).mean())


class _Divergence(keras.losses.Loss):
    """sum_c p_c log(p_c / q_c), for the teacher's softened probabilities p and the student's q.

    With `flags`, each column is a yes or a no, and counts as two classes of its own.
    """

    def __init__(self, logits: bool, flags: bool) -> None:
        super().__init__(name="divergence")
        self._logits, self._flags = logits, flags

    def call(self, teacher: Tensor, student: Tensor) -> Tensor:
        divergence = _kullback_leibler(self._softened(teacher), self._softened(student))
        return ops.mean(divergence, axis=-1) if self._flags else divergence

    def of_a_constant(self, table: np.ndarray) -> float:
        softened = self._softened(to_tensors(table))
        mean = ops.logsumexp(softened, axis=0) - math.log(len(table))
        return float(to_numpy(ops.mean(_kullback_leibler(softened, mean))))

    def _softened(self, outputs: Tensor) -> Tensor:
        """Log-probabilities at the temperature, with the classes on the last axis."""
        if self._flags and self._logits:
            logits = ops.stack([outputs, ops.zeros_like(outputs)], axis=-1)
        elif self._flags:
            logits = ops.log(ops.stack([outputs, 1 - outputs], axis=-1) + _LEAST_DOUBT)
        else:
            logits = outputs if self._logits else ops.log(outputs + _LEAST_PROBABILITY)
        return ops.log_softmax(logits / _TEMPERATURE)


def _kullback_leibler(log_p: Tensor, log_q: Tensor) -> Tensor:
    return ops.sum(ops.exp(log_p) * (log_p - log_q), axis=-1)


def _loss_for(table: np.ndarray, head: Head | None) -> _SquaredError | _Divergence:
    """By an output's values, with the shape (rows, columns), and by what its labels say of it."""
    are_probabilities = table.min() >= 0 and table.max() <= 1
    if are_probabilities and np.allclose(table.sum(axis=1), 1, atol=_SUM_TOLERANCE):
        return _Divergence(logits=False, flags=False)
    if isinstance(head, Classes | Flags) and head.logits:
        return _Divergence(logits=True, flags=isinstance(head, Flags))
    if isinstance(head, Classes | Flags) and are_probabilities:
        return _Divergence(logits=False, flags=True)
    return _SquaredError()


def trains_plainly(model: keras.Model) -> bool:
    """Whether the compiled loss is all that there is to the model's training."""
    methods = ["compute_loss", "train_step"]
    if not has_preprocessor(model):  # A KerasHub task's `fit` only preprocesses.
        methods.append("fit")
    return all(getattr(type(model), name) is getattr(keras.Model, name) for name in methods)


class Teacher:
    """A frozen copy of the original, and how its predictions count in a student's loss:

        loss = (1 - share) * labels' loss + share * gain * mean_i(d_i / d_i(constant)) + penalties

    d_i is output i's divergence or squared error from the teacher's, and `gain` is the original's
    lead in loss over a constant prediction. So a constant student pays the same in both terms,
    whatever their units. With no labels, only the mean is left.

    Args:
        model: The original. It is left as it is.
        batches: Some hundreds of rows of the training data. Labels count if they have any, and the
            model is compiled.
        share: The teacher's part, if there are labels.

    Attributes:
        classifies: Whether it teaches, and each of its outputs is the class of a whole row.
    """

    def __init__(
        self, model: keras.Model, batches: list[Batch], share: float = _TEACHER_SHARE
    ) -> None:
        self.has_labels = model.compiled and (model.loss is None or batches[0].y is not None)
        self.share = share if self.has_labels else 1.0
        # For each flat output that is taught, by its index: its loss, and the factor on that.
        self.terms: dict[int, tuple[keras.losses.Loss, float]] = {}
        self.model: Any = None
        self.classifies = False
        if self.has_labels and not (trains_plainly(model) and share):
            return

        self.model = whole_copy(model)
        outputs = Outputs(self.model, batches)
        self.output_names, heads = outputs.names, outputs.heads()
        self.classifies = outputs.are_classes(heads)
        gain = 1.0
        if self.has_labels:
            own, constant, _ = outputs.references(batches, heads)
            gain = constant["loss"] - own["loss"]
        if gain > 0:  # One that knows no more than a constant has nothing to teach.
            self.terms = _terms(outputs, heads, gain)
        # Not `trainable = False`, which would reach inner layers that it shares with the original.
        for variable in self.model.trainable_variables:
            variable.trainable = False

    def teaching(
        self,
        student: keras.Model,
        optimizer: keras.optimizers.Optimizer,
        augment: bool = False,
        **changes: Any,
    ) -> keras.Model:
        """A compiled model whose `fit` trains `student` in place. `changes` are for `compile`.

        It is `student` itself if there is nothing to add, or if that has its own way to train.
        With `augment`, the student's inputs are `augmented`, and the teacher's are not.
        """
        if self.has_labels and not self.terms and not augment:
            compile_like(student, student, optimizer=optimizer, **changes)
            return student
        distiller = _Distiller(student, self, augment)
        if self.has_labels:
            no_metrics = {"metrics": None, "weighted_metrics": None}
            compile_like(distiller, student, optimizer=optimizer, **no_metrics, **changes)
        else:
            distiller.compile(optimizer)
        return distiller

    def loss(self, taught: Any, predicted: Any, sample_weight: Any) -> Tensor:
        """The teacher's term, from its outputs and the student's."""
        taught, predicted = keras.tree.flatten(taught), keras.tree.flatten(predicted)
        weights = self._by_output(sample_weight)
        total = ops.zeros(())
        for place, (loss, factor) in self.terms.items():
            weight = _for_positions(weights.get(place), predicted[place])
            total += factor * loss(ops.stop_gradient(taught[place]), predicted[place], weight)
        return total

    def _by_output(self, sample_weight: Any) -> dict[int, Tensor]:
        flat = keras.tree.flatten(sample_weight)
        if not keras.tree.is_nested(sample_weight):
            return dict.fromkeys(self.terms, sample_weight)
        return dict(zip(label_places(sample_weight, self.output_names) or [], flat, strict=False))


def _terms(
    outputs: Outputs, heads: dict[int, Head | None], gain: float
) -> dict[int, tuple[keras.losses.Loss, float]]:
    """Outputs that are not floats have no gradient, and constant ones no scale."""
    found = {}
    for place, arrays in enumerate(zip(*outputs.arrays, strict=True)):
        if arrays[0].dtype.kind == "f":
            table = np.concatenate(list(map(as_table, arrays)))
            loss = _loss_for(table, heads.get(place))
            if np.ptp(table, axis=0).any() and (unit := loss.of_a_constant(table)) > 0:
                found[place] = loss, unit
    return {place: (loss, gain / len(found) / unit) for place, (loss, unit) in found.items()}


def _for_positions(weight: Tensor, output: Tensor) -> Tensor:
    """Sample weights with the axes of a loss, which are the output's but for its columns."""
    if weight is None:
        return None
    axes = max(len(output.shape) - 1, 1)
    while len(weight.shape) > axes:
        weight = ops.mean(ops.cast(weight, "float32"), axis=-1)
    while len(weight.shape) < axes:
        weight = ops.expand_dims(weight, -1)
    return weight


class _Distiller(keras.Model):
    """Predicts as the student does. It holds the teacher, or JAX would compile those weights in."""

    def __init__(self, student: keras.Model, teacher: Teacher, augment: bool) -> None:
        super().__init__(name="distiller", dtype=student.dtype_policy, autocast=False)
        self.student, self.teacher_model = student, teacher.model
        self._teacher, self._augment, self._seed = teacher, augment, keras.random.SeedGenerator()
        self.output_names = declared_output_names(student) or None  # Losses may go by name.
        self.built = True

    def call(self, inputs: Any, training: bool = False) -> Any:
        if training and self._augment:
            inputs = keras.tree.map_structure(lambda own: augmented(own, self._seed), inputs)
        return self.student(inputs, training=training)

    def compute_loss(
        self,
        x: Any = None,
        y: Any = None,
        y_pred: Any = None,
        sample_weight: Any = None,
        training: bool = True,
    ) -> Tensor:
        teacher, own = self._teacher, 0.0
        if teacher.has_labels and not teacher.terms:
            return super().compute_loss(x, y, y_pred, sample_weight, training)
        if teacher.has_labels:  # First, since the teacher's call may add penalties of its own.
            penalties = sum(ops.sum(ops.cast(loss, "float32")) for loss in self.losses)
            with_penalties = super().compute_loss(x, y, y_pred, sample_weight, training)
            own = (1 - teacher.share) * with_penalties + teacher.share * penalties
        taught = self.teacher_model(x, training=False)
        return own + teacher.share * teacher.loss(taught, y_pred, sample_weight)
