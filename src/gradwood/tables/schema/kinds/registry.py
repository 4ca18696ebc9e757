"""The kinds, in the order in which inference tries them. The last accepts any column."""

from gradwood.tables.schema.column import Column
from gradwood.tables.schema.kinds.categorical import CategoricalColumn
from gradwood.tables.schema.kinds.datetime import DatetimeColumn
from gradwood.tables.schema.kinds.ignored import IgnoredColumn
from gradwood.tables.schema.kinds.numeric import NumericColumn
from gradwood.tables.schema.kinds.text import TextColumn

KINDS: list[type[Column]] = [
    IgnoredColumn,
    NumericColumn,
    DatetimeColumn,
    TextColumn,
    CategoricalColumn,
]
