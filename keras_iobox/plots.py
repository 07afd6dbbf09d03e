"""Matplotlib figures. Each function draws on `ax`, or on a new figure, and returns the axes."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import keras
import numpy as np

from keras_iobox._arguments import check_choice
from keras_iobox._compress.result import Compression
from keras_iobox._data import to_numpy
from keras_iobox._graph.layers import LayerChoice, as_choice, chosen, kernels
from keras_iobox._selection.posterior import Posterior
from keras_iobox._training.results import BoxResult, PruningResult

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_FEATURES_ON_A_LINEAR_AXIS = 100


def _axes(ax: "Axes | None", xlabel: str, ylabel: str) -> "Axes":
    if ax is None:
        try:
            from matplotlib import pyplot
        except ImportError as error:
            raise ImportError("Plots need Matplotlib: run `pip install matplotlib`.") from error
        ax = pyplot.subplots(layout="constrained")[1]
    ax.set(xlabel=xlabel, ylabel=ylabel)
    return ax


def _pick(options: Mapping[str, Any], argument: str, name: str | None) -> Any:
    if not options:
        raise ValueError(f"This result has no {argument} to draw. Pass the result of one that has.")
    check_choice(argument, name := name or next(iter(options)), options)
    return options[name]


def mixture(result: BoxResult, *, kernel: str | None = None, ax: "Axes | None" = None) -> "Axes":
    """The two groups' densities over |w|, with p1 and p2, for a kernel (by default the first)."""
    box = _pick(result.kernels, "kernel", kernel)
    ax = _axes(ax, "|w|", "density")
    top = box.mixture.means[0] + 3 * box.mixture.sds[0]
    sizes = np.geomspace(min(box.p2 or top, top / 100) / 10, top, 400)
    densities = np.exp(box.mixture.log_densities(sizes))
    ax.plot(sizes, densities[0], label=f"outer group ({box.outer_share:.0%})")
    ax.plot(sizes, densities[1], label=f"inner group ({box.inner_share:.0%})")
    ax.axvline(box.p1, color="black", linestyle="--", label=f"p1 = {box.p1:.3g}")
    ax.axvline(box.p2, color="black", linestyle=":", label=f"p2 = {box.p2:.3g}")
    ax.set(xscale="log", yscale="log", ylim=(densities[0].max() / 100, densities.max() * 2))
    ax.legend()
    return ax


def weight_histogram(
    model: keras.Model, *, layers: LayerChoice = None, ax: "Axes | None" = None
) -> "Axes":
    """The weights of the chosen layers' kernels, on a logarithmic count axis."""
    wanted = chosen(model, as_choice(layers))
    drawn = [kernel for kernel in kernels(model) if id(kernel.layer_path.layer) in wanted]
    ax = _axes(ax, "weight", "count")
    ax.hist(np.concatenate([to_numpy(k.variable).ravel() for k in drawn]), bins=151, log=True)
    return ax


def accuracy_by_units_removed(
    curves: Mapping[str, Mapping[int, float]], *, ax: "Axes | None" = None
) -> "Axes":
    """One line for each method in `curves`, which maps its name to {units removed: accuracy}."""
    ax = _axes(ax, "units removed", "accuracy")
    for name, curve in curves.items():
        ax.plot(list(curve), list(curve.values()), marker=".", label=name)
    ax.legend()
    return ax


def removed_units_histogram(
    result: PruningResult, *, layer: str | None = None, ax: "Axes | None" = None
) -> "Axes":
    """How many units the genetic algorithm's masks removed, over all generations of a layer."""
    generations = _pick(result.history, "layer", layer)
    counts = np.bincount([count for generation in generations for count in generation.removed])
    ax = _axes(ax, "units removed", "masks")
    ax.bar(np.arange(len(counts)), counts)
    ax.locator_params(axis="x", integer=True)
    return ax


def accuracy_by_class(
    labels: Sequence[Any] | np.ndarray, predictions: Mapping[str, Any], *, ax: "Axes | None" = None
) -> "Axes":
    """A bar for each class and model. `predictions` maps a name to labels or class scores."""
    labels = np.asarray(labels)
    classes = np.unique(labels)
    ax = _axes(ax, "class", "accuracy")
    width = 0.8 / len(predictions)
    for index, (name, predicted) in enumerate(predictions.items()):
        predicted = np.asarray(predicted)
        if predicted.ndim == 2:
            predicted = predicted.argmax(1) if predicted.shape[1] > 1 else predicted[:, 0] > 0.5
        hits = [np.mean(predicted[labels == label] == label) for label in classes]
        ax.bar(np.arange(len(classes)) - 0.4 + (index + 0.5) * width, hits, width, label=name)
    ax.set_xticks(range(len(classes)), classes)
    ax.legend(loc="lower right", framealpha=1)
    return ax


