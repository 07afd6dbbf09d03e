import itertools

import keras
import numpy as np

from keras_iobox._data import Batch, is_text, sample, stream


def test_sample_is_even_over_sorted_data_and_keeps_rows_together():
    numbers = np.arange(50_000, dtype="float32")
    (drawn,) = sample(*stream(({"a": numbers[:, None]}, numbers)), 1000, np.random.default_rng(0))
    assert len(set(drawn.y)) == 1000
    assert (drawn.x["a"][:, 0] == drawn.y).all()
    assert np.histogram(drawn.y, 5, (0, 50_000))[0].min() > 160


def test_an_endless_stream_of_uneven_shapes_is_cut_off():
    batches = (Batch(np.ones((10, 3 + step % 2))) for step in itertools.count())
    parts = sample(batches, False, 100, np.random.default_rng(0))
    assert sorted(part.x.shape[1] for part in parts) == [3, 4]
    assert sum(part.size for part in parts) == 100


def test_text_is_told_from_numbers_and_from_tensors():
    assert all(is_text(np.array(["a"], dtype)) for dtype in (str, bytes, object))
    assert not is_text(np.ones(2))
    assert not is_text(keras.ops.ones(2))
