import keras
import numpy as np
import pytest
from keras import layers
from scipy.special import expit, rel_entr, softmax

import keras_iobox as iobox
from keras_iobox._compress.distillation import Teacher
from keras_iobox._data import Batch

X = np.random.default_rng(0).normal(size=(64, 4)).astype("float32")


def network(seed, heads, **hidden):
    """`heads` gives each output's name, width and activation."""
    keras.utils.set_random_seed(seed)
    inputs = keras.Input((4,))
    features = layers.Dense(8, "tanh", **hidden)(inputs)
    outputs = [layers.Dense(width, kind, name=name)(features) for name, width, kind in heads]
    return keras.Model(inputs, outputs if len(heads) > 1 else outputs[0])


def outputs_of(model):
    return keras.tree.map_structure(keras.ops.convert_to_numpy, model(X))


def loss_of(trainee, y=None, weights=None):
    y, weights = (
        keras.tree.map_structure(keras.ops.convert_to_tensor, part) if part is not None else None
        for part in (y, weights)
    )
    return float(keras.ops.convert_to_numpy(trainee.compute_loss(X, y, trainee(X), weights)))


def cross_entropy(y, probabilities):
    return -np.log(probabilities[np.arange(len(y)), y])


@pytest.mark.parametrize("activation", ["softmax", None])
def test_a_classifier_s_loss_is_the_formula_s(activation):
    heads = [("class", 3, activation)]
    original, student = (network(seed, heads, kernel_regularizer="l2") for seed in (0, 1))
    original.layers[-1].kernel.assign(4 * original.layers[-1].kernel)
    for model in (original, student):
        model.compile(loss=keras.losses.SparseCategoricalCrossentropy(not activation))
    old, new = (np.log(o) if activation else o for o in map(outputs_of, (original, student)))
    y, weights = old.argmax(1), np.linspace(0, 2, len(X), dtype="float32")
    trainee = Teacher(original, [Batch(X, y)]).teaching(student, keras.optimizers.SGD())

    p, soft = softmax(old, 1), softmax(old / 2, 1)
    gain = np.mean(-np.log(p.mean(0))[y] - cross_entropy(y, p))
    taught = rel_entr(soft, softmax(new / 2, 1)).sum(1) / rel_entr(soft, soft.mean(0)).sum(1).mean()
    rows = (cross_entropy(y, softmax(new, 1)) + gain * taught) / 2
    penalty = 0.01 * np.square(student.get_weights()[0]).sum()
    assert loss_of(trainee, y, weights) == pytest.approx(np.mean(weights * rows) + penalty, 1e-3)


def test_each_output_has_its_own_kind_of_loss_and_its_own_weights():
    heads = [("price", 1, None), ("flags", 2, "sigmoid")]
    original, student = network(0, heads), network(1, heads)
    (price, flags), (new_price, new_flags) = outputs_of(original), outputs_of(student)
    y = {"price": price + 0.01, "flags": (flags > 0.5).astype("float32")}
    teacher = Teacher(original, [Batch(X, y)])  # Not compiled, so only the teacher counts.
    trainee = teacher.teaching(student, keras.optimizers.SGD())

    def divergence(p, q):
        return np.mean(rel_entr(p, q) + rel_entr(1 - p, 1 - q))

    soft, new_soft = (expit(np.log(p / (1 - p)) / 2) for p in (flags, new_flags))
    of_price = np.mean((new_price - price) ** 2) / price.var()
    of_flags = divergence(soft, new_soft) / divergence(soft, soft.mean(0))
    weights = {"price": np.full(len(X), 3.0), "flags": np.ones(len(X))}
    assert loss_of(trainee, y, weights) == pytest.approx((3 * of_price + of_flags) / 2, 1e-3)


def test_with_no_labels_a_student_learns_the_teacher_s_outputs():
    original, student = (network(seed, [("price", 2, None)]) for seed in (0, 1))
    before = outputs_of(original)
    rate = keras.optimizers.schedules.CosineDecay(0.1, 96)
    trainee = Teacher(original, [Batch(X)]).teaching(student, keras.optimizers.Adam(rate))
    trainee.fit(X, batch_size=8, epochs=12, verbose=0)
    assert np.std(outputs_of(student) - before) < 0.25 * before.std()
    np.testing.assert_array_equal(outputs_of(original), before)
    assert len(original.trainable_weights) == 4 and not student.compiled


