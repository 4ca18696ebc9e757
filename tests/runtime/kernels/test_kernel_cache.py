import os
import subprocess
import sys
from importlib.util import module_from_spec, spec_from_file_location

import pytest

SUMS = "from gradwood.runtime.kernels.jit import kernel\n@kernel\ndef add(a, b): return a + b\n"
# Root may write anywhere, so the refusals are mocked where Numba tries a folder.
STARTS = """
import importlib, os, sys
from numba.core import caching

try_folder = caching._CacheLocator.ensure_cache_path

def start(*writable):
    def ensure(self):
        if not any(self.get_cache_path().startswith(os.path.abspath(it)) for it in writable):
            raise PermissionError
        try_folder(self)

    caching._CacheLocator.ensure_cache_path = ensure
    sys.modules.pop("sums", None)
    add = importlib.import_module("sums").add
    assert add(1, 2) == 3
    print("loaded" if add.stats.cache_hits else "compiled")

sys.path.insert(0, os.path.abspath("site"))
start(), start()
start("home"), start("home")
start("site"), start()
os.environ["XDG_CACHE_HOME"] = os.path.abspath("other")
start("other")
caching.config.CACHE_DIR = os.path.abspath("chosen")
start("chosen")
"""


@pytest.mark.skipif(sys.platform != "linux", reason="moves the user's cache folder")
def test_a_read_only_installation_caches_where_it_can_and_says_once_if_it_cannot(tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sums.py").write_text(SUMS)
    changes = {"XDG_CACHE_HOME": str(tmp_path / "home"), "NUMBA_CACHE_DIR": ""}
    command = [sys.executable, "-c", STARTS]
    ended = subprocess.run(
        command, cwd=tmp_path, env=os.environ | changes, capture_output=True, text=True
    )
    nowhere, cached = ["compiled"] * 2, ["compiled", "loaded"]
    assert ended.stdout.split() == [*nowhere, *cached, *cached, "loaded", "compiled"], ended.stderr
    assert ended.stderr.count("Set NUMBA_CACHE_DIR") == 1 and str(tmp_path) in ended.stderr


@pytest.mark.parametrize(
    ("suffix", "damage"),
    [
        (".nbi", lambda content: b""),
        (".nbi", lambda content: content[: len(content) // 2]),
        (".nbc", lambda content: b""),
        (".nbc", lambda content: content[: len(content) // 2]),
        (".nbc", lambda content: content[:500] + bytes(500) + content[1000:]),
    ],
)
def test_a_damaged_file_is_compiled_again_and_replaced(tmp_path, monkeypatch, suffix, damage):
    monkeypatch.setattr("numba.config.CACHE_DIR", "")
    (source := tmp_path / "sums.py").write_text(SUMS)

    def is_loaded():
        module = module_from_spec(spec := spec_from_file_location("sums", source))
        monkeypatch.setitem(sys.modules, "sums", module)
        spec.loader.exec_module(module)
        assert module.add(1, 2) == 3
        return bool(module.add.stats.cache_hits)

    is_loaded()
    (path,) = tmp_path.rglob(f"*{suffix}")
    path.write_bytes(damage(path.read_bytes()))
    assert [is_loaded(), is_loaded()] == [False, True]
