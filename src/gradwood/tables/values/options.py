"""Options that override what is detected about a file."""

from dataclasses import dataclass

from gradwood.runtime.errors import GradwoodError, Option

DECIMAL_MARKS = (".", ",")
DATE_ORDERS = ("dmy", "mdy", "ymd")

_SPELLED_DELIMITERS = {"\\t": "\t", "tab": "\t", "space": " "}


@dataclass(frozen=True)
class ReadOptions:
    """How to read a source. None means detect it."""

    encoding: str | None = None
    delimiter: str | None = None
    header: bool = True
    skip_rows: int | None = None
    sheet: str | int | None = None
    decimal: str | None = None
    date_order: str | None = None

    def __post_init__(self) -> None:
        if self.encoding is not None:
            try:
                "".encode(self.encoding)
            except (LookupError, UnicodeError):
                problem = " is not a known encoding. Try utf-8, cp1252, latin-1 or utf-16."
                raise GradwoodError(Option("encoding", self.encoding), problem) from None
        if self.delimiter is not None:
            delimiter = _SPELLED_DELIMITERS.get(self.delimiter, self.delimiter)
            if len(delimiter) != 1 or delimiter in '"\r\n\0':
                self._refuse(
                    "delimiter", "one character other than a quote or a line end, or 'tab'"
                )
            object.__setattr__(self, "delimiter", delimiter)
        if self.skip_rows is not None and self.skip_rows < 0:
            self._refuse("skip_rows", "0 or more")
        if self.decimal not in (None, *DECIMAL_MARKS):
            self._refuse("decimal", "'.' or ','")
        if self.date_order not in (None, *DATE_ORDERS):
            self._refuse("date_order", "dmy, mdy or ymd")

    def _refuse(self, name: str, allowed: str) -> None:
        raise GradwoodError(Option(name), f" must be {allowed}, not {getattr(self, name)!r}.")
