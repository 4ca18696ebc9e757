"""A trained model, which takes raw tables."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Unpack

import numpy as np
import pyarrow as pa

from gradwood.auto.data.encoder import read_labelled
from gradwood.auto.model import export, gw_file, output_columns, summary
from gradwood.auto.model.evaluation import Evaluator, scores_to_json
from gradwood.auto.model.gw_file import Contents
from gradwood.auto.model.scorer import Compute, Scorer, T
from gradwood.auto.model.verdict import verdict
from gradwood.auto.options.log import note, note_reading, warn, without_examples
from gradwood.auto.options.output_paths import check_outputs, check_report_path
from gradwood.auto.options.reading import Names, Reading, find_columns, open_table
from gradwood.auto.options.tasks import choose_metrics
from gradwood.boost.params.table import parse_parameters
from gradwood.matrix.forms import to_dense, to_host
from gradwood.report import render_card
from gradwood.runtime.arrays import Array
from gradwood.runtime.errors import GradwoodError, Option
from gradwood.runtime.files import StrPath
from gradwood.tables import Drift, ResultWriter, read_batches
from gradwood.tables.values.wording import counted


class Model:
    """What `gradwood.fit` and `gradwood.load` return.

    A `table` is a path, a glob, or a pandas, Polars or Arrow table. Its columns are matched by
    name. Every method that takes one also takes `fit`'s keywords for reading a file.
    """

    __module__ = "gradwood"  # the name that pickles keep

    def __init__(self, contents: Contents, by_position: bool = False) -> None:
        self._contents, self._by_position = contents, by_position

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
        """Return each row's prediction, in the user's labels."""
        return output_columns.predictions(self._contents, self._outputs(table, reading))

    def predict_proba(self, table: Any, **reading: Unpack[Reading]) -> Array:
        """Return probabilities as (rows, classes)."""
        if self.classes is None:
            raise GradwoodError(f"A {self.task} model has no classes. Call predict instead.")
        positive = self._contents.encoding.positive
        return output_columns.probabilities(self._outputs(table, reading), positive)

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
        return _deliver(self._score(table, reading, compute, keep), table, out, raw)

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
        self._contents.blend.only_trees("explain")
        compute = partial(output_columns.explanation_columns, output=output)
        return _deliver(self._score(table, reading, compute, keep), table, out, raw)

    def transform(self, table: Any, **reading: Unpack[Reading]) -> Array:
        """Return the float32 matrix that the trees, and their exports, take. NaN is missing."""
        widen = self._contents.blend.first.derived.widen
        batches = self._score(table, reading, lambda _, x: to_dense(widen(x)))
        return np.ascontiguousarray(np.concatenate([matrix for matrix, _ in batches]))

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
            cause = "Another library's model can't be evaluated: it names no target or classes. "
            raise GradwoodError(cause, "Predict with the target in ", Option("keep"), " instead.")
        check_outputs([report], [table])
        check_report_path(report)
        trained_for = next(iter(training.scores))
        metrics = choose_metrics(self.task, trained_for if metric is None else metric)
        encoding, blend, baseline = contents.encoding, contents.blend, training.baseline
        with open_table(table, reading, blend.first.threads) as source:
            rows, notes, warnings = read_labelled(source, encoding, blend.first.threads)
        note_reading(notes)
        warn(warnings)
        outputs = blend.predict(to_host(rows.x))
        evaluator = Evaluator(blend.parameters, baseline, encoding.offset)
        scores, noise = evaluator.evaluate(metrics, rows, outputs)
        sentences = verdict(scores, noise, counted(len(rows), "row"), encoding, baseline)
        if report is not None:
            sample = summary.sample_of(contents, rows, outputs)
            page = summary.make_report(replace(contents, sample=sample, notes=notes))
            page = replace(page, verdict=sentences, scores=summary.for_display(scores))
            page = replace(page, warnings=without_examples(warnings))
            summary.write_report(page, report, f"Evaluated on {source.name}")
        facts = summary.score_facts(scores_to_json(scores), sentences)
        return {"task": self.task, "rows": len(rows), **facts, "warnings": warnings}

    def inspect(self) -> dict[str, Any]:
        """Return the task, columns, scores, importance and settings, ready for JSON."""
        return summary.facts(self._contents)

    def report(self, path: StrPath, *, command: str = "") -> None:
        """Write the HTML report of training, quoting `command` as what made the model.

        A saved model holds no rows, so a loaded one's report lacks the figures that need them;
        `evaluate(table, report=path)` draws those.
        """
        check_report_path(path)
        summary.write_report(summary.make_report(self._contents), path, command)

    def export(self, path: StrPath, format: str | None = None) -> tuple[Path, Path]:
        """Write the trees for "xgboost" or "onnx", and their encoding; return the two paths."""
        return export.export(self._contents, Path(path), format)

    def save(self, path: StrPath) -> None:
        """Write one .gw file. An existing file is replaced only once the new one is whole."""
        gw_file.save(self._contents, path)

    def __getstate__(self) -> dict[str, Any]:
        return gw_file.to_state(self._contents) | {"by_position": self._by_position}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._contents = gw_file.from_state(state)
        self._by_position = state.get("by_position", False)

    def __str__(self) -> str:
        outline = summary.make_report(self._contents, figures=False)
        return f"{outline.title}: {outline.subtitle}"

    def __repr__(self) -> str:
        return f"<gradwood.Model. {self}>"

    def _repr_html_(self) -> str:
        return render_card(summary.make_report(self._contents, figures=False))

    def _outputs(self, table: Any, reading: Reading) -> Array:
        batches = self._score(table, reading, lambda contents, x: contents.blend.predict(x))
        return np.concatenate([outputs for outputs, _ in batches])

    def _score(
        self, table: Any, reading: Reading, compute: Compute[T], keep: Names = ()
    ) -> Iterator[tuple[T, dict[str, Any]]]:
        """Yield each batch's result and kept columns, then warn about the table as a whole."""
        total = Drift()
        with open_table(table, reading, self._contents.blend.first.threads) as source:
            names = find_columns(source, keep, "keep")
            scorer = Scorer.bind(self._contents, source, self._by_position)
            for batch in read_batches(source, scorer.encoding.schema, text=names):
                scorer = scorer.with_categories_of(batch)
                result, drift = scorer.score(batch, compute)
                total.merge(drift)
                yield result, {name: batch.column(name) for name in names}
            note_reading(source.notes)
        warn(total.warnings())


