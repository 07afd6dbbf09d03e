"""The base of the callbacks. A stage only says what to do; the coordinator says when."""

import math
from typing import Any, ClassVar, Generic, TypeVar

import keras

from keras_iobox._arguments import check_between, check_choice, check_integer
from keras_iobox._graph.layers import LayerChoice, as_choice, chosen, walk
from keras_iobox._keras_internals.fit import calling_list
from keras_iobox._training.coordinator import Coordinator
from keras_iobox._training.results import StageResult
from keras_iobox._training.state import FitState

Result = TypeVar("Result", bound=StageResult)


class Stage(keras.callbacks.Callback, Generic[Result]):
    """A callback that changes the model once, at a point of the fit.

    Attributes:
        result: What the stage found in the last fit; None until it has been applied.
    """

    order: ClassVar[int]

    def __init__(
        self, layers: LayerChoice, start_from_epoch: int | None, verbose: int | str
    ) -> None:
        super().__init__()
        if start_from_epoch is not None:
            check_integer("start_from_epoch", start_from_epoch, 0)
        check_choice("verbose", verbose, ("auto", 0, 1, 2))
        self.layers = as_choice(layers)
        self.start_from_epoch = start_from_epoch
        self.verbose = verbose
        self.result: Result | None = None
        # What `lead_up` has fixed so far, as JSON data. A fit that carries on is given it back.
        self.progress: dict[str, Any] = {}

    def set_model(self, model: keras.Model) -> None:
        super().set_model(model)
        if (callbacks := calling_list(self)) is not None:
            Coordinator.enlist(self, callbacks)

    def on_train_begin(self, logs: dict[str, Any] | None = None) -> None:
        if calling_list(self) is None:
            raise RuntimeError(
                f"{type(self).__name__} was called by hand. "
                "Pass it to `model.fit(..., callbacks=[...])`."
            )

    @property
    def moments(self) -> tuple[float | None, ...]:
        """The epochs that the user fixed, or None for each that the schedule is to choose."""
        return (self.start_from_epoch,)

    @property
    def settings(self) -> tuple[Any, ...]:
        """The arguments that decide how the model ends up, other than `layers`."""
        raise NotImplementedError

    def signature(self, model: keras.Model) -> str:
        """The same for stages that compress alike, in any fit and on any copy of the model."""
        positions = None
        if self.layers is not None:
            wanted = chosen(model, self.layers)
            positions = [i for i, place in enumerate(walk(model)) if id(place.layer) in wanted]
        return f"{type(self).__name__}{(*self.settings, positions)}"

    @property
    def verbosity(self) -> int:
        verbose = self.params.get("verbose", 0) if self.verbose == "auto" else self.verbose
        return 1 if verbose == "auto" else int(verbose)

    def prepare(self, fit: FitState) -> None:
        """Check everything, before training starts, and change nothing."""
        raise NotImplementedError

    def is_met(self, fit: FitState) -> bool:
        """Whether the model came to this fit as compressed as the stage would leave it."""
        return False

    def lead_up(self, fit: FitState, done: float, share: float) -> None:
        """Called every few steps until `apply`. Of that time, `done` has passed; `share` is new."""

    def apply(self, fit: FitState) -> Result:
        raise NotImplementedError

    def follow(self, fit: FitState, finale: bool) -> None:
        """Called every few steps after `apply`; with `finale` in the fit's last steps."""

    def resume(self, fit: FitState, result: Result) -> None:
        """Carry on from a backup, or an earlier fit, that ended after `apply` gave `result`."""


class GradualStage(Stage[Result]):
    """A stage that changes the model bit by bit in `lead_up`, from one epoch to another."""

    def __init__(
        self,
        layers: LayerChoice,
        start_from_epoch: int | None,
        end_epoch: float | None,
        verbose: int | str,
    ) -> None:
        super().__init__(layers, start_from_epoch, verbose)
        if end_epoch is not None:
            check_between("end_epoch", end_epoch, start_from_epoch or 0, math.inf)
        self.end_epoch = end_epoch

    @property
    def moments(self) -> tuple[float | None, ...]:
        return self.start_from_epoch, self.end_epoch
