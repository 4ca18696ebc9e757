"""`gradwood debug`: run a script under the tracer."""

import click


@click.command(context_settings={"allow_interspersed_args": False})
@click.option("-m", "is_module", is_flag=True, help="SCRIPT names a module, as for python -m.")
@click.argument("script")
@click.argument("args", nargs=-1, type=click.UNPROCESSED)
def debug(script: str, args: tuple[str, ...], is_module: bool) -> None:
    """Run a Python script and name the line where a NaN was born.

    The script stops as soon as NaN or Inf reaches a loss, a gradient or a parameter, and the exit
    status is then 1. The line is also named if the script exits or raises because of one. A script
    that fails keeps its own status. ARGS go to the script.
    """
    from gradwood.debug.script import run_script

    if not is_module:
        click.Path(exists=True, dir_okay=False).convert(script, None, None)
    outcome = run_script(script, args, is_module)
    if cause := outcome.blame or outcome.suspect:
        if outcome.status:
            click.echo("\nThis may be why:", err=True)
        elif outcome.blame is None:
            click.echo("The script ran to its end, but:", err=True)
        click.echo(cause.report(), err=True)
    else:
        sinks = "a loss, a gradient or a parameter"
        click.echo(f"No NaN or Inf reached {sinks} in {outcome.steps:,} operations.", err=True)
        if outcome.saw_compile:
            note = "torch.compile was off. gw.debug.guard finds a NaN that occurs only with it."
            click.echo(note, err=True)
    raise SystemExit(outcome.status or int(outcome.blame is not None))