def load(path: StrPath, *, threads: int | None = None, by_position: bool = False) -> Model:
    """Read a .gw file, or a model of XGBoost's or LightGBM's. No code in it is ever run.

    With `by_position`, a model that has no column names takes any table's columns in order.
    """
    contents = gw_file.load(path, parse_parameters({"nthread": threads}).get("nthread"))
    if by_position and not contents.is_nameless:
        cause = f"{path} names its columns, so they match."
        raise GradwoodError(cause, " Leave out ", Option("by_position", True), ".")
    return Model(contents, by_position)


def with_classes(model: Model, classes: Sequence[Any]) -> Model:
    """Return the same model, with other names for its classes."""
    encoding = model._contents.encoding
    encoding = replace(encoding, label=replace(encoding.label, classes=tuple(classes)))
    return Model(replace(model._contents, encoding=encoding))


def _deliver(batches: Iterator[tuple[Any, Any]], table: Any, out: StrPath | None, raw: bool) -> Any:
    """Return the kept and the computed columns as one Arrow table, or write them to `out`."""
    joined = (output_columns.join_columns(kept, computed) for computed, kept in batches)
    if out is None:
        return pa.concat_tables(list(map(pa.table, joined)), promote_options="permissive")
    if out != "-":
        check_outputs([out], [table])
    with ResultWriter(out, raw=raw) as writer:
        for columns in joined:
            writer.write(columns)
    note(writer.notes)
    return None
