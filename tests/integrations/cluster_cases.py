"""Run by test_clusters.py, on a network that has only loopback."""

import pickle
import re
import shutil
import tempfile
import zipfile
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import gradwood as gw
from gradwood import clusters

assert [name for name, state in psutil.net_if_stats().items() if state.isup] == ["lo"]

# Sampled rows, so that the trees depend on the rows' order.
OPTIONS = {"set": {"rounds": 15, "subsample": 0.7}, "effort": "fast", "threads": 1}


def rows(count, seed):
    rng = np.random.default_rng(seed)
    size, city = rng.normal(size=count), rng.choice(["Oslo", "Lyon", "Bern"], count)
    sold = size + (city == "Oslo") + rng.normal(size=count) / 3 > 0.4
    size = pa.array(size, mask=rng.random(count) < 0.1)
    return pa.table({"size": size, "city": city, "sold": np.where(sold, "yes", "no")})


TRAIN, VALID = rows(1001, 0), rows(300, 1)
NEW = VALID.drop_columns("sold").append_column("id", pa.array(range(300)))


def trees_of(model):
    with tempfile.TemporaryDirectory() as folder:
        model.save(Path(folder, "model.gw"))
        with zipfile.ZipFile(Path(folder, "model.gw")) as archive:
            return archive.read("trees.ubj")


def check_scores(scored, model):
    assert scored.select(NEW.column_names).to_pydict() == NEW.to_pydict()
    assert scored.drop_columns(NEW.column_names).to_pydict() == model.predict_table(NEW).to_pydict()


def guide_example(word):
    page = (Path(__file__).parents[2] / "docs" / "guide" / "workers.md").read_text("utf-8")
    return next(code for code in re.findall(r"```py\n(.*?)```", page, re.DOTALL) if word in code)


@pytest.fixture(scope="module")
def alone():
    return gw.fit(TRAIN, "sold", **OPTIONS)


@pytest.fixture
def sales(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pq.write_table(TRAIN, "sales.parquet")
    return str(tmp_path / "sales.parquet")


@pytest.fixture(scope="module")
def ray():
    ray = pytest.importorskip("ray")
    with tempfile.TemporaryDirectory() as folder:  # a short path, since it holds sockets
        options = {"include_dashboard": False, "object_store_memory": 10**8, "_temp_dir": folder}
        ray.init("local", num_cpus=3, num_gpus=0, **options)
        yield ray
        ray.shutdown()


def in_blocks(ray, table):
    return ray.data.from_arrow([table[:40], table[40:250], table[250:250], table[250:]])


def test_ray_trains_the_trees_of_one_process(ray):
    train, valid = in_blocks(ray, TRAIN), in_blocks(ray, VALID)
    before = train.context.execution_options.preserve_order
    model = clusters.fit(train, "sold", workers=np.int64(2), valid=valid, **OPTIONS)

    assert trees_of(model) == trees_of(gw.fit(TRAIN, "sold", valid=VALID, **OPTIONS))
    assert train.context.execution_options.preserve_order == before


def test_ray_scores(ray, alone):
    scored = clusters.predict(alone, in_blocks(ray, NEW)).take_all()
    check_scores(pa.Table.from_pylist(scored).sort_by("id"), alone)


def test_rays_example(ray, sales):
    exec(guide_example("ray.data").replace("sales.parquet", sales), names := {})

    assert names["scored"].count() == len(TRAIN)
    assert trees_of(names["model"]) == trees_of(gw.fit(TRAIN, "sold", effort="fast"))


@pytest.fixture(scope="module")
def spark():
    sql = pytest.importorskip("pyspark.sql")
    if not shutil.which("java"):
        pytest.skip("Spark needs Java")
    builder = sql.SparkSession.builder.master("local[2]").config("spark.ui.enabled", False)
    with builder.config("spark.sql.shuffle.partitions", 2).getOrCreate() as session:
        yield session


def test_spark_trains_the_trees_of_one_process(spark):
    train, valid = spark.createDataFrame(TRAIN), spark.createDataFrame(VALID)
    model = clusters.fit(train, "sold", workers=2, valid=valid, **OPTIONS)

    assert trees_of(model) == trees_of(gw.fit(TRAIN, "sold", valid=VALID, **OPTIONS))


def test_spark_scores(spark, alone):
    check_scores(clusters.predict(alone, spark.createDataFrame(NEW)).toArrow().sort_by("id"), alone)


def test_spark_takes_timestamps_and_dots_and_hands_back_its_own_types(spark):
    from pyspark.ml.feature import VectorAssembler

    hours = np.random.default_rng(0).integers(9000, size=len(TRAIN))
    table = TRAIN.append_column("a.t", pa.array(hours * 3600 * 10**6, pa.timestamp("us", "UTC")))
    table = table.append_column("y", pa.array(hours % 24 + hours / 999))
    spark.conf.set("spark.sql.session.timeZone", "UTC")
    frame = spark.createDataFrame(table)
    model = clusters.fit(frame, "y", workers=2, valid=frame.limit(300), **OPTIONS)
    frame = VectorAssembler(inputCols=["y"], outputCol="vector").transform(frame)
    scored = clusters.predict(model, frame, interval=0.8)

    assert trees_of(model) == trees_of(gw.fit(table, "y", valid=table[:300], **OPTIONS))
    assert scored.schema[: len(frame.columns)] == frame.schema
    rows = scored.collect()
    assert [row.prediction for row in rows] == model.predict(table).tolist()
    assert rows[0].vector.toArray() == [rows[0].y]


def test_spark_raises_mistakes_in_the_driver(spark, alone):
    train = spark.createDataFrame(TRAIN)
    with pytest.raises(gw.GradwoodError, match="Did you mean 'sold'"):
        clusters.fit(train, "solt", workers=2)
    with pytest.raises(TypeError, match="Did you mean 'effort'"):
        clusters.fit(train, "sold", workers=2, efort="fast")
    with pytest.raises(gw.GradwoodError, match="no rows"):
        clusters.fit(train.filter("size > 99"), "sold", workers=2)
    with pytest.raises(gw.GradwoodError, match="'city'"):
        clusters.predict(alone, train.drop("city"))


def test_sparks_example(spark, sales):
    exec(guide_example("spark.read").replace("sales.parquet", sales), names := {"spark": spark})

    assert names["scored"].count() == len(TRAIN)
    assert trees_of(names["model"]) == trees_of(gw.fit(TRAIN, "sold", effort="fast"))


def test_sparks_torch_distributor_makes_a_group_to_join(spark, sales, alone):
    from pyspark.ml.torch.distributor import TorchDistributor

    def task(path, options):
        import gradwood as gw

        with gw.distributed() as workers:
            return workers.size, pickle.dumps(gw.fit(path, "sold", **options))

    size, model = TorchDistributor(2, local_mode=True, use_gpu=False).run(task, sales, OPTIONS)
    assert (size, trees_of(pickle.loads(model))) == (2, trees_of(alone))
