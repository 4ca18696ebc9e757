import json
import pickle
import zipfile
from unittest import mock

import numpy as np
import pytest

import gradwood as gw
from gradwood.auto.model.members.trees import Trees
from gradwood.auto.model.summary import make_report
from gradwood.runtime.errors import DataWarning

pd = pytest.importorskip("pandas")


def outputs(model, table):
    """Return what the forest predicts, in XGBoost's shape."""
    if model.task == "binary":
        return model.predict_proba(table)[:, 1]
    if model.task == "quantile":
        return model.predict_table(table).to_pandas().to_numpy()[:, 1:]
    return model.predict_proba(table) if model.classes else model.predict(table)


def test_saving_and_loading_change_nothing(shop, models, task, tmp_path):
    model = models[task]
    model.save(tmp_path / "first.gw")
    loaded = gw.load(tmp_path / "first.gw")
    loaded.save(tmp_path / "second.gw")
    assert (tmp_path / "first.gw").read_bytes() == (tmp_path / "second.gw").read_bytes()
    assert json.dumps(loaded.inspect(), allow_nan=False) == json.dumps(model.inspect())
    for copy in (loaded, pickle.loads(pickle.dumps(model))):
        assert copy.predict_table(shop[task]).equals(model.predict_table(shop[task]))


def test_predictions_are_the_users_own_labels(shop, models):
    model, table = models["multiclass"], shop["multiclass"]
    chances = model.predict_proba(table)
    assert model.predict(table).tolist() == [[4, 30, 100][i] for i in chances.argmax(axis=1)]
    assert (model.predict(table) == table.y).mean() > 0.7
    assert model.predict_table(table, keep="ID").column_names == [
        *("id", "prediction", "probability_4", "probability_30", "probability_100")
    ]
    with pytest.raises(gw.GradwoodError, match="no classes"):
        models["regression"].predict_proba(table)


def test_columns_match_by_name_and_a_row_stands_alone(shop, models):
    model, table = models["binary"], shop["binary"]
    expected = model.predict_proba(table)
    other = table.drop(columns=["y", "id"]).iloc[:, ::-1].assign(extra=1)
    np.testing.assert_array_equal(model.predict_proba(other), expected)
    np.testing.assert_array_equal(model.predict_proba(other[5:6]), expected[5:6])
    assert model.predict_proba(other[:0]).shape == (0, 2)


def test_unseen_categories_are_missing_and_drift_is_announced(shop, models):
    model, table = models["regression"], shop["regression"]
    with pytest.warns(DataWarning, match="'town'"):
        unseen = model.predict(table.assign(town="Atlantis"))
    np.testing.assert_array_equal(unseen, model.predict(table.assign(town=None)))
    with pytest.warns(DataWarning, match="'size'"):
        model.predict(table.assign(size=table["size"] * 1000))


def test_quantiles_cover_their_share(shop, models):
    below = shop["quantile"].y.to_numpy()[:, None] < outputs(models["quantile"], shop["quantile"])
    np.testing.assert_allclose(below.mean(axis=0), [0.1, 0.5, 0.9], atol=0.06)


def test_export_predicts_the_same_in_xgboost(shop, models, task, tmp_path, xgboost):
    model, table = models[task], shop[task]
    for name in ("model.json", "model.ubj"):
        path, beside = model.export(tmp_path / name)
        theirs = xgboost.Booster(model_file=path).predict(xgboost.DMatrix(model.transform(table)))
        theirs = np.sort(theirs) if task == "quantile" else theirs  # 3.2 lets quantiles cross
        np.testing.assert_allclose(theirs, outputs(model, table), rtol=1e-5, atol=1e-5)
    encoding = json.loads(beside.read_text())
    assert len(encoding["features"]) == model.transform(table).shape[1]


def test_export_predicts_the_same_in_onnxruntime(shop, models, task, tmp_path):
    onnx, runtime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
    model, table = models[task], shop[task]
    path, _ = model.export(tmp_path / "model.onnx")
    onnx.checker.check_model(path, full_check=True)
    session = runtime.InferenceSession(path, providers=["CPUExecutionProvider"])
    (theirs,) = session.run(["prediction"], {"features": model.transform(table)})
    np.testing.assert_allclose(theirs.squeeze(), outputs(model, table), rtol=1e-5, atol=1e-5)


