"""Writes a run's model and report, under names that cost nobody a file."""

import hashlib
import json
import os
import tempfile
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from gradwood.auto.model.gw_file import FORMAT, encoding_to_json
from gradwood.auto.model.model import Model, contents_of, training_report, write_page
from gradwood.auto.options.log import note
from gradwood.auto.options.output_paths import (
    check_model_path,
    check_outputs,
    check_report_path,
    checkpoint_path,
    input_names,
)
from gradwood.runtime.files import (
    StrPath,
    is_stream,
    locked,
    read_manifest,
    remove_partials,
    stamp,
)
from gradwood.runtime.naming import existing_names, free_name

# Equal data and settings give equal bytes, so a model's table is noted beside its content.
_ATTRIBUTE = "user.gradwood.table"


@dataclass
class Outputs:
    """Where the model and the report go. Once they are written, where they went.

    default_model, default_report  whether gradwood chose that name, which then gives way to any
                                   file but the same job's: the same target of the same table
    command                        what the report quotes
    """

    model: StrPath | None = None
    report: StrPath | None = None
    command: str = ""
    default_model: bool = False
    default_report: bool = False

    def __post_init__(self) -> None:
        self._before = (
            {it: stamp(it) for it in existing_names(Path(self.model))} if self.model else {}
        )

    def check(self, inputs: list[Any], checkpoint: StrPath | None) -> Path | None:
        """Refuse names that would fail or destroy an input. Return the checkpoint's, if any."""

        def likely(path: StrPath | None, gives_way: bool) -> StrPath | None:
            return free_name(Path(path)) if path is not None and gives_way else path

        model = likely(self.model, self.default_model)
        report = likely(self.report, self.default_report)
        check_model_path(model)
        check_report_path(report)
        path = checkpoint_path(checkpoint, self.model)
        check_outputs([model, report, likely(path, checkpoint is None)], inputs)
        check_outputs([self.model, report, checkpoint], [])  # the model may keep its default name
        return path

    def write(self, model: Model, table: Any, sheet: str | None = None) -> None:
        """A model that can't be written goes to a temporary file, which the error names."""
        targets = [contents_of(model).encoding.label.name]
        if self.model is not None:
            try:
                targets += self._write_model(Path(self.model), model, table, sheet)
            except OSError as error:
                if spare := _save_spare(model):
                    error.strerror = f"{error.strerror}. The model is in {spare} instead"
                raise
        if self.report is None:
            return
        # A report goes with its model, whichever job that was.
        marks = [_digest([Path(self.model or "").name, target]) for target in targets]
        page = replace(training_report(model), command=self.command, job=marks[0])
        with locked(Path(self.report).parent):
            if self.default_report:
                wanted = Path(self.model or "").with_suffix(".html")
                path = free_name(wanted, lambda it: _has_mark(it, marks))
                self.report = _told("report", wanted, path)
            remove_partials(self.report)
            write_page(page, self.report)

    def _write_model(self, wanted: Path, model: Model, table: Any, sheet: str | None) -> list[str]:
        """Return the target of the model that it replaces, if any."""
        if is_stream(wanted):
            model.save(wanted)
            return []
        ours, names = encoding_to_json(contents_of(model).encoding), input_names(table)
        folder = wanted.resolve().parent
        source = [sheet, *(_relative(name, folder) for name in names)]
        if any(name == "-" or (is_stream(name) and not os.path.isdir(name)) for name in names):
            names, source = [], [sheet, ours["schema"]["columns"]]  # any table may come that way

        def tag(path: Path) -> bytes:
            """A model that the user has named or renamed is no stand-in for a default name."""
            return _digest([wanted.name, path.name, *source]).encode()

        def is_ours(path: Path) -> bool:
            if self._before.get(path) != stamp(path):  # a run beside this one has written it
                return _is_same_run(path, model)
            if not self.default_model:
                return path == wanted
            theirs = _manifest(path)
            if theirs is None or theirs["target"]["name"] != ours["target"]["name"]:
                return False
            with suppress(OSError, AttributeError):  # not every system has attributes
                return os.getxattr(path, _ATTRIBUTE) == tag(path)
            part = "layout" if sheet is None and _is_only_table_for(path, names) else "columns"
            return bool(theirs["schema"].get(part) == ours["schema"][part])

        with locked(folder):
            path = free_name(wanted, is_ours)
            replaced = _manifest(path)
            remove_partials(path)
            model.save(path)
            with suppress(OSError, AttributeError):
                os.setxattr(path, _ATTRIBUTE, tag(path))
        if path != wanted:
            self.model = _told("model", wanted, path)
        return [replaced["target"]["name"]] if replaced else []


def _told(what: str, wanted: Path, path: Path) -> str:
    if path != wanted:
        note([f"{wanted} is not this job's, so the {what} is {path}."])
    return str(path)


def _is_only_table_for(path: Path, names: list[str]) -> bool:
    """Say whether the table lies beside this model, and no other there has the model's name."""
    if len(names) != 1 or (table := Path(names[0])).resolve().parent != path.resolve().parent:
        return False
    namesake = table.with_name(path.stem + table.suffix)
    return namesake == table or not namesake.exists()


def _relative(name: str, folder: Path) -> str:
    """Return a name that stays the same if the folder moves with its data."""
    path = Path(name).expanduser().absolute()
    path = path.parent.resolve() / path.name
    return str(path.relative_to(folder) if path.is_relative_to(folder) else path)


def _digest(values: list[Any]) -> str:
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()[:16]


def _manifest(path: Path) -> dict[str, Any] | None:
    """Return a model's manifest, or None for any other file."""
    manifest = read_manifest(path)
    with suppress(LookupError, TypeError):
        if manifest["format"] == FORMAT and manifest["target"]["name"] and manifest["schema"]:
            return manifest
    return None


def _is_same_run(path: Path, model: Model) -> bool:
    theirs = _manifest(path) or {}
    ours = json.loads(model.__getstate__()["manifest"])
    return all(theirs.get(key) == value for key, value in ours.items())


def _has_mark(path: Path, marks: list[str]) -> bool:
    with suppress(OSError):
        if path.is_file():
            with path.open("rb") as stream:
                start = stream.read(1000)
            return any(f'"gradwood-job" content="{it}"'.encode() in start for it in marks)
    return False


def _save_spare(model: Model) -> str | None:
    """The temporary folder is shared, so the file is private."""
    name = None
    with suppress(OSError):
        descriptor, name = tempfile.mkstemp(".gw", "gradwood-")
        os.close(descriptor)
        model.save(name)
        return name
    if name is not None:
        with suppress(OSError):
            os.unlink(name)
    return None
