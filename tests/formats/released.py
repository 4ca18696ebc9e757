"""The runs behind the files that each release keeps here, in a folder named for its version.

    cd tests && python -m formats.released    writes this version's folder

A folder that has been released is never written again, and these runs never change: add new ones.
"""

import contextlib
import pickle
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
from formats import pickled

import gradwood as gw
from gradwood import xgb

TREES = {"rounds": 6, "folds": 2, "max_depth": 3}
NET = {"net_epochs": 3, "net_width": 8, "net_members": 2, "net_pieces": 4, "folds": 2}
FITS = {
    "classes": {"target": "grade", "drop": "price", "set": TREES},
    "numbers": {"target": "price", "drop": "grade", "weight": "weight", "set": TREES},
    "blend": {"target": "price", "drop": "grade", "model": "blend", "set": TREES | NET},
}
#: Since version 2 of the model: on a table with rare levels, ranks, a unit and a zone.
MEANINGS = {
    "positive": {"target": "claim", "drop": "serial", "set": {"rounds": 6}, "effort": "fast"},
    "offset": {"target": "serial", "drop": "claim", "metric": "mae", "set": TREES},
}
#: Since version 3: on a panel with text, a trend and a product. Each has its table's columns.
USES = {
    "text": ("remark width rating", {"target": "rating"}),
    "trend": ("month shop sold", {"target": "sold", "time": "month", "series": "shop"}),
    "formulas": ("width height depth volume", {"target": "volume"}),
    "threshold": ("width height ended", {"target": "ended", "threshold": "recall=0.9"}),
    "exposure": ("width years claims", {"target": "claims", "exposure": "years"}),
    "survival": ("width ended years", {"target": "years", "task": "survival", "event": "ended"}),
}
BOOSTERS = {
    "forest.json": {"max_depth": 3, "objective": "reg:squarederror"},
    "dart.ubj": {"max_depth": 3, "booster": "dart", "rate_drop": 0.5},
}


class Killed(Exception):
    pass


class Kill(gw.loop.Callback):
    every_worker = False

    def __init__(self, after_steps):
        self.left = after_steps

    def on_step_end(self, context):
        self.left -= 1
        if self.left < 0:
            raise Killed


def features():
    table = pd.read_csv("table.csv", dtype={"town": "category"})
    return table[["size", "age", "town"]], table["price"]


def matrix():
    return xgb.DMatrix(*features(), enable_categorical=True)


def fit(name, **keywords):
    return gw.fit("table.csv", threads=1, **FITS[name], **keywords)


def answers(model, table="table.csv"):
    if model.classes:
        return model.predict_proba(table)
    return np.column_stack([model.predict(table), model.predict_interval(table)])


def boost(rounds, folder, resume=None):
    learner, data = gw.Learner({"max_depth": 3, "subsample": 0.8}), matrix()
    callbacks = [gw.loop.EarlyStopping(20), gw.loop.Checkpoint(folder, save_best=False)]
    result = learner.train(data, rounds, evals=[(data, "all")], callbacks=callbacks, resume=resume)
    return learner.predict(data), result


def trainer():
    import torch

    x = torch.tensor(features()[0][["age"]].to_numpy(np.float32))
    net = torch.nn.Sequential(torch.nn.Linear(1, 4), torch.nn.BatchNorm1d(4), torch.nn.Linear(4, 1))
    made = gw.Trainer(net, gw.optim.SGD(net.named_parameters(), lr=0.05, momentum=0.9))
    made.set_loss(torch.nn.MSELoss())
    return made, x, lambda: [(part, part**2) for part in x.split(50)]


def write_table(n_rows=300):
    rng = np.random.default_rng(0)
    size, age, town = rng.normal(size=n_rows), rng.random(n_rows), rng.integers(12, size=n_rows)
    price = size + age + town % 3 + rng.normal(size=n_rows) / 4
    columns = {
        "size": np.where(age > 0.9, np.nan, size),
        "age": age,
        "town": [f"Åby {it}" for it in town],
        "sold": np.datetime64("2020-01-01") + rng.integers(900, size=n_rows),
        "weight": 1 + town % 2,
        "price": price,
        "grade": np.array(["low", "fair", "high"])[np.digitize(price, [1, 2])],
    }
    pd.DataFrame(columns).to_csv("table.csv", index=False, float_format="%.2f")


