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
@click.option("--target", metavar="COL", help="The column to predict.")
@click.option("--out", metavar="MODEL", help="The model file. By default, DATA's name with .gw.")
@click.option(
    "--task",
    metavar="TASK",
    help="binary, multiclass, regression, count, quantile or ranking. By default, inferred.",
)
@click.option(
    "--positive",
    metavar="LABEL",
    help="Of two classes, the one to find. By default 1, True or yes, or else the rarer.",
)
@click.option("--drop", metavar="COL", multiple=True, help="Leave a column out.")
@click.option("--categorical", metavar="COL", multiple=True, help="Read a column as categories.")
@click.option("--weight", metavar="COL", help="The column of row weights.")
@click.option("--query", metavar="COL", help="For ranking: the column that groups rival rows.")
@click.option("--valid", metavar="DATA", help="Hold out this table rather than a part of DATA.")
@click.option("--split-by", metavar="COL", help="Keep each group on one side of the split.")
@click.option("--time", metavar="COL", help="Hold out the latest rows.")
@options.metric
@click.option("--model", default="trees", metavar="KIND", help="trees (the default), net or blend.")
@click.option(
    "--effort",
    default="normal",
    metavar="LEVEL",
    help="normal (the default) averages folds; fast trains one model.",
)
@click.option(
    "--refit/--no-refit",
    default=True,
    help="After one split, learn from all the rows (the default), or keep the scored model.",
)
@click.option(
    "--time-limit",
    type=click.FloatRange(0, min_open=True),
    metavar="SECONDS",
    help="Finish within this time, with the best model so far.",
)
@click.option(
    "--set",
    metavar="KEY=VALUE",
    multiple=True,
    callback=_read_changes,
    help="Change a parameter, such as max_depth, eta, rounds or patience.",
)
@click.option("--report", metavar="FILE", help="The HTML report. By default, beside the model.")
@click.option("--no-report", is_flag=True, help="Write no report.")
@click.option("--device", metavar="DEVICE", help="cpu or cuda: where trees are trained.")
@options.threads
@click.option(
    "--seed", type=int, default=0, metavar="N", help="The seed of the split and sampling."
)
@click.option(
    "--workers",
    type=click.IntRange(1, 256),
    default=1,
    metavar="N",
    help="Train with this many processes on this machine. For several machines, use torchrun.",
)
@click.option(
    "--worker-timeout",
    type=click.FloatRange(0, min_open=True),
    metavar="SECONDS",
    help="How long workers wait for one that doesn't answer. By default, 600.",
)
@click.option(
    "--memory-limit",
    metavar="SIZE",
    help="Each worker's memory, such as 4GB; the rest goes to disk. By default, 80% in all.",
)
@click.option("--scratch", metavar="FOLDER", help="Where that goes. By default, the temporary one.")
@click.option("--resume", is_flag=True, help="Carry on from the checkpoint, if there is one.")
@click.option("--checkpoint", metavar="FILE", help="By default, the model's name plus .ckpt.")
@click.option(
    "--checkpoint-every",
    type=click.FloatRange(0),
    metavar="SECONDS",
    help="By default, 5 or more: as often as 2% of the time allows.",
)
@options.as_json
@options.reading
def train(workers: int, worker_timeout: float | None, **keywords: Any) -> None:
    """Train a model on a table, and write it with a report.

    DATA is CSV, TSV, Parquet, JSON Lines, Excel or LibSVM: a file, several, a glob, or - for
    standard input. The flags for columns and parameters may be repeated.
    """
    started = monotonic()
    from gradwood.cli import launching
    from gradwood.runtime.distributed.cluster import distributed

    typed = click.get_current_context().meta["typed"]
    if launching.is_launched():
        launching.end_with_launcher()
    elif workers > 1:
        if "RANK" in os.environ and "WORLD_SIZE" in os.environ:
            raise click.ClickException("torchrun has started the workers. Leave out --workers.")
        launching.launch(workers, typed[1:])
    with distributed(worker_timeout) as group, ExitStack() as silence:
        if group.rank:
            nowhere = silence.enter_context(open(os.devnull, "w", encoding="utf-8"))
            silence.enter_context(redirect_stdout(nowhere))
            silence.enter_context(redirect_stderr(nowhere))
        _train(shlex.join(typed), started, **keywords)


def _train(
    command: str,
    started: float,
    data: str | list[str],
    out: str | None,
    report: str | None,
    no_report: bool,
    as_json: bool,
    **keywords: Any,
) -> None:
    from gradwood.auto.fit import run_fit
    from gradwood.auto.options.fit_options import FitOptions
    from gradwood.auto.options.output_paths import check_model_path, default_model_path
    from gradwood.auto.options.reading import Reading
    from gradwood.auto.outputs import Outputs
    from gradwood.runtime.workers import current

    if no_report and report is not None:
        raise click.ClickException("Give --report or --no-report, not both.")
    if keywords["target"] is None and isinstance(data, list) and _is_bare_name(last := data[-1]):
        raise click.ClickException(
            f"There is no file {last}. To predict that column, write --target {shlex.quote(last)}."
        )
    model = out or default_model_path(data)
    current().on_first(lambda: check_model_path(model))
    default_report = not (report or no_report)
    if default_report:
        report = str(Path(model).with_suffix(".html"))
    outputs = Outputs(model, report, command, not out, default_report)
    if keywords["time_limit"] is not None:  # start-up counts too
        spent = monotonic() - started
        keywords["time_limit"] = max(keywords["time_limit"] - spent, 1e-3)
    keywords["reading"] = {name: keywords.pop(name) for name in Reading.__annotations__}
    given = FitOptions(table=data, out=model, report=report, callbacks=(), **keywords)
    facts = run_fit(given, outputs).inspect()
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
