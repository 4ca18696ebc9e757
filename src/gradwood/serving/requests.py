"""A request's JSON as rows, and a model's results as JSON."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import msgspec
import pyarrow as pa

from gradwood.auto.model import explanations, output_columns
from gradwood.auto.model.gw_file import Contents
from gradwood.auto.model.scorer import Inputs, Messages, Reader
from gradwood.runtime.errors import GradwoodError
from gradwood.tables.values.names import NameIndex

MAX_BYTES, MAX_ROWS = 4_000_000, 10_000
#: For each path: its query parameters, and the type of each.
PARAMETERS: dict[str, dict[str, type]] = {
    "/predict": {"interval": float, "threshold": str},
    "/explain": {"output": str, "top": int},
}


class Refusal(Exception):
    """A request that the client must mend. `place` leads to the field, as in ["body", 0, "age"]."""

    def __init__(self, status: int, message: str, *place: str | int) -> None:
        self.status, self.detail = status, [{"loc": place, "msg": message}]


class Service:
    """Answers requests for one model. Threads may share it."""

    def __init__(self, contents: Contents) -> None:
        self._contents, self._reader = contents, Reader(contents)
        self.columns = contents.encoding.inputs

    def answer(self, path: str, query: Mapping[str, str], body: bytes) -> dict[str, Any]:
        compute, rows = self._computation(path, query), self._rows(body)
        results: list[dict[str, Any]] = []
        messages, table = Messages(), rows[0] if len(rows) == 1 else rows
        try:
            for inputs, _ in self._reader.batches(table, {}, messages) if rows else ():
                columns = compute(inputs)
                cells = (
                    it.to_pylist() if isinstance(it, pa.Array) else it.tolist()
                    for it in columns.values()
                )
                results += [
                    dict(zip(columns, row, strict=True)) for row in zip(*cells, strict=True)
                ]
        except GradwoodError as error:
            message, names = str(error), (column.name for column in self.columns)
            subjects = ("Column {!r} ", "The exposure {!r} ")
            named = [it for it in names if any(message.startswith(s.format(it)) for s in subjects)]
            raise Refusal(422, message, *(["body", *named] if named else ["query"])) from None
        return {"results": results, "warnings": [*messages.notes, *messages.warnings]}

    def _computation(
        self, path: str, query: Mapping[str, str]
    ) -> Callable[[Inputs], dict[str, Any]]:
        contents, given = self._contents, {}
        for name, text in query.items():
            if name not in PARAMETERS[path]:
                raise Refusal(
                    422, f"{path} takes only {' and '.join(PARAMETERS[path])}.", "query", name
                )
            try:
                given[name] = PARAMETERS[path][name](text)
                explanations.check_top(given.get("top"))
                if name == "threshold":
                    given[name] = output_columns.threshold_for(contents, text)
            except ValueError as error:
                raise Refusal(422, str(error), "query", name) from None
        if path == "/explain":
            return partial(explanations.explanation_columns, contents, **given)
        return partial(output_columns.prediction_columns, contents, **given)

    def _rows(self, body: bytes) -> list[dict[str, Any]]:
        """Return rows that each have exactly the model's columns."""
        try:
            parsed = msgspec.json.decode(body)
        except RecursionError:
            raise Refusal(
                422, "The JSON is nested too deeply: a field holds one value.", "body"
            ) from None
        except ValueError as error:
            raise Refusal(400, f"The body is not JSON: {error}.", "body") from None
        if not isinstance(parsed, list):
            return [self._row(parsed, "body")]
        if len(parsed) > MAX_ROWS:
            raise Refusal(413, f"A request takes up to {MAX_ROWS:,} rows. Send several.", "body")
        return [self._row(row, "body", index) for index, row in enumerate(parsed)]

    def _row(self, given: Any, *place: str | int) -> dict[str, Any]:
        if not isinstance(given, dict):
            raise Refusal(422, "A row is a JSON object, with a field for each column.", *place)
        row, index = {}, None
        for column in self.columns:
            name = column.name
            key: str | None = name
            if name not in given:  # as in a file, letter case and spaces may differ
                index = index or NameIndex(
                    given.keys() - self._contents.encoding.schema.layout, "the row"
                )
                try:
                    key = index.get(name)
                except GradwoodError as error:
                    raise Refusal(422, str(error), *place, name) from None
            if key is None:
                raise Refusal(
                    422, f"The field {name!r} is absent. Give null for no value.", *place, name
                )
            if isinstance(value := given[key], list | dict):
                raise Refusal(
                    422, f"The field {name!r} is nested, and must hold one value.", *place, name
                )
            row[name] = int(value) if column.is_numeric and isinstance(value, bool) else value
        return row
