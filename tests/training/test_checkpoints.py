"""Best-only checkpoints. Scores are scripted, and each model is known by a mark in a bias."""

import keras
import numpy as np
import pytest
from helpers import BACKEND, KERAS, blobs, compiled, distinct, fit, once
from keras import callbacks

import keras_iobox as iobox

needs_orbax = [
    pytest.mark.skipif(BACKEND != "jax", reason="Orbax is slow to import, and is made for JAX"),
    pytest.mark.skipif(KERAS < (3, 16), reason="older Keras does not load it back"),
]


class Scripted(callbacks.Callback):
    """Logs each of `scores` in turn, and writes it into the model. None stands for Ctrl-C."""

    def __init__(self, scores):
        super().__init__()
        self.scores = scores

    def on_epoch_end(self, epoch, logs):
        if self.scores[epoch] is None:
            raise KeyboardInterrupt
        logs["score"] = self.scores[epoch]
        self.model.layers[0].bias.assign(np.full(3, logs["score"], "float32"))


def linear():
    stack = [keras.Input((12,)), keras.layers.Dense(3, "softmax")]
    return compiled(keras.Sequential(stack), keras.optimizers.SGD(), run_eagerly=BACKEND != "jax")


def run(keep, scores, *stages, model=None):
    model = model or linear()
    fit(model, Scripted(scores), keep, *stages, epochs=len(scores), batch_size=256)
    return model


def cluster(count=4):
    return iobox.ClusterAfter(count, start_from_epoch=2)


def on_disk(folder):
    """Each checkpoint's score and number of distinct weights, by its name with no suffix."""
    found = {}
    for path in folder.iterdir():
        if path.is_file() or any(path.iterdir()):
            kernel, bias = keras.models.load_model(str(path)).get_weights()
            found[path.name.removesuffix(".keras")] = float(bias[0]), distinct(kernel)
    return found


@pytest.fixture(params=["file", pytest.param("orbax", marks=needs_orbax)])
def best_only(request, tmp_path):
    def make(**options):
        options = {"monitor": "score", "mode": "min", "save_best_only": True, **options}
        if request.param == "file":
            return callbacks.ModelCheckpoint(tmp_path / "m.keras", **options)
        pytest.importorskip("orbax.checkpoint")
        return callbacks.OrbaxCheckpoint(str(tmp_path / "m"), **options)

    return make


def test_fits_that_share_a_checkpoint_keep_the_best_of_each_kind(best_only, tmp_path):
    keep = best_only()
    run(keep, [3, 2, 6, 5], cluster())
    run(keep, [1, 4, 8, 7], cluster())
    assert on_disk(tmp_path) == {"m": (5, 4), "m.uncompressed": (1, 36)}
    with pytest.raises(KeyboardInterrupt):
        run(keep, [0, None, 0], cluster())
    assert on_disk(tmp_path) == {"m": (5, 4), "m.uncompressed": (0, 36)}
    run(keep, [3, 3, 4, 9], cluster())
    assert on_disk(tmp_path) == {"m": (4, 4), "m.uncompressed": (0, 36)}
    assert keep.best == 4


def test_another_compression_puts_the_best_aside_until_its_turn_comes(best_only, tmp_path):
    keep = best_only()
    run(keep, [1, 1, 5], cluster(4))
    run(keep, [1, 1, 7], cluster(2))
    assert on_disk(tmp_path) == {"m": (7, 2), "m.compressed-1": (5, 4), "m.uncompressed": (1, 36)}
    run(keep, [1, 1, 6], cluster(4))
    found = on_disk(tmp_path)
    assert (found["m"], found["m.compressed-2"]) == ((5, 4), (7, 2))