def test_explanations_are_xgboosts_added_up_by_column(shop, models, task, tmp_path, xgboost):
    model, table = models[task], shop[task][:60]
    path, beside = model.export(tmp_path / "model.json")
    theirs = xgboost.Booster(model_file=path).predict(
        xgboost.DMatrix(model.transform(table)), pred_contribs=True, strict_shape=True
    )
    output = {"multiclass": outputs(model, table).argmax(axis=-1), "quantile": 1}.get(task, 0)
    theirs = theirs[np.arange(60), output]
    features = [*json.loads(beside.read_text())["features"], "baseline"]
    ours = model.explain(table).to_pandas()
    columns = list(ours)[-5:]
    assert columns == ["baseline", "size", "town", "day", "noise[0]"]
    named = np.array([[column in name for column in columns] for name in features])
    shares = named / named.sum(axis=1, keepdims=True)  # a pair's is divided between its columns
    np.testing.assert_allclose(ours[columns], theirs @ shares, atol=2e-4)


def test_either_of_two_classes_can_be_explained(shop, models):
    model, table = models["binary"], shop["binary"][:20]
    for index, name in enumerate(model.classes):
        explained = model.explain(table, output=name).to_pandas()
        assert set(explained.explained) == {name}
        chances = 1 / (1 + np.exp(-explained.iloc[:, 2:].sum(axis=1)))
        np.testing.assert_allclose(chances, model.predict_proba(table)[:, index], atol=1e-5)


def test_clashing_names_lose_no_column():
    rng = np.random.default_rng(0)
    table = {name: rng.random(200) for name in ("prediction", "baseline", "y")}
    explained = gw.fit(table, "y", set={"rounds": 2}).explain(table, keep="baseline")
    assert explained.column_names == [
        *("baseline__", "prediction_", "baseline_", "prediction", "baseline")
    ]
    np.testing.assert_array_equal(explained["baseline__"], table["baseline"])


@pytest.mark.parametrize("objective", ["binary:logistic", "multi:softmax", "reg:squarederror"])
def test_a_plain_xgboost_file_predicts_explains_and_inspects(shop, objective, tmp_path, xgboost):
    frame = shop["binary"][["size", "town"]].astype({"town": "category"})
    data = xgboost.DMatrix(frame, shop["binary"].y == "yes", enable_categorical=True)
    classes = {"num_class": 2} if "multi" in objective else {}
    booster = xgboost.train({"objective": objective, "nthread": 1, **classes}, data, 5)
    booster.save_model(tmp_path / "theirs.ubj")
    model, table = gw.load(tmp_path / "theirs.ubj"), shop["binary"]
    ours = outputs(model, table) if not classes else model.predict(table)
    np.testing.assert_allclose(ours, booster.predict(data), atol=1e-5)
    assert model.explain(table[:3]).column_names[-2:] == ["size", "town"]
    assert model.inspect()["columns"] == {"size": "numeric", "town": "categorical"}
    assert "XGBoost" in model._repr_html_()


def test_every_stored_xgboost_model_predicts_from_a_plain_table(shared):
    folder = shared / "cases" / "xgboost-models"
    paths = [path for path in sorted(folder.iterdir()) if path.suffix in (".json", ".ubj")]
    for path in paths:
        if path.name != "index.json":
            model = gw.load(path)
            table = {name: [None, None] for name in model.inspect()["columns"]}
            assert len(model.predict_table(table)) == 2


def rewrite(source, target, change):
    with zipfile.ZipFile(source) as old, zipfile.ZipFile(target, "w") as new:
        manifest = json.loads(old.read("manifest.json"))
        change(manifest)
        new.writestr("manifest.json", json.dumps(manifest))
        for name in set(old.namelist()) - {"manifest.json"}:
            new.writestr(name, old.read(name))


