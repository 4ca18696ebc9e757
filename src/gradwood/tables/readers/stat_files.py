"""Stata, SPSS and SAS files, read by pyreadstat."""

import codecs
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from gradwood.runtime.errors import GradwoodError, Option, import_extra
from gradwood.tables.readers.base import FileReader, ReadRequest, RowBatch, TrainedColumn
from gradwood.tables.values import compute as pc
from gradwood.tables.values.arrow import Arrow, as_text, is_text, standard, texts
from gradwood.tables.values.names import clean_names

_STATA_PERIOD = re.compile(r"%-?t([wmqh])")
_STATA_DATE, _STATA_TIME = re.compile(r"%-?t?d"), re.compile(r"%-?t[cC]")


class StatReader(FileReader):
    options_used = ("encoding",)

    def __init__(self, format: str, function: str, *arguments: Any) -> None:
        """`function` is the name of pyreadstat's reader for the format."""
        self._format, self._function = format, function
        super().__init__(*arguments)

    def _open(self) -> None:
        self._settings: dict[str, Any] = {"output_format": "dict"}
        if (encoding := self._options.encoding) is not None and self._format != "SPSS portable":
            self._settings["encoding"] = codecs.lookup(encoding).name
        _, self._metadata = self._read(metadataonly=True)
        self._fields = self._metadata.column_names
        self.names = clean_names(self._fields, self.name)
        # pyreadstat knows only the simplest of Stata's formats for dates.
        styles = [style or "" for style in self._metadata.original_variable_types.values()]
        self._settings["extra_date_formats"] = list(filter(_STATA_DATE.match, styles))
        self._settings["extra_datetime_formats"] = list(filter(_STATA_TIME.match, styles))

    def batches(self, request: ReadRequest) -> Iterator[RowBatch]:
        cells, self._metadata = self._read()
        n_rows = len(cells[self._fields[0]])
        columns = [
            self._column(self._fields[at], cells.pop(self._fields[at]), request.trained.get(at))
            for at in request.columns
        ]
        return request.batches_of(columns, n_rows)

    def _read(self, **settings: Any) -> tuple[dict[str, list[Any]], Any]:
        pyreadstat = import_extra("pyreadstat", "stat", f"The {self._format} file {self.name}")
        refusals = pyreadstat.ReadstatError, pyreadstat.PyreadstatError
        file = self._file.materialized()
        try:
            if self._format == "SAS transport" and file.size % 80:  # it has no count of its rows
                raise pyreadstat.ReadstatError("its last record is incomplete")
            with file.open() as stream:
                return getattr(pyreadstat, self._function)(stream, **self._settings, **settings)
        except (*refusals, OverflowError, UnicodeError) as error:
            raise GradwoodError(
                f"{self.name} cannot be read as a {self._format} file ({error}). If it is cut "
                "off, copy it again; if its text is not UTF-8, give ",
                Option("encoding"),
                ".",
            ) from error

    def _column(self, field: str, cells: list[Any], trained: TrainedColumn | None) -> Arrow:
        metadata = self._metadata
        values = pa.array(cells, from_pandas=True)
        if metadata.readstat_variable_types[field] == "float" and pa.types.is_floating(values.type):
            values = values.cast(pa.float32())
        if period := _STATA_PERIOD.match(metadata.original_variable_types[field] or ""):
            return _first_days(values, period[1])
        labels = metadata.variable_value_labels.get(field, {})
        # Stata's .a to .z may have labels, and are still missing values.
        labels = {code: label for code, label in labels.items() if _is_code_for(code, values.type)}
        # Labels for only some values, such as the ends of a scale, leave a column of numbers.
        if trained is None:
            is_category = set(pc.unique(values).to_pylist()) - {None, ""} <= labels.keys()
        else:
            is_category = not trained.is_numeric
        if labels and is_category:
            return _labelled(values, labels, metadata.variable_measure.get(field) == "ordinal")
        return standard(values)


def _is_code_for(code: object, kind: Any) -> bool:
    if isinstance(code, str):
        return is_text(kind)
    return bool(pa.types.is_integer(kind) or pa.types.is_floating(kind))


def _labelled(values: Arrow, labels: dict[Any, str], ordered: bool) -> Arrow:
    """Return categories in the order of their codes. A code with no label stands for itself."""
    present = pc.unique(values).drop_null()
    names = dict(zip(present.to_pylist(), as_text(present).to_pylist(), strict=True))
    names = {code: name for code, name in sorted((names | labels).items()) if code != ""}
    levels = texts(list(dict.fromkeys(names.values())))
    positions = pc.index_in(texts([names.get(code) for code in present.to_pylist()]), levels)
    indices = positions.take(pc.index_in(values, present))
    return pa.DictionaryArray.from_arrays(indices, levels, ordered=ordered)


def _first_days(values: Arrow, unit: str) -> Arrow:
    """Return Stata's weeks, months, quarters or half years since 1960 as dates."""
    counts = pc.fill_null(values.cast(pa.float64()), 0).to_numpy().astype(np.int64)
    if unit == "w":  # every year has 52
        days = (counts // 52 - 10).astype("M8[Y]") + (7 * (counts % 52)).astype("m8[D]")
    else:
        days = (counts * {"m": 1, "q": 3, "h": 6}[unit] - 120).astype("M8[M]").astype("M8[D]")
    return pa.array(days, mask=pc.is_null(values).to_numpy(zero_copy_only=False))
