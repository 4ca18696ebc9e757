"""train, cv and their callbacks."""

import pickle
import re

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from gradwood import loop, xgb
from gradwood.xgb import callback

# Few distinct values, so that both libraries find the same bins and so the same trees.
RNG = np.random.default_rng(0)
X = RNG.integers(6, size=(400, 4)).astype(float)
Y = X[:, 0] - X[:, 1] * (X[:, 2] > 2) + RNG.normal(size=400) * 3
PARAMS = {"max_depth": 2, "eta": 0.8, "eval_metric": ["mae", "rmse"]}


def fit(library, rounds=30, params=PARAMS, **options):
    dtrain, dvalid = library.DMatrix(X[:300], Y[:300]), library.DMatrix(X[300:], Y[300:])
    history = {}
    evals = [(dtrain, "train"), (dvalid, "valid")]
    options = {"verbose_eval": False, **options}
    return library.train(
        params, dtrain, rounds, evals=evals, evals_result=history, **options
    ), history


def assert_same_history(ours, theirs):
    assert {name: list(ours[name]) for name in ours} == {
        name: list(theirs[name]) for name in theirs
    }
    for name, metrics in theirs.items():
        for metric, scores in metrics.items():
            assert_allclose(ours[name][metric], scores, rtol=1e-4)


def largest_error(predictions, data):
    return "largest", float(np.abs(predictions - data.get_label()).max())


def half_squared_error(margins, data):
    return (margins - data.get_label()) / 2, np.full(len(margins), 0.5)


@pytest.mark.parametrize(
    "options",
    [
        lambda library: {"early_stopping_rounds": 3},
        lambda library: {"early_stopping_rounds": 2, "maximize": True},
        lambda library: {"early_stopping_rounds": 3, "custom_metric": largest_error},
        lambda library: {"early_stopping_rounds": 3, "obj": half_squared_error},
        lambda library: {"early_stopping_rounds": 3, "xgb_model": fit(library, 2)[0]},
        lambda library: {
            "callbacks": [
                library.callback.LearningRateScheduler(lambda epoch: 0.5 / (epoch + 1)),
                library.callback.EarlyStopping(
                    rounds=2, data_name="train", metric_name="mae", min_delta=0.02, save_best=True
                ),
            ]
        },
    ],
)
def test_train_runs_as_xgboosts_does(options, xgboost):
    (ours, history), (theirs, expected) = (fit(each, **options(each)) for each in (xgb, xgboost))

    assert_same_history(history, expected)
    assert ours.num_boosted_rounds() == theirs.num_boosted_rounds() < 30
    assert ours.best_iteration == theirs.best_iteration
    assert ours.best_score == pytest.approx(theirs.best_score, rel=1e-4)


@pytest.mark.parametrize("period", [True, 2, 3, 9])
def test_the_log_is_xgboosts(period, xgboost, capsys):
    logs = []
    for library in (xgb, xgboost):
        fit(library, 5, verbose_eval=period)
        library.cv(PARAMS, library.DMatrix(X, Y), 5, verbose_eval=period)
        logs.append(re.sub(r"\d\.\d{5}\b", "#", capsys.readouterr().out))

    assert logs[0] == logs[1]


@pytest.mark.parametrize(
    "options",
    [
        {"seed": 5, "early_stopping_rounds": 2},
        {"nfold": 4, "shuffle": False, "metrics": "mape", "custom_metric": largest_error},
        {"folds": [(range(250), range(250, 400)), (range(100, 400), range(100))]},
        {"fpreproc": lambda dtrain, dtest, params: (dtrain, dtest, {"max_depth": 1})},
        {"stratified": True, "seed": 2, "obj": half_squared_error},
    ],
)
def test_cv_has_xgboosts_folds_and_table(options, xgboost):
    y = np.round(Y / 9) + 5 if "stratified" in options else Y
    y = np.clip(y, 4, 6) if "stratified" in options else y
    ours, theirs = (each.cv(PARAMS, each.DMatrix(X, y), 12, **options) for each in (xgb, xgboost))

    pd.testing.assert_frame_equal(ours, theirs, rtol=1e-3, atol=1e-5)


