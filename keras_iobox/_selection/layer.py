"""IOW-FI as a Keras layer."""

import warnings
from collections.abc import Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Any, Literal

import keras
import numpy as np

from keras_iobox._arguments import check_integer
from keras_iobox._data import stream, to_numpy
from keras_iobox._graph.graph import Entry, Graph
from keras_iobox._graph.layers import Kernel, kernels
from keras_iobox._keras_internals.layers import untrack
from keras_iobox._methods import box
from keras_iobox._methods.importance import Evidence
from keras_iobox._selection.posterior import Posterior, SwitchPoint
from keras_iobox._selection.search import switch
from keras_iobox._selection.select import Data, Selection, no_signal, select
from keras_iobox._selection.settings import Settings
from keras_iobox._selection.table import check_shape, is_foreign_frame, to_pandas
from keras_iobox._training.results import BoxResult

if TYPE_CHECKING:
    import pandas as pd

# After these, column i is still input i.
_COLUMNWISE = (
    keras.layers.BatchNormalization,
    keras.layers.Dropout,
    keras.layers.GaussianNoise,
    keras.layers.Normalization,
    keras.layers.Rescaling,
)


@keras.saving.register_keras_serializable(package="keras_iobox")
class IOWFI(keras.Layer):
    """Passes on only the input columns that matter, by position, in their original order.

    Call `adapt` first. A saved model that holds this layer needs `import keras_iobox` to load.

    Args:
        num_features: How many columns to keep. By default, as many as it takes to predict
            held-out rows as well as all columns do.
        tolerance: How much held-out AUC or R2 to give up for fewer columns, such as 0.01.
        lam: The paper's lambda, from 0 to 1. A feature scores `1 - lam` times its share of weights
            outside the box, less `lam` times its share inside. It shifts all scores alike.
        switch_point: A `SwitchPoint`, to change the model or the MCMC settings.
        task: `"auto"` takes numbers as ordered, unless the table shows that they name classes.
        seed: The same seed gives the same columns.

    Attributes:
        indices: The chosen columns' positions.
        scores: Every input column's IOW-FI score.
        feature_names: Every input column's name, if they had names; see also `selected_names`.
        posterior: The switch point's `Posterior`. None with `num_features`, and not saved.
        report: As `IOWFISelector.report_`, after `adapt`. Not saved.
        curve: As `IOWFISelector.curve_`, after `adapt`. Not saved.

    Example:

    ```python
    select = iobox.IOWFI()
    select.adapt(x, y)
    model = keras.Sequential([keras.Input((x.shape[1],)), select, keras.layers.Dense(1)])
    ```
    """

    def __init__(
        self,
        num_features: int | None = None,
        *,
        tolerance: float = 0.0,
        lam: float = 0.5,
        switch_point: SwitchPoint | None = None,
        task: Literal["auto", "classification", "regression"] = "auto",
        seed: int | None = 0,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if seed is not None:
            check_integer("seed", seed, 0)
        self._settings = Settings(num_features, lam, switch_point, task, tolerance).check(
            "num_features"
        )
        self.seed = seed
        self.supports_masking = True
        self.scores: np.ndarray | None = None
        self.feature_names: tuple[str, ...] | None = None
        self.posterior: Posterior | None = None
        self.report: pd.DataFrame | None = None
        self.curve: pd.DataFrame | None = None
        self._indices: keras.Variable | None = None

    def adapt(
        self,
        x: Any,
        y: Any = None,
        sample_weight: Any = None,
        *,
        cv: Any = None,
        groups: Any = None,
    ) -> None:
        """Choose the columns from numeric data: an array, a DataFrame, a sparse matrix, or a
        finite dataset of `(x, y)` batches. Gaps are allowed. `cv` and `groups`, the rows'
        subjects, are as for `IOWFISelector`."""
        x = to_pandas(x) if is_foreign_frame(x) else x
        if y is None and not hasattr(x, "shape"):
            x, y, sample_weight = _gather(x)
        x, y = (to_numpy(part) if keras.ops.is_tensor(part) else part for part in (x, y))
        names = getattr(x, "columns", None)
        x = _numeric(x)
        if self.built and self.scores is not None and x.shape[1] != len(self.scores):
            raise ValueError(
                f"This layer is built for {len(self.scores)} columns, but `x` has {x.shape[1]}. "
                "Adapt a new IOWFI layer, and build a new model on it."
            )
        rng = np.random.default_rng(self.seed)
        selection = select(Data(x, y, sample_weight, cv, groups), self._settings, rng)
        self._adopt(selection, names)
        if not selection.has_signal:
            warnings.warn(no_signal(self._settings.count), stacklevel=2)

    @classmethod
    def from_model(
        cls,
        model: keras.Model,
        result: BoxResult,
        *,
        feature_names: Sequence[str] | None = None,
        **kwargs: Any,
    ) -> IOWFI:
        """Score the inputs by your own model's boxed first layer, as the paper does.

        Args:
            model: A model whose first Dense layer was trained with `InOutBoxCallback`.
            result: That callback's `result`.
            feature_names: The input columns' names.
            **kwargs: As for `IOWFI`.
        """
        layer = cls(**kwargs)
        if layer._settings.tolerance:
            raise ValueError(
                "`tolerance` is measured on held-out rows, and `from_model` sees none. Pass "
                "`num_features`, or use `adapt(x, y)`."
            )
        kernel = _boxed_input_kernel(model, result)
        weights, count = to_numpy(kernel.variable), kernel.variable.shape[0]
        if not np.array_equal(box.project(weights, result.p1, result.p2), weights):
            raise ValueError(
                f"{kernel.name} has weights between p2 and p1, so `result` is not from this "
                "model's last fit. Fit it with InOutBoxCallback, and pass that callback's result."
            )
        if feature_names is not None and len(feature_names) != count:
            raise ValueError(
                f"The model has {count} inputs, but {len(feature_names)} `feature_names` were "
                "given. Pass one name for each input."
            )
        evidence = Evidence.from_kernel(weights, result.p1, result.p2, np.arange(count), count)
        settings, rng = layer._settings, np.random.default_rng(layer.seed)
        settings.check_count(count, required=0)
        support, posterior = switch(evidence, settings, rng, unwanted=np.array([]))
        layer._adopt(Selection(support, evidence.scores(settings.lam), posterior), feature_names)
        return layer

    def _adopt(self, selection: Selection, names: Any) -> None:
        indices = np.flatnonzero(selection.support)
        if not indices.size:
            raise ValueError(no_signal(None))
        if self._indices is not None and self._indices.shape != indices.shape:
            if self.built:
                raise ValueError(
                    f"This layer is built to give {self._indices.shape[0]} columns, but the new "
                    f"data gives {len(indices)}. Adapt a new IOWFI layer and build a new model on "
                    "it, or fix the width with `num_features`."
                )
            untrack(self, self._indices)
            self._indices = None
        if self._indices is None:
            # A variable, so that compiled functions see a second `adapt`.
            self._indices = self.add_weight(
                indices.shape, "zeros", "int", trainable=False, name="indices"
            )
        self._indices.assign(indices)
        self.scores, self.posterior = selection.scores, selection.posterior
        self.report, self.curve = selection.report, selection.curve
        self.feature_names = None if names is None else tuple(map(str, names))

    def _adapted(self) -> keras.Variable:
        if self._indices is None:
            raise RuntimeError(
                f"The IOWFI layer {self.name!r} has not chosen its columns yet. "
                "Call `adapt(x, y)` before you use it or put it in a model."
            )
        return self._indices

    @property
    def indices(self) -> np.ndarray | None:
        return None if self._indices is None else to_numpy(self._indices).astype(int)

    @property
    def selected_names(self) -> list[str] | None:
        if self.feature_names is None:
            return None
        return [self.feature_names[index] for index in to_numpy(self._adapted())]

    def build(self, input_shape: tuple[int | None, ...]) -> None:
        self._adapted()
        assert self.scores is not None
        self.input_spec = keras.InputSpec(min_ndim=2, axes={-1: len(self.scores)})

    def call(self, inputs: Any) -> Any:
        return keras.ops.take(inputs, self._indices, axis=-1)

    def compute_output_shape(self, input_shape: tuple[int | None, ...]) -> tuple[int | None, ...]:
        return (*input_shape[:-1], self._adapted().shape[0])

    def get_config(self) -> dict[str, Any]:
        settings = self._settings
        config = {
            **super().get_config(),
            "num_features": settings.count,
            "tolerance": settings.tolerance,
            "lam": settings.lam,
            "switch_point": settings.switch_point and asdict(settings.switch_point),
            "task": settings.task,
            "seed": self.seed,
        }
        if self.scores is not None:
            config["adapted"] = {
                "indices": to_numpy(self._indices).tolist(),
                "scores": self.scores.tolist(),
                "names": self.feature_names and list(self.feature_names),
            }
        return config

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> IOWFI:
        config = dict(config)
        adapted, switch_point = config.pop("adapted", None), config.pop("switch_point")
        layer = cls(switch_point=switch_point and SwitchPoint(**switch_point), **config)
        if adapted:
            scores = np.array(adapted["scores"])
            support = np.isin(np.arange(len(scores)), adapted["indices"])
            layer._adopt(Selection(support, scores), adapted["names"])
        return layer


def _gather(data: Any) -> list[Any]:
    batches = list(stream(data)[0])
    return [
        None if part[0] is None else np.concatenate(part) for part in zip(*batches, strict=True)
    ]


def _numeric(x: Any) -> Any:
    import pandas as pd

    x = x if hasattr(x, "shape") else np.asarray(x)
    check_shape(x.shape)
    if isinstance(x, pd.DataFrame) or x.dtype.kind not in "biuf":
        x = pd.DataFrame(x).infer_objects()
        if other := [name for name, dtype in x.dtypes.items() if dtype.kind not in "biuf"]:
            raise ValueError(
                f"The IOWFI layer takes numbers, but the columns {other[:10]} hold text, "
                "categories or dates. Use `IOWFISelector`, which reads those, or encode them first."
            )
    return x


def _boxed_input_kernel(model: keras.Model, result: BoxResult) -> Kernel:
    if not isinstance(result, BoxResult):
        raise ValueError(
            "`result` must be the `result` of an InOutBoxCallback after `fit`. "
            f"Received: {result!r}"
        )
    boxed = [kernel for kernel in kernels(model) if kernel.name in result.kernels]
    graph = Graph(model)
    if len(boxed) == len(result.kernels) == len(graph.inputs) == 1:
        value = graph.inputs[0]
        for step in graph.steps:
            if step.inputs != [value]:
                continue
            if step.operation is boxed[0].layer_path.layer and isinstance(
                step.operation, keras.layers.Dense
            ):
                return boxed[0]
            if isinstance(step.operation, (*_COLUMNWISE, Entry)):
                value = step.outputs[0]
    raise ValueError(
        "`from_model` needs a Sequential or Functional model with one input, read by one boxed "
        f"Dense layer. The boxed kernels are {list(result.kernels)}. Use `adapt(x, y)` instead."
    )
