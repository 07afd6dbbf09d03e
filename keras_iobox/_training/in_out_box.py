"""The box as a Keras constraint."""

import math
from typing import Any

import keras

from keras_iobox._arguments import check_between
from keras_iobox._projections.box import Box


@keras.saving.register_keras_serializable(package="keras_iobox")
class InOutBox(keras.constraints.Constraint):
    """Keeps weights out of the gap `p2 < |w| < p1`, by moving each to the nearer edge.

    A model saved with this constraint needs `import keras_iobox` to load. `InOutBoxCallback`
    finds the bounds for you and leaves nothing on the model.

    Args:
        p1: The outer bound.
        p2: The inner bound, from 0 to `p1`.

    Example:

    ```python
    keras.layers.Dense(30, kernel_constraint=iobox.InOutBox(p1=0.006, p2=0.0046))
    ```
    """

    def __init__(self, p1: float, p2: float) -> None:
        check_between("p1", p1, 0, math.inf)
        check_between("p2", p2, 0, math.inf)
        if p2 > p1:
            raise ValueError(
                f"The inner bound `p2` must not exceed the outer bound `p1`. Received: p1={p1}, "
                f"p2={p2}. Swap them."
            )
        self.p1, self.p2 = float(p1), float(p2)

    def __call__(self, w: Any) -> Any:
        return Box(self.p1, self.p2).project(None, keras.ops.convert_to_tensor(w))

    def get_config(self) -> dict[str, float]:
        return {"p1": self.p1, "p2": self.p2}
