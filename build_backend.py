"""setuptools' build backend, with gradwood's own dependencies added for a wheel.

setup.py runs gradwood to compile its kernels. An editable install doesn't, so it needs none.
"""

import tomllib
from pathlib import Path

from setuptools import build_meta
from setuptools.build_meta import *  # noqa: F403


def get_requires_for_build_wheel(config_settings=None):
    project = tomllib.loads(Path("pyproject.toml").read_text(encoding="utf-8"))["project"]
    return [*build_meta.get_requires_for_build_wheel(config_settings), *project["dependencies"]]
