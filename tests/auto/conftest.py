import numpy as np
import pytest

import gradwood as gw

QUICK = {"rounds": 25, "eta": 0.3}


@pytest.fixture(scope="session")
def shop():
    """Numbers with gaps, categories, a date and an identifier, with a target for every task."""
    pd = pytest.importorskip("pandas")
    rng = np.random.default_rng(0)
    n = 800
    size, town = rng.normal(size=n), rng.integers(40, size=n)
    day = pd.Timestamp("2023-01-01") + pd.to_timedelta(rng.integers(700, size=n), "D")
    signal = size + (town % 3 == 0) + (day.dayofweek >= 5) + rng.normal(size=n) / 2
    features = pd.DataFrame(
        {
            "id": [f"customer-{row}" for row in range(n)],
            "size": np.where(rng.random(n) < 0.1, np.nan, size),
            "town": [None if rng.random() < 0.1 else f"town {code}" for code in town],
            "day": day,
            "noise[0]": rng.normal(size=n),
        }
    )
    grade = np.digitize(signal, [0, 1.2])
    targets = {
        "binary": np.where(signal > 0.6, "yes", "no"),
        "multiclass": np.array([30, 4, 100])[grade],
        "regression": 10 * signal,
        "count": rng.poisson(np.exp(signal / 2)),
        "quantile": 10 * signal,
        "ranking": grade,
    }
    tables = {task: features.assign(y=y) for task, y in targets.items()}
    tables["ranking"]["search"] = rng.integers(80, size=n)
    return tables


@pytest.fixture(scope="session")
def models(shop):
    return {
        task: gw.fit(
            table, "y", task=task, query="search" if "search" in table else None, set=QUICK
        )
        for task, table in shop.items()
    }


@pytest.fixture(params=["binary", "multiclass", "regression", "count", "quantile", "ranking"])
def task(request):
    return request.param
