import pickle
from pathlib import Path

import pytest
from distributed import engine_cases
from distributed.engine_cases import CASES, ROUNDS
from distributed.launching import launch

import gradwood as gw

pytest.importorskip("torch")


@pytest.fixture(scope="module")
def alone():
    """What one process gets. This also compiles the kernels, once, for the workers."""
    return {name: case() for name, case in CASES.items()}


@pytest.fixture(scope="module", params=[2, 3])
def group(request, alone, tmp_path_factory):
    """Each worker's results and output, and the folder that they wrote to."""
    size, folder = request.param, tmp_path_factory.mktemp("workers")
    engine_cases.write_checkpoint(folder)
    outcomes = launch(size, Path(engine_cases.__file__), folder, imports=["gradwood.xgb.sklearn"])
    paths = [folder / f"{size} {rank}.pickle" for rank in range(size)]
    return [pickle.loads(path.read_bytes()) for path in paths], outcomes, folder


@pytest.mark.parametrize("case", CASES)
def test_every_worker_gets_the_model_and_scores_of_one_process(case, alone, group):
    model, scores = alone[case]
    assert b'"left_children":[1,' in model
    for results in group[0]:
        assert results[case][1] == scores
        assert results[case][0] == model


def test_a_checkpoint_of_one_process_resumes_on_several(group):
    unbroken = gw.Learner(engine_cases.SAMPLED)
    unbroken.train(engine_cases.matrix(engine_cases.SIGNAL, weighted=True), 4)
    assert all(results["resumed"] == unbroken.save_raw("json") for results in group[0])


def test_every_worker_raises_the_same_error(group):
    errors, *others = (results["refusals"] for results in group[0])
    assert all(other == errors for other in others)
    assert errors["gradient"][0] == "NonFiniteError"
    assert f"On worker {len(others)}, 1 of the" in errors["gradient"][1]
    assert "booster='gblinear' does not train on several workers" in errors["gblinear"][1]
    assert "xgb.cv does not run on several workers" in errors["cv"][1]
    assert "max_depth=2, and worker 1 has max_depth=3" in errors["parameters"][1]
    assert "qid 1 has rows on workers 0 and 1" in errors["query"][1]
    assert "start from different models" in errors["model"][1]
    assert "`weight`" in errors["weights"][1]


def test_only_the_first_worker_prints_and_writes(group):
    results, (first, *others), folder = group
    assert [each["place"] for each in results] == [(k, len(results)) for k in range(len(results))]
    assert first.stdout.count("all-rmse") == ROUNDS
    assert not any(other.stdout for other in others)
    assert {path.parent.name for path in folder.glob("saved*/*")} == {"saved 0"}
    assert len(list(folder.glob("saved*"))) == 1


def test_a_round_exchanges_the_bytes_that_the_formula_says(group):
    size, depth = len(group[0]), 4
    for results in group[0]:
        sizes, bins = results["bytes"]
        assert len(sizes) == 2 * depth
        assert sum(sizes) == 16 * (bins + 1) * 2 ** (depth - 1) + 8 * (2**depth - 2) + 48 * size
