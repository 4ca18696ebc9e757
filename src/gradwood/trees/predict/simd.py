"""Margins for large dense batches, by the steps of a `SimdPlan`."""

from typing import Any

import numpy as np

from gradwood.matrix.dense import flat_cells
from gradwood.runtime.arrays import Array, U, aligned_zeros
from gradwood.runtime.kernels.intrinsics import stack_array
from gradwood.runtime.kernels.jit import inline, kernel
from gradwood.runtime.kernels.vectors import count, full, gather, load, look_up, store, where
from gradwood.runtime.threads import run_blocks, stop_if_abandoned
from gradwood.trees.predict.rankings import BLOCK, FIRST_RANKING, HIGHEST, LOWEST
from gradwood.trees.predict.simd_plan import (
    ADD,
    DESCEND,
    HAS_SETS,
    JOIN,
    KIND,
    LEAVES,
    LIMITS,
    LINES,
    MATCH,
    MEMBERS,
    PASSES,
    STEP_SIZE,
    SUBTREE,
    TARGET,
    SimdPlan,
)
from gradwood.trees.predict.tails import Tails, descend

#: Bytes in a vector, and floats in one.
_BYTES, _FLOATS = 64, 8
#: In cycles for each row, times blocks: what is worth waking a thread for, and what one call may
#: do before it returns to Python, which handles Ctrl-C.
_SMALLEST_JOB, _LARGEST_JOB = 500, 20_000
#: How many blocks go through one group of trees while it is in the cache, and their scratch space.
_MAX_TABLES, _TABLE_BYTES = 24, 2**22


