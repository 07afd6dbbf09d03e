"""The stage that `docs/architecture.md` adds needs nothing but its own file."""

import re
import sys
import types

import keras
import pytest
from helpers import ROOT, distinct, fit, kernel, mlp

import keras_iobox as iobox


def test_it_chains_resumes_and_holds_in_later_fits_of_copies(tmp_path, monkeypatch):
    guide = (ROOT / "docs/architecture.md").read_text().split("## Add a stage")[1]
    monkeypatch.setitem(sys.modules, "clip", clip := types.ModuleType("clip"))
    exec(re.search(r"```py\n(.*?)```", guide, re.S)[1], vars(clip))

    def interrupt(epoch, logs):
        if epoch == 5:
            raise KeyboardInterrupt

    def run(*others):
        stage, backup = clip.ClipWeights(0.2), keras.callbacks.BackupAndRestore(tmp_path)
        fit(model := mlp(), stage, iobox.ClusterAfter(4, layers="first"), backup, *others, epochs=6)
        return model, stage.result

    with pytest.raises(KeyboardInterrupt):
        run(keras.callbacks.LambdaCallback(on_epoch_begin=interrupt))
    model, result = run()
    assert (result.epoch, result.summary()) == (2, "clipped 3 kernels")
    fit(model := iobox.remove_dead_units(model), iobox.ClusterAfter(4, layers="last"))
    assert distinct(kernel(model, "first")) <= 4
    assert abs(kernel(model, "second")).max() == pytest.approx(0.2)
