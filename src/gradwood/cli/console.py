"""Every command's output: results on stdout; notes, warnings and errors on stderr."""

import atexit
import gc
import json
import os
import sys
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import click

from gradwood.runtime.errors import GradwoodError, MissingExtraError, Option, ReadingWarning


class Command(click.Command):
    """A command whose notes reach standard error, and whose failures take one line."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        ctx.meta["typed"] = ["gradwood", str(self.name), *args]
        try:
            return super().parse_args(ctx, args)
        except click.UsageError as error:  # without its context, Click prints no usage above it
            raise click.UsageError(
                f"{printable(error.format_message())} See gradwood {self.name} --help."
            ) from None

    def invoke(self, ctx: click.Context) -> Any:
        # As NumPy loads, each of OpenBLAS's idle threads would spin for a tenth of a second.
        os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "20")
        from gradwood.cli import compiling

        try:
            with _less_gc(), _messages_shown(), compiling.watch_compiling():
                return super().invoke(ctx)
        except GradwoodError as error:
            raise click.ClickException(printable(error.spelled(Option.as_flag))) from None
        except MissingExtraError as error:
            raise click.ClickException(printable(str(error))) from None
        except BrokenPipeError:  # a reader such as `head` has had enough; Click ends quietly
            raise
        except OSError as error:
            prefix = f"{error.filename}: " if error.filename else ""
            raise click.ClickException(printable(f"{prefix}{error.strerror or error}.")) from None
        except MemoryError:
            raise click.ClickException("Out of memory. Try fewer rows or columns.") from None


def printable(text: str) -> str:
    """Return one line, with users' control characters shown rather than obeyed."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def say(text: str = "") -> None:
    click.echo(printable(text))


def remark(text: str) -> None:
    click.echo(printable(text), file=sys.stderr)  # as it is now: a progress bar replaces it


def say_json(facts: Mapping[str, Any]) -> None:
    click.echo(json.dumps(facts, indent=2))


def say_table(rows: Iterable[Sequence[str]]) -> None:
    from rich.cells import cell_len

    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [min(40, max(map(cell_len, column))) for column in zip(*cells, strict=True)]
    for row in cells:
        padded = (cell + " " * (widths[i] - cell_len(cell)) for i, cell in enumerate(row))
        click.echo(f"  {'  '.join(padded)}".rstrip())


def say_scores(facts: Mapping[str, Any]) -> None:
    from gradwood.auto.model.scores.evaluation import display_name, scores_from_json
    from gradwood.report import format_number

    for sentence in facts["verdict"]:
        say(sentence)
    rows = [
        [display_name(name), format_number(model), format_number(constant)]
        for name, model, constant, _ in scores_from_json(facts["scores"])
    ]
    say_table([["", "model", "constant guess"], *rows])
    if segments := facts.get("segments"):
        names = list(facts["scores"])

        def cell(segment: Mapping[str, Any], name: str) -> str:
            score = segment["scores"].get(name, {}).get("model")
            return "" if score is None else format_number(score)

        rows = [
            [it["value"], f"{it['rows']:,}", *(cell(it, name) for name in names)] for it in segments
        ]
        say()
        say_table([[facts["by"], "rows", *map(display_name, names)], *rows])


@contextmanager
def _less_gc() -> Iterator[None]:
    """Searching the imported modules for garbage, then again at exit, is a fifth of a short run."""
    thresholds = gc.get_threshold()
    gc.set_threshold(50_000, 10, 100)
    atexit.register(gc.freeze)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)


@contextmanager
def _messages_shown() -> Iterator[None]:
    import logging

    class Notes(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            remark(record.getMessage())

    log, handler = logging.getLogger("gradwood"), Notes()
    level = log.level
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("default", UserWarning)
            warnings.simplefilter("ignore", ReadingWarning)  # it comes as a note too
            warnings.showwarning = lambda message, *_, **__: remark(f"Warning: {message}")
            yield
    finally:
        log.removeHandler(handler)
        log.setLevel(level)
