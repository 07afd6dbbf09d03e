"""Quantization-aware training."""

import warnings
import weakref
from typing import Any, NamedTuple

import keras
import numpy as np

from keras_iobox._arguments import check_choice
from keras_iobox._data import Batch, has_preprocessor, is_text, to_numpy
from keras_iobox._device import measuring, unit_rules  # noqa: F401  (fills the table of rules)
from keras_iobox._device.corrections import even_out_channels, fold_large_gains
from keras_iobox._device.layers import RoundWeights
from keras_iobox._device.ranges import channel_ranges, in_float, infer, is_aware, set_ranges
from keras_iobox._device.rounding_points import with_rounding
from keras_iobox._graph.copying import compile_like
from keras_iobox._graph.graph import is_plain_graph
from keras_iobox._graph.layers import LayerChoice, as_choice, chosen
from keras_iobox._graph.probes import inference
from keras_iobox._graph.surgery import check_built_and_finite
from keras_iobox._keras_internals.optimizers import leaf_optimizers
from keras_iobox._pruning.calibration import Calibration, float_outputs

# The rms difference between a model and its unrounded copy, over the output's rms. A copy of a
# half-precision model computes in float32, which explains this much.
_TOLERANCE = 5e-2
# At the rate that trained it, a network whose normalization is frozen loses what it has learned.
_LEARNING_RATE_SHARE = 0.1
_TRAINING_METHODS = ("compile", "compute_loss", "compute_metrics", "train_step", "test_step")

# Rows on which `export` checks a model's file. They are the user's data, so no file holds them.
checking_rows: weakref.WeakKeyDictionary[keras.Model, list[Batch]] = weakref.WeakKeyDictionary()


class Aware(NamedTuple):
    """A quantization-aware model, and by name why some of its layers compute in float."""

    model: keras.Model
    skipped: dict[str, str]


def quantize_aware(
    model: keras.Model,
    data: Any,
    *,
    weight_bits: int = 8,
    layers: LayerChoice = None,
    verbose: int = 1,
) -> keras.Model:
    """A new model that computes what its integer file will. Train it with `fit`, then `export` it.

    Kernels are rounded with a step for each output channel, and activations to 256 levels wherever
    LiteRT rounds them. BatchNormalization is folded in, and once trained keeps its statistics.
    Nested models and custom blocks are unfolded, and very wide channels are scaled down. Zeros,
    shared values and frozen layers carry over. If `model` is compiled, so is the result, with a
    fresh optimizer at a tenth of the learning rate. `model` is left as it is.

    Args:
        model: A built model.
        data: Some hundreds of inputs, in any form that `fit` takes. They set the first ranges of
            the activations, which then follow the training batches.
        weight_bits: From 2 to 8. The file holds int8 in any case: fewer levels compress better,
            and are no faster.
        layers: The layers to quantize: layers, names, or a function from a layer to True or False.
            The others stay in float. By default, all that can be.
        verbose: 1 prints which layers stay in float and why, and how far rounding moves the
            outputs.

    Example:

    ```python
    aware = iobox.quantize_aware(model, x)
    aware.fit(x, y, epochs=3)
    iobox.export(aware, "model.tflite")
    ```
    """
    check_built_and_finite(model)
    check_choice("weight_bits", weight_bits, range(2, 9))
    if is_aware(model):
        raise ValueError(
            f"The model {model.name!r} is quantization-aware already. Pass the float model, or "
            "go on to `fit` and `export` this one."
        )
    _check_trains_plainly(model)
    choice = as_choice(layers)
    wanted = None if choice is None else chosen(model, choice)
    calibration = calibration_for(model, data)
    aware, skipped = unrounded_copy(model, calibration.batches[0], int(weight_bits), wanted)
    count = sum(isinstance(own, RoundWeights) and not own.only_scales for own in aware.layers)
    if not count:
        raise ValueError(
            f"No layer with weights in the model {model.name!r} can be quantized. It takes a "
            f"dense or convolutional layer that `layers` includes. Left in float: {skipped}"
        )
    even_out_channels(aware, calibration.batches)
    fold_large_gains(aware)
    set_ranges(channel_ranges(aware, calibration.batches))
    checking_rows[aware] = calibration.withheld
    if model.compiled:
        _compile_for_fine_tuning(aware, model)
    if verbose:
        print(f"{model.name}: {count} layers with {weight_bits}-bit weights")
        for name, reason in skipped.items():
            print(f"  skipped {name}: {reason}")
        outputs = (measuring.model_outputs(own, calibration.withheld) for own in (model, aware))
        error = measuring.agreement(*outputs).error
        print(f"  before training, outputs are off by {error:.2f} of their standard deviation")
    return aware


def _compile_for_fine_tuning(aware: keras.Model, model: keras.Model) -> None:
    compile_like(aware, model)
    for optimizer in leaf_optimizers(aware.optimizer) if aware.optimizer else ():
        rate = optimizer.get_config()["learning_rate"]
        if isinstance(rate, float):
            optimizer.learning_rate = rate * _LEARNING_RATE_SHARE
        else:
            warnings.warn(
                f"The learning-rate schedule of the model {model.name!r} starts over in its "
                "quantization-aware copy. To fine-tune, compile the copy with about a tenth of "
                "the schedule's peak.",
                stacklevel=3,
            )


def _check_trains_plainly(model: keras.Model) -> None:
    if is_plain_graph(model):
        return
    for name in _TRAINING_METHODS:
        if getattr(type(model), name) is not getattr(keras.Model, name):
            raise ValueError(
                f"The model {model.name!r} has its own `{name}`, which a quantization-aware copy "
                "would lose. Pass the network inside it, or `keras.Model(model.input, "
                "model.output)`, and train the result in the same way."
            )


def calibration_for(model: keras.Model, data: Any) -> Calibration:
    if has_preprocessor(model) and getattr(model, "preprocessor", None):
        raise ValueError(
            f"The model {model.name!r} has a preprocessor, which an integer file cannot hold. "
            "Set `model.preprocessor = None`, and pass preprocessed data."
        )
    calibration = Calibration(model, data, withhold=True, rng=np.random.default_rng(0))
    if any(map(is_text, keras.tree.flatten(calibration.batches[0].x))):
        raise ValueError(
            "`data` holds text, which an integer file cannot take. Pass the part of the model "
            "that follows the text's preprocessing, and numbers for it."
        )
    return calibration


def unrounded_copy(
    model: keras.Model, batch: Batch, bits: int = 8, wanted: set[int] | None = None
) -> Aware:
    """The model with rounding layers, checked to compute the same while they are switched off."""
    aware, skipped = with_rounding(model, batch.x, bits, wanted)
    with inference(), in_float(aware):
        before, after = (float_outputs(infer(own, batch)) for own in (model, aware))
    for old, new in zip(map(to_numpy, before), map(to_numpy, after), strict=True):
        if np.linalg.norm(new - old) > _TOLERANCE * np.linalg.norm(old):
            raise ValueError(
                f"The model {model.name!r} gives other outputs once its layers are copied and its "
                "blocks unfolded. It may draw random numbers in inference, or have a layer whose "
                "`get_config` leaves out a setting."
            )
    return Aware(aware, skipped)
