"""`gradwood serve`, as a process on loopback."""

import json
import signal
import subprocess
import sys
from contextlib import closing
from http.client import HTTPConnection
from pathlib import Path

import pytest

import gradwood as gw

pytest.importorskip("uvicorn")
PENGUINS = Path(__file__).parents[2] / "examples" / "penguins.csv"
ROW = {"island": "Dream", "bill_length_mm": 45.1, "<b>": 4000}


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    import pandas as pd

    path = tmp_path_factory.mktemp("served") / "m.gw"
    table = pd.read_csv(PENGUINS).rename(columns={"body_mass_g": "<b>"})[["species", *ROW]]
    model = gw.fit(table, "species", out=path, set={"rounds": 10})
    command = [sys.executable, "-m", "gradwood", "serve", path, "--port"]
    with subprocess.Popen([*command, "0"], stderr=subprocess.PIPE, text=True) as process:
        try:
            address = next(line for line in process.stderr if "Serving" in line).split("//")[1]
            assert address.startswith("127.0.0.1:")
            yield model, address.strip(), command
        finally:
            process.send_signal(signal.SIGINT)
        assert "Traceback" not in process.stderr.read()


def ask(served, path, body=None, **headers):
    with closing(HTTPConnection(served[1], timeout=60)) as connection:
        content = json.dumps(body) if isinstance(body, dict | list) else body
        connection.request("GET" if body is None else "POST", path, content, headers)
        response = connection.getresponse()
        is_json = response.headers["content-type"] == "application/json"
        return response.status, (json.loads if is_json else bytes.decode)(response.read())


def test_rows_get_the_models_own_answers(served):
    model, rows = served[0], [ROW, ROW | {"island": None, "extra": [1]}]
    assert ask(served, "/health") == (200, {"status": "ok"})
    expected = model.predict_table([ROW, ROW | {"island": None}]).to_pylist()
    assert ask(served, "/predict", ROW) == (200, {"results": expected[:1], "warnings": []})
    assert ask(served, "/predict", rows)[1]["results"] == expected
    assert ask(served, "/predict", [])[1]["results"] == []
    assert ask(served, "/explain?top=2", ROW)[1]["results"] == model.explain(ROW, top=2).to_pylist()


def test_warnings_come_back_as_data(served):
    (warning,) = ask(served, "/predict", ROW | {"island": "Atlantis"})[1]["warnings"]
    assert "Atlantis" in warning


@pytest.mark.parametrize(
    ("path", "body", "status", "place"),
    [
        ("/predict", ROW | {"<b>": "heavy"}, 422, ["body", "<b>"]),
        ("/predict", [ROW, ROW | {"<b>": "heavy"}], 422, ["body", "<b>"]),
        ("/predict", [ROW, {"island": "Dream"}], 422, ["body", 1, "bill_length_mm"]),
        ("/explain", ROW | {"island": {"a": 1}}, 422, ["body", "island"]),
        ("/predict", [str(PENGUINS)], 422, ["body", 0]),
        ("/predict", "[" * 100_000, 422, ["body"]),
        ("/predict", b"{\xff", 400, ["body"]),
        ("/predict", [{}] * 10_001, 413, ["body"]),
        ("/predict?top=1", ROW, 422, ["query", "top"]),
        ("/predict?threshold=0.2", ROW, 422, ["query", "threshold"]),
        ("/predict?interval=0.9", ROW, 422, ["query"]),
    ],
    ids=range(11),
)
def test_a_bad_request_is_refused_by_place(served, path, body, status, place):
    found, answer = ask(served, path, body)
    assert (found, answer["detail"][0]["loc"]) == (status, place)


def test_a_large_body_is_refused_unread(served):
    assert ask(served, "/predict", "", **{"Content-Length": str(10**9)})[0] == 413


def test_the_description_has_the_models_columns(served):
    row = ask(served, "/openapi.json")[1]["components"]["schemas"]["Row"]
    assert row["required"] == list(ROW) and "Dream" in row["properties"]["island"]["examples"]
    page = ask(served, "/docs")[1]
    assert "&lt;b&gt;" in page and "<b>" not in page


def test_a_port_in_use_is_an_error(served):
    ended = subprocess.run([*served[2], served[1].split(":")[1]], capture_output=True, text=True)
    assert ended.returncode == 1 and "Choose another --port" in ended.stderr
