import pytest

import gradwood as gw


def test_workers_refuse_a_pytorch_that_only_one_process_can_use(monkeypatch):
    torch = pytest.importorskip("torch")
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.9.1+cpu"))
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(gw.GradwoodError, match=r"PyTorch 2\.13 or later"), gw.distributed():
        pass
