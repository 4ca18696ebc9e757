"""Run a script as `python` would, under a trace that stops at the first blame."""

import os
import runpy
import sys
import traceback
from collections.abc import Sequence
from dataclasses import dataclass

from gradwood.debug.record.blame import Blame, NonFiniteError
from gradwood.debug.tracing import Trace


@dataclass(frozen=True)
class ScriptResult:
    blame: Blame | None
    steps: int
    status: int | str | None  # as given to sys.exit
    suspect: Blame | None  # with no blame: a NaN or Inf that still casts doubt on the run
    saw_compile: bool = False


class _Blamed(BaseException):
    """Not an Exception, so that the script's own handlers let it through."""


def _stop(blame: Blame) -> None:
    raise _Blamed


def run_script(path: str, args: Sequence[str], is_module: bool = False) -> ScriptResult:
    """With `is_module`, `path` is a module's name, as for `python -m`."""
    trace = Trace(on_blame=_stop)
    status: int | str | None = 0
    saved = sys.argv, sys.path[:]
    if not is_module:
        path = os.path.abspath(path)  # its source is read later, perhaps from another folder
    sys.argv = [path, *args]
    sys.path.insert(0, os.getcwd() if is_module else os.path.dirname(os.path.realpath(path)))
    try:
        with trace:
            try:
                if is_module:
                    runpy.run_module(path, run_name="__main__", alter_sys=True)
                else:
                    runpy.run_path(path, run_name="__main__")
            except SystemExit as ending:
                status = ending.code
                raise
            except Exception as error:
                status = 1
                if isinstance(error, NonFiniteError) and error.blame is not None:
                    trace._report(error.blame)
                _print_traceback(error)
                raise
    except (_Blamed, SystemExit):
        pass
    except Exception:
        if not status:  # not the script's
            raise
    finally:
        sys.argv, sys.path[:] = saved
    suspect = trace._tracer.guards.suspect(failed=bool(status)) if trace._tracer else None
    saw_compile = trace._tracer is not None and trace._tracer.saw_compile
    return ScriptResult(trace.blame, trace.step_count, status, suspect, saw_compile)


def _print_traceback(error: Exception) -> None:
    """Print it from the script's first frame on, as Python would."""
    frames = error.__traceback__
    while frames is not None and frames.tb_frame.f_globals["__name__"] in (__name__, "runpy"):
        frames = frames.tb_next
    traceback.print_exception(type(error), error, frames)