def test_any_cut_is_refused(models, tmp_path):
    path = tmp_path / "model.gw"
    models["binary"].save(path)
    content = path.read_bytes()
    for size in np.linspace(0, len(content) - 1, 12).astype(int):
        path.write_bytes(content[:size])
        with pytest.raises(gw.GradwoodError, match="cut off"):
            gw.load(path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m: m.update(version=99), "Upgrade gradwood"),
        (lambda m: m.pop("schema"), "damaged"),
        (lambda m: m.update(members=[]), "damaged"),
        (lambda m: m.update(members=[3]), r"damaged.*members\[0\]"),
        (lambda m: m.update(roles=None), "damaged.*roles"),
        (lambda m: m["training"].update(rows="many"), r"damaged: Expected .*training\.rows"),
        (lambda m: m["members"][0].update(file=[]), "damaged"),
        (lambda m: m["members"][0].update(curves=3), "damaged"),
        (lambda m: m["target"]["classes"].pop(), "damaged"),
        (lambda m: m["schema"]["columns"].pop(), "damaged"),
        (lambda m: m["training"].update(constant=[]), "damaged"),
        (lambda m: m["members"][0].update(derived=None), "damaged"),
        (lambda m: m["members"][0].update(derived="trees.ubj"), "damaged"),
        (lambda m: m.update(residuals={"edges": [], "errors": [[]], "rows": 9}), "damaged"),
    ],
)
def test_a_damaged_manifest_is_refused(models, tmp_path, change, message):
    models["multiclass"].save(tmp_path / "good.gw")
    rewrite(tmp_path / "good.gw", tmp_path / "bad.gw", change)
    with pytest.raises(gw.GradwoodError, match=message):
        gw.load(tmp_path / "bad.gw")


@pytest.mark.parametrize("bug", [TypeError, AttributeError])
def test_a_bug_in_loading_is_not_reported_as_damage(models, tmp_path, monkeypatch, bug):
    models["binary"].save(tmp_path / "model.gw")
    monkeypatch.setattr(Trees, "from_stored", mock.Mock(side_effect=bug))
    with pytest.raises(bug):
        gw.load(tmp_path / "model.gw")


@pytest.mark.parametrize(
    ("task", "heading"),
    [("binary", "Calibration"), ("quantile", "Residuals"), ("ranking", "Relevance by score")],
)
def test_a_loaded_model_reports_on_new_rows(shop, models, task, heading, tmp_path):
    models[task].save(tmp_path / "model.gw")
    model, path = gw.load(tmp_path / "model.gw"), tmp_path / "report.html"
    assert "held-out rows" in model._repr_html_()
    facts = model.evaluate(shop[task], report=path)
    page = path.read_text(encoding="utf-8")
    for text in (facts["verdict"][0], heading, "Learning curves", "SHAP", "noise[0]"):
        assert text in page


def test_a_nameless_xgboost_model_takes_named_columns_only_if_asked(shop, models, tmp_path):
    model, table = models["regression"], shop["regression"]
    path, _ = model.export(tmp_path / "model.json")
    expected, encoded = model.predict(table), pd.DataFrame(model.transform(table))
    for nameless in (encoded, encoded.to_numpy(), encoded.add_prefix("f").iloc[:, ::-1]):
        np.testing.assert_array_equal(gw.load(path).predict(nameless), expected)
    named = encoded.add_prefix("any ").rename_axis("row")
    with pytest.raises(gw.GradwoodError, match="by_position=True"):
        gw.load(path).predict(named)
    np.testing.assert_array_equal(gw.load(path, by_position=True).predict(named), expected)
    with pytest.raises(gw.GradwoodError, match="f0"):
        gw.load(path, by_position=True).predict(named.iloc[:, 1:])


@pytest.mark.parametrize("labels", [["b", "a"], [7, 3, 5], [0.5]])
def test_a_saved_estimator_predicts_as_it_did(labels, tmp_path):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(300, 2))
    signal = x[:, 0] + rng.normal(size=300)
    kind = gw.xgb.XGBClassifier if len(labels) > 1 else gw.xgb.XGBRegressor
    y = np.take(labels, np.digitize(signal, [0, 1]), mode="clip") if len(labels) > 1 else signal
    estimator = kind(early_stopping_rounds=9)
    estimator.fit(x[:200], y[:200], eval_set=[(x[200:], y[200:])], verbose=False)
    estimator.save_model(tmp_path / "model.json")
    model = gw.load(tmp_path / "model.json")
    assert model.inspect()["rounds"] == estimator.best_iteration + 1 < 50
    np.testing.assert_array_equal(model.predict(x), estimator.predict(x))


