"""Checks and defaults for the names of output files."""

import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from gradwood.runtime.errors import GradwoodError, Option
from gradwood.runtime.files import StrPath, is_stream
from gradwood.runtime.naming import free_name
from gradwood.tables.files.find import files_named

_TABLE_ENDINGS = (".csv", ".tsv", ".parquet", ".pq", ".xlsx", ".jsonl", ".csv.gz", ".tsv.gz")
_COMPRESSION = re.compile(r"(?<=.)\.(gz|zip|bz2|xz|zst|lz4)$", re.IGNORECASE)


def input_names(table: Any) -> list[str]:
    """Return the paths or globs that a table is given by; none for a frame."""
    items = table if isinstance(table, list | tuple) else [table]
    return [os.fspath(item) for item in items if isinstance(item, str | os.PathLike)]


def check_outputs(outputs: Iterable[StrPath | None], inputs: Iterable[Any]) -> None:
    """Refuse, before any work is done, to write where it would fail or destroy an input."""
    names = [name for table in inputs for name in input_names(table)]
    taken = {Path(file).resolve() for name in names for file in files_named(name)}
    for output in (output for output in outputs if output is not None):
        if output == "-":
            raise GradwoodError("Only rows of results go to standard output. Name a file, not -.")
        path = Path(output)
        if path.is_dir() or os.fspath(output).endswith(os.sep):
            raise GradwoodError(f"Cannot write {output or path}: it is a folder. Name a file.")
        if not path.parent.is_dir():
            raise GradwoodError(f"Cannot write {path}: there is no folder {path.parent}.")
        if is_stream(path):
            continue
        if not os.access(folder := path.resolve().parent, os.W_OK):
            raise GradwoodError(f"Cannot write {path}: the folder {folder} is read-only.")
        if path.resolve() in taken:
            raise GradwoodError(
                f"Writing {path} would replace a file that this run reads or writes. "
                "Choose another name."
            )
        taken.add(path.resolve())


def refuse_table_name(path: StrPath | None, what: str, ending: str) -> None:
    """A user who gives an output a table's name expects predictions, and may lose a table."""
    if _ends_in(path, _TABLE_ENDINGS):
        raise GradwoodError(
            f"{path} is the name of a table, but would hold {what}. End it in {ending}; it is "
            "predict that writes predictions."
        )


def check_model_path(path: StrPath | None) -> None:
    check_outputs([path], [])
    refuse_table_name(path, "the model", ".gw")
    if _ends_in(path, (".json", ".ubj", ".onnx", ".html")):
        cause = f" names the model, and {path} promises another format. End it in .gw; export then "
        advice = "writes it for XGBoost or ONNX, and ", Option("report"), " names the report."
        raise GradwoodError("In training, ", Option("out"), cause, *advice)


def check_report_path(path: StrPath | None) -> None:
    refuse_table_name(path, "the report", ".html")


def _ends_in(path: StrPath | None, endings: tuple[str, ...]) -> bool:
    return path is not None and os.fspath(path).lower().endswith(endings)


def checkpoint_path(checkpoint: StrPath | None, out: StrPath | None) -> Path | None:
    """Return the checkpoint's name: by default beside the model, if that is a file."""
    if checkpoint is not None:
        if checkpoint == "-" or is_stream(Path(checkpoint)):
            raise GradwoodError(f"The checkpoint must be a file, and {checkpoint} is not one.")
        refuse_table_name(checkpoint, "the checkpoint", ".ckpt")
        return Path(checkpoint)
    return None if out is None or is_stream(Path(out)) else Path(f"{os.fspath(out)}.ckpt")


def default_model_path(data: str | list[str]) -> str:
    """Return a name in the working folder: that of the data's file or folder, if it is one."""
    stem = "model"
    if isinstance(data, str) and Path(data).is_file():
        stem = Path(_COMPRESSION.sub("", Path(data).name)).stem
    elif isinstance(data, str) and Path(data).is_dir():
        stem = Path(data).resolve().stem or stem
    return str(free_name(Path(f"{stem}.gw"), Path.is_file))  # `Outputs` checks who wrote it
