"""Files and data frames to a typed schema and a matrix.

source (`open_source`) -> table (`read_share`) -> `Schema` (`infer_schema`) -> matrix (`encode`)
"""

from gradwood.tables.column import Column, Feature
from gradwood.tables.drift import Drift
from gradwood.tables.inference import infer_schema
from gradwood.tables.labels import Label, infer_label
from gradwood.tables.loading import read_share, read_table
from gradwood.tables.opening import open_source
from gradwood.tables.options import ReadOptions
from gradwood.tables.roles import read_group_keys, read_groups, read_numbers, read_times
from gradwood.tables.schema import Schema
from gradwood.tables.source import Source
from gradwood.tables.table import Divided, Table
from gradwood.tables.writer import ResultWriter

__all__ = [
    "Column",
    "Divided",
    "Drift",
    "Feature",
    "Label",
    "ReadOptions",
    "ResultWriter",
    "Schema",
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
