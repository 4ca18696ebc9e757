"""The options that several commands share."""

from collections.abc import Callable
from functools import reduce
from typing import Any

import click

Decorator = Callable[[Any], Any]


def _together(*options: Decorator) -> Decorator:
    return lambda command: reduce(lambda inner, option: option(inner), reversed(options), command)


reading = _together(
    click.option("--sheet", metavar="NAME", help="The sheet of an Excel workbook."),
    click.option("--encoding", metavar="NAME", help="The text encoding if not UTF-8: cp1252, say."),
    click.option("--delimiter", metavar="CHAR", help="The character between fields."),
    click.option("--no-header", is_flag=True, help="The first row is data, not column names."),
    click.option("--skip-rows", type=int, metavar="N", help="Lines to skip above the header."),
    click.option("--decimal", metavar="CHAR", help="The decimal mark: . or ,"),
    click.option("--date-order", metavar="ORDER", help="How to read 03/04/24: dmy, mdy or ymd."),
)
threads = click.option(
    "--threads", type=click.IntRange(0), metavar="N", help="Threads to use. By default, all cores."
)
row_results = _together(
    click.option(
        "--out",
        metavar="FILE",
        default="-",
        help="A .csv, .tsv or .parquet file. By default, CSV on standard output.",
    ),
    click.option("--keep", metavar="COL", multiple=True, help="Copy a column to the output."),
    click.option("--raw", is_flag=True, help="Don't escape cells that a spreadsheet would run."),
    click.option(
        "--by-position",
        is_flag=True,
        help="For an XGBoost model with no column names: take the table's columns in order.",
    ),
    threads,
    reading,
)
metric = click.option("--metric", metavar="NAME", help="The leading score, such as auc or mae.")
as_json = click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
model = click.argument("model_path", metavar="MODEL")
# A shell expands a glob that is not quoted, so there may be several.
data = click.argument(
    "data",
    nargs=-1,
    required=True,
    callback=lambda _, __, paths: paths[0] if len(paths) == 1 else list(paths),
)
model_and_data = _together(model, data)