def test_cv_keeps_queries_whole_and_leaves_the_global_generator_alone():
    qid = np.arange(400) // 20
    data = xgb.DMatrix(np.c_[qid, X], Y > 0, qid=qid, weight=np.arange(20) + 1)
    tested = []

    class Spy(callback.TrainingCallback):
        def after_training(self, model):
            for fold in model.cvfolds:
                queries = fold.dtest.get_data().toarray()[::20, 0]
                assert set(fold.dtest.get_group()) == set(fold.dtrain.get_group()) == {20}
                assert_array_equal(fold.dtest.get_weight(), queries + 1)
                assert fold.bst.num_boosted_rounds() == 2
                tested.extend(queries)
            return model

    before = np.random.get_state()[1].copy()
    scores = xgb.cv({"objective": "rank:ndcg"}, data, 2, callbacks=[Spy()], as_pandas=False)

    assert sorted(tested) == list(range(20))
    assert len(scores["test-ndcg@32-mean"]) == 2
    assert_array_equal(np.random.get_state()[1], before)


def test_hooks_come_in_order_even_from_xgboosts_own_base_class(xgboost):
    class Recorder(xgboost.callback.TrainingCallback):
        def __init__(self):
            self.events = []

        def before_iteration(self, model, epoch, evals_log):
            self.events.append(("before", epoch, model.num_boosted_rounds(), list(evals_log)))
            return epoch == 2

        def after_iteration(self, model, epoch, evals_log):
            self.events.append(("after", epoch, len(evals_log["valid"]["rmse"])))
            return False

    ours, theirs = Recorder(), Recorder()
    fit(xgb, callbacks=[ours])
    fit(xgboost, callbacks=[theirs])

    assert ours.events == theirs.events


def test_the_loops_own_callbacks_work_too(tmp_path):
    logger = loop.CSVLogger(tmp_path / "log.csv", log_interval=1)
    booster, history = fit(xgb, callbacks=[loop.EarlyStopping(patience=3), logger])

    assert booster.num_boosted_rounds() == fit(xgb, early_stopping_rounds=3)[0].num_boosted_rounds()
    assert_allclose(pd.read_csv(tmp_path / "log.csv")["valid-mae"], history["valid"]["mae"])


def test_an_early_stopping_callback_can_be_used_again():
    stopping = callback.EarlyStopping(rounds=3)
    first, second = (fit(xgb, callbacks=[stopping])[0] for _ in range(2))

    assert first.save_raw() == second.save_raw()
    assert len(stopping.stopping_history["valid"]["rmse"]) == second.num_boosted_rounds()


def test_training_on_forgets_the_earlier_best_round():
    stopped = fit(xgb, early_stopping_rounds=2)[0]
    longer = fit(xgb, 3, xgb_model=stopped)[0]

    assert stopped.best_iteration < stopped.num_boosted_rounds()
    assert longer.attributes() == {}


@pytest.mark.parametrize("as_pickle", [False, True])
def test_checkpoints_are_named_by_the_whole_models_round(as_pickle, tmp_path):
    saving = callback.TrainingCheckPoint(tmp_path / "new", "m", as_pickle, interval=2)
    booster = fit(xgb, 5, xgb_model=fit(xgb, 3)[0], callbacks=[saving])[0]
    earlier, last = sorted((tmp_path / "new").iterdir())
    saved = pickle.loads(last.read_bytes()) if as_pickle else xgb.Booster(model_file=last)

    assert (earlier.stem, last.stem) == ("m_5", "m_7")
    assert saved.get_dump() == booster.get_dump()


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"early_stopping_rounds": 2}, ValueError, "1 validation dataset"),
        ({"evals": [(X, "a")]}, TypeError, "evals"),
        ({"callbacks": [print]}, TypeError, "TrainingCallback"),
    ],
)
def test_misuse_of_train(options, error, message):
    with pytest.raises(error, match=message):
        xgb.train({}, xgb.DMatrix(X, Y), **options)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("suffix", ["ubj", "pkl"])
def test_a_checkpoint_replaces_only_the_same_jobs(tmp_path, suffix):
    def run(x, **params):
        saving = callback.TrainingCheckPoint(tmp_path, as_pickle=suffix == "pkl", interval=1)
        xgb.train(params, xgb.DMatrix(x, Y), 2, callbacks=[saving])
        return {path.stem: path.read_bytes() for path in tmp_path.iterdir()}

    first, retrained = run(X), run(X, eta=0.1)
    assert list(first) == list(retrained) == ["model_1"] and first != retrained
    (tmp_path / f"model_1-2.{suffix}").write_text("my notes")
    for _ in range(2):
        with pytest.warns(UserWarning, match=f"the checkpoint is .*model_1-3.{suffix}"):
            found = run(X[:, :2])
        assert found.pop("model_1-3") and found == retrained | {"model_1-2": b"my notes"}
