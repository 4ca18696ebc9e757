"""benchmarks/accuracy.py takes all three models from one fit, which is only fair if this holds."""

import runpy
from pathlib import Path

import numpy as np
import pytest

import gradwood as gw

pytest.importorskip("torch")

BENCHMARK = Path(__file__).parents[2] / "benchmarks" / "accuracy.py"


def test_a_blends_members_are_the_models_that_would_be_trained_alone(shop):
    table = shop["regression"].rename(columns={"y": "target"})
    changes = {"trees": {"rounds": 10}, "net": {"net_epochs": 1}}
    fit = runpy.run_path(str(BENCHMARK))["fit"]
    together = fit(table, "blend", set=changes["trees"] | changes["net"], threads=1)
    for kind, own in changes.items():
        member, seconds = together[kind]
        alone = gw.fit(table, "target", model=kind, set=own, threads=1)
        np.testing.assert_array_equal(member.predict_interval(table), alone.predict_interval(table))
        assert 0 < seconds < together["blend"][1]
