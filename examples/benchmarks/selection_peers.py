"""The peers of IOW-FI. Each gives a score for every column, and the columns its own rule keeps."""

import warnings

import numpy as np
import pandas as pd
from selection_problems import f1, forest, is_regression
from sklearn import cluster, ensemble, feature_selection, linear_model, multiclass, preprocessing

warnings.simplefilter("ignore")


def f_test(x, y, seed, setting):
    test = feature_selection.f_regression if is_regression(y) else feature_selection.f_classif
    fitted = feature_selection.SelectFdr(test, alpha=0.05).fit(x, y)
    return np.nan_to_num(fitted.scores_), fitted.get_support()


def _against_shuffled(score, x, seed):
    """Keep what beats every one of a hundred shuffled columns."""
    shuffled = np.random.default_rng(seed).permutation(x[:, :100])
    scores = score(np.hstack([x, shuffled]))
    return scores[: x.shape[1]], scores[: x.shape[1]] > scores[x.shape[1] :].max()


def mutual_information(x, y, seed, neighbours):
    kind = "regression" if is_regression(y) else "classif"
    estimate = getattr(feature_selection, f"mutual_info_{kind}")
    discrete = len(np.unique(x)) < 150 and not is_regression(y)
    options = {"n_neighbors": neighbours, "discrete_features": discrete, "random_state": seed}
    return _against_shuffled(lambda table: estimate(table, y, **options), x, seed)


def l1(x, y, seed, strength):
    x = preprocessing.scale(x)
    if is_regression(y):
        weights = linear_model.Lasso(strength * y.std()).fit(x, y).coef_[None]
    else:
        # Scaled so that a strength means the same for any number of rows and classes.
        inverse = len(set(y)) / 2 / (strength * len(y))
        model = linear_model.LogisticRegression(
            l1_ratio=1, solver="liblinear", C=inverse, tol=1e-2, random_state=seed
        )
        fitted = multiclass.OneVsRestClassifier(model).fit(x, y)
        weights = np.vstack([part.coef_ for part in fitted.estimators_])
    return np.linalg.norm(weights, axis=0), weights.any(axis=0)


def extra_trees(x, y, seed, features):
    trees = forest(y, seed=seed, max_features=features, min_samples_leaf=2)
    return _against_shuffled(lambda table: trees.fit(table, y).feature_importances_, x, seed)


def boruta(x, y, seed, depth):
    from boruta import BorutaPy

    kind = ensemble.RandomForestRegressor if is_regression(y) else ensemble.RandomForestClassifier
    model = kind(max_depth=depth, max_features="sqrt")
    fitted = BorutaPy(model, 100, max_iter=30, random_state=seed).fit(x, y)
    importance = np.nan_to_num(np.nanmean(fitted.importance_history_, axis=0))
    return importance - fitted.ranking_, fitted.support_


def mrmr(x, y, seed, denominator):
    import mrmr as package

    select = package.mrmr_regression if is_regression(y) else package.mrmr_classif
    options = {"denominator": denominator, "n_jobs": 1, "show_progress": False}
    order = select(pd.DataFrame(x), pd.Series(y), 50, **options)
    scores = np.zeros(x.shape[1])
    scores[order] = np.arange(len(order), 0, -1)
    return scores, None


def lassonet(x, y, seed, hierarchy):
    import lassonet as package

    kind = package.LassoNetRegressor if is_regression(y) else package.LassoNetClassifier
    # Searching for the start of the path would take longer than the path itself.
    options = {"lambda_start": 2, "path_multiplier": 1.1, "verbose": 0}
    model = kind(M=hierarchy, random_state=seed, torch_seed=seed, **options)
    path = model.path(preprocessing.scale(x), preprocessing.scale(y) if is_regression(y) else y)
    survived = np.sum([step.selected.numpy() for step in path], axis=0)
    return survived.astype(float), min(path, key=lambda step: step.val_loss).selected.numpy()


def top(scores, count):
    return np.argsort(-scores, kind="stable")[:count]


def f1s(scores, support, truth):
    """F1 by the peer's own rule, or given the number if it has none, and by a two-means cut."""
    own = top(scores, len(truth)) if support is None else np.flatnonzero(support)
    halves = cluster.KMeans(2, n_init=5, random_state=0).fit_predict(scores[:, None])
    return f1(own, truth), f1(np.flatnonzero(halves == halves[scores.argmax()]), truth)


# Each with the settings that it is tuned over, and whether its result depends on the seed.
PEERS = {
    "F-test": (f_test, [None], False),
    "mutual information": (mutual_information, [3, 15], False),
    "L1": (l1, [0.1, 0.03, 0.01], False),
    "ExtraTrees": (extra_trees, ["sqrt", 0.15], True),
    "mRMR": (mrmr, ["mean", "max"], False),
    "Boruta": (boruta, [5, 10], True),
    "LassoNet": (lassonet, [10, 100], True),
}
