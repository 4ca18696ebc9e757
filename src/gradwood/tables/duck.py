"""Queries in DuckDB. Users' text enters them only through `literal`."""

import glob
from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from gradwood.tables.files import File


class ReadError(Exception):
    """DuckDB could not read a file."""


def literal(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"


def path_of(file: File) -> str:
    """Return a file's path as a literal that matches this file alone."""
    return literal(glob.escape(str(file.path)))


def compression_of(file: File) -> str:
    return "'gzip'" if file.gzipped else "'uncompressed'"


def query(sql: str, threads: int, batch_rows: int | None = None) -> Iterator[Any]:
    """Yield a query's rows in order: as one Arrow table, or streamed in batches."""
    import duckdb

    settings: dict[str, Any] = {
        "autoinstall_known_extensions": False,
        "autoload_known_extensions": False,
        "python_enable_replacements": False,
        "enable_external_file_cache": False,
        "temp_directory": "",
        "threads": threads,
    }
    with duckdb.connect(config=settings) as connection:
        try:
            connection.execute("SET enable_progress_bar = false")
            rows = connection.sql(sql)
            if batch_rows is None:
                yield rows.to_arrow_table()
            else:
                yield from rows.to_arrow_reader(batch_rows)
        except duckdb.InterruptException:
            raise KeyboardInterrupt from None
        except (duckdb.Error, pa.ArrowException, OSError, UnicodeError) as error:
            raise ReadError(str(error).strip().partition("\n")[0]) from error
        except RuntimeError as error:
            if str(error) != "Query interrupted":  # how DuckDB reports Ctrl-C
                raise
            raise KeyboardInterrupt from None
