"""`python -m gradwood.xgb`: run a program as `python` would, with gradwood as its `xgboost`."""

import os
import runpy
import sys

from gradwood.xgb._alias.installer import install

_USAGE = """\
usage: python -m gradwood.xgb (script.py | -m module) [arguments]

Runs the program with `import xgboost` giving gradwood."""


def main(arguments: list[str]) -> None:
    match arguments:
        case ["-h" | "--help", *_]:
            print(_USAGE)
        case ["-m", module, *rest]:
            install()
            sys.argv = [module, *rest]
            runpy.run_module(module, run_name="__main__", alter_sys=True)
        case [script, *_] if not script.startswith("-"):
            if not os.path.exists(script):
                sys.exit(f"There is no script {script}. For a module, write -m {script}.")
            if not sys.flags.safe_path:  # Python put the working folder there, for `-m`
                sys.path[0] = os.path.dirname(os.path.realpath(script))
            install()
            sys.argv = arguments
            # Python makes `__file__` absolute, which os.chdir(os.path.dirname(__file__)) needs.
            runpy.run_path(os.path.abspath(script), run_name="__main__")
        case _:
            sys.exit(_USAGE)


if __name__ == "__main__":
    main(sys.argv[1:])
