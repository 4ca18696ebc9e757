"""Files and data frames to a typed schema and a matrix.

source (`open_source`) -> table (`read_share`) -> `Schema` (`infer_schema`) -> matrix (`encode`)
"""

from gradwood.tables.load import read_share, read_table
from gradwood.tables.open import open_source
from gradwood.tables.schema.column import Column, Feature
from gradwood.tables.schema.drift import Drift
from gradwood.tables.schema.infer import infer_schema
from gradwood.tables.schema.roles import read_group_keys, read_groups, read_numbers, read_times
from gradwood.tables.schema.schema import Schema
from gradwood.tables.schema.target import Label, infer_label
from gradwood.tables.store.source import Source
from gradwood.tables.store.table import ShardedTable, Table
from gradwood.tables.values.options import ReadOptions
from gradwood.tables.writer import ResultWriter

__all__ = [
    "Column",
    "Drift",
    "Feature",
    "Label",
    "ReadOptions",
    "ResultWriter",
    "Schema",
    "ShardedTable",
    "Source",
    "Table",
    "infer_label",
    "infer_schema",
    "open_source",
    "read_group_keys",
    "read_groups",
    "read_numbers",
    "read_share",
    "read_table",
    "read_times",
]