def test_the_threshold_holds_and_guards_the_file_of_an_earlier_run(best_only, tmp_path):
    run(best_only(initial_value_threshold=5), [6, 4, 6, 7], cluster())
    assert on_disk(tmp_path) == {"m.uncompressed": (4, 36)}
    run(best_only(initial_value_threshold=5), [6, 6, 6, 3], cluster())
    run(best_only(initial_value_threshold=3), [2, 2, 4, 4], cluster())
    assert on_disk(tmp_path) == {"m": (3, 4), "m.uncompressed": (2, 36)}


@pytest.mark.parametrize(
    ("save_freq", "start"),
    [pytest.param(3, 1, marks=needs_orbax), pytest.param("epoch", 2, marks=needs_orbax)],
    ids=["inside an epoch", "at the end"],
)
def test_any_orbax_checkpoint_ends_as_the_compressed_model(save_freq, start, tmp_path):
    pytest.importorskip("orbax.checkpoint")
    keep = callbacks.OrbaxCheckpoint(str(tmp_path / "m"), save_freq=save_freq)
    fit(linear(), keep, iobox.ClusterAfter(4, start_from_epoch=start), epochs=2)
    assert on_disk(tmp_path)["m"][1] == 4


@once
class TestModelCheckpoint:
    @pytest.fixture
    def keep(self, tmp_path):
        path = tmp_path / "m.keras"
        return callbacks.ModelCheckpoint(path, "score", mode="min", save_best_only=True)

    def test_the_best_of_a_plain_fit_is_kept_beside(self, keep, tmp_path):
        run(keep, [2, 2, 5], cluster(), model=run(keep, [1]))
        assert on_disk(tmp_path) == {"m": (5, 4), "m.uncompressed": (1, 36)}

    def test_a_model_that_is_compressed_already_competes_from_its_first_epoch(self, keep, tmp_path):
        run(keep, [3, 9, 9], cluster(), model=run(keep, [1, 1, 5], cluster()))
        assert on_disk(tmp_path) == {"m": (3, 4), "m.uncompressed": (1, 36)}

    def test_neither_a_ramp_nor_an_unscored_model_replaces_the_best(self, keep, tmp_path):
        def prune():
            return iobox.PruneWeights(0.5, start_from_epoch=0, end_epoch=2)

        run(keep, [1, 1, 5], prune())
        run(keep, [0, 0, 6], prune())
        run(keep, [], prune())
        assert on_disk(tmp_path)["m"] == (5, 19)

    @pytest.mark.parametrize("best_only", [False, True])
    def test_a_metric_in_the_name_of_an_unscored_model_is_nan(self, best_only, tmp_path):
        path = tmp_path / "{epoch:02d}-{val_loss:.2f}.keras"
        run(callbacks.ModelCheckpoint(path, save_best_only=best_only), [], cluster())
        assert on_disk(tmp_path) == {"01-nan": (0, 4)}


@once
def test_keras_tuner_chooses_among_compressed_epochs(tmp_path):
    keras_tuner = pytest.importorskip("keras_tuner")

    class Scores(Scripted):
        def on_train_begin(self, logs=None):
            self.scores = [1, 1, 6, 7] if self.model.name == "best when dense" else [2, 2, 5, 8]

    def build(hp):
        model = linear()
        model.name = hp.Choice("name", ["best when dense", "best when clustered"])
        return model

    def search(stage, **options):
        objective = keras_tuner.Objective("score", "min")
        tuner = keras_tuner.GridSearch(
            build, objective, directory=tmp_path, overwrite=True, **options
        )
        tuner.search(*blobs(), epochs=4, batch_size=256, verbose=0, callbacks=[Scores(()), stage])
        return tuner

    tuner = search(iobox.ClusterAfter(4))
    (trial,) = tuner.oracle.get_best_trials()
    kernel, bias = tuner.get_best_models()[0].get_weights()
    assert (trial.score, trial.best_step, bias[0], distinct(kernel)) == (5, 2, 5, 4)
    with pytest.raises(RuntimeError, match="Leave `start_from_epoch` and `end_epoch` out"):
        search(iobox.ClusterAfter(start_from_epoch=4), max_consecutive_failed_trials=1)
