"""Share the rows of several nodes among the blocks of one launch."""

import numpy as np

from gradwood.runtime.arrays import Array
from gradwood.trees.cuda.compiling import device_function

#: A node's rows are order[side, begin:end], and the blocks from `first_block` on take them.
SPAN = np.dtype([(name, np.int64) for name in ("side", "begin", "end", "first_block")], align=True)


def assign_blocks(spans: Array, sides: Array, ends: Array, block_rows: int) -> int:
    """Fill the first spans from (n, 2) ends, and return how many blocks they need."""
    used = spans[: len(ends)]
    used["side"], used["begin"], used["end"] = sides, ends[:, 0], ends[:, 1]
    blocks = (used["end"] - used["begin"] + block_rows - 1) // block_rows
    used["first_block"] = np.cumsum(blocks) - blocks
    return int(blocks.sum())


@device_function
def block_range(spans: Array, count: int, block: int, block_rows: int) -> tuple[int, int, int]:
    """Return which of the first `count` spans a block works on, and where it begins and ends."""
    at = 0
    while count > 1:
        half = count >> 1
        count -= half
        at += half if spans[at + half].first_block <= block else 0
    begin = spans[at].begin + (block - spans[at].first_block) * block_rows
    return at, begin, min(begin + block_rows, spans[at].end)
