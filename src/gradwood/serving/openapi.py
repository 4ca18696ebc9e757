"""The OpenAPI description of a model's service, and a page that shows it."""

import json
from collections.abc import Sequence
from html import escape
from typing import Any

from gradwood import __version__
from gradwood.serving.requests import MAX_BYTES, MAX_ROWS, PARAMETERS
from gradwood.tables import Column

_MAX_EXAMPLES = 20
_TYPES = {float: "number", int: "integer", str: "string"}
_SUMMARIES = {"/predict": "Predict for each row", "/explain": "Give each column's SHAP value"}


def describe(title: str, columns: Sequence[Column]) -> dict[str, Any]:
    row = {"$ref": "#/components/schemas/Row"}
    rows = {"oneOf": [row, {"type": "array", "items": row, "maxItems": MAX_ROWS}]}
    lists = {"results": "object", "warnings": "string"}
    answer = {
        "type": "object",
        "properties": {k: {"type": "array", "items": {"type": it}} for k, it in lists.items()},
    }
    responses = {
        "200": {
            "description": "A result for each row",
            "content": {"application/json": {"schema": answer}},
        },
        "400": {"description": "The body is not JSON"},
        "413": {"description": f"The body has over {MAX_BYTES:,} bytes or {MAX_ROWS:,} rows"},
        "422": {"description": "A field is absent or invalid. `detail[0].loc` names it."},
    }
    paths: dict[str, Any] = {
        path: {
            "post": {
                "summary": _SUMMARIES[path],
                "parameters": [
                    {"name": name, "in": "query", "schema": {"type": _TYPES[kind]}}
                    for name, kind in query.items()
                ],
                "requestBody": {
                    "required": True,
                    "content": {"application/json": {"schema": rows}},
                },
                "responses": responses,
            }
        }
        for path, query in PARAMETERS.items()
    }
    paths["/health"] = {
        "get": {"summary": "Say that it is up", "responses": {"200": {"description": "It is up"}}}
    }
    properties = {column.name: _field(column) for column in columns}
    schema = {"type": "object", "properties": properties, "required": list(properties)}
    info = {"title": title, "version": __version__}
    return {
        "openapi": "3.1.0",
        "info": info,
        "paths": paths,
        "components": {"schemas": {"Row": schema}},
    }


def _field(column: Column) -> dict[str, Any]:
    field: dict[str, Any] = {"type": ["number" if column.is_numeric else "string", "null"]}
    field["description"] = column.describe()
    if column.is_numeric and column.low is not None:
        return field | {"examples": [column.low]}
    return field | {"examples": column.categories[:_MAX_EXAMPLES] or (None,)}


def page(description: dict[str, Any]) -> str:
    """Return HTML that needs no script, so that it works with no network."""
    fields = description["components"]["schemas"]["Row"]["properties"]
    example = {name: field["examples"][0] for name, field in fields.items()}

    def table(rows: list[Sequence[str]]) -> str:
        cells = ("".join(f"<td>{escape(cell)}</td>" for cell in row) for row in rows)
        return f"<table>{''.join(f'<tr>{row}</tr>' for row in cells)}</table>"

    paths: list[Sequence[str]] = [
        [
            method.upper(),
            path,
            it["summary"],
            ", ".join(f"?{p['name']}" for p in it.get("parameters", ())),
        ]
        for path, methods in description["paths"].items()
        for method, it in methods.items()
    ]
    title = escape(description["info"]["title"])
    return (
        f"<!DOCTYPE html><html lang=en><meta charset=utf-8><title>{title}</title>"
        "<style>body{font:16px/1.5 system-ui;max-width:60rem;margin:2rem auto}"
        "td{padding:0 1rem 0 0}"
        f"</style><h1>{title}</h1><p><a href=openapi.json>OpenAPI description</a>{table(paths)}"
        "<h2>A row's fields</h2><p>Send one object, or a list of them. null is a missing value."
        f"{table([[name, it['type'][0], it['description']] for name, it in fields.items()])}"
        f"<h2>Example</h2><pre>{escape(json.dumps(example, indent=1, ensure_ascii=False))}</pre>"
    )
