"""The options that several commands share."""

from collections.abc import Callable
from functools import reduce
from typing import Any

import click

Decorator = Callable[[Any], Any]


def option(usage: str, help: str, **settings: Any) -> Decorator:
    """Declare an option as the help shows it: "--sheet NAME", or "--raw" for a switch."""
    flag, _, metavar = usage.partition(" ")
    # Click takes is_flag=False to mean that the value is optional, and then -1 is no value.
    settings |= {"metavar": metavar} if metavar else {"is_flag": True}
    return click.option(flag, help=help, **settings)


def _together(*options: Decorator) -> Decorator:
    return lambda command: reduce(lambda inner, outer: outer(inner), reversed(options), command)


reading = _together(
    option("--sheet NAME", "The sheet of an Excel workbook."),
    option("--encoding NAME", "The text encoding, if not UTF-8: cp1252, say."),
    option("--delimiter CHAR", "The character between fields."),
    option("--no-header", "The first row is data, not column names."),
    option("--skip-rows N", "Lines to skip above the header.", type=int),
    option("--decimal CHAR", "The decimal mark: . or ,"),
    option("--date-order ORDER", "How to read 03/04/24: dmy, mdy or ymd."),
)
threads = option("--threads N", "Threads to use. By default, all cores.", type=click.IntRange(0))
row_results = _together(
    option("--out FILE", "A .csv, .tsv or .parquet file. By default, CSV on stdout.", default="-"),
    option("--keep COL", "Copy a column to the output.", multiple=True),
    option("--raw", "Don't escape cells that a spreadsheet would run."),
    option("--by-position", "For an imported model with no column names: take columns in order."),
    threads,
    reading,
)
metric = option("--metric NAME", "The leading score, such as auc or mae.")
threshold = option(
    "--threshold RULE",
    "Of two classes, when to predict the positive: a probability, f1, balanced, recall=0.8, "
    "precision=0.9 or cost=20:1.",
)
as_json = click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
model = click.argument("model_path", metavar="MODEL")
# A shell expands a glob that is not quoted, so there may be several.
data = click.argument(
    "data",
    nargs=-1,
    required=True,
    callback=lambda _, __, paths: paths[0] if len(paths) == 1 else list(paths),
)
