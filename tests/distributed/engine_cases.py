"""Training runs whose results must not depend on how the rows are divided.

Run as a script on each worker, this writes the results for that worker's share of the rows.
"""

import pickle
import sys
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np

import gradwood as gw
from gradwood import xgb
from gradwood.boost.learner import model_of
from gradwood.boost.objectives.table import OBJECTIVES
from gradwood.runtime.errors import GradwoodError
from gradwood.runtime.workers import current
from gradwood.trees.grow.phases import state

ROWS, QUERY_ROWS, ROUNDS = 6000, 20, 3
#: Where each rank's rows end. The second of three workers has none.
ENDS = {1: [ROWS], 2: [700, ROWS], 3: [4100, 4100, ROWS]}

_rng = np.random.default_rng(0)
X = _rng.standard_normal((ROWS, 7), np.float32)
X[:, 0] = _rng.integers(0, 9, ROWS) + 3 * (np.arange(ROWS) > 5000)  # late categories
X[:, 1:3] = X[:, 1:3] > 0.5
X[:, 3].sort()  # so that a node's rows are all on one worker
SIGNAL = X[:, 0] % 3 + X[:, 1] + X[:, 3] + X[:, 4] * X[:, 5] + _rng.normal(size=ROWS)
X[_rng.random(X.shape) < 0.1] = np.nan
WEIGHTS = _rng.exponential(size=ROWS)
BINARY, POSITIVE = SIGNAL > 1, np.exp(SIGNAL / 3)
CLASSES = np.digitize(SIGNAL, [0, 2]) + ((SIGNAL > 2) & (np.arange(ROWS) > 4500))
SAMPLED = {"subsample": 0.7, "colsample_bynode": 0.6, "seed": 5}


def own_rows():
    ends = [0, *ENDS[current().size]]
    return slice(ends[current().rank], ends[current().rank + 1])


def matrix(label, x=X, grouped=False, weighted=False, **fields):
    rows = own_rows()
    fields = {name: values[rows] for name, values in fields.items()}
    if grouped:
        fields["qid"] = np.arange(ROWS)[rows] // QUERY_ROWS
    if weighted:
        fields["weight"] = WEIGHTS[rows][:: QUERY_ROWS if grouped else 1]
    types = ["c", *"q" * (x.shape[1] - 1)]
    return xgb.DMatrix(x[rows], label[rows], feature_types=types, **fields)


def fit(parameters, label=SIGNAL, rounds=ROUNDS, options=None, **fields):
    data, log = matrix(label, **fields), {}
    parameters = {"max_depth": 4, "nthread": 1 + current().rank % 2, **parameters}
    options = {"evals": [(data, "all")], "verbose_eval": False, **(options or {})}
    booster = xgb.train(parameters, data, rounds, evals_result=log, **options)
    return bytes(booster.save_raw("json")), log


def objective_case(name, weighted):
    parameters, label, fields = {"objective": name}, POSITIVE, {}
    if name.startswith("binary") or name in ("reg:logistic", "rank:map"):
        label = BINARY
    elif name.startswith(("multi", "rank")):
        label = CLASSES
    elif name == "survival:cox":
        label = np.where(X[:, 1] == 1, -POSITIVE, POSITIVE)
    elif name == "survival:aft":
        upper = np.where(BINARY, np.inf, 2 * POSITIVE)
        fields = {"label_lower_bound": POSITIVE, "label_upper_bound": upper}
        parameters["eval_metric"] = ["aft-nloglik", "interval-regression-accuracy"]
    if name.startswith("multi"):
        parameters |= {"num_class": 4, "eval_metric": ["mlogloss", "merror", "auc"]}
    elif name.endswith(("quantileerror", "expectileerror")):
        parameters[f"{name[4:-5]}_alpha"] = [0.1, 0.5, 0.9]
    return fit(parameters, label, grouped=name.startswith("rank"), weighted=weighted, **fields)


def sparse():
    from scipy.sparse import csr_matrix

    x = np.nan_to_num(X)
    x[:, 4:] *= x[:, 4:] > 1.3
    return fit(SAMPLED, x=csr_matrix(x))


def custom():
    def objective(margin, data):
        return np.tanh(margin - data.get_label()), np.ones(len(margin))

    def median_error(margin, data):
        return "median", np.median(np.abs(margin - data.get_label()) * data.get_weight())

    return fit({}, options={"obj": objective, "custom_metric": median_error}, weighted=True)


