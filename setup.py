"""Compiles the kernels into the wheel. GRADWOOD_SHIP_KERNELS=0 builds one without them."""

import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

from setuptools import setup
from setuptools.command.build_py import build_py

SHIPS_KERNELS = os.environ.get("GRADWOOD_SHIP_KERNELS") != "0"
SHIP = """
import sys
sys.path.insert(0, sys.argv[1])
from gradwood.auto.warmup import ship_kernels
ship_kernels()
"""


class BuildWithKernels(build_py):
    def run(self):
        if self.editable_mode:
            return super().run()
        shutil.rmtree(Path(self.build_lib, "gradwood"), ignore_errors=True)  # an earlier build's
        super().run()
        if SHIPS_KERNELS:
            settings = {k: v for k, v in os.environ.items() if not k.startswith("NUMBA_")}
            command = [sys.executable, "-B", "-c", SHIP, os.path.abspath(self.build_lib)]
            if subprocess.run(command, env=settings).returncode:
                sys.exit("The kernels did not compile. GRADWOOD_SHIP_KERNELS=0 leaves them out.")


# The machine code suits one platform, but any version of Python.
options = {"bdist_wheel": {"plat_name": sysconfig.get_platform()}} if SHIPS_KERNELS else {}
setup(cmdclass={"build_py": BuildWithKernels}, options=options)
