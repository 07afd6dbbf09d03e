"""The layers at the two ends of a unit: those that make it, and those that read it."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

import keras
import numpy as np

from keras_iobox._data import to_numpy
from keras_iobox._graph.geometry import Geometry
from keras_iobox._graph.graph import Step
from keras_iobox._graph.probes import Tap, on_input
from keras_iobox._keras_internals.layers import on_state


@dataclass(frozen=True, eq=False)
class Producer:
    """A layer that makes units.

    Attributes:
        tap: Reaches the units' pre-activations, or a custom layer's outputs. Each unit fills
            `span` channels there, along `axis`.
    """

    layer: keras.Layer
    slots: np.ndarray
    tap: Tap
    axis: int = -1
    span: int = 1


@dataclass(eq=False)
class Reader:
    """A kernel that multiplies its layer's input channels.

    Attributes:
        slots: The slot of each input channel.
        outputs: The slot of each column of the matrix, if those can be removed.
        offset: A variable that shifts each column's result, by `offset_sign` times its value.
        steps: The calls in which the layer runs.
    """

    geometry: Geometry
    slots: np.ndarray
    outputs: np.ndarray | None = None
    offset: keras.Variable | None = None
    offset_sign: int = 1
    steps: list[Step] = field(default_factory=list)

    @property
    def layer(self) -> keras.Layer:
        return self.geometry.layer

    @property
    def kernel(self) -> keras.Variable:
        return self.geometry.kernel

    @property
    def absorbs_constants(self) -> bool:
        """Whether the offset can stand in for an input channel that is constant."""
        return self.offset is not None and self.geometry.shifts_evenly

    def tap(self, change: Callable[[Any], Any]) -> AbstractContextManager:
        return (on_state if self.geometry.reads_states else on_input)(self.layer, change)

    def mask(self, channels: np.ndarray) -> np.ndarray | None:
        """Marks the weights that read the marked input `channels`. None if there are none."""
        if not channels.any():
            return None
        shape = self.geometry.matrix(np.empty(self.kernel.shape, bool)).shape
        return self.geometry.kernel_from(np.broadcast_to(channels[:, None], shape))

    def matrix(self) -> np.ndarray:
        """The present weights, with shape (taps, input channels, outputs)."""
        return self.geometry.matrix(to_numpy(self.kernel))