def reduced_gradients():
    labels = np.stack([SIGNAL, POSITIVE, BINARY], axis=1)

    class Reduced(xgb.objective.TreeObjective):
        def __call__(self, iteration, y_pred, dtrain):
            return y_pred - labels[own_rows()], np.ones_like(y_pred)

        def split_grad(self, iteration, grad, hess):
            return grad[:, :2], hess[:, :2]

    parameters = SAMPLED | {"multi_strategy": "multi_output_tree"}
    return fit(parameters, labels, options={"obj": Reduced()})


def autograd():
    def loss(margin, label):  # curved in none of the first workers' rows
        return (margin - label).abs() + (label > 6) * (margin - label) ** 2

    label = np.where(np.arange(ROWS) > 5000, SIGNAL, np.minimum(SIGNAL, 5))
    return fit({}, label, options={"obj": gw.autograd_objective(loss)})


def early_stopping():
    options = {"evals": [(matrix(SIGNAL[::-1]), "other")], "early_stopping_rounds": 2}
    model, log = fit({}, rounds=50, options=options)
    assert len(log["other"]["rmse"]) < 10
    return model, log


def refresh():
    parameters = {"process_type": "update", "updater": "refresh,prune", "gamma": 5}
    return fit(parameters, POSITIVE, options={"xgb_model": bytearray(fit({})[0])}, weighted=True)


def short_of_histograms():
    """A worker with little room for them binds all, and still the trees are the same."""
    with mock.patch.object(state, "_HISTOGRAM_BYTES", 1 if current().rank == 1 else 2**28):
        return fit({"max_depth": 6}, rounds=1)


def shapeless_when_empty():
    x, label = X[own_rows()], _TWO_TARGETS[own_rows()]
    data = xgb.DMatrix(x, label) if len(x) else xgb.DMatrix(np.empty((0, 0)))
    booster = xgb.train({"max_depth": 2}, data, 2, evals=[(data, "all")], verbose_eval=False)
    return bytes(booster.save_raw("json")), booster.eval(data)


def learner():
    data, learner = matrix(BINARY), gw.Learner({"objective": "binary:logistic", **SAMPLED})
    learner.update_one_iter(0, data)
    learner.set_param("max_depth", 3)
    learner.boost_one_iter(1, data, SIGNAL[own_rows()], WEIGHTS[own_rows()])
    return learner.save_raw("json"), learner.eval_one_iter(1, [data], ["all"])


def estimator():
    names = np.array(["ant", "bee", "cat", "dog"], object)[CLASSES][own_rows()]
    model = xgb.XGBClassifier(n_estimators=2, subsample=0.5).fit(X[own_rows()], names)
    return bytes(model.get_booster().save_raw("json")), model.classes_.tolist()


def resumed(folder):
    """Carries on from a checkpoint that one process wrote."""
    data, learner = matrix(SIGNAL, weighted=True), gw.Learner(SAMPLED)
    learner.train(data, 4, evals=[(matrix(POSITIVE, grouped=True), "other")], resume=folder)
    return learner.save_raw("json")


def write_checkpoint(folder):
    data, evals = matrix(SIGNAL, weighted=True), [(matrix(POSITIVE, grouped=True), "other")]
    gw.Learner(SAMPLED).train(data, 2, evals=evals, callbacks=[gw.loop.Checkpoint(folder)])


