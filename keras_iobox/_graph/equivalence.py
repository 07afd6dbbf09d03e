"""Checking on random inputs that a copy computes what its model does, and that a rule is true."""

import functools
import itertools
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import keras
import numpy as np
from keras import layers

from keras_iobox._data import fixed_batch_size, map_arrays, to_numpy, to_tensors
from keras_iobox._graph.geometry import Geometry
from keras_iobox._graph.graph import Step
from keras_iobox._graph.layers import parts, walk
from keras_iobox._graph.probes import inference, together
from keras_iobox._keras_internals.layers import on_call, without_cell_dropout

# The rms difference that rounding may explain, over the output's rms. A GPU's matrix products keep
# 10 bits, half precision keeps 8, and normalizing over a few rows magnifies either.
_TOLERANCE, _LOOSE_TOLERANCE = 5e-3, 5e-2
_NEGLIGIBLE = 1e-6  # For an output that is all zeros.
# A layer that samples differs from itself too. Over a few rows, that varies by about this factor.
_NOISE_MARGIN = 3
_PROBE_ROWS = 4  # BatchNormalization in training needs several.
# For axes of unknown length: enough for a deep CNN's poolings, or few enough for any text model.
_PROBE_SIZES = (96, 8)

_REAL_INPUTS: weakref.WeakKeyDictionary[keras.Model, Any] = weakref.WeakKeyDictionary()

_DROPOUTS = (layers.Dropout, layers.GaussianDropout)
_NOISE = (*_DROPOUTS, layers.AlphaDropout, layers.GaussianNoise)


def without_noise(model: keras.Model, dropped: bool = False) -> AbstractContextManager:
    """Make the stock noise layers pass everything on, or with `dropped`, drop everything."""

    def passing(call: Any, inputs: Any, **options: Any) -> Any:
        return inputs

    def dropping(call: Any, inputs: Any, **options: Any) -> Any:
        return inputs * 0

    noisy = (place.layer for place in walk(model) if isinstance(place.layer, _NOISE))
    probes = [
        on_call(layer, dropping if dropped and isinstance(layer, _DROPOUTS) else passing)
        for layer in noisy
    ]
    recurrent = (place.layer for place in walk(model) if isinstance(place.layer, layers.RNN))
    return together([*probes, *map(without_cell_dropout, recurrent)])


def probe_inputs(model: keras.Model) -> Any:
    """Random inputs like those that a model declares or was built for; None if it rejects them."""
    rng = np.random.default_rng(0)

    def probe(size: int, declared: keras.KerasTensor) -> np.ndarray:
        shape = [declared.shape[0] or _PROBE_ROWS, *(n or size for n in declared.shape[1:])]
        if declared.dtype == "string":
            return np.full(shape, "a")
        # Zeros and ones are valid ids too, and half of them are padding.
        return rng.integers(2, size=shape).astype(declared.dtype)

    is_declared = bool(getattr(model, "inputs", None))
    for declared in [_declared_inputs(model)] if is_declared else _guessed_inputs(model):
        for size in _PROBE_SIZES:
            try:
                inputs = keras.tree.map_structure(functools.partial(probe, size), declared)
                for training in (False,) if is_declared else (False, True):
                    _run(model, inputs, training)
            except Exception:  # Each backend and layer has its own exceptions.
                continue
            return inputs
    return real_inputs(model)


def real_inputs(model: keras.Model) -> Any:
    return _REAL_INPUTS.get(model)


def remember_inputs(model: keras.Model, inputs: Any) -> None:
    """Keep a few real rows to try narrow copies on, also if the model rejects made-up ones."""
    rows = slice(fixed_batch_size(model) or _PROBE_ROWS)
    _REAL_INPUTS[model] = map_arrays(lambda array: array[rows].copy(), inputs)


def _declared_inputs(model: keras.Model) -> Any:
    return model.inputs[0] if isinstance(model, keras.Sequential) else model.input


def _guessed_inputs(model: keras.Model) -> Iterator[Any]:
    """A subclassed model records the shapes of its first batch, but no dtypes."""

    def guess(any_rows: bool, dtype: str, shape: Any) -> keras.KerasTensor:
        return keras.KerasTensor((None if any_rows or not shape else shape[0], *shape[1:]), dtype)

    shapes = (model.get_build_config() or {}).get("input_shape")
    if shapes is not None:
        for choice in itertools.product((True, False), ("float32", "int32")):
            yield keras.tree.map_shape_structure(functools.partial(guess, *choice), shapes)


