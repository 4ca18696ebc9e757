"""What a user can say about a file that the file cannot say for itself."""

from dataclasses import dataclass

from gradwood.runtime.errors import GradwoodError

DECIMAL_MARKS = (".", ",")
DATE_ORDERS = ("dmy", "mdy", "ymd")

_SPELLED_DELIMITERS = {"\\t": "\t", "tab": "\t", "space": " "}


@dataclass(frozen=True)
class ReadOptions:
    """How to read a source. None leaves the choice to the file."""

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
                raise GradwoodError(
                    f"--encoding {self.encoding!r} is not a known encoding. "
                    "Common ones are utf-8, cp1252, latin-1 and utf-16."
                ) from None
        if self.delimiter is not None:
            delimiter = _SPELLED_DELIMITERS.get(self.delimiter, self.delimiter)
            if len(delimiter) != 1 or delimiter in '"\r\n\0':
                raise GradwoodError(
                    "--delimiter must be one character other than a quote or a line end, "
                    f"or 'tab', not {self.delimiter!r}."
                )
            object.__setattr__(self, "delimiter", delimiter)
        if self.skip_rows is not None and self.skip_rows < 0:
            raise GradwoodError(f"--skip-rows must be 0 or more, not {self.skip_rows}.")
        if self.decimal not in (None, *DECIMAL_MARKS):
            raise GradwoodError(f"--decimal must be '.' or ',', not {self.decimal!r}.")
        if self.date_order not in (None, *DATE_ORDERS):
            raise GradwoodError(f"--date-order must be dmy, mdy or ymd, not {self.date_order!r}.")