def write_meanings(n_rows=300):
    rng = np.random.default_rng(1)
    mass, rank, hours = rng.random(n_rows), rng.integers(3, size=n_rows), np.arange(n_rows) * 31
    owner = (90 * rng.random(n_rows) ** 3).astype(int)
    signal = mass + rank + owner % 2 + (hours % 24 < 12)
    columns = {
        "mass": [f"{it:.2f} kg" for it in mass],
        "size": pd.Categorical.from_codes(rank, ["small", "medium", "large"], ordered=True),
        "owner": [f"owner {it}" for it in owner],
        "seen": pd.to_datetime(hours, unit="h", utc=True).tz_convert("Europe/Oslo"),
        "claim": np.where(signal > 3, "fraud", "sound"),
        "serial": 1e9 + signal,
    }
    pd.DataFrame(columns).to_parquet("meanings.parquet")


def write_uses(n_rows=600):
    rng = np.random.default_rng(2)
    month, shop = np.divmod(np.arange(n_rows), 10)
    width, height, depth, luck = rng.uniform(1, 3, (4, n_rows))
    words = rng.choice(
        ["good", "poor", "slow", "très", "fair", "plain", "dear", "new"], (n_rows, 6)
    )
    columns = {
        "remark": [" ".join(row) for row in words],
        "rating": (words == "good").sum(axis=1) + luck,
        "month": (np.datetime64("2019-01") + month).astype(str),
        "shop": [f"shop {it}" for it in shop],
        "sold": (shop + 2) * (50 + month) + luck,
        "width": width,
        "height": height,
        "depth": depth,
        "volume": width * height * depth,
        "ended": height + luck > 4.5,
        "years": luck / width,
        "claims": rng.poisson(luck),
    }
    pd.DataFrame(columns).to_csv("uses.csv", index=False, float_format="%.2f")


def use_answers(model):
    """Answer for rows that are two years later, so that a trend is extended."""
    table = pd.read_csv("uses.csv")[-50:].replace({"month": {"2023": "2025"}}, regex=True)
    if model.classes:
        return np.column_stack([model.predict_proba(table), model.predict(table)])
    return model.predict(table) if model.task == "survival" else answers(model, table)


def write_all():
    write_table()
    expected, (x, y) = {}, features()
    for name in FITS:
        expected[name] = answers(fit(name, out=f"{name}.gw"))
    write_meanings()
    for name, keywords in MEANINGS.items():
        model = gw.fit("meanings.parquet", threads=1, out=f"{name}.gw", **keywords)
        expected[name] = answers(model, "meanings.parquet")
    model.export("offset.ubj")
    write_uses()
    for name, (columns, keywords) in USES.items():
        table = pd.read_csv("uses.csv")[columns.split()]
        model = gw.fit(table, threads=1, out=f"{name}.gw", **{"set": TREES, **keywords})
        expected[name] = use_answers(model)
    for name, steps in ("classes", 3), ("blend", 8):  # the second ends within the net's training
        with contextlib.suppress(Killed):
            fit(name, checkpoint=f"{name}.gw.ckpt", checkpoint_every=0, callbacks=[Kill(steps)])

    for name, parameters in BOOSTERS.items():
        booster = xgb.train(parameters, matrix(), 4)
        booster.save_model(name)
        expected[name] = booster.predict(matrix())
    matrix().save_binary("matrix.buffer")

    estimators = {
        "xgb": xgb.XGBRegressor(n_estimators=3, max_depth=2, enable_categorical=True).fit(x, y),
        "gw": gw.GradwoodRegressor(set=TREES).fit(x, y),
    }
    Path("estimators.pickle").write_bytes(pickle.dumps(estimators))
    expected |= {f"{name} estimator": it.predict(x) for name, it in estimators.items()}

    expected["learner"], _ = boost(6, "run")
    shutil.rmtree("run")
    boost(3, "run")
    Path("run/last.ckpt").rename("learner.ckpt")

    made, inputs, batches = trainer()
    made.add_callback(gw.loop.Checkpoint("run", save_best=False))
    made.train(2, batches)
    Path("run/last.ckpt").rename("trainer.ckpt")
    made.train(4, batches, resume="trainer.ckpt")
    made.save("weights.safetensors", name="squares", architecture="mlp")
    expected["trainer"] = made.predict(inputs).numpy()
    shutil.rmtree("run")
    Path("objects.pickle").write_bytes(pickle.dumps(pickled.objects()))
    np.savez_compressed("expected.npz", **expected)


if __name__ == "__main__":
    folder = Path(__file__).parent / gw.__version__
    folder.mkdir()
    with contextlib.chdir(folder):
        write_all()
