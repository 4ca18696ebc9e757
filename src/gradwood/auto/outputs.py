"""Writes a run's model and report, without overwriting another job's files."""

import hashlib
import json
import os
import tempfile
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from gradwood.auto.model import gw_file, summary
from gradwood.auto.model.gw_file import Contents
from gradwood.auto.model.output_columns import held_out_columns
from gradwood.auto.options import output_paths
from gradwood.auto.options.fit_options import FitOptions
from gradwood.auto.options.log import note
from gradwood.runtime.errors import GradwoodError, Option
from gradwood.runtime.files import StrPath, is_stream, locked, read_manifest, remove_partials, stamp
from gradwood.runtime.naming import existing_names, free_name
from gradwood.tables import ResultWriter

# Equal data and settings give equal bytes, so a model's table is noted in an extended attribute.
_ATTRIBUTE = "user.gradwood.table"


@dataclass
class Outputs:
    """Where the model and the report go. Once they are written, where they went.

    default_model, default_report  whether gradwood chose that name. It then replaces only the same
                                   job's file: for the same target of the same table.
    command                        what the report quotes
    """

    model: StrPath | None = None
    report: StrPath | None = None
    command: str = ""
    default_model: bool = False
    default_report: bool = False

    def __post_init__(self) -> None:
        existing = existing_names(Path(self.model)) if self.model else []
        self._stamps_at_start = {path: stamp(path) for path in existing}

    def check(self, options: FitOptions) -> Path | None:
        """Refuse names that would fail or destroy an input. Return the checkpoint's, if any."""

        def likely(path: StrPath | None, is_default: bool) -> StrPath | None:
            return free_name(Path(path)) if path is not None and is_default else path

        model = likely(self.model, self.default_model)
        report = likely(self.report, self.default_report)
        output_paths.check_model_path(model)
        output_paths.check_report_path(report)
        path = output_paths.checkpoint_path(options.checkpoint, self.model)
        checkpoint = likely(path, options.checkpoint is None)
        if options.held_out is not None:
            if options.held_out == "-":
                raise GradwoodError(Option("held_out"), " needs a file: the scores are printed.")
            ResultWriter(options.held_out)  # which refuses a format that it doesn't write
        outputs = [model, report, checkpoint, options.held_out]
        output_paths.check_outputs(outputs, [options.table, options.valid])
        if isinstance(options.like, str | os.PathLike):  # which only the new model may replace
            output_paths.check_outputs(outputs[1:], [options.like])
        # The model may keep its default name.
        output_paths.check_outputs([self.model, report, options.checkpoint], [])
        if path is None and (options.resume or options.checkpoint_every is not None):
            cause = "There is no file for the checkpoint."
            raise GradwoodError(cause, " Name one with ", Option("checkpoint"), ".")
        return path

    def write(self, contents: Contents, options: FitOptions) -> None:
        """A model that can't be written goes to a temporary file, which the error names."""
        targets = [contents.encoding.label.name]
        if self.model is not None:
            try:
                targets += self._write_model(Path(self.model), contents, options)
            except OSError as error:
                if fallback := _save_to_temporary(contents):
                    error.strerror = f"{error.strerror}. The model is in {fallback} instead"
                raise
        if options.held_out is not None:
            with ResultWriter(options.held_out) as writer:
                writer.write(held_out_columns(contents))
            note(writer.notes)
        if self.report is None:
            return
        # A report goes with its model, whichever job that was.
        job_ids = [_digest([Path(self.model or "").name, target]) for target in targets]
        page = replace(summary.make_report(contents), job=job_ids[0])
        with locked(Path(self.report).parent):
            if self.default_report:
                wanted = Path(self.model or "").with_suffix(".html")
                path = free_name(wanted, lambda existing: _has_job_id(existing, job_ids))
                self.report = _note_if_renamed("report", wanted, path)
            remove_partials(self.report)
            summary.write_report(page, self.report, self.command)

    def _write_model(self, wanted: Path, contents: Contents, options: FitOptions) -> list[str]:
        """Return the target of the model that it replaces, if any."""
        if is_stream(wanted):
            gw_file.save(contents, wanted)
            return []
        new, sheet = gw_file.encoding_to_json(contents.encoding), options.reading.get("sheet")
        names, folder = output_paths.input_names(options.table), wanted.resolve().parent
        source = [sheet, *(_relative(name, folder) for name in names)]
        if any(name == "-" or (is_stream(name) and not os.path.isdir(name)) for name in names):
            names, source = [], [sheet, new["schema"]["columns"]]  # any table may come that way

        def tag(path: Path) -> bytes:
            """A model that the user has named or renamed is no stand-in for a default name."""
            return _digest([wanted.name, path.name, *source]).encode()

        def may_replace(path: Path) -> bool:
            if self._stamps_at_start.get(path) != stamp(path):  # a concurrent run wrote it
                old, same = read_manifest(path), json.loads(gw_file.to_state(contents)["manifest"])
                return all(old.get(key) == value for key, value in same.items())
            if not self.default_model:
                return path == wanted
            old = read_manifest(path)
            if _target_of(old) != new["target"]["name"]:
                return False
            with suppress(OSError, AttributeError):  # not every system has attributes
                return os.getxattr(path, _ATTRIBUTE) == tag(path)
            part = "layout" if sheet is None and _is_only_table_for(path, names) else "columns"
            return bool(old["schema"].get(part) == new["schema"][part])

        with locked(folder):
            path = free_name(wanted, may_replace)
            replaced = _target_of(read_manifest(path))
            remove_partials(path)
            gw_file.save(contents, path)
            with suppress(OSError, AttributeError):
                os.setxattr(path, _ATTRIBUTE, tag(path))
        if path != wanted:
            self.model = _note_if_renamed("model", wanted, path)
        return [replaced] if replaced else []


def _note_if_renamed(what: str, wanted: Path, path: Path) -> str:
    if path != wanted:
        note([f"{wanted} is not this job's, so the {what} is {path}."])
    return str(path)


def _is_only_table_for(path: Path, names: list[str]) -> bool:
    """Return whether the table lies beside this model, and no other there has the model's name."""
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


def _target_of(manifest: dict[str, Any]) -> str | None:
    """Return the target that a model's manifest names, or None for any other file's."""
    with suppress(LookupError, TypeError):
        if manifest["format"] == gw_file.FORMAT and manifest["schema"]:
            return manifest["target"]["name"]
    return None


def _has_job_id(path: Path, job_ids: list[str]) -> bool:
    with suppress(OSError):
        if path.is_file():
            with path.open("rb") as stream:
                start = stream.read(1000)
            return any(f'"gradwood-job" content="{job_id}"'.encode() in start for job_id in job_ids)
    return False


def _save_to_temporary(contents: Contents) -> str | None:
    """The temporary folder is shared, so the file is private."""
    with suppress(OSError), ExitStack() as on_failure:
        descriptor, name = tempfile.mkstemp(".gw", "gradwood-")
        os.close(descriptor)
        on_failure.callback(os.unlink, name)
        gw_file.save(contents, name)
        on_failure.pop_all()
        return name
    return None
