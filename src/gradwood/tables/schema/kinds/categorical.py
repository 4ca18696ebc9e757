"""A column of categories: one categorical feature or, if they are ordered, their ranks."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any, Self

import numpy as np
from msgspec import Meta

from gradwood.runtime.arrays import Array
from gradwood.tables.convert.matching import codes_of
from gradwood.tables.schema import categories, id_detection
from gradwood.tables.schema.column import (
    CONSTANT,
    EMPTY,
    Column,
    Feature,
    FeatureAxis,
    InferenceContext,
    UnusableColumn,
)
from gradwood.tables.schema.drift import Drift, Shift
from gradwood.tables.store.column_scan import ColumnScan
from gradwood.tables.store.distinct_count import of_text
from gradwood.tables.values import compute as pc
from gradwood.tables.values.arrow import MISSING, Arrow, flags, texts
from gradwood.tables.values.wording import counted, listed

_MAX_DISTINCT = 2**24  # past this, the sketch cannot tell which are the commonest
_SHORT_SCALE = 32  # levels; a longer list may have been made from other rows' names


@dataclass(frozen=True, kw_only=True)
class CategoricalColumn(Column):
    kind = "categorical"

    ranks: tuple[Annotated[int, Meta(ge=0, lt=2**31)], ...] = ()  # of ordered categories
    bucket: bool = False  # whether any other category takes the next code, or else is missing
    rare: int = 0  # rows in training whose categories were too rare to keep
    #: Of new rows like training's, the share that would have no known category.
    unseen_share: Annotated[float, Meta(ge=0, le=1)] = 0.0

    def __post_init__(self) -> None:
        if len(self.ranks) not in (0, len(self.categories)):
            raise ValueError("a column's 'ranks' do not fit its categories")

    @classmethod
    def infer(cls, context: InferenceContext, forced: bool = False) -> Self:
        """A column that the user has `forced` to be categories is no identifier, and unordered."""
        scan, min_rows, limit = context.scan, context.min_level_rows, categories.MAX_CATEGORIES
        keys = categories.keys_for(scan)
        levels = scan.distinct(limit + 1, keys)
        n_values = scan.count(lambda cells: flags(pc.is_valid(keys(cells))))
        missing = scan.table.total - n_values
        if n_values == 0 or (len(levels) == 1 and not missing):
            raise UnusableColumn(CONSTANT if n_values else EMPTY)
        n_distinct: float = len(levels)
        if too_many := n_distinct > limit:
            n_distinct = scan.sketch(lambda cells: of_text(keys(cells).drop_null())).n_distinct
        if not forced:
            id_detection.check_text(scan.name, levels, n_distinct / n_values, n_values)
        if n_distinct > _MAX_DISTINCT:
            raise UnusableColumn(f"it has more than {_MAX_DISTINCT:,} categories")

        scale = None if forced or too_many else categories.declared_order(scan)
        if scale is not None:
            levels = scale
        else:
            levels = (scan.commonest(keys, limit) if too_many else levels).sort()
        counts, respelled = scan.count_each(keys, levels), 0
        if scan.form == "text":
            levels, counts, respelled = categories.merge_spellings(levels, counts)
        kept = counts >= min_rows
        if scale is not None and (len(scale) <= _SHORT_SCALE or kept[counts > 0].all()):
            kept |= counts == 0  # these names come from the declaration alone
        if not counts[kept].any():
            raise UnusableColumn(f"it has no category with {min_rows:,} rows or more")

        known, rare = levels.filter(kept), 0
        if scan.form == "text" and (note := categories.spelling_note(known, respelled)):
            context.note(note)
        if min_rows > 1 and (too_many or not kept.all()):
            rare = scan.count(
                lambda cells: np.isnan(codes_of(cells, known)) & cells.distinct.present()
            )
        bucket = scale is None and rare >= min_rows
        if too_many and kept.all():
            context.note(
                f"has more than {limit:,} categories. That many of the commonest are kept, and the "
                f"rest count as {'rare' if bucket else 'missing'}."
            )
        # Left out of training, a row of a level that was only just kept would have been unseen too.
        unseen = rare + int(counts[counts == min_rows].sum()) if rare else 0
        return cls(
            scan.name,
            missing=missing,
            categories=tuple(known.to_pylist()),
            ranks=() if scale is None else tuple(np.flatnonzero(kept).tolist()),
            bucket=bucket,
            rare=rare,
            unseen_share=round(unseen / scan.table.total, 4),
        )

    @cached_property
    def features(self) -> tuple[Feature, ...]:
        if self.ranks:
            return (Feature(self.name, self.name),)
        placeholder = "(rare)"
        while placeholder in self.categories:
            placeholder = f"({placeholder})"
        levels = (*self.categories, placeholder) if self.bucket else self.categories
        return (Feature(self.name, self.name, True, levels, self.bucket),)

    @cached_property
    def _known(self) -> Arrow:
        return texts(self.categories)

    def encode(self, piece: ColumnScan, out: Array, drift: Drift | None) -> None:
        cells = piece.cells
        codes, present = codes_of(cells, self._known, self.version < 2), cells.distinct.present()
        unknown = np.isnan(codes)
        if drift is not None:
            self._check_empty(drift, not present.any() and bool(unknown.all()))
            if (unseen := unknown & present).any():
                message = (
                    "has categories unseen in training, such as $examples, in $count of $total; "
                    f"they count as {'its rare ones' if self.bucket else 'missing'}."
                )
                drift.count_cells(Shift(1, self.name, message, self.unseen_share), cells, unseen)
        if self.ranks:
            codes = np.array([*self.ranks, np.nan])[np.where(unknown, -1, codes).astype(np.intp)]
        elif self.bucket:
            codes = np.where(unknown & present, len(self.categories), codes)
        out[:, 0] = codes.astype(np.float32)[cells.distinct.rows]

    def value_encoder(self) -> Callable[[Any], float | None] | None:
        codes = dict(zip(self.categories, self.ranks or range(len(self.categories)), strict=True))
        for spelling in MISSING:
            codes.pop(spelling, None)

        def encode(value: Any) -> float | None:
            if type(value) is str:
                return codes.get(value)
            if type(value) in (int, bool):
                return codes.get(str(value).lower())
            return math.nan if value is None or (type(value) is float and value != value) else None

        return encode

    def describe(self) -> str:
        count, order = len(self.categories), " in order" if self.ranks else ""
        fate = "in one bucket" if self.bucket else "counted as missing"
        return self._description(
            f"{count:,} categor{'y' if count == 1 else 'ies'}{order}: {listed(self.categories, 4)}",
            self.rare and f"{counted(self.rare, 'row')} with rare ones, {fate}",
        )

    def axis(self, feature: Feature) -> FeatureAxis:
        if not self.ranks:
            return super().axis(feature)
        names = dict(zip(self.ranks, self.categories, strict=True))
        return FeatureAxis(levels=[names.get(rank, "") for rank in range(max(names) + 1)])

    @property
    def drops_values(self) -> bool:
        return self.rare > 0
