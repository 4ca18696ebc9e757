import logging
import multiprocessing
import os
import sys
import threading
import time
from importlib.util import module_from_spec, spec_from_file_location

import pytest

from gradwood.runtime.errors import GradwoodError
from gradwood.runtime.kernels import jit, store, targets
from gradwood.runtime.kernels.compiler import numba_internals

SUMS = "from gradwood.runtime.kernels.jit import kernel\n@kernel\ndef add(a, b): return a + b\n"


@pytest.fixture
def start(tmp_path, monkeypatch, caplog):
    """Return a function that calls a kernel as a new process would, and says where it came from."""
    (tmp_path / "site").mkdir()
    (source := tmp_path / "site/sums.py").write_text(SUMS)
    monkeypatch.delenv("NUMBA_CACHE_DIR", raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))
    monkeypatch.setattr(store, "SHIPPED", tmp_path / "shipped")
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    caplog.set_level(logging.INFO, "gradwood")
    compiled, compile_kernel = [], numba_internals.compile_kernel
    monkeypatch.setattr(
        numba_internals, "compile_kernel", lambda *it: compiled.append(it) or compile_kernel(*it)
    )

    def start(prepare=lambda _: None, expected=3):
        monkeypatch.setattr(jit, "STORE", store.Store())
        module = module_from_spec(spec := spec_from_file_location("sums", source))
        spec.loader.exec_module(module)
        prepare(jit.STORE)
        compiled.clear(), caplog.clear()
        assert module.add(1, 2) == expected
        return "compiled" if compiled else "loaded"

    return start


@pytest.fixture
def shipped(start, monkeypatch):
    """The code is this processor's. Only a new process can compile for another."""
    monkeypatch.setattr(targets, "checks_bounds", lambda: False)
    if reason := targets.why_not_baseline():
        pytest.skip(reason)
    start(lambda it: setattr(it, "_is_shipping", True))


@pytest.mark.skipif(sys.platform != "linux", reason="moves the user's cache folder")
def test_a_read_only_installation_caches_where_it_can_and_says_if_it_cannot(
    start, tmp_path, monkeypatch, caplog
):
    blocked = [tmp_path / "site/__pycache__", tmp_path / "home"]
    for path in blocked:
        path.touch()  # root may write anywhere, but not into a file
    assert [start(), start()] == ["compiled"] * 2
    assert caplog.text.count("Set NUMBA_CACHE_DIR") == 1 and str(tmp_path) in caplog.text
    blocked[1].unlink()
    assert [start(), start()] == ["compiled", "loaded"]
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path / "chosen"))
    assert [start(), start()] == ["compiled", "loaded"]
    assert len(list(tmp_path.glob("chosen/*/*.kernel"))) == 1


def test_warmup_fails_if_it_can_save_nothing(start, tmp_path, monkeypatch):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path / "site/sums.py"))
    with pytest.raises(GradwoodError, match="can't be saved"):
        start(store.Store.ignore_shipped)


@pytest.mark.skipif(os.name != "posix", reason="needs owners and modes")
@pytest.mark.parametrize("change", ["mode", "owner"])
def test_a_cache_that_another_user_could_write_is_not_used(
    start, tmp_path, monkeypatch, caplog, change
):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    assert [start(), start()] == ["compiled", "loaded"]
    (path,) = tmp_path.glob("gradwood/*")
    before = path.stat().st_ino
    if change == "mode":
        path.parent.chmod(0o777)
    elif os.geteuid():
        pytest.skip("only root can give a folder away")
    else:
        os.chown(path.parent, 54321, -1)
    assert start() == "compiled"
    assert "another user" in caplog.text and path.stat().st_ino == before


def test_a_user_with_no_home_has_no_cache_in_the_working_folder(start, tmp_path, monkeypatch):
    (tmp_path / "site/__pycache__").touch()
    monkeypatch.delenv("XDG_CACHE_HOME")
    monkeypatch.delenv("LOCALAPPDATA", raising=False)
    monkeypatch.setattr(os.path, "expanduser", str)  # as it does with no home
    monkeypatch.chdir(tmp_path)
    assert [start(), start()] == ["compiled"] * 2


@pytest.mark.parametrize(
    "damage",
    [
        lambda content: b"",
        lambda content: content[: len(content) // 2],
        lambda content: content[:500] + bytes(500) + content[1000:],
    ],
)
def test_a_damaged_file_is_compiled_again_and_replaced(start, tmp_path, damage):
    start()
    (path,) = tmp_path.rglob("*.kernel")
    path.write_bytes(damage(path.read_bytes()))
    assert [start(), start()] == ["compiled", "loaded"]


def test_a_cache_serves_only_its_own_processor(start, monkeypatch):
    start()
    host = targets.host()
    monkeypatch.setattr(targets, "host", lambda: host._replace(features=host.features | {"new"}))
    assert start() == "compiled"


def test_an_upgrade_under_a_running_process_leaves_no_stale_code(start, tmp_path):
    start(lambda _: (tmp_path / "site/sums.py").write_text(SUMS.replace("a + b", "a - b - 1")))
    assert start(expected=-2) == "compiled"


def test_shipped_code_serves_another_processor_and_llvmlite(start, shipped, monkeypatch, caplog):
    host = targets.host()._replace(cpu="another", llvmlite="0.1")
    monkeypatch.setattr(targets, "host", lambda: host)
    assert (start(), caplog.text) == ("loaded", "")


def test_warmup_compiles_in_spite_of_shipped_code(start, shipped, caplog):
    assert start(store.Store.ignore_shipped) == "compiled"
    assert [record.levelname for record in caplog.records] == ["INFO"]


@pytest.mark.parametrize("change", ["processor", "platform", "bounds", "source"])
def test_shipped_code_that_does_not_fit_is_not_run(
    start, shipped, tmp_path, monkeypatch, caplog, change
):
    host = targets.host()
    if change == "processor":
        if "avx2" not in host.features:
            pytest.skip("only x86-64 has processors below the baseline")
        host, reason = host._replace(features=host.features - {"avx2"}), "lacks avx2"
    elif change == "platform":
        host, reason = host._replace(architecture="riscv64"), "another platform"
    elif change == "bounds":
        monkeypatch.setattr(targets, "checks_bounds", lambda: True)
        reason = "NUMBA_BOUNDSCHECK"
    else:
        (tmp_path / "site/sums.py").write_text(SUMS.replace("a + b", "b + a + 0"))
        reason = "none of them matches sums.add"
    monkeypatch.setattr(targets, "host", lambda: host)
    assert start() == "compiled"
    (record,) = caplog.records
    assert record.levelname == "WARNING" and reason in record.message


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
@pytest.mark.filterwarnings("ignore:.*multi-threaded:DeprecationWarning")
def test_a_child_forked_while_a_thread_loads_a_kernel_can_call_it(monkeypatch):
    double, is_loading, load = jit.kernel(lambda n: 2 * n), threading.Event(), jit.STORE.load
    monkeypatch.setattr(
        jit.STORE, "load", lambda *it: is_loading.set() or time.sleep(0.2) or load(*it)
    )
    (thread := threading.Thread(target=double, args=[1])).start()
    is_loading.wait()
    child = multiprocessing.get_context("fork").Process(target=lambda: os._exit(double(2)))
    child.start()
    child.join(10)
    child.kill()
    thread.join()
    assert child.exitcode == 4
