"""Which gene tests can we skip? From the raw Glioma table, with its text and gaps, to an answer.

The data: UCI Glioma Grading (Tasci et al., DOI 10.24432/C5R62J). This shows the method; it is not
medical advice.
"""

import argparse

import datasets
import numpy as np
import pandas as pd
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import StratifiedKFold, cross_validate
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

import keras_iobox as iobox

FREE = ["GENDER", "AGE_AT_DIAGNOSIS", "RACE"]  # Known without a lab, so always kept.
# UCI's copy also names the study and the diagnosis, which give the grade away.
NOT_FEATURES = ["GRADE", "SAMPLE_ID", "CASE_ID", "PROJECT", "PRIMARY_DIAGNOSIS"]
GAPS = ["", "--", "n/a", "not reported"]


def plain_text(column):
    text = column.fillna("").astype("str").str.normalize("NFKC")
    return text.str.strip().str.rstrip(".").str.lower()


def read(path):
    table = datasets.read_table(path).dropna(how="all")
    if table.empty:
        raise SystemExit(f"{path} has no rows below its column names.")
    table = table.loc[:, table.notna().any() | ~table.columns.str.startswith("Unnamed")]
    table.columns = table.columns.str.strip().str.upper().str.replace(r"[ -]", "_", regex=True)
    if missing := [name for name in ("GRADE", *FREE) if name not in table]:
        raise SystemExit(
            f"{path} has no column {missing[0]}. Its first line must name the columns, but it "
            f"begins {list(table.columns[:4])}."
        )
    table = table.apply(plain_text)
    table = table.mask(table.isin(GAPS)).dropna(subset="GRADE")
    if empty := [name for name in ("GRADE", *FREE) if table[name].isna().all()]:
        raise SystemExit(f"{path}: the column {empty[0]} is empty, but it is needed. Fill it in.")
    table = table.dropna(axis="columns", how="all")
    if others := set(table["GRADE"]) - {"lgg", "gbm"}:
        raise SystemExit(f"{path}: a grade must be LGG or GBM, but there is {sorted(others)[0]!r}.")
    text = table["AGE_AT_DIAGNOSIS"]
    age = text.str.extract(r"^(\d+)\s+years?(?:\s+(\d+)\s+days?)?$").astype(float)
    if (unread := text[age[0].isna()].dropna()).size:
        raise SystemExit(
            f"{path}: the age {unread.iloc[0]!r} should read like '51 years 108 days'."
        )
    table["AGE_AT_DIAGNOSIS"] = age[0] + age[1].fillna(0) / 365.25
    return table.drop(columns=NOT_FEATURES, errors="ignore"), table["GRADE"]


def classifier():
    encode = make_column_transformer(
        (
            make_pipeline(SimpleImputer(), StandardScaler()),
            make_column_selector(dtype_include="number"),
        ),
        remainder=OneHotEncoder(handle_unknown="ignore"),
    )
    return make_pipeline(encode, LogisticRegression())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", help="TCGA_GBM_LGG_Mutations_all.csv")
    parser.add_argument("--resamples", type=int, default=10, help="folds of cross-validation")
    arguments = parser.parse_args()
    features, grades = read(arguments.path)
    selector = iobox.IOWFISelector(keep=FREE, random_state=0)
    options = {"cv": StratifiedKFold(arguments.resamples, shuffle=True, random_state=0)}
    everything = cross_validate(classifier(), features, grades, **options)
    pipeline = make_pipeline(selector, classifier())
    selected = cross_validate(pipeline, features, grades, return_estimator=True, **options)

    supports = [fitted[0].get_support() for fitted in selected["estimator"]]
    stability = pd.Series(np.mean(supports, axis=0), features.columns).drop(FREE)
    stability = stability.sort_index().sort_values(ascending=False, kind="stable")
    print(f"{len(features)} patients. The share of resamples that select each test:")
    print(stability.to_string(float_format="{:.0%}".format))
    print("\nTests to skip (selected in under half):", ", ".join(stability.index[stability < 0.5]))
    print(f"Accuracy with all tests: {everything['test_score'].mean():.3f}")
    print(f"With those selected, on each fold's training rows: {selected['test_score'].mean():.3f}")


if __name__ == "__main__":
    main()