def _run(model: keras.Model, inputs: Any, training: bool, weights: Any = ()) -> list[np.ndarray]:
    with inference(weights), without_noise(model):
        outputs = model(to_tensors(inputs), training=training)
    tensors = (tensor for tensor in keras.tree.flatten(outputs) if tensor is not None)
    return [array for array in map(to_numpy, tensors) if array.dtype.kind in "biuf"]


def tolerance_for(model: keras.Model, training: bool) -> float:
    inside = parts(model)
    halved = any(layer.compute_dtype in ("float16", "bfloat16") for layer in inside)
    normalized = training and any("BatchNorm" in type(layer).__name__ for layer in inside)
    return _LOOSE_TOLERANCE if halved or normalized else _TOLERANCE


def difference(
    model: keras.Model, twin: keras.Model, inputs: Any, training: bool = False, weights: Any = ()
) -> str | None:
    """How the outputs of `twin` differ from those of `model` with `weights`, if they do."""
    expected = functools.partial(_run, model, inputs, training, weights)
    found = _run(twin, inputs, training)
    mismatch = first_mismatch(expected, found, tolerance_for(model, training))
    mode = "training" if training else "inference"
    return None if mismatch is None else f"in {mode}, output {mismatch[0]} {mismatch[1]}"


def first_mismatch(
    expected: Callable[[], list[np.ndarray]], found: list[np.ndarray], tolerance: float
) -> tuple[int, str] | None:
    """Which array differs from `expected()` by more than rounding or sampling, and how."""
    for index, (old, new) in enumerate(zip(expected(), found, strict=True)):
        if old.shape != new.shape:
            return index, f"has the shape {new.shape}, not {old.shape}"
        old, new = (np.nan_to_num(a.astype(float), posinf=0, neginf=0) for a in (old, new))
        change, size = np.linalg.norm(new - old), np.linalg.norm(old)
        if change > tolerance * size + _NEGLIGIBLE:
            noise = np.linalg.norm(np.nan_to_num(expected()[index]) - old)
            if change > _NOISE_MARGIN * noise:
                return index, f"differs by {change / (size or 1):.1%}"
    return None


def check_reads_its_input(geometry: Geometry, step: Step, label: str) -> None:
    """Raise if the weights that a rule says read the first channel matter when that is zero.

    Shapes cannot tell the wrong axis of a square kernel, nor that something precedes the product.
    """
    if len(step.inputs) > 1:
        return
    rng, (declared,) = np.random.default_rng(0), step.inputs
    inputs = rng.normal(size=[size or _PROBE_ROWS for size in declared.shape]).astype("float32")
    inputs[..., 0] = 0
    usual = rng.normal(size=geometry.kernel.shape).astype("float32") / geometry.input_width**0.5
    changed = usual.copy()
    np.moveaxis(changed, geometry.input_axis, 0)[0] += 1

    def output(kernel: np.ndarray) -> np.ndarray:
        with inference([(geometry.kernel, kernel)]):
            return to_numpy(step.run({declared: keras.ops.cast(inputs, declared.dtype)})[0])

    try:
        before, again, after = output(usual), output(usual), output(changed)
    except Exception:  # The layer may need other lengths or values.
        return
    if np.array_equal(before, again) and not np.allclose(before, after, _TOLERANCE, _NEGLIGIBLE):
        raise ValueError(
            f"The rule for {label} says that axis {geometry.input_axis} of {geometry.kernel.path} "
            "multiplies the input's channels, but the weights of a channel that is zero change the "
            "output. Check `input_axis`, and that nothing comes before the product."
        )


def check_copy(model: keras.Model, twin: keras.Model, inputs: Any, training: bool = False) -> None:
    if problem := difference(model, twin, inputs, training):
        raise ValueError(
            f"A copy of the model {model.name!r} is not the same: {problem}. A saved file would "
            "differ too. Look for a custom layer whose `get_config` leaves out a setting or that "
            "keeps values outside its weights, or for a mistake in a rule of `register_rule`."
        )
