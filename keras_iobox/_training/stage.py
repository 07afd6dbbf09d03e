"""What a stage must say. It says only what to do; the runner says when."""

import math
from typing import Any, ClassVar

import keras

from keras_iobox._arguments import check_between, check_choice, check_integer
from keras_iobox._graph.layers import Kernel, LayerChoice, as_choice, chosen, walk
from keras_iobox._training.results import StageResult
from keras_iobox._training.state import FitState


class Stage[Result: StageResult]:
    """One method of compression, which changes the model once, at a point of the fit.

    Attributes:
        result: What the stage found in the last fit; None until it has been applied.
    """

    # Stages that are left to the schedule run in rising order.
    order: ClassVar[int]
    # A gradual stage ramps from `start_from_epoch` to `end_epoch`, and is applied at the latter.
    is_gradual: ClassVar[bool] = False

    def __init__(
        self,
        layers: LayerChoice,
        start_from_epoch: int | None,
        verbose: int | str,
        end_epoch: float | None = None,
    ) -> None:
        super().__init__()
        if start_from_epoch is not None:
            check_integer("start_from_epoch", start_from_epoch, 0)
        if end_epoch is not None:
            check_between("end_epoch", end_epoch, start_from_epoch or 0, math.inf)
        check_choice("verbose", verbose, ("auto", 0, 1, 2))
        self.layers = as_choice(layers)
        self.start_from_epoch, self.end_epoch = start_from_epoch, end_epoch
        self.verbose = verbose
        self.result: Result | None = None
        # What `ramp` has fixed so far, as JSON data. A fit that carries on is given it back.
        self.ramp_state: dict[str, Any] = {}

    @property
    def moments(self) -> tuple[float | None, ...]:
        """The epochs that the user fixed, or None for each that the schedule is to choose."""
        if self.is_gradual:
            return self.start_from_epoch, self.end_epoch
        return (self.start_from_epoch,)

    @property
    def settings(self) -> tuple[Any, ...]:
        """The arguments that decide how the model ends up, other than `layers`."""
        raise NotImplementedError

    @property
    def verbosity(self) -> int:
        return 1 if self.verbose == "auto" else int(self.verbose)

    def signature(self, model: keras.Model) -> str:
        """The same for stages that compress alike, in any fit and on any copy of the model."""
        positions = None
        if self.layers is not None:
            wanted = chosen(model, self.layers)
            positions = [i for i, found in enumerate(walk(model)) if id(found.layer) in wanted]
        return f"{type(self).__name__}{(*self.settings, positions)}"

    def prepare(self, fit: FitState) -> list[Kernel]:
        """Check everything, before training starts, and change nothing. Gives its kernels."""
        raise NotImplementedError

    def is_met(self, fit: FitState) -> bool:
        """Whether the model came to this fit as compressed as the stage would leave it."""
        return False

    def ramp(self, fit: FitState, progress: float, gained: float) -> None:
        """Called every few steps until `apply`. `progress` has just risen by `gained`, toward 1."""

    def apply(self, fit: FitState) -> Result:
        raise NotImplementedError

    def update(self, fit: FitState, is_ending: bool) -> None:
        """Called every few steps after `apply`; with `is_ending` in the fit's last steps."""

    def resume(self, fit: FitState, result: Result) -> None:
        """Carry on from a backup, or an earlier fit, that ended after `apply` gave `result`."""
