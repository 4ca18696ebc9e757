"""Scores for each segment of some labelled rows."""

from contextlib import suppress
from typing import Any

import numpy as np

from gradwood.auto.data.dataset import Rows
from gradwood.auto.model.scores.evaluation import Evaluator, scores_to_json
from gradwood.runtime.arrays import Array
from gradwood.runtime.errors import GradwoodError
from gradwood.tables import ShardedTable, read_times
from gradwood.tables.convert.matching import codes_of
from gradwood.tables.schema.categories import keys_for, merge_spellings
from gradwood.tables.schema.roles import holds_dates
from gradwood.tables.store.column_scan import ColumnScan
from gradwood.tables.values import compute as pc
from gradwood.tables.values import numbers

_MAX_SEGMENTS, _MAX_NUMBERS, _RANGES = 100, 30, 10
_MISSING, _OTHERS = "(missing)", "(others)"


def score_segments(
    evaluator: Evaluator,
    metrics: list[str],
    rows: Rows,
    outputs: Array,
    table: ShardedTable,
    by: str,
    is_category: bool,
) -> list[dict[str, Any]]:
    """Return each segment's `value`, `rows`, first `score` and `scores`, ready for JSON."""
    names, codes = _segments(ColumnScan.flat(table, by), is_category)
    codes, rows, segments = codes[rows.columns["source_rows"]], rows.without_features(), []
    for code, name in enumerate(names):
        if len(chosen := np.flatnonzero(codes == code)):
            part = rows.take(chosen)
            has_weight = part.weights is None or part.weights.any()
            defined = evaluator.scores(metrics, part, outputs[chosen]) if has_weight else []
            scores = scores_to_json(defined)
            first = scores[metrics[0]]["model"] if scores else None
            segments.append({"value": name, "rows": len(chosen), "score": first, "scores": scores})
    return segments


def _segments(scan: ColumnScan, is_category: bool) -> tuple[list[str], Array]:
    """Many numbers or dates fall into ten ranges. Of many categories, the rarest are one."""
    cells, keys = scan.cells, keys_for(scan)
    levels = pc.unique(keys(cells)).drop_null()
    values = numbers.parse(levels, ".") if len(levels) else np.empty(0)
    if not is_category and holds_dates(scan.table, scan.name):
        with suppress(GradwoodError):  # for words among them
            seconds = np.empty(len(cells.distinct.text))
            seconds[cells.distinct.rows] = read_times(scan.table, scan.name)
            values = seconds[pc.index_in(levels, keys(cells)).to_numpy()]
    is_numeric = not np.isnan(values).any()
    levels = levels.take(np.argsort(values, kind="stable")) if is_numeric else levels.sort()
    counts = scan.count_each(keys, levels)
    if not is_numeric:
        levels, counts, _ = merge_spellings(levels, counts)
    places, names = codes_of(cells, levels), levels.to_pylist()
    segment_of = np.arange(len(names))
    if is_numeric and not is_category and len(names) > _MAX_NUMBERS:
        tenths = (np.cumsum(counts) - counts) * _RANGES // counts.sum()
        _, firsts, segment_of = np.unique(tenths, return_index=True, return_inverse=True)
        ends = zip(firsts, [*firsts[1:] - 1, len(names) - 1], strict=True)
        names = [names[a] if a == b else f"{names[a]} to {names[b]}" for a, b in ends]
    elif len(names) > _MAX_SEGMENTS:
        kept = np.sort(np.argsort(-counts, kind="stable")[: _MAX_SEGMENTS - 1])
        segment_of[:] = len(kept)
        segment_of[kept] = np.arange(len(kept))
        names = [*(names[index] for index in kept), _OTHERS]
    codes = np.append(segment_of, len(names))[np.nan_to_num(places, nan=-1).astype(np.intp)]
    return [*names, _MISSING], codes[cells.distinct.rows]
