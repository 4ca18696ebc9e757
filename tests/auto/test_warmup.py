import subprocess
import sys
from pathlib import Path

import pytest

import gradwood

# The GPU's and PyTorch's kernels need extras.
NEED_EXTRAS = ("gradwood.trees.cuda", "gradwood.optim")
CHECK = """
import importlib, sys
from gradwood.auto.warmup import warm_up
from gradwood.runtime.kernels.jit import registry

warm_up()
for module in sys.argv[1:]:
    importlib.import_module(module)
print(*(name for name, signatures in registry().items() if not signatures))
"""


@pytest.mark.slow
def test_warmup_compiles_every_registered_kernel():
    package = Path(gradwood.__file__).parent
    sources = [path for path in package.rglob("*.py") if "\n@kernel" in path.read_text()]
    modules = [".".join(path.relative_to(package.parent).with_suffix("").parts) for path in sources]
    modules = [name for name in modules if not name.startswith(NEED_EXTRAS)]
    assert "gradwood.trees.grow.phases.thread_loop" in modules
    assert subprocess.check_output([sys.executable, "-c", CHECK, *modules], text=True).split() == []
