"""`gradwood train` and `gradwood warmup`."""

import os
import shlex
from contextlib import ExitStack, redirect_stderr, redirect_stdout
from pathlib import Path
from time import monotonic
from typing import Any

import click

from gradwood.cli import options
from gradwood.cli.console import Command, remark, say, say_json, say_scores
from gradwood.cli.options import option

_SECONDS = click.FloatRange(0, min_open=True)


def _read_changes(_: click.Context, __: click.Parameter, pairs: tuple[str, ...]) -> dict[str, str]:
    changes = {}
    for pair in pairs:
        name, equals, value = pair.partition("=")
        if not equals:
            raise click.BadParameter(f"{pair!r} is not KEY=VALUE, such as max_depth=4.")
        changes[name.strip()] = value.strip()
    return changes


@click.command(cls=Command)
@options.data
@option("--target COL", "The column to predict.")
@option("--out MODEL", "The model file. By default, DATA's name with .gw.")
@option(
    "--task TASK",
    "binary, multiclass, regression, count, quantile, ranking or survival. By default, inferred.",
)
@option("--positive LABEL", "The one of two classes to find. By default 1, True, yes or the rarer.")
@option("--drop COL", "Leave a column out.", multiple=True)
@option("--categorical COL", "Read a column as categories.", multiple=True)
@option("--text COL", "Read a column as text, by its words.", multiple=True)
@option("--weight COL", "The column of row weights.")
@option("--query COL", "For ranking: the column that groups rival rows.")
@option("--exposure COL", "For counts and amounts: the column that they scale with.")
@option("--event COL", "For survival: whether each time ended in the event.")
@option("--like MODEL", "Take the target, columns and settings of an earlier model.")
@option("--valid DATA", "Hold out this table rather than a part of DATA.")
@option("--split-by COL", "Keep each group on one side of the split.")
@option("--time COL", "Score on the latest rows, and follow a trend.")
@option("--series COL", "With --time: what names each series, such as a store.", multiple=True)
@options.metric
@options.threshold
@option("--model KIND", "trees (the default), net or blend.")
@option(
    "--effort LEVEL",
    "normal (the default); fast trains one fold; high searches more.",
)
@option(
    "--refit/--no-refit",
    "After one split, learn from all the rows (the default), or keep the scored model.",
    default=None,
)
@option("--time-limit SECONDS", "Finish in this time, with the best model so far.", type=_SECONDS)
@option(
    "--set KEY=VALUE",
    "Change a parameter, such as max_depth, eta, rounds or patience.",
    multiple=True,
    callback=_read_changes,
)
@option("--report FILE", "The HTML report. By default, beside the model.")
@option("--no-report", "Write no report.")
@option("--held-out FILE", "Write the held-out rows' predictions, as .csv or .parquet.")
@option("--device DEVICE", "cpu or cuda: where trees are trained.")
@options.threads
@option("--seed N", "The seed of the split and sampling. By default, 0.", type=int)
@option(
    "--workers N",
    "Train with this many processes on this machine. For several machines, use torchrun.",
    type=click.IntRange(1, 256),
    default=1,
)
@option(
    "--worker-timeout SECONDS",
    "How long workers wait for each other. By default, 600.",
    type=_SECONDS,
)
@option(
    "--memory-limit SIZE",
    "Each worker's memory, such as 4GB; the rest goes to disk. By default, 80% in all.",
)
@option("--scratch FOLDER", "Where that goes. By default, the temporary one.")
@option("--resume", "Carry on from the checkpoint, if there is one.")
@option("--checkpoint FILE", "By default, the model's name plus .ckpt.")
@option(
    "--checkpoint-every SECONDS",
    "By default, 5 or more: as often as 2% of the time allows.",
    type=click.FloatRange(0),
)
@options.as_json
@options.reading
def train(workers: int, worker_timeout: float | None, **keywords: Any) -> None:
    """Train a model on a table, and write it with a report.

    DATA is CSV, TSV, Parquet, JSON Lines, Excel or LibSVM: a file, several, a glob, or - for
    standard input. The flags for columns and parameters may be repeated.
    """
    started = monotonic()  # start-up counts towards the time limit
    from gradwood.cli import launching
    from gradwood.runtime.distributed.cluster import distributed

    typed = click.get_current_context().meta["typed"]
    launching.start_workers(workers, typed[1:])
    with distributed(worker_timeout) as group, ExitStack() as silence:
        if group.rank:
            nowhere = silence.enter_context(open(os.devnull, "w", encoding="utf-8"))
            silence.enter_context(redirect_stdout(nowhere))
            silence.enter_context(redirect_stderr(nowhere))
        _train(shlex.join(typed), started, **keywords)


def _train(command: str, started: float, no_report: bool, as_json: bool, **keywords: Any) -> None:
    from gradwood.auto.fit import run_fit
    from gradwood.auto.options.fit_options import FitOptions
    from gradwood.auto.options.output_paths import check_model_path, default_model_path
    from gradwood.auto.options.reading import Reading
    from gradwood.auto.outputs import Outputs
    from gradwood.runtime.workers import current

    data, out, report = map(keywords.pop, ("data", "out", "report"))
    if no_report and report is not None:
        raise click.ClickException("Give --report or --no-report, not both.")
    if (
        keywords["target"] is keywords["like"] is None
        and isinstance(data, list)
        and _is_bare_name(last := data[-1])
    ):
        raise click.ClickException(
            f"There is no file {last}. To predict that column, write --target {shlex.quote(last)}."
        )
    model = out or default_model_path(data)
    current().on_first(lambda: check_model_path(model))
    default_report = not (report or no_report)
    if default_report:
        report = str(Path(model).with_suffix(".html"))
    outputs = Outputs(model, report, command, not out, default_report)
    keywords["reading"] = {name: keywords.pop(name) for name in Reading.__annotations__}
    given = FitOptions(table=data, out=model, report=report, callbacks=(), **keywords)
    facts = run_fit(given, outputs, started).inspect()
    if as_json:
        say_json({**facts, "model": outputs.model, "report": outputs.report})
    else:
        say(f"Predicting {facts['target']} ({facts['task']}) from {facts['rows']:,} rows.")
        say_scores(facts)
    remark(f"Wrote {outputs.model}{f' and {outputs.report}' * bool(report)}.")


def _is_bare_name(word: str) -> bool:
    return word != "-" and not set(word) & set("./*?[") and not os.path.exists(word)


@click.command(cls=Command)
def warmup() -> None:
    """Compile the kernels now, so that no later run waits."""
    from gradwood.auto.warmup import warm_up

    warm_up()
    remark("The cache is ready.")
