import numpy as np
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
