"""What stands beside a number: a unit, as in 12.5 kg, a currency, or a bound, as in <0.5."""

import re
from collections.abc import Callable
from functools import partial
from typing import Any

from gradwood.runtime.arrays import Array
from gradwood.tables.store.column_scan import ColumnScan, LocatedCell
from gradwood.tables.values import compute as pc
from gradwood.tables.values import numbers
from gradwood.tables.values.arrow import Arrow, Distinct, RawColumn, flags, matches, texts

_QUANTITY = (
    r"^(?P<number>[-+−<>≤≥=$£€.,'\d \x{a0}\x{202f}]*\d(?:[eE][-+]?\d+)?)"
    r"(?P<space>[ \x{a0}\x{202f}]?)(?P<unit>[^\d \x{a0}\x{202f}].*)$"
)
_LETTERS, _POWER = r"""(?:[^\W\d_]|[°℃℉"″‰]){1,12}\.?""", r"(?:\^?[23])?"
_UNIT = re.compile(rf"(?![eE]\d)/?{_LETTERS}(?: {_LETTERS})?{_POWER}(?:[/·]\d*{_LETTERS}{_POWER})*")
#: With no space before them, other letters make a code, such as 12A or 3rd.
_SYMBOLS = re.compile(
    r"""[mgshlLxVWkKM"″‰℃℉]|[°º].?|[kcmµμun][mgslL]|dB|k[JVW]|mA|[kMGT]?(?:Hz|B|iB|Wh|Pa|bps)|[MG]W
    |(?i:lbs?|oz|kgs?|km|ft|in|mi|yd|mph|kph|kmh|mpg|rpm|bpm|ppm|psi|bar|hp|cc|px|k?cal|mah|sqft
    |sqm|secs?|mins?|hrs?|yrs?|bn|[kmgt]b)|.*[/²³].*|[ck]?m2|[ck]?m3""",
    re.VERBOSE,
)
#: Beside these, a bare number is in ones, and so not in the same unit.
_MULTIPLES = {"k", "m", "M", "b", "bn", "mn", "thousand", "million", "billion", "lakh", "crore"}
_BOUND = r"^(?:[<>]=?|[≤≥]) ?([-\p{Sc}]?[.\d].*)$|^(.*\d)\+$"
_CURRENCY_CODES = {"USD": "$", "EUR": "€", "GBP": "£", "JPY": "¥", "INR": "₹"}
_PROBE, _FEW_CODES = 200, 20  # distinct texts


def folded(unit: str) -> str:
    """Return the form in which spellings of one unit are equal: lbs and LB, but not mW and MW."""
    unit = unit.replace(".", "").replace("º", "°")
    if len(unit) <= 2 and unit[:1] in "mM":
        return unit[:1] + unit[1:].lower()
    return unit.lower().removesuffix("s") if len(unit) > 2 else unit.lower()


def _split(text: Arrow) -> tuple[Arrow, Arrow, Array]:
    """Return each text's number, its unit or null, and whether a space separates them."""
    fields = pc.extract_regex(text, _QUANTITY)
    number, space, unit = (pc.struct_field(fields, name) for name in ("number", "space", "unit"))
    unit = _mapped(unit, lambda unit: unit if _UNIT.fullmatch(unit) else None)
    unit = pc.if_else(matches(unit, f"^{numbers.CURRENCY}$"), None, unit)
    return number, unit, flags(pc.not_equal(space, ""))


def _mapped(text: Arrow, change: Callable[[str], str | None]) -> Arrow:
    encoded = pc.dictionary_encode(text)
    return texts(list(map(change, encoded.dictionary.to_pylist()))).take(encoded.indices)


def _fields(cells: RawColumn) -> tuple[Arrow, Arrow, Array]:
    return _split(cells.text)


def _units(cells: RawColumn) -> Arrow:
    return cells.view(_fields)[1]


def _has_unit(cells: RawColumn) -> Array:
    return flags(pc.is_valid(_units(cells)))


def other_units(cells: RawColumn, unit: str) -> Array:
    """Return which distinct cells are numbers in a unit other than this."""
    return flags(pc.not_equal(_mapped(_units(cells), folded), folded(unit)))


