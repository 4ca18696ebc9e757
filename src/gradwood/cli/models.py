"""The commands that use a trained model."""

import shlex
from pathlib import Path
from typing import Any

import click

import gradwood
from gradwood.cli import options
from gradwood.cli.console import Command, remark, say, say_json, say_scores, say_table
from gradwood.cli.options import option


def _write_rows(method: str, model_path: str, data: Any, out: str, **keywords: Any) -> None:
    """Call the method of `Model` that writes a row of results for each row of the data."""
    from gradwood.auto.options.output_paths import check_outputs
    from gradwood.tables.files.find import files_named

    file = None if out == "-" else out
    last = data[-1] if file is None and isinstance(data, list) else "-"
    if not (last == "-" or Path(last).exists() or files_named(last)):
        raise click.ClickException(
            f"There is no file {last}. To write the results there, give --out {shlex.quote(last)}."
        )
    check_outputs([file], [model_path])
    loading = {name: keywords.pop(name) for name in ("threads", "by_position")}
    getattr(gradwood.load(model_path, **loading), method)(data, out=out, **keywords)
    if file is not None:
        remark(f"Wrote {file}.")


@click.command(cls=Command)
@options.model
@options.data
@option("--interval LEVEL", "For numbers: bound this share of targets, such as 0.9.", type=float)
@options.threshold
@options.row_results
def predict(**keywords: Any) -> None:
    """Write a prediction for each row of a table.

    MODEL is a .gw file, or XGBoost's or LightGBM's. Columns are matched by name.
    """
    _write_rows("predict_table", **keywords)


@click.command(cls=Command)
@options.model
@options.data
@options.metric
@option("--by COL", "Also score each of this column's values.")
@options.threshold
@option("--report FILE", "Also write an HTML report on these rows.")
@options.threads
@options.as_json
@options.reading
def evaluate(model_path: str, data: Any, report: str | None, **keywords: Any) -> None:
    """Score a model on labelled rows, beside a constant guess."""
    from gradwood.auto.options.output_paths import check_outputs

    check_outputs([report], [model_path])
    show = say_json if keywords.pop("as_json") else say_scores
    model = gradwood.load(model_path, threads=keywords.pop("threads"))
    show(model.evaluate(data, report=report, **keywords))
    if report is not None:
        remark(f"Wrote {report}.")


@click.command(cls=Command)
@options.model
@options.data
@option(
    "--output CLASS",
    "The class or quantile to explain. By default, the positive one of two classes, or the "
    "predicted one of several.",
)
@option("--top N", "Give only each row's N leading columns, with their values.", type=int)
@options.row_results
def explain(**keywords: Any) -> None:
    """Write what each column adds to each row's prediction.

    These are exact SHAP values. With the baseline they add up to the prediction: for classes, to
    its log-odds, and for counts, to its logarithm.
    """
    _write_rows("explain", **keywords)


@click.command(cls=Command)
@options.model
@options.as_json
def inspect(model_path: str, as_json: bool) -> None:
    """Show a model's task, score, columns and settings."""
    model = gradwood.load(model_path)
    facts = model.inspect()
    if as_json:
        return say_json(facts)
    say(str(model))
    if model.classes:
        say(f"Classes: {', '.join(map(str, model.classes))}")
    if "scores" in facts:
        say()
        say_scores(facts)
        say(facts["validation"])
        for warning in facts["warnings"]:
            say(f"Warning: {warning}")
    say()
    shares, details = facts["importance"], facts["column_details"]
    rows = [
        [name, kind, f"{shares[name]:6.1%}" if name in shares else "", details[name]]
        for name, kind in facts["columns"].items()
    ]
    say_table([["column", "read as", "effect" if facts["kind"] == "net" else "  gain", ""], *rows])
    say()
    for name, words in facts["words"].items():
        say(f"Leading words of {name}: {', '.join(word['word'] for word in words)}")
    if trials := facts.get("trials"):
        from gradwood.auto.model.summary import describe_trial
        from gradwood.report import format_number

        say("Tried, in quick runs on a sample:")
        rows = [
            [format_number(it["score"]), f"{it['share']:.0%}", describe_trial(it)] for it in trials
        ]
        say_table([["score", "share", ""], *rows])
        say()
    kept = {"epochs": facts["epochs"]} if facts.get("epochs") else {}
    settings = {"objective": facts["objective"], **kept, **facts["parameters"]}
    say(f"Settings: {' '.join(f'{name}={value}' for name, value in settings.items())}")


@click.command(cls=Command)
@options.model
@option("--format NAME", "The program to write for: xgboost or onnx.")
@option("--out FILE", "A .json, .ubj or .onnx file. By default, beside MODEL.")
@option("--inputs FORM", "matrix (the default), or for ONNX your own columns.", default="matrix")
def export(model_path: str, format: str | None, out: str | None, inputs: str) -> None:
    """Write the trees for XGBoost or ONNX, with their encoding."""
    if out is None and format is None:
        raise click.ClickException("Choose --format xgboost or --format onnx.")
    from gradwood.auto.model import gw_file
    from gradwood.auto.model.exports import export
    from gradwood.auto.options.output_paths import check_outputs

    check_outputs([out], [model_path])
    contents = gw_file.load(model_path, None)
    wanted = Path(out or Path(model_path).with_suffix(export.find_format(str(format)).suffixes[0]))
    trees, encoding = export.export(
        contents, wanted, format, Path(model_path).name, not out, inputs
    )
    if trees != wanted:
        remark(f"{wanted} is not this model's export, so it is left alone.")
    remark(f"Wrote {trees} and {encoding}.")


@click.command(cls=Command)
@options.model
@options.data
@option("--limit PSI", "The stability index above which a column has moved: 0.25.", type=float)
@options.threads
@options.as_json
@options.reading
def drift(model_path: str, data: Any, as_json: bool, limit: float | None, **keywords: Any) -> None:
    """Compare a table with a model's training rows. Exit with 3 if anything has moved."""
    model = gradwood.load(model_path, threads=keywords.pop("threads"))
    keywords |= {} if limit is None else {"limit": limit}
    facts = model.drift(data, **keywords)
    if as_json:
        say_json(facts)
    else:
        for warning in facts["warnings"]:
            remark(f"Warning: {warning}")
        for name in facts["moved"]:
            found = facts["columns"][name]
            say(f"Column {name!r} {found['finding']} (PSI {found['psi']:.2f}).")
        if (found := facts["predictions"])["moved"]:
            say(f"The prediction {found['finding']} (PSI {found['psi']:.2f}).")
        if not facts["drifted"]:
            say(f"Nothing has moved by a PSI of over {facts['limit']:g} in {facts['rows']:,} rows.")
    if facts["drifted"]:
        raise click.exceptions.Exit(3)


@click.command(cls=Command)
@options.model
@option("--host ADDRESS", "Where to listen. By default, only to this machine.", default="127.0.0.1")
@option(
    "--port N", "By default, 8000. 0 takes a free one.", type=click.IntRange(0, 65535), default=8000
)
@options.threads
def serve(model_path: str, host: str, port: int, threads: int | None) -> None:
    """Answer POST /predict and /explain over HTTP. /docs describes the model's fields."""
    from gradwood.serving import app

    model = gradwood.load(model_path, threads=threads)
    app.serve(model, host, port, lambda address: remark(f"Serving {model_path} at {address}"))
