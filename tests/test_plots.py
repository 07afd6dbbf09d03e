import numpy as np
import pandas as pd
import pytest
from helpers import blobs, fit, mlp, once
from matplotlib.figure import Figure

import keras_iobox as iobox
from keras_iobox import plots

pytestmark = once


def heights(ax):
    return [bar.get_height() for bar in ax.patches]


def test_figures_of_a_fit():
    box = iobox.InOutBoxCallback()
    prune = iobox.PruneHiddenUnits(blobs(), method=iobox.Genetic(generations=3), fraction=0.5)
    fit(model := mlp(), box, prune)
    ax = Figure().subplots()
    assert plots.mixture(box.result, ax=ax) is ax
    assert [line.get_xdata()[0] for line in ax.lines[2:]] == [box.result.p1, box.result.p2]
    assert sum(heights(plots.weight_histogram(model, layers="first"))) == 12 * 24
    assert heights(plots.removed_units_histogram(prune.result, layer="second")) == [0] * 8 + [192]
    with pytest.raises(ValueError, match="first/kernel"):
        plots.mixture(box.result, kernel="last")


def test_accuracy_figures():
    ax = plots.accuracy_by_class(
        [0, 0, 1, 1], {"labels": [0, 1, 1, 1], "scores": np.eye(2)[[0] * 4]}
    )
    assert heights(ax) == [0.5, 1, 1, 0]
    ax = plots.accuracy_by_units_removed({"method": {0: 0.9, 4: 0.8}})
    assert ax.lines[0].get_xydata().tolist() == [[0, 0.9], [4, 0.8]]


def test_selection_figures():
    x = np.random.default_rng(0).normal(size=(300, 4))
    frame = pd.DataFrame(x, columns=["a", "$b_$", "c", "d"])
    layer = iobox.IOWFI()
    layer.adapt(frame, x[:, 1] > 0)
    for fitted in (layer, iobox.IOWFISelector(random_state=0).fit(frame, x[:, 1] > 0)):
        ax = plots.ranked_scores(fitted)
        ax.figure.canvas.draw()
        assert ax.get_xticklabels()[0].get_text() == "$b_$"
        assert heights(ax) == pytest.approx([1, 0, 0, 0], abs=0.01)
        assert [len(line.get_ydata()) for line in plots.mcmc_trace(fitted).lines] == [200] * 4
        ax = plots.score_by_features(fitted)
        assert list(ax.lines[0].get_xdata()) == [1, 2, 3, 4]
        assert ax.lines[0].get_ydata() == pytest.approx([1] * 4, abs=0.01)
        assert (ax.lines[1].get_xdata()[0], ax.get_ylabel()) == (1, "held-out AUC")
    with pytest.raises(ValueError, match="has no curve"):
        plots.score_by_features(iobox.IOWFI())
