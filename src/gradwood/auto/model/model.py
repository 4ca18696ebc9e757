"""A trained model, which takes tables as they come."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Unpack

import numpy as np

from gradwood.auto.data.encoder import Encoding, Names, Reading, find_all, opened, read_labelled
from gradwood.auto.model import evaluation, export, gw_file, output_columns, summary
from gradwood.auto.model.verdict import verdict
from gradwood.auto.model.xgboost_import import with_whole_names
from gradwood.auto.options.log import note, note_reading, warn, without_examples
from gradwood.auto.options.output_paths import check_outputs, check_report_path
from gradwood.auto.options.tasks import choose_metrics
from gradwood.matrix.forms import Matrix, to_dense, to_host
from gradwood.report import Report, render_card, render_page
from gradwood.runtime.arrays import Array
from gradwood.runtime.errors import GradwoodError
from gradwood.runtime.files import StrPath, atomic_writer
from gradwood.tables import Drift, ResultWriter, Schema, Source
from gradwood.tables.values.wording import counted, listed


class Model:
    """What `gradwood.fit` and `gradwood.load` return.

    A `table` is a path, a glob, or a pandas, Polars or Arrow table. Its columns are matched by
    name. Every method that takes one also takes `fit`'s keywords for reading a file.
    """

    __module__ = "gradwood"  # the name that pickles keep

    def __init__(
        self,
        contents: gw_file.Contents,
        trial: summary.Trial | None = None,
        notes: Sequence[str] = (),
        by_position: bool = False,
    ) -> None:
        self._contents = contents
        self._trial = trial
        self._notes = notes
        self._by_position = by_position

    @property
    def task(self) -> str:
        return self._contents.encoding.label.task

    @property
    def classes(self) -> list[Any] | None:
        """The labels in sorted order, which is that of `predict_proba`. None for numbers."""
        return list(self._contents.encoding.label.classes) or None

    @property
    def positive(self) -> Any:
        """Of two classes, the one that scores and explanations are about. Otherwise None."""
        return self._contents.encoding.positive_class

    def predict(self, table: Any, **reading: Unpack[Reading]) -> Array:
        """Return each row's prediction, in the user's own labels."""
        return output_columns.predictions(self._contents, self._outputs(table, reading))

    def predict_proba(self, table: Any, **reading: Unpack[Reading]) -> Array:
        """Return probabilities as (rows, classes)."""
        if self.classes is None:
            raise GradwoodError(f"A {self.task} model has no classes. Call predict instead.")
        return output_columns.probabilities(
            self._outputs(table, reading), self._contents.encoding.positive
        )

    def predict_interval(self, table: Any, level: float = 0.9, **reading: Unpack[Reading]) -> Array:
        """Return (rows, 2): lower and upper bounds that hold this share of new rows' targets."""
        return output_columns.bounds(self._contents, self.predict(table, **reading), level)

    def predict_table(
        self,
        table: Any,
        *,
        interval: float | None = None,
        keep: Names = (),
        out: StrPath | None = None,
        raw: bool = False,
        **reading: Unpack[Reading],
    ) -> Any:
        """Return what `gradwood predict` writes, as an Arrow table; or stream it to `out`."""
        compute = partial(output_columns.prediction_columns, interval=interval)
        return _deliver(self._columns(table, reading, keep, compute), table, out, raw)

    def explain(
        self,
        table: Any,
        *,
        output: Any = None,
        keep: Names = (),
        out: StrPath | None = None,
        raw: bool = False,
        **reading: Unpack[Reading],
    ) -> Any:
        """Return each row's SHAP value for each column, as an Arrow table; or stream it to `out`.

        With `baseline`, a row's values add up to the margin of the class or quantile `output`.
        """
        self._contents.members.only_trees("explain")

        def compute(contents: gw_file.Contents, x: Matrix) -> dict[str, Array]:
            return output_columns.explanation_columns(contents, x, output)

        return _deliver(self._columns(table, reading, keep, compute), table, out, raw)

    def transform(self, table: Any, **reading: Unpack[Reading]) -> Array:
        """Return the float32 matrix that the trees, and their exports, take. NaN is missing."""
        widen = self._contents.members.first.derived.widen
        return np.ascontiguousarray(
            np.concatenate([to_dense(widen(x)) for x, _ in self._batches(table, reading)])
        )

    def evaluate(
        self,
        table: Any,
        *,
        metric: str | None = None,
        report: StrPath | None = None,
        **reading: Unpack[Reading],
    ) -> dict[str, Any]:
        """Score labelled rows beside training's constant guess, and optionally write a report."""
        contents, training = self._contents, self._contents.training
        if training is None:
            raise GradwoodError(
                "A model from XGBoost does not name its target or its classes, so it cannot be "
                "evaluated. Run predict with --keep for the target, and score that."
            )
        check_outputs([report], [table])
        check_report_path(report)
        metrics = choose_metrics(self.task, training.scores[0].name if metric is None else metric)
        threads = contents.members.first.threads
        with opened(table, reading, threads) as source:
            rows, notes, warnings = read_labelled(source, contents.encoding, threads)
        note_reading(notes)
        warn(warnings)
        outputs = contents.members.predict(to_host(rows.x))
        encoding, baseline = contents.encoding, training.baseline
        judge = evaluation.Judge(contents.members.parameters, baseline, encoding.offset)
        found, noise = judge.scores(metrics, rows, outputs), judge.noise(metrics[0], rows, outputs)
        said = verdict(found, noise, counted(len(rows), "row"), encoding, baseline)
        if report is not None:
            trial = summary.Trial.of(contents, rows, outputs)
            page = summary.with_scores(summary.outline(contents, notes), found, said)
            command = f"Evaluated on {source.name}"
            page = replace(page, warnings=without_examples(warnings), command=command)
            write_page(summary.with_figures(page, contents, trial), report)
        return {
            "task": self.task,
            "rows": len(rows),
            **summary.score_facts(found, said),
            "warnings": warnings,
        }

    def inspect(self) -> dict[str, Any]:
        """Return the task, columns, scores, importance and settings, ready for JSON."""
        return summary.facts(self._contents)

    def report(self, path: StrPath, *, command: str = "") -> None:
        """Write the HTML report of training, quoting `command` as what made the model.

        A saved model holds no rows, so a loaded one's report lacks the figures that need them;
        `evaluate(table, report=path)` draws those.
        """
        check_report_path(path)
        write_page(replace(training_report(self), command=command), path)

    def export(self, path: StrPath, format: str | None = None) -> tuple[Path, Path]:
        """Write the trees for "xgboost" or "onnx", and their encoding; return the two paths."""
        return export.export(self._contents, Path(path), format)

    def save(self, path: StrPath) -> None:
        """Write one .gw file. An existing file is replaced only once the new one is whole."""
        gw_file.save(self._contents, path)

    def __getstate__(self) -> dict[str, Any]:
        return gw_file.to_state(self._contents) | {"by_position": self._by_position}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._contents, self._trial, self._notes = gw_file.from_state(state), None, ()
        self._by_position = state.get("by_position", False)

    def __str__(self) -> str:
        outline = summary.outline(self._contents, ())
        return f"{outline.title}: {outline.subtitle}"

    def __repr__(self) -> str:
        return f"<gradwood.Model. {self}>"

    def _repr_html_(self) -> str:
        return render_card(summary.outline(self._contents, self._notes))

    def _outputs(self, table: Any, reading: Reading) -> Array:
        predict = self._contents.members.predict
        return np.concatenate([predict(x) for x, _ in self._batches(table, reading)])

    def _columns(
        self,
        table: Any,
        reading: Reading,
        keep: Names,
        compute: Callable[[gw_file.Contents, Matrix], dict[str, Array]],
    ) -> Iterator[dict[str, Any]]:
        for x, kept in self._batches(table, reading, keep):
            yield output_columns.joined(kept, compute(self._contents, x))

    def _batches(
        self, table: Any, reading: Reading, keep: Names = ()
    ) -> Iterator[tuple[Matrix, dict[str, Any]]]:
        """Yield each batch's matrix and kept columns, then say what was odd about the whole."""
        drift, threads = Drift(), self._contents.members.first.threads
        with opened(table, reading, threads) as source:
            names = find_all(source, keep, "--keep")
            encoding = self._encoding_for(source)
            for batch in source.batches(encoding.schema, text=names):
                if self._contents.training is None and not source.sparse:
                    encoding = replace(encoding, schema=with_whole_names(encoding.schema, batch))
                x = encoding.matrix(batch, threads, drift)
                yield x, {name: batch.column(name) for name in names}
            note_reading(source.notes)
        warn(drift.warnings())

    def _encoding_for(self, source: Source) -> Encoding:
        """A model that has no names takes columns in order: if they have none, or if asked."""
        encoding = self._contents.encoding
        if not _is_nameless(self._contents):
            return encoding
        names = [name for name in source.names if name not in source.part(0).index]
        is_matched = source.has("f0") and not self._by_position
        if is_matched or len(names) != len(encoding.schema.features):
            return encoding
        are_positions = all(name in (str(at), f"column{at}") for at, name in enumerate(names))
        if not (self._by_position or are_positions):
            raise GradwoodError(
                f"The model has no column names, so {listed(names, 3)} of {source.name} can't be "
                "matched. If they are its features in order, give --by-position (in Python, "
                "by_position=True to gradwood.load). Or name them f0, f1 and so on."
            )
        return replace(encoding, schema=Schema.for_features(names))


