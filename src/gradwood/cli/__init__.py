"""The gradwood command. Nothing heavy is imported until a command runs, so help is quick."""

import click

from gradwood import __version__
from gradwood.cli.debug import debug
from gradwood.cli.models import drift, evaluate, explain, export, inspect, predict, serve
from gradwood.cli.training import train, warmup

__all__ = ["main"]


class _InOrder(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)


@click.group(
    "gradwood",
    cls=_InOrder,
    commands=[train, predict, evaluate, explain, drift, inspect, export, serve, debug, warmup],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(__version__, prog_name="gradwood")
def main() -> None:
    """Train models on tables.

    \b
      gradwood train churn.csv --target Churn
      gradwood predict churn.gw new.csv --out scores.csv
    """
