"""A trained model, which takes raw tables."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, TypeVar, Unpack

import numpy as np
import pyarrow as pa

from gradwood.auto.model import explanations, gw_file, output_columns, summary
from gradwood.auto.model.evaluate import evaluate
from gradwood.auto.model.exports import export
from gradwood.auto.model.gw_file import Contents
from gradwood.auto.model.monitor import profile
from gradwood.auto.model.monitor.drift import DEFAULT_LIMIT, Comparison
from gradwood.auto.model.scorer import Inputs, Messages, Reader
from gradwood.auto.options.log import note, note_reading, warn
from gradwood.auto.options.output_paths import check_outputs, check_report_path
from gradwood.auto.options.reading import Names, Reading
from gradwood.boost.param_types import number
from gradwood.boost.params.table import parse_parameters
from gradwood.matrix.forms import to_dense
from gradwood.report import render_card
from gradwood.runtime.arrays import Array
from gradwood.runtime.errors import GradwoodError, Option
from gradwood.runtime.files import StrPath
from gradwood.tables import ResultWriter

T = TypeVar("T")


class Model:
    """What `gradwood.fit` and `gradwood.load` return.

    A `table` is a path, a glob, or a pandas, Polars or Arrow table, or a dict of scalars for
    one row. Its columns are matched by name. Every method that takes one also takes `fit`'s
    keywords for reading a file. Threads may share a model.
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

    @property
    def threshold(self) -> float | None:
        """The probability from which `predict` gives the positive class. None for the likelier."""
        return self._contents.threshold

    def predict(
        self, table: Any, *, threshold: float | str | None = None, **reading: Unpack[Reading]
    ) -> Array:
        """Return each row's prediction, in the user's labels."""
        cut = output_columns.threshold_for(self._contents, threshold)
        return output_columns.predictions(self._contents, self._outputs(table, reading), cut)

    def predict_proba(self, table: Any, **reading: Unpack[Reading]) -> Array:
        """Return probabilities as (rows, classes)."""
        if self.classes is None:
            raise GradwoodError(f"A {self.task} model has no classes. Call predict instead.")
        positive = self._contents.encoding.positive
        return output_columns.probabilities(self._outputs(table, reading), positive)

    def predict_interval(self, table: Any, level: float = 0.9, **reading: Unpack[Reading]) -> Array:
        """Return (rows, 2): lower and upper bounds that hold this share of new rows' targets."""
        compute = partial(output_columns.prediction_columns, self._contents, interval=level or 0.0)
        batches = self._score(table, reading, compute)
        return np.concatenate([np.column_stack([it["lower"], it["upper"]]) for it, _ in batches])

    def predict_table(
        self,
        table: Any,
        *,
        interval: float | None = None,
        threshold: float | str | None = None,
        keep: Names = (),
        out: StrPath | None = None,
        raw: bool = False,
        **reading: Unpack[Reading],
    ) -> Any:
        """Return what `gradwood predict` writes, as an Arrow table; or stream it to `out`."""
        cut = output_columns.threshold_for(self._contents, threshold)
        columns = output_columns.prediction_columns
        compute = partial(columns, self._contents, interval=interval, threshold=cut)
        return _deliver(self._score(table, reading, compute, keep), table, out, raw)

    def explain(
        self,
        table: Any,
        *,
        output: Any = None,
        top: int | None = None,
        keep: Names = (),
        out: StrPath | None = None,
        raw: bool = False,
        **reading: Unpack[Reading],
    ) -> Any:
        """Return each row's SHAP value for each column, as an Arrow table; or stream it to `out`.

        With `baseline`, a row's values add up to the margin of the class or quantile `output`.
        With `top`, each row has only so many leading columns, with their names and values.
        """
        self._contents.blend.only_trees("explain")
        explanations.check_top(top)
        compute = partial(explanations.explanation_columns, self._contents, output=output, top=top)
        return _deliver(self._score(table, reading, compute, keep), table, out, raw)

    def transform(self, table: Any, **reading: Unpack[Reading]) -> Array:
        """Return the float32 matrix that the trees, and their exports, take. NaN is missing."""
        widen = self._contents.blend.first.derived.widen
        batches = self._score(table, reading, lambda inputs: to_dense(widen(inputs.x)))
        return np.ascontiguousarray(np.concatenate([matrix for matrix, _ in batches]))

    def evaluate(
        self,
        table: Any,
        *,
        metric: str | None = None,
        by: str | None = None,
        threshold: float | str | None = None,
        report: StrPath | None = None,
        **reading: Unpack[Reading],
    ) -> dict[str, Any]:
        """Score labelled rows beside training's constant guess, and in each segment of `by`."""
        check_outputs([report], [table])
        check_report_path(report)
        cut = output_columns.threshold_for(self._contents, threshold)
        return evaluate(self._contents, table, reading, metric, by, cut, report)

    def held_out(self) -> Any:
        """Return each held-out row's `row`, `fold`, label and prediction, as an Arrow table.

        A model has them only as `fit` returns it, since its file holds no rows.
        """
        return pa.table(output_columns.held_out_columns(self._contents))

    def drift(
        self, table: Any, *, limit: float = DEFAULT_LIMIT, **reading: Unpack[Reading]
    ) -> dict[str, Any]:
        """Compare each column and the predictions with training's, and name what has moved.

        `limit` is the population stability index above which something counts as moved.
        """
        contents, limit = self._contents, number(0).checked(limit, "the limit")
        if contents.profile is None:
            raise GradwoodError("This model has no record of its training rows. Train it again.")
        comparison, messages = Comparison(contents.profile, contents.encoding), Messages()
        for inputs, _ in self._reader.batches(table, reading, messages):
            outputs = contents.blend.predict(inputs.x)
            comparison.add(
                inputs.x, inputs.exposures, profile.summary(outputs, self.task == "multiclass")
            )
        if not comparison.rows:
            raise GradwoodError("The table has no rows to compare.")
        note_reading(messages.notes)
        return comparison.findings(limit) | {"warnings": messages.warnings}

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

    def export(
        self, path: StrPath, format: str | None = None, *, inputs: str = "matrix"
    ) -> tuple[Path, Path]:
        """Write the trees for "xgboost" or "onnx", and their encoding; return the two paths.

        With `inputs="columns"`, an ONNX graph takes the user's own columns.
        """
        return export.export(self._contents, Path(path), format, inputs=inputs)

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

    @cached_property
    def _reader(self) -> Reader:
        return Reader(self._contents, self._by_position)

    def _outputs(self, table: Any, reading: Reading) -> Array:
        if not reading and (row := self._reader.row(table, messages := Messages())):
            if messages.warnings:
                warn(messages.warnings)
            return output_columns.outputs_for(self._contents, row)
        batches = self._score(table, reading, partial(output_columns.outputs_for, self._contents))
        return np.concatenate([outputs for outputs, _ in batches])

    def _score(
        self, table: Any, reading: Reading, compute: Callable[[Inputs], T], keep: Names = ()
    ) -> Iterator[tuple[T, dict[str, Any]]]:
        """Yield each batch's result and kept columns, then warn about the table as a whole."""
        for inputs, kept in self._reader.batches(table, reading, messages := Messages(), keep):
            yield compute(inputs), kept
        note_reading(messages.notes)
        warn(messages.warnings)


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


def contents_of(model: Model) -> Contents:
    return model._contents
