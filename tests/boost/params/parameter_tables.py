"""Run this to write the tables of docs/reference/parameters.md again."""

from pathlib import Path

from gradwood.boost.param_types import FLAG, as_text
from gradwood.boost.params.table import SECTIONS

PAGE = Path(__file__).parents[3] / "docs" / "reference" / "parameters.md"


def markdown_tables():
    lines = []
    for title, section in SECTIONS.items():
        lines += [f"## {title}", "", "| Name | Default | Values | Meaning |", "|---|---|---|---|"]
        for name, default, kind, meaning, alias in section:
            names = f"`{name}`, `{alias}`" if alias else f"`{name}`"
            shown = str(default).lower() if kind is FLAG else as_text(default)
            shown = "unset" if default in (None, ()) else f"`{shown}`"
            lines.append(f"| {names} | {shown} | {kind.allowed} | {meaning} |")
        lines.append("")
    return "\n".join(lines)


if __name__ == "__main__":
    opening = PAGE.read_text("utf-8").partition("## General")[0]
    PAGE.write_text(opening + markdown_tables(), "utf-8")
