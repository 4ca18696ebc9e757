"""`gradwood debug`: run a script under the tracer."""

import click


@click.command(context_settings={"allow_interspersed_args": False})
@click.argument("script", type=click.Path(exists=True, dir_okay=False))
@click.argument("args", nargs=-1, type=click.UNPROCESSED)
def debug(script: str, args: tuple[str, ...]) -> None:
    """Run a Python script and name the line where a NaN was born.

    The script stops as soon as NaN or Inf reaches a loss, a gradient or a parameter, and the exit
    status is then 1. The line is also named if the script exits or raises because of one. A script
    that fails keeps its own status. ARGS go to the script.
    """
    from gradwood.debug.script import run_script

    outcome = run_script(script, args)
    if cause := outcome.blame or outcome.suspect:
        if outcome.status:
            click.echo("\nThis may be why:", err=True)
        elif outcome.blame is None:
            click.echo("The script ran to its end, but:", err=True)
        click.echo(cause.report(), err=True)
    else:
        sinks = "a loss, a gradient or a parameter"
        click.echo(f"No NaN or Inf reached {sinks} in {outcome.steps:,} operations.", err=True)
    raise SystemExit(outcome.status or int(outcome.blame is not None))
