"""The widths that meet a budget of bytes and latency, found by measuring untrained files."""

import functools
import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import keras
import numpy as np

from keras_iobox._compress.augmentation import IMAGE_AXES
from keras_iobox._compress.evaluator import Trial
from keras_iobox._compress.target import Costs
from keras_iobox._compress.widths import narrowed
from keras_iobox._graph.branches import Branch
from keras_iobox._graph.flops import multiplications
from keras_iobox._graph.surgery import without_constant_branches
from keras_iobox._methods.allocation import cheapest_within
from keras_iobox._pruning.budget import size_in_weights
from keras_iobox._pruning.eligible import NothingToPrune
from keras_iobox._pruning.pruner import Pruner, Recipe
from keras_iobox._pruning.settings import Budget

# The units that each group keeps, by the group's name.
type Kept = dict[str, int]

# The int8 kernels of XNNPACK, ONNX Runtime and Ethos-U all work on blocks of this many channels.
_USUAL_MULTIPLE = 8
# Some pad a layer's outputs to this many. The measurements say whether this runtime does.
_WIDE_BLOCK = 16
# A wide group's next width is at least this much narrower, which keeps its options few.
_NEXT_WIDTH = 0.96
# A group with less than this share of its units has no capacity left to lose.
_NEXT_TO_NOTHING = 1 / 8
# Random widths to measure at first. Bytes follow the first few terms, and latency needs all.
_PROBES_FOR_BYTES, _PROBES_FOR_LATENCY = 3, 12
_TERMS_FOR_BYTES = 3
# A probe keeps a share of all groups from the first range, times one for each from the second.
_PROBE_SHARES, _PROBE_SPREAD = (0.3, 0.9), (0.5, 1.5)
# Then the widths that the fit predicts are measured, up to this many times.
_MOST_ROUNDS = 8
# Once the rounds are half spent with no success, each aims this much further under the limits.
_CAUTION = 0.97


class Limits(NamedTuple):
    """The most bytes, and seconds for one example. Either may be infinite."""

    bytes: float
    latency: float

    def allow(self, trial: Trial) -> bool:
        return trial.bytes <= self.bytes and not trial.latency > self.latency


