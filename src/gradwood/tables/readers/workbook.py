"""Choosing a workbook's sheet and reading its cells with calamine, within limits."""

import io
import posixpath
import re
import zipfile
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple
from xml.etree import ElementTree

from gradwood.runtime.errors import GradwoodError, Option, suggest
from gradwood.tables.files.compression import check_expansion, reporting_damage
from gradwood.tables.files.input_file import InputFile
from gradwood.tables.values.names import NameIndex
from gradwood.tables.values.wording import listed

# calamine holds every cell between a sheet's corners. A sheet may exceed one limit, but not both.
MAX_SPANNED_CELLS, MAX_SPANNED_PER_FILLED = 5_000_000, 100

_ROW = re.compile(rb'<row r="(\d{1,9})"')
_CELL = rb'<(?:\w+:)?c\s[^>]*?\br="([A-Z]{1,3})(\d{1,9})"'
_FILLED = re.compile(_CELL + rb"[^>]*(?<!/)>\s*<(?:\w+:)?[vif]")
_EMPTY_TEXT = re.compile(_CELL + rb'[^>]*t="inlineStr"\s*(?:/>|></)')  # pandas' missing value
_SHARED = re.compile(rb't="s"[^>]*>\s*<(?:\w+:)?v>(\d{1,9})')
_FIX = "save it as CSV"


class SheetGrid(NamedTuple):
    title: str
    rows: list[list[Any]]
    first_row: int  # its number, from 1
    merged: list[tuple[range, range]]  # positions among the rows and their cells
    others: list[str]  # sheets that might have been meant


def read_grid(file: InputFile, wanted: str | int | None) -> SheetGrid:
    import python_calamine as calamine

    content = b"".join(file.blocks())
    archive = _WorkbookZip(content, file) if content.startswith(b"PK") else None
    try:
        book = calamine.CalamineWorkbook.from_filelike(io.BytesIO(content))
        if wanted is None:
            visible = calamine.SheetVisibleEnum.Visible
            titles = [sheet.name for sheet in book.sheets_metadata if sheet.visible == visible]
        else:
            titles = [_find_title(str(wanted), book.sheet_names, file.name)]

        def load(title: str) -> tuple[Any, list[Any], set[int]]:
            blank_rows = archive.check_sheet(title) if archive else set()
            try:
                sheet = book.get_sheet_by_name(title, load_merged_cells=True)
            except calamine.MergedCellsNotSupported:  # OpenDocument
                return book.get_sheet_by_name(title, load_merged_cells=False), [], blank_rows
            return sheet, sheet.merged_cell_ranges, blank_rows

        def has_cells(title: str) -> bool:
            if archive and title in archive.sheets:
                return archive.has_cells(title)
            return book.get_sheet_by_name(title, load_merged_cells=False).start is not None

        tables = (x for x in map(load, titles) if min(x[0].height, x[0].width) > 1 or wanted)
        sheet, merges, blank_rows = next(tables, None) or load((titles or book.sheet_names)[0])
        others = [title for title in titles if title != sheet.name and has_cells(title)]
        if (area := sheet.height * sheet.width) > MAX_SPANNED_CELLS:
            filled = sum(len(row) - row.count("") for row in sheet.iter_rows())
            _check_span(f"Sheet {sheet.name!r} of {file.name}", area, filled, sheet.end[0] + 1)
        rows, (top, left) = sheet.to_python(), sheet.start or (0, 0)
        while rows and top + len(rows) + 1 in blank_rows:
            rows.append([""] * len(rows[0]))
        merged = [
            (
                range(row - top, min(last_row + 1 - top, len(rows))),
                range(column - left, min(last + 1 - left, sheet.width)),
            )
            for (row, column), (last_row, last) in merges
            if 0 <= row - top < len(rows) and 0 <= column - left < sheet.width
        ]
        return SheetGrid(sheet.name, rows, top + 1, merged, others)
    except calamine.CalamineError as error:
        raise GradwoodError(
            f"{file.name} cannot be read as a workbook ({error}). If it is cut off or has a "
            "password, save it again."
        ) from error


