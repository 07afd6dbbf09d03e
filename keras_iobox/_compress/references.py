"""The ends of each metric's scale: what a constant prediction scores, and a perfect one."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import keras
import numpy as np

from keras_iobox._compress.heads import Classes, Flags, Head, label_places, output_names, recognise
from keras_iobox._compress.rows import as_number, has_state, in_place_of, predict
from keras_iobox._data import Batch, has_preprocessor, to_numpy, to_tensors
from keras_iobox._graph.probes import gradient, inference
from keras_iobox._pruning.calibration import as_table

# A language model gives millions of numbers for each row, and a few rows show its scale.
_MOST_NUMBERS = 10**7
# Steps of the search for the best constant, for an output whose kind is not known.
_CONSTANT_STEPS = 30
# Its unit of length is an output's spread plus this share of its size, as the spread may be zero.
_UNIT_SHARE = 0.1


class References(NamedTuple):
    """Metrics by name. Both others are empty for a model that computes its loss in `test_step`."""

    model: dict[str, float]
    constant: dict[str, float]
    perfect: dict[str, float]


def outputs_for(model: keras.Model, batches: list[Batch]) -> Iterator[Any]:
    for batch in batches:
        if type(model).evaluate is keras.Model.evaluate or has_preprocessor(model):
            with inference():
                outputs = model(to_tensors(batch.x))
        else:  # Its `evaluate` may prepare the inputs, as its `predict` then does too.
            outputs = to_tensors(predict(model, batch, batch.size))
        yield outputs


class Outputs:
    """What a model gives for some batches, in the form that its loss and metrics take.

    Attributes:
        batches: The first of those given, as many as there is room for the outputs of.
    """

    def __init__(self, model: keras.Model, batches: list[Batch]) -> None:
        self._model, self._nests = model, []
        for nest in outputs_for(model, batches):
            self._nests.append(nest)
            if sum(math.prod(own.shape) for own in keras.tree.flatten(self._nests)) > _MOST_NUMBERS:
                break
        self.batches = batches[: len(self._nests)]
        self.names = output_names(model, self._nests[0])
        self.arrays = [list(map(to_numpy, keras.tree.flatten(nest))) for nest in self._nests]

    def heads(self) -> dict[int, Head | None]:
        """The kind of each output that has labels, by its index and in the labels' order."""
        labels = [keras.tree.flatten(batch.y) for batch in self.batches]
        return {
            place: recognise(
                [flat[index] for flat in labels], [flat[place] for flat in self.arrays]
            )
            for index, place in enumerate(label_places(self.batches[0].y, self.names) or [])
        }

    def are_classes(self, heads: dict[int, Head | None]) -> bool:
        """Whether each output is the class of a whole row, which a small change leaves as it is."""
        are_classes = all(isinstance(head, Classes | Flags) for head in heads.values())
        are_whole_rows = all(array.ndim == 2 for array in self.arrays[0])
        return bool(heads) and are_classes and are_whole_rows

    @property
    def structure(self) -> Any:
        return keras.tree.map_structure(lambda _: 0, self._nests[0])

    def decide_the_scores(self) -> bool:
        """Whether `evaluate` goes by what `predict` gives, with no masks or `add_loss` terms."""
        model, kind = self._model, type(self._model)
        names = ["test_step", "predict_step"]
        names += [] if has_preprocessor(model) else ["evaluate", "predict"]
        if any(getattr(kind, name) is not getattr(keras.Model, name) for name in names):
            return False
        if has_state(model) or any(array.ndim != 2 for array in self.arrays[0]):
            return False
        model(to_tensors(self.batches[0].x))
        return len(model.losses) == sum(w.regularizer is not None for w in model.trainable_weights)

    def references(self, batches: list[Batch], heads: dict[int, Head | None]) -> References:
        """For these outputs' own `batches`, or the same with other labels."""
        batches = batches[: len(self.batches)]

        def perfect(batch: Batch, outputs: list[np.ndarray]) -> list[np.ndarray]:
            exact = list(outputs)
            flat_labels = keras.tree.flatten(batch.y)
            for (place, head), labels in zip(heads.items(), flat_labels, strict=False):
                if head is not None:
                    exact[place] = head.perfect(labels, outputs[place].shape)
            return exact

        # `add_loss` terms stay those of this call, so they cancel in any difference.
        self._model(to_tensors(batches[0].x))
        try:
            own = self._metrics(batches, lambda batch, outputs: outputs)
        except Exception:
            if type(self._model).test_step is keras.Model.test_step:
                raise
            return References({}, {}, {})  # Only its `test_step` knows how to score it.
        constants = self._constants(batches[0], heads)
        constant = self._metrics(batches, lambda batch, outputs: constants)
        return References(own, constant, self._metrics(batches, perfect))

    def _in_place_of(self, index: int, values: list[Any]) -> Any:
        return in_place_of(self._nests[index], values)

    def _metrics(
        self, batches: list[Batch], change: Callable[[Batch, list[np.ndarray]], list[np.ndarray]]
    ) -> dict[str, float]:
        self._model.reset_metrics()
        losses = []
        for index, batch in enumerate(batches):
            x, y, sample_weight = to_tensors(batch)
            outputs = self._in_place_of(index, change(batch, self.arrays[index]))
            losses.append(as_number(self._model.compute_loss(x, y, outputs, sample_weight)))
            logs = self._model.compute_metrics(x, y, outputs, sample_weight)
        loss = np.average(losses, weights=[batch.size for batch in batches])
        return {name: as_number(value) for name, value in logs.items()} | {"loss": float(loss)}

    def _constants(self, batch: Batch, heads: dict[int, Head | None]) -> list[np.ndarray]:
        tables = [
            np.concatenate(list(map(as_table, own))) for own in zip(*self.arrays, strict=True)
        ]
        constants = [table.mean(axis=0) for table in tables]
        for place, head in heads.items():
            if head is not None:
                constants[place] = head.constant(tables[place])
        for place, table in enumerate(tables):
            if heads.get(place) is None and table.dtype.kind == "f" and table.std() > 0:
                constants[place] = self._best_constant(batch, constants, place, table)
        return constants

    def _best_constant(
        self, batch: Batch, constants: list[np.ndarray], place: int, table: np.ndarray
    ) -> np.ndarray:
        """The mean output can be a very poor constant: a mean scale is far too narrow, say."""
        from scipy.optimize import minimize

        x, y, sample_weight = to_tensors(batch)
        start = constants[place]
        unit = table.std(axis=0) + _UNIT_SHARE * abs(start)

        def loss(constant: list[Any]) -> Any:
            outputs = self._in_place_of(0, [*constants[:place], *constant, *constants[place + 1 :]])
            return self._model.compute_loss(x, y, outputs, sample_weight)

        def loss_and_slope(steps: np.ndarray) -> tuple[float, np.ndarray]:
            constant = [keras.ops.convert_to_tensor(start + unit * steps, "float32")]
            value = as_number(loss(constant))
            (slope,) = gradient(loss, constant)
            if np.isfinite(value) and np.isfinite(slope).all():
                return value, (slope * unit).astype(float)
            return 2 * abs(at_start) + 1, np.zeros(len(steps))  # Sends the line search back.

        at_start = as_number(loss([start]))
        if as_number(loss([start + unit])) == at_start:
            return start  # The loss does not read this output.
        options = {"maxfun": _CONSTANT_STEPS}
        found = minimize(
            loss_and_slope, np.zeros_like(start), jac=True, method="L-BFGS-B", options=options
        )
        return start + unit * found.x
