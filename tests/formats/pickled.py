"""One of each public object that can be pickled, as each release keeps them in objects.pickle."""

import math

import numpy as np
import pandas as pd
import scipy.sparse

import gradwood as gw
from gradwood import debug, loop, optim, xgb

PARAMETERS = {"max_depth": 3, "max_bin": 16}
TOWNS = pd.DataFrame({"town": pd.Categorical(list("abc") * 10)})


class Halves(xgb.DataIter):
    def __init__(self, x, y):
        super().__init__()
        self.x, self.y, self.start = x, y, 0

    def reset(self):
        self.start = 0

    def next(self, input_data):
        rows = slice(self.start, self.start + 30)
        self.start += 30
        return len(self.y[rows]) > 0 and (input_data(data=self.x[rows], label=self.y[rows]) or True)


def matrices():
    rng = np.random.default_rng(0)
    x = rng.integers(4, size=(60, 3)).astype(np.float32)
    y = x[:, 0] + x[:, 1] % 2
    frame = pd.DataFrame({"size": x[:, 0], "town": pd.Categorical([f"t{it}" for it in x[:, 1]])})
    return {
        "dense": gw.DMatrix(x, y, weight=1 + x[:, 2]),
        "sparse": gw.DMatrix(scipy.sparse.csr_matrix(x), y),
        "frame": xgb.DMatrix(frame, y, enable_categorical=True),
        "queries": xgb.DMatrix(x, y, qid=np.arange(60) // 10),
        "quantile": xgb.QuantileDMatrix(x, y, max_bin=16),
        "batches": xgb.QuantileDMatrix(Halves(x, y), max_bin=16),
    }


def trained(data):
    learner = gw.Learner(PARAMETERS)
    return learner, learner.train(data, 3, evals=[(data, "all")])


def derived():
    """What matrices, learners and `cv` hand out. Release 0.1.0 has them in 0.1.0-derived.pickle."""
    y = np.arange(30) % 3
    data = xgb.DMatrix(TOWNS, y)
    categories = data.get_categories(export_to_arrow=True)
    models = []
    keeper = xgb.callback.TrainingCallback()
    keeper.after_training = lambda model: models.append(model) or model
    xgb.cv(PARAMETERS, data, 2, nfold=2, callbacks=[keeper])
    return {
        "estimator": xgb.XGBRegressor(n_estimators=2, feature_types=categories).fit(TOWNS, y),
        "cv": models[0],
        "context": gw.Learner({"nthread": 1, "seed": 3}).context,
        "iterator base": xgb.DataIter,
    }


def trainer():
    """Return a Trainer after one epoch, and its batches. 0.1.0's is in 0.1.0-trainer.pickle."""
    import torch

    net, x = torch.nn.Linear(1, 1), torch.linspace(-3, 3, 12)[:, None]
    torch.nn.init.ones_(net.weight), torch.nn.init.ones_(net.bias)
    sgd = optim.SGD(net.named_parameters(), lr=0.1, momentum=0.9)
    made = gw.Trainer(net, sgd, gw.TrainConfig(max_grad_norm=1.0))
    made.set_loss(torch.nn.MSELoss())
    made.add_metric("mae", torch.nn.L1Loss(), maximize=False)
    made.add_callback(loop.EarlyStopping(5))
    batches = [(part, 5 * part) for part in x.split(4)]
    made.train(1, lambda: batches, val_fn=lambda: batches)
    return made, lambda: batches


def objects():
    import torch

    made = matrices()
    made["learner"], made["result"] = trained(made["dense"])
    weights = {"w": np.ones(3)}
    return made | {
        "callbacks": [
            loop.EarlyStopping(3),
            loop.TimeLimit(60),
            loop.Progress(),
            loop.Checkpoint("run"),
            loop.CSVLogger("run.csv"),
            loop.Schedule(math.exp),
        ],
        "xgb callbacks": [
            xgb.callback.EarlyStopping(rounds=3),
            xgb.callback.EvaluationMonitor(),
            xgb.callback.TrainingCheckPoint("run"),
        ],
        "sgd": optim.SGD(weights.items(), lr=0.1, momentum=0.9),
        "records": [
            gw.TrainConfig(),
            gw.Batch(torch.ones(1), torch.zeros(1)),
            gw.MetricsTracker(),
            gw.PredictionType(0),
            gw.FeatureMap(),
            gw.GradwoodError("a message"),
            optim.SGDOptions(0.1),
            loop.CallbackAction.STOP,
            debug.OnNaN(),
            debug.MagnitudeAbove(3),
        ],
    }
