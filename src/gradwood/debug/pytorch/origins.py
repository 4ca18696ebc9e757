"""Where each NaN and Inf in memory came from."""

import itertools
import weakref
from dataclasses import dataclass, field
from enum import Enum
from typing import NamedTuple

import torch
from torch import Tensor

from gradwood.debug.record.blame import Blame
from gradwood.debug.record.scan import NAN, NEGATIVE_INF, POSITIVE_INF, floats, scan
from gradwood.debug.torch_internals import has_storage

# Positions among a storage's origins are bytes.
MAX_ORIGINS = 100

next_serial = itertools.count().__next__


class Cause(Enum):
    FAULT = "computed from good values"
    DATA = "came from outside"
    UNINITIALISED = "memory that nothing wrote"
    MASK = "an infinity written on purpose"


_WEIGHT = {Cause.FAULT: 2, Cause.DATA: 1, Cause.UNINITIALISED: 1, Cause.MASK: 0}


@dataclass(eq=False, slots=True)
class Origin:
    kind: Cause
    birth: Blame | None = None  # None for a value from outside, until something computes with it
    unless: Cause | None = None  # a presumed mask's cause, if it is not used as a mask after all
    scaled: bool = False  # born under loss scaling, where overflow is routine
    in_gradient: bool = False
    in_graph: bool = False  # it has been in a result that a backward pass could start from
    summed: bool = False  # many values that held it have become one, as in a loss
    serial: int = field(default_factory=next_serial)

    def rank(self) -> tuple[int, bool, int]:
        """When several origins meet, the result inherits the one of highest rank."""
        return _WEIGHT[self.kind], self.unless is not None, -self.serial


class Taint(NamedTuple):
    """One origin for all non-finite elements, or several and each element's position in them."""

    origins: tuple[Origin, ...]
    positions: Tensor | None = None

    def among(self, chosen: Tensor) -> "Taint":
        """Without the origins that no chosen element has."""
        if self.positions is None:
            return self
        present = self.positions[chosen].unique()
        origins = tuple(self.origins[position] for position in present.tolist())
        if len(origins) <= 1:
            return Taint(origins)
        return Taint(origins, torch.bucketize(self.positions.contiguous(), present[:-1]).byte())


class BadInput(NamedTuple):
    """A non-finite input of an operation."""

    value: Tensor
    flags: int
    taint: Taint

    def leading(self) -> tuple[bool, Origin]:
        """The top-ranked origin, and whether it shows as NaN or +Inf: -Inf is often harmless."""
        if self.flags != NEGATIVE_INF:
            taint = self.taint
            if taint.positions is not None:
                taint = taint.among(self.value.isnan() | self.value.isposinf())
            origin = max(taint.origins, key=Origin.rank)
            if origin.kind is not Cause.MASK:
                return True, origin
        return False, max(self.taint.origins, key=Origin.rank)


class _Record(NamedTuple):
    taint: Taint  # positions run over the whole storage
    item_size: int


class TaintMap:
    """Each storage's taint. Only non-finite elements count, so a taint never goes stale."""

    def __init__(self) -> None:
        self._records: weakref.WeakKeyDictionary[torch.UntypedStorage, _Record] = (
            weakref.WeakKeyDictionary()
        )
        self._finite: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    def is_known_finite(self, tensor: Tensor) -> bool:
        """Whether it was scanned as finite, and no operation has written NaN or Inf since."""
        return has_storage(tensor) and tensor.untyped_storage() in self._finite

    def mark_finite(self, tensor: Tensor) -> None:
        if floats(tensor) is tensor and tensor.nbytes >= tensor.untyped_storage().nbytes():
            self._finite.add(tensor.untyped_storage())

    def knows(self, tensor: Tensor) -> bool:
        values = floats(tensor)
        return values is not None and values.untyped_storage() in self._records

    def source(self, tensor: Tensor, assigned: bool = False) -> BadInput | None:
        """Scan a tensor, and if it is not finite say why. `assigned`: it is `v` in `x[i] = v`."""
        flags = scan(tensor)
        if not flags:
            return None
        values = floats(tensor)
        assert values is not None
        record = self._records.get(values.untyped_storage())
        if values.element_size() == 1:  # float8 supports next to no operations
            values = values.float()
        taint = None
        if record is not None:
            taint = record.taint
            if taint.positions is not None and _fits(record, values):
                taint = Taint(taint.origins, _view(taint.positions, values))
                taint = taint.among(~values.isfinite())
            elif taint.positions is not None:
                taint = Taint((max(taint.origins, key=Origin.rank),))
            if flags & NAN and all(origin.kind is Cause.MASK for origin in taint.origins):
                taint = None  # changed behind PyTorch's back
        taint = taint or Taint((_external_origin(tensor, values, flags, assigned),))
        return BadInput(values, flags, taint)

    def record(self, tensor: Tensor, taint: Taint) -> None:
        values = floats(tensor)
        if values is None:
            return
        storage, item_size = values.untyped_storage(), values.element_size()
        self._finite.discard(storage)
        size = storage.nbytes() // item_size
        old = None if values.numel() >= size else self._records.get(storage)
        kept = old.taint.origins if old else ()
        origins = (*kept, *(origin for origin in taint.origins if origin not in kept))
        if len(origins) == 1 or len(origins) > MAX_ORIGINS:
            self._records[storage] = _Record(Taint((max(origins, key=Origin.rank),)), item_size)
            return
        if old and old.taint.positions is not None and _fits(old, values):
            positions = old.taint.positions
        else:
            positions = values.new_zeros(size, dtype=torch.uint8)
        table = positions.new_tensor([origins.index(origin) for origin in taint.origins])
        written = table[0] if taint.positions is None else table[taint.positions.long()]
        _view(positions, values).copy_(written)
        self._records[storage] = _Record(Taint(origins, positions), item_size)

    def clear(self, tensor: Tensor) -> None:
        """Note that a tensor was overwritten with finite values."""
        values = floats(tensor)
        if values is not None and values.nbytes >= (storage := values.untyped_storage()).nbytes():
            self._records.pop(storage, None)


def _fits(record: _Record, values: Tensor) -> bool:
    """False if the storage has been resized or read as another type since it was marked."""
    assert record.taint.positions is not None
    marked = len(record.taint.positions) * record.item_size
    return record.item_size == values.element_size() and marked == values.untyped_storage().nbytes()


def _view(positions: Tensor, like: Tensor) -> Tensor:
    return positions.as_strided(like.shape, like.stride(), like.storage_offset())


def _external_origin(tensor: Tensor, values: Tensor, flags: int, assigned: bool) -> Origin:
    """Guess from its values the cause in a tensor that no traced operation made."""
    if flags in (NEGATIVE_INF, POSITIVE_INF):
        only_infinities_and_zeros = not values.nan_to_num(0, 0, 0).any()
        if flags == NEGATIVE_INF:
            certain = only_infinities_and_zeros or tensor.requires_grad
            return Origin(Cause.MASK, unless=None if certain else Cause.DATA)
        if only_infinities_and_zeros and not assigned:  # the start of a running minimum
            return Origin(Cause.MASK, unless=Cause.DATA)
    return Origin(Cause.DATA)