def add_margins_simd(
    x: Any,
    plan: SimdPlan,
    begin: int,
    end: int,
    margins: Array,
    row_step: int,
    output_step: int,
    threads: int,
) -> None:
    """Add trees [begin, end) to the flat `margins`, with the same bits as traversal."""
    cells, (n_rows, n_columns), out = flat_cells(x), x.shape, (margins, row_step, output_step)
    table_size, is_grouped = plan.n_lines * BLOCK, plan.group_size < end - begin
    ranking = cells, n_columns, *plan.rankings

    def job(start: int, stop: int) -> None:
        # Later groups of trees reuse each block's ranks and totals. One group needs one block's.
        n_tables = -(-(stop - start) // BLOCK) if is_grouped else 1
        tables = aligned_zeros((n_tables, table_size), np.int8)  # no vector straddles cache lines
        tables[:, :BLOCK] = -1
        totals = aligned_zeros((n_tables, plan.n_outputs * BLOCK), np.float32)
        # With the nodes on the kernel's stack, LLVM would use gathers, which are slower.
        scratch = tables, totals, np.zeros(BLOCK, np.uint32)
        for first in range(begin, end, plan.group_size):
            last = min(first + plan.group_size, end)
            steps = plan.steps[plan.tree_steps[first] : plan.tree_steps[last]]
            program = steps, steps.view(np.int8), plan.values, plan.entries
            ends = first == begin, last == end
            stop_if_abandoned()
            _run_steps(ranking, ends, program, plan.tails, scratch, out, start, stop)

    cost = int(plan.cost(begin, end)) + 1
    share = max(-(-n_rows // (BLOCK * threads)), _SMALLEST_JOB // cost)
    block_bytes = table_size + 4 * plan.n_outputs * BLOCK
    largest = min(_MAX_TABLES, _TABLE_BYTES // block_bytes) if is_grouped else _LARGEST_JOB // cost
    run_blocks(job, n_rows, BLOCK * max(min(share, largest), 1), threads)


@inline
def _rank_rows(ranking: tuple[Any, ...], table: Array, first: int, n_rows: int) -> None:
    (cells, row_step, column_step), n_columns, features, thresholds = ranking
    for index in range(len(features)):
        low = (FIRST_RANKING + index) * BLOCK
        high, base = low + len(features) * BLOCK, index * thresholds.shape[1]
        feature, coarse = features[index], load(thresholds, base + 256, 16)
        cell = first * row_step + feature * column_step
        for row in range(n_rows):
            value = cells[U(cell)] if feature < n_columns else np.float32(np.nan)
            rank = 16 * count(coarse <= value)
            rank += count(load(thresholds, base + rank, 16) <= value) + LOWEST
            table[U(low + row)] = rank
            table[U(high + row)] = rank if value == value else HIGHEST
            cell += row_step


@inline
def _above(table: Array, at: int, limit: int) -> Any:
    return load(table, at, _BYTES) > limit


@inline
def _leaf(table: Array, at: int, limit: int, left: int) -> Any:
    """Number the leaves under a lowest split. Subtracting a mask is cheaper than choosing by it."""
    return full(_BYTES, np.int8(left)) - where(_above(table, at, limit), np.int8(-1), np.int8(0))


@inline
def _run_subtree(table: Array, step: Array, span: int) -> None:
    target = step[TARGET]
    # Read beforehand, since for all LLVM knows, a store to the table could change the step.
    a, b, c, d = step[LINES], step[LINES + 1], step[LINES + 2], step[LINES + 3]
    e, f, g = step[LINES + 4], step[LINES + 5], step[LINES + 6]
    limits = step[LIMITS], step[LIMITS + 1], step[LIMITS + 2]
    lower = step[LIMITS + 3], step[LIMITS + 4], step[LIMITS + 5], step[LIMITS + 6]
    leaves = step[LEAVES], step[LEAVES + 1], step[LEAVES + 2], step[LEAVES + 3]
    for row in range(0, span, _BYTES):
        left = where(
            _above(table, b + row, limits[1]),
            _leaf(table, e + row, lower[1], leaves[1]),
            _leaf(table, d + row, lower[0], leaves[0]),
        )
        right = where(
            _above(table, c + row, limits[2]),
            _leaf(table, g + row, lower[3], leaves[3]),
            _leaf(table, f + row, lower[2], leaves[2]),
        )
        store(table, target + row, where(_above(table, a + row, limits[0]), right, left))


@kernel
def _run_steps(
    ranking: tuple[Any, ...],
    ends: tuple[bool, bool],
    program: tuple[Array, ...],
    tails: Tails,
    scratch: tuple[Array, Array, Array],
    out: tuple[Array, int, int],
    start: int,
    stop: int,
) -> None:
    """Add the steps' trees to the margins of rows [start, stop), a block at a time.

    `ends` says whether the trees are the first group, and the last. `scratch` is the tables,
    (1 or blocks, lines * BLOCK) int8, each led by a line of -1; the totals, (likewise,
    outputs * BLOCK) float32; and each row's node in a tail, (BLOCK,) uint32. Lanes past the last
    row hold stale ranks, which still lead to some leaf.
    """
    margins, margin_row_step, margin_output_step = out
    steps, step_bytes, leaf_values, entries = program
    (is_first, is_last), (tables, all_totals, at) = ends, scratch
    powers = stack_array(16, np.int8)
    for bit in range(16):
        powers[bit] = 1 << (bit & 7)
    for first in range(start, stop, BLOCK):
        n_rows, block = min(BLOCK, stop - first), (first - start) // BLOCK % len(tables)
        table, totals = tables[block], all_totals[block]
        if is_first:
            _rank_rows(ranking, table, first, n_rows)
        for output in range(is_first * len(totals) // BLOCK):
            for row in range(n_rows):
                cell = (first + row) * margin_row_step + output * margin_output_step
                totals[U(output * BLOCK + row)] = margins[U(cell)]

        for index in range(len(steps)):
            step = steps[index]
            kind, target, line = step[KIND], step[TARGET], step[LINES]
            if kind == SUBTREE:
                _run_subtree(table, step, n_rows)
            elif kind == JOIN:
                limit = step[LIMITS]
                for row in range(0, n_rows, _BYTES):
                    left = load(table, target + row, _BYTES)
                    right = load(table, target + BLOCK + row, _BYTES)
                    store(table, target + row, where(_above(table, line + row, limit), right, left))
            elif kind == MATCH:
                members = load(step_bytes, 4 * (index * STEP_SIZE + MEMBERS), 16)
                bits, otherwise = load(powers, 0, 16), step[LINES + 1]
                for row in range(0, n_rows, 32):
                    ranks = load(table, line + row, 32)
                    is_member = (look_up(members, ranks) & look_up(bits, ranks >> 4)) != 0
                    earlier = load(table, otherwise + row, 32)
                    store(table, target + row, where(is_member, 0, earlier))
            elif kind == ADD:
                offset = step[LEAVES]
                for row in range(0, n_rows, _FLOATS):
                    values = gather(leaf_values, offset, table, target + row, _FLOATS)
                    store(totals, line + row, load(totals, line + row, _FLOATS) + values)
            elif kind == DESCEND:
                offset = step[LEAVES]
                for row in range(n_rows):
                    at[U(row)] = entries[U(offset + np.uint8(table[U(target + row)]))]
                for _ in range(step[PASSES]):
                    descend(tails, table, at, n_rows, step[HAS_SETS] != 0)
            else:
                offset = step[LEAVES]
                for row in range(n_rows):
                    totals[U(line + row)] += leaf_values[U(offset + at[U(row)])]

        for output in range(is_last * len(totals) // BLOCK):
            for row in range(n_rows):
                cell = (first + row) * margin_row_step + output * margin_output_step
                margins[U(cell)] = totals[U(output * BLOCK + row)]
