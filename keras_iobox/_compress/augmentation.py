"""Small random changes to the inputs, for a model that would learn its training rows by heart."""

import keras
from keras import ops

from keras_iobox._data import Batch, Replayed, is_text, map_arrays, to_numpy, to_tensors
from keras_iobox._methods.device import Tensor

IMAGE_AXES = 4
# An image moves by up to one part in this many of its height and of its width.
_SHIFT_PARTS = 16
# This share of the other inputs' numbers comes from another row.
_SWAPPED_SHARE = 0.05


def can_augment(inputs: Tensor) -> bool:
    """Images, floats and bytes, which are pixels. Other integers may be tokens or their masks."""
    if inputs is None or is_text(inputs):
        return False
    dtype = keras.backend.standardize_dtype(inputs.dtype)
    is_image = len(inputs.shape) == IMAGE_AXES
    return is_image or dtype == "uint8" or keras.backend.is_float_dtype(dtype)


def augmented(inputs: Tensor, seed: keras.random.SeedGenerator) -> Tensor:
    """Images are shifted, and other numbers get swap noise, which suits columns of any scale."""
    if not can_augment(inputs):
        return inputs
    if len(inputs.shape) == IMAGE_AXES:
        return _shifted(inputs, seed)
    draws = keras.random.uniform(ops.shape(inputs), seed=seed)
    return ops.where(draws < _SWAPPED_SHARE, ops.roll(inputs, 1, axis=0), inputs)


def are_images(batch: Batch) -> bool:
    return all(a.ndim == IMAGE_AXES and can_augment(a) for a in Batch(batch.x).arrays)


def with_shifted_copies(batches: list[Batch], copies: int) -> Replayed:
    """The images of `batches`, as they are and then that many times shifted."""
    seed, inputs = keras.random.SeedGenerator(0), [batch.x for batch in batches]
    shifted = map_arrays(lambda own: to_numpy(_shifted(to_tensors(own), seed)), copies * inputs)
    return Replayed([(own,) for own in (*inputs, *shifted)])


def _shifted(images: Tensor, seed: keras.random.SeedGenerator) -> Tensor:
    """Keras's `RandomTranslation` does not compile with XLA."""
    for axis in (1, 2) if keras.config.image_data_format() == "channels_last" else (2, 3):
        size = ops.shape(images)[axis]
        reach = ops.cast(size, "float32") / _SHIFT_PARTS
        shift = ops.cast(ops.round(reach * keras.random.uniform((), -1, 1, seed=seed)), "int32")
        images = ops.take(images, ops.clip(ops.arange(size) + shift, 0, size - 1), axis=axis)
    return images