def test_the_documented_encoding_rebuilds_the_matrix(shop, tmp_path):
    table = shop["binary"].assign(a=np.arange(800) % 60, b=np.arange(800) % 70)
    changes = {"rounds": 2, "pairs": 60}
    model = gw.fit(table[:600], "y", categorical=["a", "b"], set=changes)
    _, beside = model.export(tmp_path / "model.json")
    encoding, columns = json.loads(beside.read_text()), []
    table = table.assign(a=table.a.astype(str), b=table.b.astype(str))
    for entry in encoding["schema"]["columns"]:
        values, offset = table[entry["name"]], entry.get("offset", 0)
        if entry["kind"] == "numeric":
            columns.append(values - offset)
        elif entry["kind"] == "categorical":
            columns.append(values.map({name: i for i, name in enumerate(entry["categories"])}))
        for part in entry.get("parts", ()):
            elapsed = (values - pd.Timestamp(offset, unit="s")) / pd.Timedelta(days=1)
            columns.append(elapsed if part == "elapsed" else getattr(values.dt, part))
    columns = list(np.array(columns, np.float32))
    levels, formulas = encoding["derived"]["levels"], encoding["derived"]["formulas"]
    assert [len(entry["features"]) for entry in levels] == [1, 1, 1, 2]
    for entry in levels:
        keys = 0
        for feature in entry["features"]:
            keys = keys * 2**25 + np.nan_to_num(columns[feature], nan=-1).astype(np.int64) + 1
        known = dict(zip(entry["keys"], entry["values"], strict=True))
        columns += list(np.array([known.get(key, [0] * entry["width"]) for key in keys.tolist()]).T)
    assert {"*", "/"} < {step for formula in formulas for step in formula["steps"]}
    with np.errstate(all="ignore"):
        for formula in formulas:
            values, *others = (columns[feature] for feature in formula["features"])
            for step, other in zip(formula["steps"], others, strict=True):
                apply = {"*": np.multiply, "/": np.divide}.get(step)
                values = apply(values, other) if apply else values + np.float32(step) * other
            columns.append(np.where(np.isinf(values), np.nan, values))
    np.testing.assert_array_equal(np.array(columns, np.float32).T, model.transform(table))


def test_evaluation_keeps_the_spelling_of_codes(tmp_path):
    (tmp_path / "a.csv").write_text("code,y\n" + "007,1.5\n7,9.5\nx7,4.5\n" * 40)
    (tmp_path / "b.csv").write_text("CODE,Y\n007,1.5\n7,9.5\n")
    assert gw.fit(tmp_path / "a.csv", "y").evaluate(tmp_path / "b.csv")["score"] < 0.1


@pytest.mark.parametrize("name", ["data.csv", "report.html"])
def test_a_table_or_a_report_in_the_models_place_is_named_as_such(name, tmp_path):
    (tmp_path / name).write_text("a,b\n1,2\n")
    with pytest.raises(gw.GradwoodError, match=r"is not a model\. Give the \.gw file"):
        gw.load(tmp_path / name)


def test_evaluation_keeps_a_last_row_of_a_known_category(tmp_path):
    table = pd.DataFrame({"grade": ["Average", "Good"] * 20, "y": np.arange(40) / 4})
    model = gw.fit(table, "y", set={"rounds": 2})
    good = table[table.grade == "Good"]
    pd.concat([good, table[:1].assign(y=good.y.mean())]).to_csv(tmp_path / "t.csv", index=False)
    assert model.evaluate(tmp_path / "t.csv")["rows"] == 21


def test_categories_that_are_not_ascii_match_whichever_xgboost_wrote_them(tmp_path, xgboost):
    frame = pd.DataFrame({"town": pd.Categorical(["Genève", "Lyon", "Zürich"] * 20)})
    y = np.array([1.0, 5.0, 9.0] * 20)
    booster = xgboost.train({"eta": 1}, xgboost.DMatrix(frame, y, enable_categorical=True), 9)
    booster.save_model(tmp_path / "m.ubj")
    for rows in (slice(None), slice(2, 3)):
        predicted = gw.load(tmp_path / "m.ubj").predict(frame.astype(str)[rows])
        np.testing.assert_allclose(predicted, y[rows], atol=0.01)


def test_a_report_names_the_levels_of_an_ordered_category():
    pd = pytest.importorskip("pandas")
    ranks, names = np.arange(300) % 3, ["low", "middling", "high"]
    table = pd.DataFrame({"grade": pd.Categorical.from_codes(ranks, names, ordered=True)})
    model = gw.fit(table.assign(y=ranks + np.sin(np.arange(300))), "y", set={"rounds": 3})
    (effect,) = make_report(model._contents).effects
    assert effect.levels[int(effect.values[effect.contributions.argmax()])] == "high"
