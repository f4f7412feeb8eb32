"""Cross-validates the defaults for a CSV file beside scikit-learn's linear models."""

from __future__ import annotations

import argparse
import json
from pathlib import Path

import numpy as np
from harness.benchmark import Benchmark
from harness.measurement import Measurement, Measurements, Target
from harness.process import read_json, run_muster
from sklearn import datasets, linear_model
from sklearn.model_selection import PredefinedSplit, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

CASES = {
    "diabetes": (
        lambda: datasets.load_diabetes(as_frame=True, scaled=False),
        linear_model.LinearRegression,
        "r2",
    ),
    "breast_cancer": (
        lambda: datasets.load_breast_cancer(as_frame=True),
        linear_model.LogisticRegression,
        "accuracy",
    ),
}


def measure(part: str, options: argparse.Namespace, scratch: Path) -> Measurements:
    load, linear, metric = CASES[part]
    table, sweep = load(), scratch / "sweep"
    table.frame.to_csv(scratch / "table.csv", index=False)
    usage = run_muster(
        "task=supervised",
        f"data.path={scratch}/table.csv",
        "data.target=target",
        "data.folds=5",
        f"sweep_dir={sweep}",
    )
    ours = [read_json(path)["metrics"][metric] for path in sweep.glob("*/result.json")]
    lines = map(json.loads, (sweep / "out_of_fold" / "000.jsonl").read_text().splitlines())
    folds = PredefinedSplit([line["fold"] for line in sorted(lines, key=lambda x: x["index"])])
    model = make_pipeline(StandardScaler(), linear())
    theirs = float(
        cross_val_score(model, table.data, table.target, cv=folds, scoring=metric).mean()
    )
    return {
        "muster": Measurement(float(np.mean(ours)), target=Target(at_least=theirs - 0.03)),
        "linear": Measurement(theirs),
        "time": Measurement(usage.seconds, "s"),
    }


if __name__ == "__main__":
    Benchmark("tables", __doc__, CASES).run(measure)
