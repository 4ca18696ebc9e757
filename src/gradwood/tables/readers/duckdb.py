"""Queries in DuckDB. Users' text enters them only through `literal`."""

import glob
from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from gradwood.runtime import scratch
from gradwood.runtime.errors import GradwoodError, Option
from gradwood.tables.files.input_file import InputFile

_THREAD_MEMORY = 2**26  # for its buffers
_MIN_MEMORY = 2 * _THREAD_MEMORY


class ReadError(Exception):
    """DuckDB could not read a file."""


def literal(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"


def read(
    file: InputFile,
    function: str,
    arguments: str,
    threads: int,
    batch_rows: int | None = None,
    query: str = "",
) -> Iterator[Any]:
    """Yield the rows of `query FROM function(file, arguments)`, at once or streamed in batches.

    The file must be plain or gzipped.
    """
    file.check_checksums()  # which DuckDB does not
    compression = "gzip" if file.compression else "uncompressed"
    with file.path() as path:
        sql = (
            f"{query} FROM {function}({literal(glob.escape(path))}, compression = '{compression}', "
            f"hive_partitioning = false, {arguments})"
        )
        try:
            yield from _run(sql, threads, batch_rows)
        except ReadError as error:
            raise ReadError(str(error).replace(path, file.name)) from error
        except MemoryError as error:
            raise GradwoodError(
                f"Reading {file.name} needs more memory than the limit allows. Raise ",
                Option("memory_limit"),
                ", or save the table as Parquet.",
            ) from error


def _run(sql: str, threads: int, batch_rows: int | None) -> Iterator[Any]:
    import duckdb

    memory = max(_MIN_MEMORY, scratch.limit())
    settings: dict[str, Any] = {
        "autoinstall_known_extensions": False,
        "autoload_known_extensions": False,
        "python_enable_replacements": False,
        "enable_external_file_cache": False,
        "temp_directory": "",  # it never spills, so it leaves no files
        "memory_limit": f"{memory}B",
        "threads": min(threads, memory // _THREAD_MEMORY),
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
            reason = str(error).strip().partition("\n")[0]
            is_memory = "Out of Memory Error" in reason  # a stream loses the error's class
            raise (MemoryError if is_memory else ReadError)(reason) from error
        except RuntimeError as error:
            if str(error) != "Query interrupted":  # how DuckDB reports Ctrl-C
                raise
            raise KeyboardInterrupt from None
