import subprocess
import sys
from pathlib import Path

import pytest

import gradwood

CHECK = """
import importlib, sys
from gradwood.auto.warmup import warm_up
from gradwood.runtime.kernels import jit

warm_up()
modules = [importlib.import_module(name) for name in sys.argv[1:]]
declared = {it for each in modules for it in vars(each).values() if isinstance(it, jit.Compiled)}
reached = set()
for each in jit._KERNELS.values():
    if each.signatures:
        list(each._dependencies(reached))
print(*(each.name for each in declared - reached))
"""


@pytest.mark.slow
def test_warmup_compiles_every_kernel_helper_and_formula():
    """A wheel ships what warmup reaches, so a formula that it misses makes users wait."""
    package = Path(gradwood.__file__).parent
    sources = [path for path in package.rglob("*.py") if "kernels.jit import" in path.read_text()]
    modules = [".".join(path.relative_to(package.parent).with_suffix("").parts) for path in sources]
    modules = [name for name in modules if "cuda" not in name]  # the GPU's compile in each process
    assert "gradwood.trees.grow.phases.thread_loop" in modules
    assert subprocess.check_output([sys.executable, "-c", CHECK, *modules], text=True).split() == []
