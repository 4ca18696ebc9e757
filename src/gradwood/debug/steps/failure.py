"""What a failed run leaves behind: its step, and a page."""

from collections.abc import Callable
from pathlib import Path

from gradwood.debug.health.history import Health
from gradwood.debug.record.blame import Blame
from gradwood.debug.steps.saved_step import SavedStep
from gradwood.debug.tracing import add_note
from gradwood.runtime.errors import GradwoodError
from gradwood.runtime.naming import free_name


def record_failure(
    error: BaseException,
    blame: Blame | None,
    health: Health,
    folder: Path | None,
    step: Callable[[], SavedStep] | None,
) -> None:
    """Note the failure for the health page, and save that and the step if there is a folder."""
    health.failure = str(error).partition("\n")[0] or type(error).__name__
    health.blame = blame
    if folder is None or step is None:
        return
    try:
        vars(error)["path"] = path = step().write(folder)
        add_note(error, f"The step is saved as {path}, for gw.debug.replay.")
        health.write(page := free_name(path.with_suffix(".html")))
        add_note(error, f"The run's health is shown in {page}.")
    except (GradwoodError, OSError) as problem:  # it must not hide the failure
        add_note(error, f"Saving to {folder} failed: {problem}")
