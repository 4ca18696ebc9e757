import os
import subprocess
import sys

import pytest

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
    (tmp_path / "site/sums.py").write_text(
        "from gradwood.runtime.jit import kernel\n@kernel\ndef add(a, b): return a + b\n"
    )
    changes = {"XDG_CACHE_HOME": str(tmp_path / "home"), "NUMBA_CACHE_DIR": ""}
    command = [sys.executable, "-c", STARTS]
    ended = subprocess.run(
        command, cwd=tmp_path, env=os.environ | changes, capture_output=True, text=True
    )
    nowhere, cached = ["compiled"] * 2, ["compiled", "loaded"]
    assert ended.stdout.split() == [*nowhere, *cached, *cached, "loaded", "compiled"], ended.stderr
    assert ended.stderr.count("Set NUMBA_CACHE_DIR") == 1
