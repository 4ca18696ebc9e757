"""Claims with an exposure, and survival, on public tables: python benchmarks/decisions.py FOLDER

FOLDER has splits.py and the tables, as for accuracy.py.
"""

import runpy
import sys
import warnings

import numpy as np
import xgboost
from sklearn.metrics import mean_poisson_deviance

import gradwood as gw
from gradwood.auto.model.scores.formulas import concordance


def claims(load):
    x, y, x_test, y_test = load("insurance_claims")
    predicted = gw.fit(x.assign(target=y), "target", exposure="exposure").predict(x_test)
    flat = x_test.exposure * y.sum() / x.exposure.sum()
    ours, theirs = (mean_poisson_deviance(y_test, guess) for guess in (predicted, flat))
    print(f"insurance_claims: Poisson deviance {ours:.5f}, and {theirs:.5f} for a flat rate")


def survival(load):
    x, y, x_test, y_test = load("flchain")
    risks = {"gradwood": gw.fit(x.assign(target=y), "target", event="event").predict(x_test)}
    signed, signed_test = (
        np.where(part.pop("event"), 1, -1) * np.maximum(times, 0.5)
        for part, times in ((x, y), (x_test, y_test))
    )
    codes = {name: x[name].astype("category").dtype for name in x.select_dtypes(exclude="number")}
    for name, settings in ("XGBoost", {}), ("XGBoost, depth 2", {"max_depth": 2, "eta": 0.1}):
        peer = xgboost.XGBRegressor(objective="survival:cox", enable_categorical=True, **settings)
        risks[name] = peer.fit(x.astype(codes), signed).predict(x_test.astype(codes))
    for name, each in risks.items():
        score = concordance(np.asarray(signed_test), each, np.ones(len(each)))
        print(f"flchain: concordance {score:.4f} for {name}")


if __name__ == "__main__":
    warnings.simplefilter("ignore", gw.DataWarning)
    for check in claims, survival:
        check(runpy.run_path(f"{sys.argv[1]}/splits.py")["load"])