def find_unit(scan: ColumnScan, min_rows: int) -> tuple[str, LocatedCell | None]:
    """Return the unit that a column's numbers carry, or "", and any cell that is in another."""

    def symbol(unit: str) -> str | None:
        is_usual = len(head) > _FEW_CODES and not unit.isupper()  # as in 120mmHg or 45y
        return unit if is_usual or _SYMBOLS.fullmatch(unit) else None

    def is_code(cells: RawColumn) -> Array:
        number, unit, spaced = cells.view(_fields)
        is_symbol = flags(pc.is_valid(_mapped(unit, symbol)))
        is_fraction = matches(number, r"[.,]")
        return _has_unit(cells) & (matches(number, r"^0\d+$") | ~(spaced | is_symbol | is_fraction))

    def is_bare(cells: RawColumn) -> Array:
        return matches(cells.text, r"^[-\p{Sc}\d.,]*[1-9][\d.,]*$")

    head = scan.distinct(_PROBE)
    if not matches(head, r"^[^A-Za-z]*\d").any() or len(_split(head)[1].drop_null()) < 2:
        return "", None
    n_rows = scan.count(_has_unit)
    n_filled = scan.count(lambda cells: ~cells.view(numbers.no_values))
    if n_rows < min_rows or 2 * n_rows <= n_filled or 2 * scan.count(is_code) > n_rows:
        return "", None
    spellings = scan.distinct(_PROBE, _units)
    unit = spellings[int(scan.count_each(_units, spellings).argmax())].as_py()
    in_ones = folded(unit) in _MULTIPLES
    return unit, scan.first(lambda cells: other_units(cells, unit) | (is_bare(cells) & in_ones))


def are_symbols(scan: ColumnScan) -> bool:
    """Tell whether a column's few units are all well known, unlike the streets of addresses."""
    spellings = scan.distinct(10, _units).to_pylist()
    return len(spellings) < 10 and all(map(_SYMBOLS.fullmatch, spellings))


def has_bounds(cells: RawColumn) -> bool:
    words = cells.text.filter(~cells.view(numbers.readings_of).is_number())
    return bool(matches(words, _BOUND).any())


def currencies(text: Arrow) -> Arrow:
    """Return the sign of each amount's currency, or null."""
    fields = pc.extract_regex(text, rf"(?P<sign>\p{{Sc}}|{'|'.join(_CURRENCY_CODES)})")
    return _mapped(pc.struct_field(fields, "sign"), lambda sign: _CURRENCY_CODES.get(sign, sign))


def bare(scan: ColumnScan, unit: str, bounds: bool = False) -> ColumnScan:
    """Return a column without this unit and, if asked, without the signs of bounds."""
    if not (unit or bounds) or scan.cells.holds_numbers:
        return scan
    return ColumnScan(scan.table, scan.name, partial(_BareColumn, unit=unit, bounds=bounds))


class _BareColumn(RawColumn):
    """A column without its unit or bounds. Its views are cached on the original column."""

    def __init__(self, cells: RawColumn, unit: str, bounds: bool) -> None:
        self.form, self.stored_type, self._views = cells.form, cells.stored_type, {}
        self._cells, self._stripped = cells, (unit, bounds)

    @property
    def distinct(self) -> Distinct:
        return self._cells.view(_stripped, *self._stripped)

    @property
    def integers(self) -> Arrow | None:
        return self._cells.integers

    def _make(self, view: Callable[..., Any], *arguments: Any) -> Any:
        return self._cells.view(_bare_view, *self._stripped, view, *arguments)


def _bare_view(
    cells: RawColumn, unit: str, bounds: bool, view: Callable[..., Any], *more: Any
) -> Any:
    return view(_BareColumn(cells, unit, bounds), *more)


def _stripped(cells: RawColumn, unit: str, bounds: bool) -> Distinct:
    text = cells.text
    if unit:
        in_unit = _has_unit(cells) & ~other_units(cells, unit)
        text = pc.if_else(in_unit, cells.view(_fields)[0], text)
    if bounds:
        text = pc.replace_substring_regex(text, _BOUND, r"\1\2")
    return cells.distinct._replace(text=text)
