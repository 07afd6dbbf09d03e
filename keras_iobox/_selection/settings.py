"""The arguments that the layer and the selector share."""

from dataclasses import dataclass

from keras_iobox._arguments import check_between, check_choice, check_integer
from keras_iobox._selection.posterior import SwitchPoint
from keras_iobox._selection.targets import TASKS


@dataclass(frozen=True)
class Settings:
    count: int | None
    lam: float
    switch_point: SwitchPoint | None
    task: str
    tolerance: float

    def check(self, count_name: str) -> Settings:
        if self.count is not None:
            check_integer(count_name, self.count, 1)
        if self.lam != 1:
            check_between("lam", self.lam, 0, 1)
        if not isinstance(self.switch_point, SwitchPoint | None):
            raise ValueError(
                f"`switch_point` must be a `SwitchPoint` or None. Received: {self.switch_point!r}"
            )
        check_choice("task", self.task, TASKS)
        check_between("tolerance", self.tolerance, 0, 1)
        if self.tolerance and self.count is not None:
            raise ValueError(
                f"`tolerance={self.tolerance}` and `{count_name}={self.count}` both decide how "
                "many features to keep. Pass only one of them."
            )
        return self

    def check_count(self, available: int, required: int) -> None:
        if self.count is not None and not required <= self.count <= available:
            raise ValueError(
                f"{self.count} features were asked for, but there are {available} feature(s), of "
                f"which {required} must stay. Ask for a number from {max(required, 1)} to "
                f"{available}."
            )