class RankedUnits:
    """A model's groups, each with its units in the order in which least squares removes them."""

    def __init__(self, model: keras.Model, data: Any) -> None:
        recipe = Recipe(None, Budget(0.0), None, True, 0, spares_frozen=True)
        self._pruner = Pruner(model, data, recipe)
        self._ranking = self._pruner.rank()
        self.units, self.groups = self._pruner.units, self._pruner.groups
        self.widths = np.array([len(costs) for costs in self._ranking.costs])

    @classmethod
    def of(cls, model: keras.Model, data: Any) -> RankedUnits | None:
        """None if the model has no units to remove."""
        try:
            return cls(model, data)
        except NothingToPrune:
            return None

    @property
    def kept(self) -> Kept:
        return self.named(self.widths)

    def named(self, widths: np.ndarray) -> Kept:
        return {group.name: int(width) for group, width in zip(self.groups, widths, strict=True)}

    def errors(self, group: int, widths: np.ndarray) -> np.ndarray:
        """The estimated squared change of the outputs, if one group has each of `widths`."""
        totals = np.concatenate([[0.0], np.cumsum(self._ranking.costs[group])])
        return totals[self.widths[group] - widths]

    def build(self, kept: Kept, refit: bool = True) -> keras.Model:
        wanted = [kept.get(name, width) for name, width in self.kept.items()]
        removed = self._ranking.first(np.maximum(self.widths - wanted, 0))
        narrow = narrowed(self.units.model, self._pruner.changes(removed, refit))
        return without_constant_branches(narrow, self.units.probe)

    def options(self, multiple: int, in_integers: bool) -> list[np.ndarray]:
        """Each group's width, then ever smaller ones whose channels are a `multiple`.

        They end at zero for the inside of a residual branch, which then goes as a whole. That
        leaves a shift for each channel, which only a graph of images has an int8 operation for.
        """
        options = []
        for index, group in enumerate(self.groups):
            span = min(producer.span for producer in group.producers)
            block, widths = multiple // math.gcd(multiple, span), [self.widths[index]]
            while widths[-1] > block:
                narrower = min(widths[-1] - 1, int(_NEXT_WIDTH * widths[-1]))
                widths.append(max(narrower // block, 1) * block)
            branch = self._pruner.branches.get(index)
            if branch is not None and (not in_integers or self._shifts_in_integers(branch)):
                widths.append(0)
            options.append(np.array(widths))
        return options

    def _shifts_in_integers(self, branch: Branch) -> bool:
        is_in_code = branch.tail[0] in self.units.graph.in_code
        return len(branch.add.outputs[0].shape) == IMAGE_AXES and not is_in_code


class WidthSearch:
    """Bytes and latency are each fitted as a sum of `_terms`, with factors of at least zero.

    Args:
        inputs: Some rows, for their shapes.
        estimate: Gives the costs of some models' files. It may change their weights.
    """

    def __init__(
        self,
        ranked: RankedUnits,
        inputs: Any,
        estimate: Callable[[Iterable[keras.Model]], list[Costs]],
        multiple_of: int | None,
        in_integers: bool = True,
    ) -> None:
        self._ranked, self._estimate = ranked, estimate
        self._options = functools.partial(ranked.options, in_integers=in_integers)
        self._multiples = [multiple_of] if multiple_of else [_USUAL_MULTIPLE, 1]
        model = ranked.units.model
        uses = multiplications(model, inputs)
        self._size = size_in_weights(ranked.units, ranked.groups, None)
        self._uses = np.array([uses.get(id(weight), 0) for weight in model.weights])
        self._is_kernel = np.array([weight.ndim > 1 for weight in model.weights])
        self._all_units = np.array([len(group.units) for group in ranked.groups])
        self._measured: dict[tuple[int, ...], np.ndarray] = {}  # Bytes and latency, by widths.

    def within(self, limits: Limits, for_training: bool = False) -> tuple[Kept, bool]:
        """The widths that lose least, or else the narrowest; and whether they fit."""
        for multiple in self._multiples:
            options = self._options(multiple)
            found = self._search(options, np.array(limits), for_training)
            if found is not None:
                return self._ranked.named(found), True
        return self._ranked.named(np.array([own[-1] for own in options])), False

    def fewest_bytes(self) -> float:
        """Of the narrowest file at the usual multiple."""
        narrowest = tuple(int(own[-1]) for own in self._options(self._multiples[0]))
        self._measure([narrowest])
        return self._measured[narrowest][0]

    def _search(
        self, options: list[np.ndarray], limits: np.ndarray, for_training: bool
    ) -> np.ndarray | None:
        full, narrowest = (tuple(int(own[end]) for own in options) for end in (0, -1))
        self._measure([full, narrowest])
        if (self._measured[full] <= limits).all():
            return np.array(full)
        if (self._measured[narrowest] > limits).any():
            return None
        count = _PROBES_FOR_LATENCY if math.isfinite(limits[1]) else _PROBES_FOR_BYTES
        self._measure(_probes(options, count))

        errors = [self._errors(group, own, for_training) for group, own in enumerate(options)]
        table = np.array([np.resize(own, max(map(len, options))) for own in options])
        groups = np.arange(len(options))
        aim, anchor, has_fitted = limits, full, False
        for done in range(_MOST_ROUNDS):
            predict = self._fit(anchor, limits)

            def excess(choices: np.ndarray, predict: Any = predict, aim: Any = aim) -> np.ndarray:
                return np.maximum(predict(table[groups, choices]) / aim - 1, 0).sum(axis=1)

            anchor = tuple(table[groups, cheapest_within(errors, excess)].tolist())
            is_known = anchor in self._measured
            self._measure([anchor])
            fits = bool((self._measured[anchor] <= limits).all())
            if fits and is_known:
                break
            has_fitted |= fits
            if not fits and (is_known or (not has_fitted and done >= _MOST_ROUNDS // 2)):
                aim = _CAUTION * aim
        allowed = (w for w in self._measured if all(map(np.isin, w, options, strict=True)))
        fitting = [widths for widths in allowed if (self._measured[widths] <= limits).all()]
        columns = enumerate(np.transpose(fitting))
        totals = sum(self._errors(group, own, for_training) for group, own in columns)
        return np.array(fitting[int(np.argmin(totals))])

    def _errors(self, group: int, widths: np.ndarray, for_training: bool) -> np.ndarray:
        """Training wins back much of what the outputs lose at once, but not the lost capacity.

        So it adds c * s * log(full width / width), where s is the share of the weights that touch
        the group. c makes both parts equal for a model of half the width.
        """
        ranked = self._ranked
        errors = ranked.errors(group, widths)
        if not for_training:
            return errors
        touching = self._size.savings(np.zeros(len(ranked.widths))) * ranked.widths
        halved = sum(ranked.errors(index, width // 2) for index, width in enumerate(ranked.widths))
        halvings = -np.log2(np.maximum(widths / ranked.widths[group], _NEXT_TO_NOTHING))
        return errors + halved * touching[group] / touching.sum() * halvings

    def _measure(self, wanted: list[tuple[int, ...]]) -> None:
        new = [widths for widths in dict.fromkeys(wanted) if widths not in self._measured]
        named = (self._ranked.named(np.array(widths)) for widths in new)
        models = (self._ranked.build(kept, refit=False) for kept in named)
        for widths, costs in zip(new, self._estimate(models) if new else [], strict=True):
            self._measured[widths] = np.array([costs.bytes, costs.latency])

    def _fit(
        self, anchor: tuple[int, ...], limits: np.ndarray
    ) -> Callable[[np.ndarray], np.ndarray]:
        """From widths (n, groups) to bytes and latency (n, 2). It is exact at `anchor`."""
        from scipy.optimize import nnls

        terms = self._terms(np.array(list(self._measured)))
        units = np.maximum(terms.max(axis=0), 1)
        costs = np.array(list(self._measured.values()))
        factors = np.zeros((terms.shape[1], 2))
        for column, count in enumerate((_TERMS_FOR_BYTES, terms.shape[1])):
            if math.isfinite(limits[column]):  # Least relative error.
                design = (terms / units / costs[:, [column]])[:, :count]
                factors[:count, column] = nnls(design, np.ones(len(design)))[0] / units[:count]
        offset = self._measured[anchor] - self._terms(np.array([anchor]))[0] @ factors
        return lambda widths: self._terms(widths) @ factors + offset

    def _terms(self, widths: np.ndarray) -> np.ndarray:
        """What a runtime may charge for, with the shape (n, terms), from widths (n, groups).

        A weight has rows and columns for its input and output channels, or only rows if it has one
        axis of channels, as a depthwise kernel does.
        """
        size, uses = self._size, self._uses
        rows, columns = size.sizes[:, None] - (self._all_units - widths) @ size.per_unit.mT
        mixes = size.sizes[1] > 1
        weights = size.scales * rows * columns
        padded = size.scales * np.where(mixes, rows * _padded(columns), _padded(rows))
        terms = [
            np.ones(len(widths)),
            weights @ self._is_kernel,
            weights @ ~self._is_kernel,  # Each channel has a bias and a scale.
            *(own @ (uses * kind) for own in (weights, padded) for kind in (mixes, ~mixes)),
            # The activations that are read, and those that are written.
            *(np.where(weights > 0.5, own, 0) @ (uses * mixes) for own in (rows, columns)),
        ]
        return np.stack(terms, axis=1)


def _padded(channels: np.ndarray) -> np.ndarray:
    return np.ceil(channels.round() / _WIDE_BLOCK) * _WIDE_BLOCK


def _probes(options: list[np.ndarray], count: int) -> list[tuple[int, ...]]:
    rng = np.random.default_rng(0)
    probes = []
    for _ in range(count):
        shares = rng.uniform(*_PROBE_SHARES) * rng.uniform(*_PROBE_SPREAD, len(options))
        pairs = zip(options, shares, strict=True)
        probes.append(tuple(int(own[abs(own - share * own[0]).argmin()]) for own, share in pairs))
    return probes
