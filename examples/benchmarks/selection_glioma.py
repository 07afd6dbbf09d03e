"""Glioma: how many features are selected, and the accuracy with them and with all 23.

Five-fold cross-validation, repeated for 5 seeds, with selection inside each fold.
"""

import numpy as np
from common import datasets
from sklearn.ensemble import ExtraTreesClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import RepeatedStratifiedKFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from keras_iobox import IOWFISelector

frame, y = datasets.glioma()
x, counts = frame.to_numpy(), []
models = {
    "logistic regression": make_pipeline(StandardScaler(), LogisticRegression()),
    "ExtraTrees": ExtraTreesClassifier(100, min_samples_leaf=3, random_state=0),
}
scores = {name: [] for name in models}
folds = RepeatedStratifiedKFold(n_splits=5, n_repeats=5, random_state=0)
for index, (train, test) in enumerate(folds.split(x, y)):
    support = IOWFISelector(random_state=index // 5).fit(x[train], y[train]).get_support()
    counts.append(support.sum())
    for name, model in models.items():
        tables = x, x[:, support]
        scores[name].append([model.fit(t[train], y[train]).score(t[test], y[test]) for t in tables])
print(f"{np.mean(counts):.1f} features on average, from {min(counts)} to {max(counts)}")
for name, found in scores.items():
    print("{}: {:.4f} with all, {:.4f} with the selected".format(name, *np.mean(found, axis=0)))
