"""Margins for large dense batches, by the steps of a `SimdPlan`."""

from typing import Any

import numpy as np

from gradwood.matrix.dense import flat_cells
from gradwood.runtime.arrays import Array, U, aligned_zeros
from gradwood.runtime.kernels.intrinsics import stack_array
from gradwood.runtime.kernels.jit import inline, kernel
from gradwood.runtime.kernels.vectors import count, full, gather, load, look_up, store, where
from gradwood.runtime.threads import run_blocks
from gradwood.trees.predict.simd_plan import (
    BLOCK,
    HIGHEST,
    JOIN,
    KIND,
    LEAVES,
    LIMITS,
    LINES,
    LOWEST,
    MATCH,
    MEMBERS,
    STEP_SIZE,
    SUBTREE,
    TARGET,
    SimdPlan,
)

#: Bytes in a vector, and floats in one.
_BYTES, _FLOATS = 64, 8
#: Steps times blocks that one call may do before it returns to Python, which handles Ctrl-C.
_SMALLEST_JOB, _LARGEST_JOB = 3_000, 100_000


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
    steps = plan.steps[plan.tree_steps[begin] : plan.tree_steps[end]]
    program = steps, steps.view(np.int8), plan.features, plan.thresholds, plan.leaf_values
    n_lines = plan.first_ranking + 2 * len(plan.features)

    def job(start: int, stop: int) -> None:
        table = aligned_zeros((n_lines * BLOCK,), np.int8)  # so no vector straddles cache lines
        totals = aligned_zeros((plan.n_outputs * BLOCK,), np.float32)
        table[:BLOCK] = -1
        _run_steps(cells, n_columns, program, plan.first_ranking, table, totals, out, start, stop)

    cost = len(steps) + 40 * len(plan.features) + 1  # a ranking takes as long as forty steps
    share = max(-(-n_rows // (BLOCK * threads)), _SMALLEST_JOB // cost)
    run_blocks(job, n_rows, BLOCK * max(min(share, _LARGEST_JOB // cost), 1), threads)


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
    x: tuple[Array, int, int],
    n_columns: int,
    program: tuple[Array, ...],
    first_ranking: int,
    table: Array,
    totals: Array,
    out: tuple[Array, int, int],
    start: int,
    stop: int,
) -> None:
    """Add the steps' trees to the margins of rows [start, stop), a block at a time.

    `table` (lines * BLOCK,) int8 starts with a line of -1; it and `totals` (outputs * BLOCK,) are
    otherwise scratch. Lanes past the last row hold stale ranks, which still lead to some leaf.
    """
    (cells, row_step, column_step), (margins, margin_row_step, margin_output_step) = x, out
    steps, step_bytes, features, thresholds, leaf_values = program
    powers = stack_array(16, np.int8)
    for bit in range(16):
        powers[bit] = 1 << (bit & 7)
    for first in range(start, stop, BLOCK):
        n_rows = min(BLOCK, stop - first)
        for ranking in range(len(features)):
            low = (first_ranking + ranking) * BLOCK
            high, base = low + len(features) * BLOCK, ranking * thresholds.shape[1]
            feature, coarse = features[ranking], load(thresholds, base + 256, 16)
            cell = first * row_step + feature * column_step
            for row in range(n_rows):
                value = cells[U(cell)] if feature < n_columns else np.float32(np.nan)
                rank = 16 * count(coarse <= value)
                rank += count(load(thresholds, base + rank, 16) <= value) + LOWEST
                table[U(low + row)] = rank
                table[U(high + row)] = rank if value == value else HIGHEST
                cell += row_step
        for output in range(len(totals) // BLOCK):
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
            else:
                offset = step[LEAVES]
                for row in range(0, n_rows, _FLOATS):
                    values = gather(leaf_values, offset, table, target + row, _FLOATS)
                    store(totals, line + row, load(totals, line + row, _FLOATS) + values)

        for output in range(len(totals) // BLOCK):
            for row in range(n_rows):
                cell = (first + row) * margin_row_step + output * margin_output_step
                margins[U(cell)] = totals[U(output * BLOCK + row)]
