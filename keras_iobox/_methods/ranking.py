"""All the features in order: those that IOW-FI proposes, and those that add to them."""

from collections.abc import Iterator
from itertools import groupby

import numpy as np

from keras_iobox._methods.additive import ForwardSelection, Regression, bends, ridge_penalty
from keras_iobox._methods.design import Design
from keras_iobox._methods.encoding import Inputs
from keras_iobox._methods.light_network import Target
from keras_iobox._methods.narrowing import Narrowed

_FALSE_DISCOVERY_RATE = 0.05
# A feature whose p-value alone is below the first is real. If others say the same, it still gets
# the second, which passes where many features are real: the held-out rows then decide.
_CLEAR_ALONE, _REDUNDANT = 0.001, 0.02
# The search's cost grows as the cube of its columns, so a wide table is screened first.
_MOST_PROPOSED, _MOST_OTHERS, _MOST_COLUMNS_TO_BEND = 400, 100, 250
_LEAST_SD = 0.1  # An even yes-or-no column is at one distance from its mean throughout.


class Ranking:
    """Forward selection in an additive model, on the rows `train`.

    A feature that IOW-FI proposes counts as significant whatever that model makes of it, since it
    may matter only together with others.

    Args:
        proposed: Features, the best first.
        required: Features that come before all others.
        proposed_first: Whether the proposed features also come before all but those.

    Attributes:
        order: Every feature, the best first.
        significant: How many of the first are more than chance explains.
    """

    def __init__(
        self,
        inputs: Inputs,
        target: Target,
        train: np.ndarray,
        blocks: np.ndarray,
        proposed: np.ndarray,
        required: np.ndarray,
        proposed_first: bool,
    ) -> None:
        self._inputs, self._target, self._train = inputs, target, train
        self._are_independent = blocks.max() >= len(blocks) // 2
        design = inputs.design
        known = _unique([*required, *proposed])
        others = screen(design, target, train, known[:_MOST_PROPOSED])
        others = others[~np.isin(others, known) & (others < inputs.count)]
        candidates = _candidates(inputs, known, others)

        x, self._features, self._is_bend = _additive_inputs(design, candidates, train)
        self._regression = Regression(x, target.outputs(), target.weights, train)
        # The best of the others stands in for a strong feature that the network lost to a decoy.
        is_fitted = np.isin(self._features, [*known, *others[:1]])
        residuals = self._regression.residuals(is_fitted)
        # Each column fits about one row by chance, so the residuals flatter the model.
        by_chance = min(is_fitted.sum() / len(train), 0.5)
        self._unexplained = np.square(residuals).sum() / self._regression.total.sum() + by_chance
        search = ForwardSelection(
            self._regression, self._features, design.count, self._is_bend, residuals, blocks[train]
        )
        p_values = dict(self._forward(search, candidates, proposed, required, proposed_first))
        self._searched = len(p_values)
        self.order = _unique([*p_values, *known, *others])
        self.significant = _discoveries(np.array(list(p_values.values())), inputs.count)
        if len(known) > _MOST_PROPOSED:
            self.significant = len(known)

    def _forward(
        self,
        search: ForwardSelection,
        candidates: np.ndarray,
        proposed: np.ndarray,
        required: np.ndarray,
        proposed_first: bool,
    ) -> Iterator[tuple[int, float]]:
        """Each of the table's features as it enters, with its p-value."""
        count, pairs = self._inputs.count, self._inputs.pairs
        ceilings = np.ones(self._inputs.design.count)
        if self._are_independent:  # Or a feature would often look real alone, by chance.
            ceilings[search.test()[0] < _CLEAR_ALONE] = _REDUNDANT
        # Half of Bonferroni's bound: to pass a proposed feature, another must be this clear.
        ceilings[proposed] = _FALSE_DISCOVERY_RATE / (2 * count)
        ceilings[required] = 0
        is_proposed = np.isin(np.arange(len(ceilings)), proposed)
        is_early = is_proposed & proposed_first
        is_early[count:] = is_early[pairs].all(axis=1)
        waiting = list(candidates)
        while waiting:
            p_values, chi_squares = search.test()
            # Ties go by chi-square, but proposed features that add nothing keep IOW-FI's order.
            chi_squares[is_proposed & (p_values >= ceilings)] = 0
            p_values = np.minimum(p_values, ceilings)
            keys = np.array([-chi_squares, p_values, ~is_early, ceilings > 0])[:, waiting]
            best = waiting[np.lexsort(keys)[0]]
            for feature in [best] if best < count else [*pairs[best - count], best]:
                if feature in waiting:
                    waiting.remove(feature)
                    search.add(feature)
                    if feature < count:
                        yield feature, p_values[best]

    def predictions(self, narrowed: Narrowed, rows: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        """(sizes, rows, outputs): what the first features predict for `rows`, for each size.

        The network's last hidden layer, given only those features, joins the additive model's
        inputs. Less its linear part, which that model has, it brings the interactions.
        """
        places = np.argsort(self.order)
        places = np.append(places, places[self._inputs.pairs].max(axis=1))
        live_places = places[narrowed.design.features]
        found = []
        for _, group in groupby(sizes, lambda size: np.count_nonzero(live_places < size)):
            alike = list(group)
            hidden = narrowed.network.hidden(narrowed.design.matrix, live_places < alike[0])
            hidden /= hidden.std(axis=0).max() + 1e-6
            straight = (places[self._features] < alike[0]) & ~self._is_bend
            hidden = self._regression.beyond(straight, hidden)
            subsets = [places[self._features] < size for size in alike if size <= self._searched]
            found += self._regression.predictions(subsets, hidden, rows, self._unexplained)
            for size in alike[len(subsets) :]:
                design = self._inputs.design.columns(places[self._inputs.design.features] < size)
                found.append(self._linear(design, hidden, rows))
        return np.array(found)

    def _linear(self, design: Design, hidden: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """Ridge regression without a Gram matrix, for more features than were searched."""
        from scipy import sparse
        from sklearn.linear_model import Ridge

        if isinstance(design.matrix, np.ndarray):
            x = np.hstack([design.matrix, hidden])
        else:
            x = sparse.hstack([design.matrix, sparse.csr_array(hidden)], format="csr")
        train, weights = self._train, self._target.weights[self._train]
        penalty = ridge_penalty(x.shape[1], max(self._unexplained, 0.5), len(train))
        model = Ridge(penalty, solver="lsqr", tol=1e-3)
        model.fit(x[train], self._target.outputs()[train], weights / weights.mean())
        return model.predict(x[rows]).reshape(len(rows), -1)


def _unique(features: list) -> np.ndarray:
    """Without repeats, in the order given."""
    return np.array(list(dict.fromkeys(features)), int)


def _candidates(inputs: Inputs, known: np.ndarray, others: np.ndarray) -> np.ndarray:
    """The features to search: the `known`, the first `others`, and the differences."""
    if len(known) > _MOST_PROPOSED:
        return known[:_MOST_PROPOSED]
    differences = range(inputs.count, inputs.design.count)
    return _unique([*known, *others[:_MOST_OTHERS], *inputs.pairs.ravel(), *differences])


def _dense(design: Design) -> np.ndarray:
    return design.matrix if isinstance(design.matrix, np.ndarray) else design.matrix.toarray()


def screen(design: Design, target: Target, train: np.ndarray, known: np.ndarray) -> np.ndarray:
    """All features, by their largest covariance with what the `known` ones leave unexplained."""
    x = _dense(design.columns(np.isin(design.features, known)))
    regression = Regression(x, target.outputs(), target.weights, train)
    residuals = regression.residuals(np.ones(x.shape[1], bool))
    residuals *= np.sqrt(target.weights[train, None])
    columns = design.matrix[train]
    covariances = np.linalg.norm(columns.T @ residuals, axis=1)
    if isinstance(columns, np.ndarray):
        # An effect that rises on both sides has no covariance with the column itself.
        distances = np.abs(columns, out=columns)
        distances /= np.maximum(distances.std(axis=0), _LEAST_SD)
        covariances = np.maximum(covariances, np.linalg.norm(distances.T @ residuals, axis=1))
    sizes = np.full(design.count, -1.0)
    np.maximum.at(sizes, design.features, covariances)
    return np.argsort(-sizes, kind="stable")


def _additive_inputs(
    design: Design, features: np.ndarray, train: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The columns of `features` and their bends, each one's feature, and which are the bends."""
    chosen = design.columns(np.isin(design.features, features))
    x, owners = _dense(chosen), chosen.features
    straight = len(owners)
    if 0 < straight <= _MOST_COLUMNS_TO_BEND:
        bent, sources = bends(x, train)
        x, owners = np.hstack([x, bent]), np.append(owners, owners[sources])
    return x, owners, np.arange(len(owners)) >= straight


def _discoveries(p_values: np.ndarray, count: int) -> int:
    """How many steps pass before the first with p_k > q k / (count + 1 - k (1 - q)).

    This is Benjamini and Gavrilov's adaptive rule: the more features are real, the milder it is.
    """
    steps, rate = np.arange(1, len(p_values) + 1), _FALSE_DISCOVERY_RATE
    passed = p_values <= rate * steps / (count + 1 - steps * (1 - rate))
    return int(np.cumprod(passed).sum())
