"""The terms that enough rows have, and texts as a sparse matrix of them."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from gradwood.runtime.arrays import Array, U
from gradwood.runtime.kernels.jit import inline, kernel
from gradwood.runtime.kernels.vectors import full, load, store
from gradwood.tables.text.terms import term_blocks
from gradwood.tables.values.arrow import Arrow

LANES = 8  # dense matrices have a multiple of so many columns
MAX_TERMS = 2**16 - 1
_MAX_SLOTS = 2**22  # once most are taken, terms that first appear later are not counted
_RUN_WEIGHT = 0.5  # a word has many runs of characters, which would drown it


class TermMatrix(NamedTuple):
    """A row for each text, of unit length: `scales[term] * lengths[row]` for each of its terms."""

    terms: Array  # uint16
    ends: Array  # (rows,) int64
    scales: Array  # (n_terms, 1) float32
    lengths: Array  # (rows, 1) float32, inverted

    def times(self, dense: Array) -> Array:
        """Return the product with (n_terms, width). A row's bits never depend on other rows."""
        return self.summed(dense * self.scales)

    def summed(self, scaled: Array) -> Array:
        """Return the same product, given the dense matrix times `scales`."""
        out = np.empty((len(self.ends), scaled.shape[1]), np.float32)
        _add_by_row(self.terms, self.ends, scaled, out)
        return np.multiply(out, self.lengths, out=out)

    def transposed_times(self, dense: Array) -> Array:
        out = np.zeros((len(self.scales), dense.shape[1]), np.float32)
        _add_by_term(self.terms, self.ends, np.multiply(dense, self.lengths, order="C"), out)
        return np.multiply(out, self.scales, out=out)


class Vocabulary:
    """`hashes` name the terms, and `scales` are their inverse document frequencies."""

    def __init__(self, hashes: Array, scales: Array) -> None:
        self.hashes, self.scales = hashes.copy(), scales.astype(np.float32)[:, None]
        self._squares = padded(np.square(self.scales))
        # Counted as texts of one term each, with these weights, each has its number from 1.
        numbers, self._slots = np.arange(1, len(hashes) + 1), _empty_slots(2 * len(hashes))
        _count(self.hashes, numbers, numbers, 1, self._slots, len(hashes))

    @classmethod
    def of(cls, texts: Arrow, counts: Array, min_rows: int) -> "Vocabulary":
        """Keep the commonest terms of distinct, cleaned texts, which have so many rows each."""
        slots = _empty_slots(min(_MAX_SLOTS // 2, 4 * texts.nbytes))
        room = 3 * len(slots) // 4
        for span, hashes, ends in term_blocks(texts):
            room = _count(hashes, ends, counts[span], span.start + 1, slots, room)
        hashes, rows, _ = slots[slots[:, 1] >= min_rows].T
        kept = np.lexsort((hashes, ~rows))[:MAX_TERMS]
        scales = 1 + np.log((1 + counts.sum()) / (1.0 + rows[kept]))
        scales *= np.where(hashes[kept] % 2, _RUN_WEIGHT, 1)
        return cls(hashes[kept], scales.astype(np.float16))

    def __len__(self) -> int:
        return len(self.hashes)

    def blocks(self, texts: Arrow) -> Iterator[tuple[slice, TermMatrix]]:
        """Yield some of the cleaned texts at a time, so that memory is bounded."""
        for span, hashes, ends in term_blocks(texts):
            terms, seen = np.empty(ends[-1], np.uint16), np.full(len(self), -1, np.int32)
            _look_up(hashes, ends, self._slots, seen, terms)
            yield span, self._matrix(terms[: ends[-1]].copy(), ends)

    def matrix(self, texts: Arrow) -> TermMatrix:
        terms, ends, start = [np.empty(0, np.uint16)], [np.empty(0, np.int64)], 0
        for _, block in self.blocks(texts):
            terms.append(block.terms)
            ends.append(block.ends + start)
            start += len(block.terms)
        return self._matrix(np.concatenate(terms), np.concatenate(ends))

    def _matrix(self, terms: Array, ends: Array) -> TermMatrix:
        plain = TermMatrix(terms, ends, self.scales, np.ones((1, 1), np.float32))
        lengths = np.sqrt(plain.summed(self._squares)[:, :1])
        return plain._replace(lengths=1 / np.where(lengths > 0, lengths, np.float32(1)))


def padded(dense: Array) -> Array:
    """Return a float32 copy with a multiple of LANES columns."""
    wide = np.zeros((len(dense), -(-dense.shape[1] // LANES) * LANES), np.float32)
    wide[:, : dense.shape[1]] = dense
    return wide


def _empty_slots(n_terms: int) -> Array:
    """Return a hash table. A slot has a hash, a count, and the number of the last text counted."""
    return np.zeros((2 ** max(4, n_terms.bit_length()), 3), np.uint32)


@inline
def _slot_of(slots: Array, term: int) -> int:
    mask = U(len(slots) - 1)
    slot = U(term) >> U(1) & mask
    while slots[slot, 1] and slots[slot, 0] != term:
        slot = (slot + U(1)) & mask
    return slot


@kernel
def _count(hashes: Array, ends: Array, weights: Array, first: int, slots: Array, room: int) -> int:
    """Add each text's weight once to each of its terms. Return the room that is left."""
    for row in range(len(ends)):
        for at in range(ends[row - 1] if row else 0, ends[row]):
            slot = slots[_slot_of(slots, hashes[at])]
            if slot[2] != first + row and (slot[1] or room):
                room -= slot[1] == 0
                slot[0], slot[1], slot[2] = hashes[at], slot[1] + weights[row], first + row
    return room


@kernel
def _look_up(hashes: Array, ends: Array, slots: Array, seen: Array, out: Array) -> None:
    """Write each text's known terms, once each, and move its end to match."""
    start = count = 0
    for row in range(len(ends)):
        for at in range(start, ends[row]):
            term = np.int64(slots[_slot_of(slots, hashes[at]), 1]) - 1
            if term >= 0 and seen[term] != row:
                seen[term], out[count], count = row, term, count + 1
        start, ends[row] = ends[row], count


@kernel
def _add_by_row(terms: Array, ends: Array, dense: Array, out: Array) -> None:
    width = dense.shape[1]
    for row in range(len(ends)):
        for lane in range(0, width, LANES):
            total = full(LANES, np.float32(0))
            for at in range(U(ends[row - 1] if row else 0), U(ends[row])):
                total = total + load(dense, terms[at] * width + lane, LANES)
            store(out, row * width + lane, total)


@kernel
def _add_by_term(terms: Array, ends: Array, dense: Array, out: Array) -> None:
    width = dense.shape[1]
    for row in range(len(ends)):
        for lane in range(0, width, LANES):
            added = load(dense, row * width + lane, LANES)
            for at in range(U(ends[row - 1] if row else 0), U(ends[row])):
                place = terms[at] * width + lane
                store(out, place, load(out, place, LANES) + added)