_POINTWISE = [
    "rmse",
    "mae",
    "mape",
    "logloss",
    "error",
    "poisson-nloglik",
    "auc",
    "aucpr",
    "ams@0.2",
]
_RANKING = {"objective": "rank:ndcg", "eval_metric": ["ndcg@5", "map", "pre@3", "auc"]}
_TWO_TARGETS = np.stack([SIGNAL, POSITIVE], axis=1)
CASES = {
    "sampled": partial(fit, {"objective": "binary:logistic", **SAMPLED}, BINARY),
    "by gradient": partial(fit, {"sampling_method": "gradient_based", **SAMPLED}),
    "counted rows": partial(fit, {"min_data_in_leaf": 150, **SAMPLED}, weight=WEIGHTS.round()),
    "counted by gradient": partial(
        fit, {"min_data_in_leaf": 150, "sampling_method": "gradient_based", **SAMPLED}
    ),
    "refitted leaves": partial(
        fit, {"refit_leaves": True, "sampling_method": "gradient_based", **SAMPLED}, weighted=True
    ),
    "projected": partial(fit, {"split_projections": 1, **SAMPLED}, _TWO_TARGETS),
    "reduced gradients": reduced_gradients,
    "exact": partial(fit, {"tree_method": "exact"}),
    "leaf-wise": partial(fit, {"grow_policy": "lossguide", "max_leaves": 9, "max_depth": 0}),
    "past the first room for nodes": partial(fit, {"max_depth": 16, "lambda": 0}, rounds=1),
    "wide sums": partial(fit, {}, np.where(np.arange(ROWS) == 5990, 1e7, SIGNAL)),
    "many bins": partial(fit, {"max_bin": 700, "monotone_constraints": "(0,0,0,1)"}),
    "forest": partial(fit, {"num_parallel_tree": 2, **SAMPLED}, base_margin=POSITIVE),
    "dart": partial(fit, {"booster": "dart", "rate_drop": 0.5}),
    "targets": partial(fit, {}, _TWO_TARGETS, weighted=True),
    "vector leaves": partial(fit, {"multi_strategy": "multi_output_tree"}, _TWO_TARGETS),
    "metrics": partial(
        fit, {"objective": "reg:logistic", "eval_metric": _POINTWISE}, BINARY, weighted=True
    ),
    "drawn pairs": partial(
        fit, {**_RANKING, "lambdarank_pair_method": "mean"}, BINARY, grouped=True
    ),
    "position bias": partial(fit, {**_RANKING, "lambdarank_unbiased": True}, BINARY, grouped=True),
    "one query": partial(fit, _RANKING, BINARY),
    **{
        f"{name}{', weighted' * weighted}": partial(objective_case, name, weighted)
        for name in OBJECTIVES
        for weighted in (False, True)
        if not weighted or name.endswith(("quantileerror", "softprob", "ndcg", "cox", "aft"))
    },
    **{
        case.__name__: case
        for case in (sparse, custom, autograd, early_stopping, refresh, learner, estimator)
    },
    "short of histograms": short_of_histograms,
    "no columns on a worker with no rows": shapeless_when_empty,
}


def refusals():
    """Return the errors that every worker must raise, and go on from."""
    data, rank = matrix(SIGNAL), current().rank
    gradients = np.where(np.arange(ROWS) == 5999, np.nan, SIGNAL)[own_rows()]
    trained = xgb.train({"max_depth": 1}, data, 3)
    calls = {
        "gradient": lambda: gw.Learner().boost_one_iter(
            0, data, gradients, np.ones(len(gradients))
        ),
        "gblinear": lambda: xgb.train({"booster": "gblinear"}, data),
        "cv": lambda: xgb.cv({}, data),
        "parameters": lambda: xgb.train({"max_depth": 2 + rank}, data),
        "query": lambda: xgb.train(
            {}, xgb.DMatrix(X[:4], BINARY[:4], qid=rank + np.arange(4) // 2)
        ),
        "model": lambda: xgb.train({}, data, xgb_model=trained[: rank + 1]),
        "weights": lambda: fit({}, weighted=rank == 0),
    }
    errors = {}
    for name, call in calls.items():
        try:
            call()
        except GradwoodError as error:
            errors[name] = type(error).__name__, str(error)
    return errors


def bytes_added_up():
    """Return the size of every sum in a second round of complete trees, and the bins."""
    workers, sizes = current(), []
    data = xgb.DMatrix(X[own_rows(), 3:], SIGNAL[own_rows()])
    learner = gw.Learner({"max_depth": 4})
    learner.update_one_iter(0, data)
    add_up = workers.add_up
    workers.add_up = lambda integers: (sizes.append(integers.nbytes), add_up(integers))
    learner.update_one_iter(1, data)
    del workers.add_up
    assert len(model_of(learner).trees[1].nodes) == 31
    return sizes, len(data.get_quantile_cut()[1])


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    with gw.distributed(timeout=200) as group:
        results = {name: case() for name, case in CASES.items()}
        results |= {"resumed": resumed(folder), "refusals": refusals(), "bytes": bytes_added_up()}
        results["place"] = xgb.collective.get_rank(), xgb.collective.get_world_size()
        saving = xgb.callback.TrainingCheckPoint(folder / f"saved {group.rank}", interval=1)
        fit({}, options={"verbose_eval": True, "callbacks": [saving]})
        (folder / f"{group.size} {group.rank}.pickle").write_bytes(pickle.dumps(results))
