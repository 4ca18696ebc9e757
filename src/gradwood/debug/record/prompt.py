"""pdb in the user's frame, stepping by tensor operations."""

import bdb
import builtins
import pdb
import sys
from typing import Any

from gradwood.debug.record.entries import IntermediateValue
from gradwood.debug.record.frames import user_frame


class _Prompt(pdb.Pdb):
    stepping = False

    def do_next(self, arg: str) -> bool:
        """n(ext), s(tep)
        Run to the end of the next tensor operation.
        """
        self.stepping = True
        return True

    do_n = do_s = do_step = do_next

    def set_continue(self) -> None:
        """No trace function was installed, so there is none to remove."""

    def set_quit(self) -> None:
        self.quitting = True


def open_prompt(entry: IntermediateValue, inputs: tuple[Any, ...], output: Any) -> bool:
    """Talk to the user, and return whether to stop again at the next operation."""
    prompt = _Prompt(nosigint=True)
    prompt.reset()
    prompt.message(f"Step {entry.step}, {entry.operation}: {entry.statistics()}")
    prompt.message("_inputs, _output and _entry are at hand. n: next operation, c: continue.")
    # As built-ins, like the interpreter's `_`, they show in every frame and overwrite nothing.
    variables = {"_entry": entry, "_inputs": inputs, "_output": output}
    vars(builtins).update(variables)
    try:
        prompt.interaction(user_frame() or sys._getframe(1), None)
    finally:
        for name in variables:
            vars(builtins).pop(name, None)
    if prompt.quitting:
        raise bdb.BdbQuit
    return prompt.stepping
