"""What every format's reader provides."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from fractions import Fraction
from typing import NamedTuple

from gradwood.matrix.sparse import SparseRows
from gradwood.tables.files.input_file import InputFile
from gradwood.tables.values.arrow import Arrow
from gradwood.tables.values.options import ReadOptions
from gradwood.tables.values.wording import Advice

SAMPLE_ROWS = 1000


class Span(NamedTuple):
    """A range of rows, as fractions of the row count."""

    start: Fraction
    stop: Fraction

    def of(self, n_rows: int) -> tuple[int, int]:
        return int(self.start * n_rows), int(self.stop * n_rows)


ALL_ROWS = Span(Fraction(0), Fraction(1))


class TrainedColumn:
    """What reading a file depends on, of a column that a model was trained on."""

    name: str
    categories: tuple[str, ...] = ()
    missing_words: tuple[str, ...] = ()
    low: float | None = None
    high: float | None = None
    is_used = True  # whether the model needs the column
    is_numeric = False  # whether it is a quantity, so that a stored number means that number

    @property
    def needs_text(self) -> bool:
        """Whether the cells' spelling matters, so that a reader must not parse them as numbers."""
        return True


Trained = Mapping[int, TrainedColumn]  # by position in the file; empty in training


class RowBatch(NamedTuple):
    columns: list[Arrow]  # in the request's order
    n_rows: int
    sparse: SparseRows | None = None


@dataclass(frozen=True)
class ReadRequest:
    """The columns to read, by position.

    Text files may read a column as numbers to save time, but never those in `text`. `trained`
    describes the columns of the model that will score the rows. Only a `divisible` part uses
    `span`.
    """

    columns: tuple[int, ...]
    batch_rows: int
    text: frozenset[int] = frozenset()
    trained: Trained = field(default_factory=dict)
    span: Span = ALL_ROWS

    def batches_of(self, columns: list[Arrow], n_rows: int) -> Iterator[RowBatch]:
        for start in range(0, n_rows, self.batch_rows):
            size = min(self.batch_rows, n_rows - start)
            yield RowBatch([values.slice(start, size) for values in columns], size)


class PartReader(ABC):
    """The reader of one file or data frame."""

    #: Whether numbers are stored as such, so that digits stored as text are meant as text.
    typed = True
    #: The decimal mark to assume for a value such as 1.234, if the file shows none.
    usual_mark: str | None = "."
    default_target: str | None = None
    index: tuple[str, ...] = ()  # the columns that were a pandas index
    named = True  # False if the names are only positions
    sparse = False
    divisible = False  # whether some of its rows can be read without the rest
    guesses_types = False  # whether it reads text as numbers to save time
    #: The fields of `ReadOptions` that apply to this format.
    options_used: tuple[str, ...] = ()
    #: Added to a message about a column that is not there.
    advice: Advice = ()

    def __init__(self, name: str) -> None:
        self.name = name
        self.names: list[str] = []
        self.notes: list[str] = []

    @abstractmethod
    def batches(self, request: ReadRequest) -> Iterator[RowBatch]: ...

    def note(self, text: str) -> None:
        if text not in self.notes:  # a file may be read twice
            self.notes.append(text)

    def where(self, row: int) -> str:
        return f"row {row + 1} of {self.name}"

    def sample(self) -> list[Arrow]:
        """Return the first rows of every column."""
        request = ReadRequest(tuple(range(len(self.names))), batch_rows=SAMPLE_ROWS)
        first = next(self.batches(request), RowBatch([], 0))
        return [values[:SAMPLE_ROWS] for values in first.columns]


class FileReader(PartReader):
    def __init__(self, file: InputFile, options: ReadOptions, threads: int) -> None:
        super().__init__(file.name)
        self._file, self._options, self._threads = file, options, threads
        self._open()

    @abstractmethod
    def _open(self) -> None:
        """Set `names`, and find whatever else `batches` needs."""
