"""All the features in order: those that IOW-FI proposes, and those that add to them."""

from itertools import groupby

import numpy as np

from keras_iobox._methods.additive import ForwardSelection, Regression, ridge_penalty
from keras_iobox._methods.design import Design
from keras_iobox._methods.encoding import Inputs
from keras_iobox._methods.light_network import Target
from keras_iobox._methods.narrowing import Narrowed
from keras_iobox._methods.terms import Terms

_FALSE_DISCOVERY_RATE = 0.05
# A feature that is clear alone is real, even if others say the same. This is the chance, over all
# features, that noise passes for one.
_CLEAR_ALONE = 0.01
# The search's cost grows as the cube of its columns, so a wide table is screened first.
_MOST_PROPOSED, _MOST_OTHERS = 400, 100
_LEAST_SD = 0.1  # An even yes-or-no column is at one distance from its mean throughout.


class Ranking:
    """Forward selection in an additive model, on the rows `train`.

    Each step takes the significant feature that gains most. One that IOW-FI proposes is significant
    whatever that model makes of it, since it may matter only together with others, unless
    it repeats those before it.

    Args:
        proposed: Features, the best first.
        required: Features that come before all others.
        proposed_first: Whether the proposed features also come before all but those.

    Attributes:
        order: Every feature, the best first.
        significant: How many of the first are more than chance explains.
        explained: The R2 on `train` of the first 1, 2, ... features, level past the search's end.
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

        self._terms = terms = Terms.build(inputs, candidates, proposed, train)
        self._regression = regression = Regression(
            terms.matrix, target.outputs(), target.weights, train
        )
        # The best of the others stands in for a strong feature that the network lost to a decoy.
        is_fitted = np.isin(terms.owners, [*known, *others[:1]])
        residuals = regression.residuals(is_fitted)
        # Each column fits about one row by chance, so the residuals flatter the model.
        by_chance = min(is_fitted.sum() / len(train), 0.5)
        errors = regression.sum_of_squares(residuals)
        self._unexplained = errors.sum() / regression.total.sum() + by_chance
        count = inputs.count + len(terms.pairs)
        search = ForwardSelection(regression, terms.owners, count, terms.is_bend, residuals, blocks)
        first = known if proposed_first else required
        self._entered, self.significant, self.explained = self._forward(
            search, candidates, known, required, first
        )
        searched = [term for term in self._entered if term < inputs.count]
        self._searched = len(searched)
        # Where the search ends, what is left unexplained is mostly noise, and a poor guide.
        alone = screen(design, target, train, known[:0])
        self.order = _unique([*searched, *known, *alone[alone < inputs.count]])
        if len(known) > _MOST_PROPOSED:
            self.significant = len(known)

    def _forward(
        self,
        search: ForwardSelection,
        candidates: np.ndarray,
        known: np.ndarray,
        required: np.ndarray,
        first: np.ndarray,
    ) -> tuple[list[int], int, np.ndarray]:
        """The terms in the order of their entry, then `significant` and `explained`.

        A term of two features enters only if it is significant, and brings them along.
        """
        count, pairs = self._inputs.count, self._terms.pairs
        terms = np.append(candidates[candidates < count], count + np.arange(len(pairs)))
        is_pair = terms >= count
        is_real = np.isin(terms, known)
        if self._are_independent:  # Or a feature would often look real alone, by chance.
            is_real |= ~is_pair & (search.test()[0][terms] < _CLEAR_ALONE / count)
        is_required, is_first = np.isin(terms, required), np.isin(terms, first)
        is_first[is_pair] = np.isin(pairs, first).all(axis=1)
        is_waiting = np.isin(np.arange(count + len(pairs)), terms)
        pair_limit = _FALSE_DISCOVERY_RATE / max(len(pairs), 1)  # Bonferroni's bound.
        entered: list[int] = []
        features, discoveries, significant, explained = 0, 0, None, np.zeros(count + 1)
        while True:
            p_values, gains = search.test()
            gains[count:] /= np.maximum(is_waiting[pairs].sum(axis=1), 1)
            limits = np.where(is_pair, pair_limit, _largest_p_value(discoveries + 1, count))
            passes = p_values[terms] <= limits
            is_significant = passes | is_required | (is_real & ~search.is_repeated()[terms])
            may_enter = np.flatnonzero(is_waiting[terms] & (is_significant | ~is_pair))
            if not may_enter.size:
                return entered, features if significant is None else significant, explained[1:]
            keys = np.array([-gains[terms], ~is_significant, ~is_first, ~is_required])
            best = may_enter[np.lexsort(keys[:, may_enter])[0]]
            if significant is None and not is_significant[best]:
                significant = features
            # A feature that did not pass the test must not make it milder for the rest.
            discoveries += int(passes[best] and not is_pair[best])
            needed = pairs[terms[best] - count] if is_pair[best] else []
            for term in [*needed, terms[best]]:
                if is_waiting[term]:
                    is_waiting[term] = False
                    search.add(term)
                    entered.append(term)
                    features += int(term < count)
                    explained[features:] = search.explained()

    def predictions(self, narrowed: Narrowed, rows: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        """(sizes, rows, outputs): what the first features predict for `rows`, for each size.

        The network's last hidden layer, given only those features, joins the additive model's
        inputs. Less its linear part, which that model has, it brings the interactions.
        """
        places = np.argsort(self.order)
        places = np.append(places, places[self._terms.pairs].max(axis=1))
        owners = self._terms.owners
        column_places = np.where(np.isin(owners, self._entered), places[owners], np.inf)
        is_linear = ~self._terms.is_bend & (owners < self._inputs.design.count)
        live_places = places[narrowed.design.features]
        found = []
        for _, group in groupby(sizes, lambda size: np.count_nonzero(live_places < size)):
            alike = list(group)
            hidden = narrowed.network.hidden(narrowed.design.matrix, live_places < alike[0])
            hidden /= hidden.std(axis=0).max() + 1e-6
            hidden = self._regression.residuals(is_linear & (column_places < alike[0]), hidden)
            subsets = [column_places < size for size in alike if size <= self._searched]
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


def _largest_p_value(step: int, count: int) -> float:
    """q k / (m + 1 - k (1 - q)), for the k-th of m features and a false discovery rate q.

    This is Benjamini and Gavrilov's adaptive rule: the more features are real, the milder it is.
    """
    return _FALSE_DISCOVERY_RATE * step / (count + 1 - step * (1 - _FALSE_DISCOVERY_RATE))


def _unique(features: list) -> np.ndarray:
    """Without repeats, in the order given."""
    return np.array(list(dict.fromkeys(features)), int)


def _candidates(inputs: Inputs, known: np.ndarray, others: np.ndarray) -> np.ndarray:
    """The features to search: the `known`, the first `others`, and the differences."""
    if len(known) > _MOST_PROPOSED:
        return known[:_MOST_PROPOSED]
    differences = range(inputs.count, inputs.design.count)
    return _unique([*known, *others[:_MOST_OTHERS], *inputs.pairs.ravel(), *differences])


def screen(design: Design, target: Target, train: np.ndarray, known: np.ndarray) -> np.ndarray:
    """All features, by their largest covariance with what the `known` ones leave unexplained."""
    x = design.columns(np.isin(design.features, known)).dense()
    regression = Regression(x, target.outputs(), target.weights, train)
    residuals = (regression.weights * regression.residuals(np.ones(x.shape[1], bool)))[train]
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
