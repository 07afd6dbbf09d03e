"""A stage as a Keras callback."""

from typing import Any

import keras

from keras_iobox._keras_internals.fit import calling_list
from keras_iobox._training.coordinator import Coordinator
from keras_iobox._training.results import StageResult
from keras_iobox._training.stage import Stage


class StageCallback[Result: StageResult](Stage[Result], keras.callbacks.Callback):
    """Hands itself to the fit's coordinator, which calls the methods of `Stage`."""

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
    def verbosity(self) -> int:
        of_fit = (self.params or {}).get("verbose", 0)
        return int(of_fit) if self.verbose == "auto" and of_fit != "auto" else super().verbosity
