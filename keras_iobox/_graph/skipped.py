"""The layer that is left where a block's own code calls one that is no longer needed."""

from typing import Any

import keras
from keras import ops


@keras.saving.register_keras_serializable("keras_iobox")
class Skipped(keras.Layer):
    """Gives the same at every position of its first input, with no work. Saved files name it.

    Args:
        argument: The name by which the block may pass that input.
        position_axes: How many of its first axes the output has too.
        shape: The output's other axes.
        use_bias: Whether it gives a weight of that shape. If not, nothing needs its zeros.
        passes_mask: Whether the output has the input's mask.
    """

    def __init__(
        self,
        argument: str,
        position_axes: int,
        shape: list[int],
        use_bias: bool,
        passes_mask: bool,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.argument, self.position_axes, self.shape = argument, position_axes, tuple(shape)
        self.bias = self.add_weight(self.shape, "zeros", name="bias") if use_bias else None
        self.supports_masking = passes_mask
        self.built = True

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Takes whatever the layer before it did. KerasHub's attention hands its cache back."""
        if kwargs.get("return_attention_scores"):
            raise ValueError(
                f"The attention layer {self.name!r} was removed as a whole, so it has no scores. "
                "To keep it, leave it out of `layers=` when you remove units."
            )
        outputs = super().__call__(args[0] if args else kwargs[self.argument])
        return outputs if kwargs.get("cache") is None else (outputs, kwargs["cache"])

    def call(self, inputs: Any) -> Any:
        values = ops.zeros(self.shape) if self.bias is None else self.bias
        shape = self.compute_output_shape(ops.shape(inputs))
        return ops.broadcast_to(ops.cast(values, self.compute_dtype), shape)

    def compute_output_shape(self, input_shape: Any) -> tuple:
        return (*input_shape[: self.position_axes], *self.shape)

    def compute_mask(self, inputs: Any, previous_mask: Any = None) -> Any:
        return previous_mask if self.supports_masking else None

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {
            "argument": self.argument,
            "position_axes": self.position_axes,
            "shape": list(self.shape),
            "use_bias": self.bias is not None,
            "passes_mask": self.supports_masking,
        }