def load(path: StrPath, *, threads: int | None = None, by_position: bool = False) -> Model:
    """Read a .gw file, or one of XGBoost's JSON or UBJSON models. No code in it is ever run.

    With `by_position`, a model that has no column names takes any table's columns in order.
    """
    contents = gw_file.load(path, threads)
    if by_position and not _is_nameless(contents):
        raise GradwoodError(f"{path} names its columns, so they match. Leave out --by-position.")
    return Model(contents, by_position=by_position)


def _is_nameless(contents: gw_file.Contents) -> bool:
    trees = contents.members.trees
    return trees is not None and contents.training is None and not trees.data.features.names


def training_report(model: Model) -> Report:
    page = summary.outline(model._contents, model._notes)
    return summary.with_figures(page, model._contents, model._trial) if model._trial else page


def contents_of(model: Model) -> gw_file.Contents:
    return model._contents


def with_classes(model: Model, classes: Sequence[Any]) -> Model:
    """Return the same model, with other names for its classes."""
    encoding = model._contents.encoding
    encoding = replace(encoding, label=replace(encoding.label, classes=tuple(classes)))
    return Model(replace(model._contents, encoding=encoding), model._trial, model._notes)


def _deliver(batches: Iterator[dict[str, Any]], table: Any, out: StrPath | None, raw: bool) -> Any:
    if out is None:
        import pyarrow

        tables = [pyarrow.table(columns) for columns in batches]
        return pyarrow.concat_tables(tables, promote_options="permissive")
    if out != "-":
        check_outputs([out], [table])
    with ResultWriter(out, raw=raw) as writer:
        for columns in batches:
            writer.write(columns)
    note(writer.notes)
    return None


def write_page(page: Report, path: StrPath) -> None:
    html = render_page(replace(page, versions=summary.versions()))
    with atomic_writer(path) as stream:
        stream.write(html.encode(errors="replace"))