def size_accuracy(result: Compression, *, cost: str = "bytes", ax: "Axes | None" = None) -> "Axes":
    """Each model that `compress` tried, and the one it kept, by validation score and `cost`.

    That is `"bytes"`, or for a target that measured them, `"latency"` or `"ram"`.
    """
    measured = [name for name in ("bytes", "latency", "ram") if name in result.trials]
    check_choice("cost", cost, measured)
    size = "flash" if result.target.name == "ethos-u" else f"the {result.target.suffix} file"
    labels = {"bytes": f"bytes of {size}", "latency": "seconds an example", "ram": "bytes of RAM"}
    ax = _axes(ax, labels[cost], f"validation {result.monitor}")
    for method, trials in result.trials.groupby("method", sort=False):
        ax.scatter(trials[cost], trials["score"], label=method)
    ax.scatter(getattr(result, cost), result.score, 160, "none", edgecolors="black", label="kept")
    ax.axhline(result.baseline, color="grey", linestyle=":")
    ax.set_xscale("log")
    ax.legend()
    return ax


def _selection(fitted: Any) -> tuple[np.ndarray, np.ndarray, Any, Posterior | None]:
    """The scores, support, names and posterior of an `IOWFI` or an `IOWFISelector`."""
    if getattr(fitted, "scores", None) is not None:
        support = np.isin(np.arange(len(fitted.scores)), fitted.indices)
        return fitted.scores, support, fitted.feature_names, fitted.posterior
    if hasattr(fitted, "scores_"):
        names = getattr(fitted, "feature_names_in_", None)
        return np.asarray(fitted.scores_), fitted.support_, names, fitted.posterior_
    raise ValueError(f"Pass an adapted IOWFI or a fitted IOWFISelector. Received: {fitted!r}")


def ranked_scores(fitted: Any, *, top: int = 40, ax: "Axes | None" = None) -> "Axes":
    """The `top` scores of an `IOWFI` or `IOWFISelector`, over the switch point's posterior."""
    scores, support, names, posterior = _selection(fitted)
    order = np.lexsort((~support, -scores))[:top]
    ax = _axes(ax, "", "IOW-FI score")
    ranks = np.arange(len(order))
    for label, where in (("selected", support[order]), ("dropped", ~support[order])):
        ax.plot(ranks[where], scores[order][where], "o", label=label)
    labels = [str(index if names is None else names[index]) for index in order]
    ax.set_xticks(ranks, labels, rotation=90, parse_math=False)
    if posterior is not None:
        points = posterior.draws["switch_point"].ravel()
        switches = np.bincount(points - 1, minlength=len(order))[: len(order)] / points.size
        options: dict[str, Any] = {
            "color": "grey",
            "alpha": 0.4,
            "transform": ax.get_xaxis_transform(),
        }
        ax.bar(ranks + 0.5, switches, label="P(switch here); full height is 1", **options)
        ax.set_ylim(
            np.add([scores[order].min(), scores.max()], np.ptp(scores) * np.array([-0.05, 0.05]))
        )
    ax.legend()
    return ax


def score_by_features(fitted: Any, *, ax: "Axes | None" = None) -> "Axes":
    """An `IOWFI`'s or `IOWFISelector`'s held-out score by number of features, with its error."""
    curve = getattr(fitted, "curve_", getattr(fitted, "curve", None))
    if curve is None:
        raise ValueError(
            "Pass a fitted IOWFISelector, or an IOWFI after `adapt`; one that was loaded or made "
            f"by `from_model` has no curve. Received: {fitted!r}"
        )
    ax = _axes(ax, "features", f"held-out {curve.attrs['metric']}")
    scores, errors = curve["score"], curve["std_error"]
    ax.plot(curve.index, scores, marker=".")
    ax.fill_between(
        curve.index, scores - errors, scores + errors, alpha=0.2, label="standard error"
    )
    selected = curve.attrs["selected"]
    ax.axvline(selected, color="black", linestyle="--", label=f"{selected} selected")
    if curve.index[-1] > _MOST_FEATURES_ON_A_LINEAR_AXIS:
        ax.set_xscale("log")
    else:
        ax.locator_params(axis="x", integer=True)
    ax.legend()
    return ax


def mcmc_trace(fitted: Any, *, parameter: str = "switch_point", ax: "Axes | None" = None) -> "Axes":
    """One parameter's draws in the first four chains, for an `IOWFI` or `IOWFISelector`."""
    posterior = _selection(fitted)[3]
    draws = _pick(posterior.draws if posterior else {}, "parameter", parameter)
    ax = _axes(ax, "draw", parameter)
    ax.plot(draws[:4].T, linewidth=0.6, alpha=0.7)
    return ax