def test_a_stage_rounds_the_student_under_named_losses_and_leaves_the_teacher():
    heads = [("price", 1, None), ("class", 3, "softmax")]
    original, student = (network(seed, heads, activity_regularizer="l1") for seed in (0, 1))
    for model in (original, student):
        model.compile(loss={"class": "sparse_categorical_crossentropy", "price": "mae"})
    price, classes = outputs_of(original)
    y = {"price": price + 0.01, "class": classes.argmax(1)}
    teacher = Teacher(original, [Batch(X, y)])
    stage = iobox.RateAware(2, start_from_epoch=0, end_epoch=0)
    trainee = teacher.teaching(student, keras.optimizers.Adam(0.01))
    trainee.fit(X, y, callbacks=[stage], verbose=0)
    assert trainee is not student and len(np.unique(student.get_weights()[0])) < 10
    np.testing.assert_array_equal(teacher.model.get_weights()[0], original.get_weights()[0])


@pytest.mark.parametrize(("activation", "classifies"), [("softmax", True), (None, False)])
def test_whole_numbers_such_as_pixel_positions_are_no_classes(activation, classifies):
    model = network(0, [("label", 2, activation)])
    model.layers[-1].kernel.assign(20 * model.layers[-1].kernel)
    model.compile(loss="mse")
    assert Teacher(model, [Batch(X, outputs_of(model).round())]).classifies == classifies


def augmenting(x):
    """A trainee whose outputs are its student's inputs."""
    student = keras.Sequential([keras.Input(x.shape[1:]), layers.Identity()])
    student.compile(loss="mse")
    teacher = Teacher(student, [Batch(x, x)], share=0)
    return teacher.teaching(student, keras.optimizers.SGD(), augment=True)


def test_a_table_gets_some_numbers_of_the_row_before_and_only_in_training():
    x = np.arange(64, dtype="float32")[:, None].repeat(100, axis=1)
    seen = keras.ops.convert_to_numpy((trainee := augmenting(x))(x, training=True))
    assert np.mean(seen != x) == pytest.approx(0.05, abs=0.015)
    assert ((seen == x) | (seen == np.roll(x, 1, axis=0))).all()
    assert trainee.evaluate(x, x, verbose=0) == 0


def test_an_image_moves_by_up_to_a_sixteenth():
    x = np.zeros((1, 32, 16, 1), "float32")
    x[0, 10, 8] = 1
    keras.utils.set_random_seed(0)
    trainee = augmenting(x)
    images = (keras.ops.convert_to_numpy(trainee(x, training=True)) for _ in range(40))
    _, rows, columns, _ = np.concatenate([np.argwhere(image) for image in images]).T
    assert (set(rows), set(columns)) == ({8, 9, 10, 11, 12}, {7, 8, 9})


def test_a_model_trains_alone_if_it_has_its_own_loss_or_a_teacher_that_knows_nothing():
    class Own(keras.Model):
        def compute_loss(self, *args, **kwargs):
            return 2 * super().compute_loss(*args, **kwargs)

    plain = network(0, [("price", 1, None)])
    own, y = Own(plain.input, plain.output), outputs_of(plain)
    for model, labels in ((own, y), (plain, -y)):
        model.compile(loss="mse")
        optimizer = keras.optimizers.SGD()
        assert Teacher(model, [Batch(X, labels)]).teaching(model, optimizer) is model
        assert model.optimizer is optimizer


@pytest.mark.parametrize("shape", [(32, 32, 1), (100,)])
def test_pixels_are_augmented_alike_as_bytes_and_as_floats(shape):
    pixels = np.random.default_rng(0).integers(256, size=(8, *shape), dtype="uint8")
    seen = []
    for own in (pixels, pixels.astype("float32")):
        keras.utils.set_random_seed(0)
        trainee = augmenting(own)
        seen.append(keras.ops.convert_to_numpy(trainee(keras.ops.array(own), training=True)))
    as_bytes, as_floats = seen
    assert np.array_equal(as_bytes, as_floats) and not np.array_equal(as_bytes, pixels)
