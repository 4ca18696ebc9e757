"""A column of text: its length, first number, topics and scores; and its category, if it recurs."""

from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Annotated, Any, Self

import msgspec
import numpy as np
import pyarrow as pa

from gradwood.runtime.arrays import Array
from gradwood.tables.schema import column as base
from gradwood.tables.schema.drift import Drift
from gradwood.tables.schema.kinds.categorical import CategoricalColumn
from gradwood.tables.schema.text_detection import holds_text
from gradwood.tables.store.column_scan import ColumnScan
from gradwood.tables.text.linear import leading_topics
from gradwood.tables.text.sample import sample_texts
from gradwood.tables.text.terms import cleaned
from gradwood.tables.text.vocabulary import MAX_TERMS, Vocabulary, padded
from gradwood.tables.values import compute as pc
from gradwood.tables.values.arrow import Arrow, floats
from gradwood.tables.values.wording import counted

_TOPICS, _TOPIC_TEXTS = 16, 20_000
_NUMBER = r"(?P<number>[0-9]{1,15}(?:\.[0-9]{1,15})?)"
_Count = Annotated[int, msgspec.Meta(ge=0, le=1000)]


@dataclass(frozen=True, kw_only=True)
class TextColumn(CategoricalColumn):
    """It has no category feature if it has no `categories`.

    terms    uint32: their hashes
    vectors  float16, a row for each term: its scale, and its weight in each topic and each score
    words    those that move a score most: each with that score's number, and how far
    """

    kind = "text"
    needs_text = True
    drops_values = True

    has_number: bool = False
    n_topics: _Count = 0
    n_scores: _Count = 0
    words: tuple[tuple[str, _Count, base.Finite], ...] = ()
    terms: bytes = b""
    vectors: bytes = b""

    def __post_init__(self) -> None:
        super().__post_init__()
        n_terms, width = len(self.terms) / 4, 1 + self.n_topics + self.n_scores
        is_whole = n_terms % 1 == 0 and len(self.vectors) == 2 * n_terms * width
        if not (is_whole and n_terms <= MAX_TERMS and np.isfinite(self._table).all()):
            raise ValueError("a column's 'vectors' do not fit its terms")
        if len(np.unique(np.frombuffer(self.terms, "<u4"))) < n_terms:
            raise ValueError("a column's 'terms' repeat")

    @classmethod
    def infer(cls, context: base.InferenceContext, forced: bool = False) -> Self | None:  # type: ignore[override]
        scan = context.scan
        if not (forced or (context.reads_text and holds_text(scan))):
            return None
        sample = sample_texts(scan)
        missing = scan.table.total - scan.count(lambda cells: cells.distinct.present())
        if len(sample.texts) <= (not missing):
            raise base.UnusableColumn(base.CONSTANT if len(sample.texts) else base.EMPTY)
        vocabulary = Vocabulary.of(sample.texts, sample.counts(), max(2, context.min_level_rows))
        if not len(vocabulary):
            if forced:
                raise base.UnusableColumn("it has no word that several rows share")
            return None
        spread = sample.texts[:: -(-len(sample.texts) // _TOPIC_TEXTS)]
        n_topics = min(_TOPICS, len(spread) // 4, len(vocabulary))
        topics = leading_topics(vocabulary.matrix(spread), _TOPICS)[:, :n_topics]
        table = np.hstack([vocabulary.scales, topics * vocabulary.scales]).astype("<f2")
        # Processors differ in the last bit of a logarithm.
        vectors = scan.table.workers.from_first(table.tobytes())
        fields: dict[str, Any] = {"name": scan.name, "missing": missing}
        with suppress(base.UnusableColumn):
            fields = vars(replace(CategoricalColumn.infer(context, context.is_category), ranks=()))
        return cls(
            **fields,
            has_number=bool(np.isfinite(_first_numbers(spread)).mean() > 0.25),
            n_topics=n_topics,
            terms=vocabulary.hashes.astype("<u4").tobytes(),
            vectors=vectors,
        )

    def with_scores(self, weights: Array) -> Self:
        """Return the column with a score for each column of (terms, scores) weights."""
        scaled = (weights * self.vocabulary.scales).astype("<f2")
        table = np.hstack([self._table[:, : 1 + self.n_topics], scaled])
        return replace(self, n_scores=weights.shape[1], vectors=table.tobytes())

    @property
    def _table(self) -> Array:
        return np.frombuffer(self.vectors, "<f2").reshape(-1, 1 + self.n_topics + self.n_scores)

    @cached_property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary(np.frombuffer(self.terms, "<u4"), self._table[:, 0])

    @cached_property
    def _weights(self) -> Array:
        return padded(self._table[:, 1:])

    @cached_property
    def features(self) -> tuple[base.Feature, ...]:
        parts = ["length", *["number"] * self.has_number]
        parts += [f"topic{k}" for k in range(self.n_topics)]
        parts += [f"score{k}" for k in range(self.n_scores)]
        of_text = (base.Feature(f"{self.name}.{part}", self.name, text_part=part) for part in parts)
        return (*(super().features if self.categories else ()), *of_text)

    def encode(self, piece: ColumnScan, out: Array, drift: Drift | None) -> None:
        distinct = piece.cells.distinct
        if self.categories:  # new texts are to be expected, so they are no drift
            super().encode(piece, out[:, :1], None)
            out = out[:, 1:]
        if drift is not None:
            self._check_empty(drift, not distinct.present().any())
        texts = cleaned(distinct.text)
        values = np.empty((out.shape[1], len(texts)), np.float32)
        values[0] = floats(pc.utf8_length(texts))
        if self.has_number:
            values[1] = _first_numbers(texts)
        for span, block in self.vocabulary.blocks(texts):
            sums = block.summed(self._weights)
            values[1 + self.has_number :, span] = sums[:, : self.n_topics + self.n_scores].T
        values[:, ~distinct.present()] = np.nan
        for at, by_text in enumerate(values):
            out[:, at] = by_text[distinct.rows]

    def value_encoder(self) -> None:
        return None

    def describe(self) -> str:
        return self._description(
            f"text, with {counted(len(self.terms) // 4, 'term')}",
            self.categories and f"also {len(self.categories):,} categories",
        )

    def axis(self, feature: base.Feature) -> base.FeatureAxis:
        if not (part := feature.text_part):
            return super().axis(feature)
        titles = {"length": "characters", "number": "first number"}
        return base.FeatureAxis(
            titles.get(part, "topic" if feature.is_topic else "its words' score")
        )


def _first_numbers(texts: Arrow) -> Array:
    return floats(pc.struct_field(pc.extract_regex(texts, _NUMBER), "number").cast(pa.float64()))