class _WorkbookZip:
    """A zipped workbook's parts, checked before calamine allocates memory for them."""

    def __init__(self, content: bytes, file: InputFile) -> None:
        self._file = file
        with reporting_damage(file.name):
            self._zip = zipfile.ZipFile(io.BytesIO(content))
            size = sum(entry.file_size for entry in self._zip.infolist())
            check_expansion(file.name, file.size, size, _FIX)
            if (member := self._zip.testzip()) is not None:
                raise zipfile.BadZipFile(f"the checksum of {member} is wrong")
        self.sheets = self._sheet_members()

    def has_cells(self, title: str) -> bool:
        return any(map(_FILLED.search, self._blocks(self.sheets[title])))

    def check_sheet(self, title: str) -> set[int]:
        """Refuse a sheet that is too large or sparse. Return the rows with explicit blanks."""
        if title not in self.sheets:
            return set()
        # Counting tags shows most sheets to be well within the limit.
        height, width, filled, blank_rows = 0, 26, 0, set()
        for block in self._blocks(self.sheets[title]):
            height = max([height, *map(int, _ROW.findall(block))])
            while width < 26**3 and re.search(rb' r="[A-Z]{%d}' % (2 + (width > 26)), block):
                width *= 27
            filled += block.count(b"</c>")
            last_value = max(block.rfind(b"</v>"), block.rfind(b"</t>"), 0)
            blank_rows |= {int(row) for _, row in _EMPTY_TEXT.findall(block, last_value)}
        if not height or _is_too_sparse(height * width, filled):
            self._check_extent(title)
        self._check_shared_text(title)
        return blank_rows

    def _check_extent(self, title: str) -> None:
        letters, ends, filled = set(), [], 0
        for block in self._blocks(self.sheets[title]):
            if cells := _FILLED.findall(block):
                columns, rows = map(set, zip(*cells, strict=True))
                letters |= columns
                ends += [min(map(int, rows)), max(map(int, rows))]
                filled += len(cells)
        if filled:
            numbers = [
                sum((c - 64) * 26**at for at, c in enumerate(name[::-1])) for name in letters
            ]
            area = (max(ends) - min(ends) + 1) * (max(numbers) - min(numbers) + 1)
            _check_span(f"Sheet {title!r} of {self._file.name}", area, filled, max(ends))

    def _check_shared_text(self, title: str) -> None:
        """A text is stored once, and copied into every cell that has it."""
        if "xl/sharedStrings.xml" in self._zip.namelist():
            entries = re.split(rb"</(?:\w+:)?si>", self._zip.read("xl/sharedStrings.xml"))
            if long := {
                b"%d" % at: len(entry) for at, entry in enumerate(entries) if len(entry) > 500
            }:
                uses: Counter[bytes] = Counter()
                for block in self._blocks(self.sheets[title]):
                    uses.update(_SHARED.findall(block))
                size = sum(length * uses[index] for index, length in long.items())
                check_expansion(self._file.name, self._file.size, size, _FIX)

    def _blocks(self, member: str) -> Iterator[bytes]:
        """Yield a sheet's XML, cut between rows."""
        with self._zip.open(member) as stream:
            rest = b""
            while block := stream.read(1 << 20):
                rows, end, after = block.rpartition(b"row>")
                yield rest + rows + end
                rest = after
            yield rest

    def _sheet_members(self) -> dict[str, str]:
        """Return the XML of each sheet, if this is an intact .xlsx file."""
        try:
            book, links = (
                ElementTree.fromstring(self._zip.read(member))
                for member in ("xl/workbook.xml", "xl/_rels/workbook.xml.rels")
            )
        except (KeyError, ElementTree.ParseError):
            return {}
        targets = {link.get("Id"): posixpath.join("xl", link.get("Target", "")) for link in links}
        members = {
            sheet.get("name", ""): targets.get(value, "").lstrip("/")
            for sheet in book.iterfind(".//{*}sheet")
            for key, value in sheet.items()
            if key.endswith("}id")
        }
        stored = set(self._zip.namelist())
        return {title: member for title, member in members.items() if member in stored}


def _is_too_sparse(area: int, filled: int) -> bool:
    return area > max(MAX_SPANNED_CELLS, MAX_SPANNED_PER_FILLED * filled)


def _check_span(name: str, area: int, filled: int, last_row: int) -> None:
    if _is_too_sparse(area, filled):
        raise GradwoodError(
            f"{name} spans {area:,} cells, down to row {last_row:,}, and fills {filled:,}. The "
            f"limit is {MAX_SPANNED_CELLS:,} unless one in {MAX_SPANNED_PER_FILLED} is "
            "filled. Delete the stray cells: Ctrl+End goes to the farthest."
        )


def _find_title(wanted: str, titles: list[str], name: str) -> str:
    if (title := NameIndex(titles, name).get(wanted)) is not None:
        return title
    if wanted.isdecimal() and 1 <= int(wanted) <= len(titles):
        return titles[int(wanted) - 1]
    raise GradwoodError(
        f"{name} has no sheet {wanted!r}.{suggest(wanted, titles)} ",
        Option("sheet"),
        f" takes one of {listed(titles)}, or its number from 1.",
    )
