"""Formats that are not read, recognised by their magic bytes so that the error can name them."""

import re

from gradwood.runtime.errors import GradwoodError
from gradwood.tables.files.compression import detect_compression

_MAGIC = {
    "a Python pickle": rb"\x80[\x02-\x05]",
    "an HDF5 file": rb"\x89HDF\r\n",
    "a NetCDF file": rb"CDF[\x01\x02\x05]",
    "a MATLAB file": rb"MATLAB \d\.\d MAT",
    "an SQLite database": rb"SQLite format 3\0",
    "a DuckDB database": rb".{8}DUCK.\0",
    "an Access database": rb"\0\x01\0\0Standard (?:Jet|ACE) DB",
    "an R data file (RDS or RData)": rb"RD[ABX][23]\n|[XB]\n\0\0\0[\x02\x03]",
    "an Avro file": rb"Obj\x01",
    "a Feather file of version 1": rb"FEA1.*\0",
    "an encrypted Parquet file": rb"PARE.*\0",
    "a tar archive": rb".{257}ustar[\0 ]",
    "a 7-Zip archive": rb"7z\xbc\xaf",
    "a RAR archive": rb"Rar!\x1a",
    "packed with compress": rb"\x1f\x9d",
    "a PDF document": rb"%PDF-\d",
    "an image": rb"\x89PNG|\xff\xd8\xff|GIF8[79]a.*\0",
    "HTML or XML": rb"(?i)(?:\xef\xbb\xbf)?\s*<(?:\?xml |!doctype |html[\s>]|table[\s>])",
}
# Text in UTF-16 has NUL bytes too, but few of these.
_CONTROL = re.compile(rb"[\x01-\x08\x0e-\x19\x1c\x1d]")
_WIDE_TEXT = (b"\xff\xfe", b"\xfe\xff", b"\0\0\xfe\xff")


def refuse_unsupported(head: bytes, name: str, is_text: bool) -> None:
    """Raise unless the file may be text. `is_text`: the user gave an encoding or a delimiter."""
    if compression := detect_compression(head):
        raise GradwoodError(f"{name} is packed a second time, with {compression}. Unpack it first.")
    kind = next((kind for kind, start in _MAGIC.items() if re.match(start, head, re.DOTALL)), "")
    is_binary = b"\0" in head and len(_CONTROL.findall(head)) > len(head) / 50
    if kind or (is_binary and not is_text and not head.startswith(_WIDE_TEXT)):
        raise GradwoodError(
            f"{name} is {kind or 'a binary file of an unknown kind'}, which gradwood does not "
            "read. Save the table in it as Parquet or CSV."
        )
