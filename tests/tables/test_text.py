"""Terms, vocabularies, topics and ridge regression, against plain Python and NumPy."""

import re
from collections import Counter
from itertools import pairwise

import numpy as np
import pytest

from gradwood.tables import infer_schema, open_source, read_table
from gradwood.tables.text import linear, terms
from gradwood.tables.text.vocabulary import Vocabulary
from gradwood.tables.values.arrow import texts

MASK = 2**64 - 1
PIECES = [*"abcé1 ,!-", "ไท", "水", "🙂", "ß", "  "]


def mix(key, value):
    x = (key + (value + 1) * 0x9E3779B97F4A7C15) & MASK
    x = ((x ^ x >> 30) * 0xBF58476D1CE4E5B9) & MASK
    x = ((x ^ x >> 27) * 0x94D049BB133111EB) & MASK
    return x ^ x >> 31


def folded(text):
    value = 0
    for character in text:
        value = (value * 0x100000001B3 + ord(character)) & MASK
    return value


def terms_by_the_docs(text):
    runs = r"[a-z0-9\x80-\u2e7f]+"
    words = [folded(it) for it in re.findall(rf"{runs}|[!#$%&+?@\u2e80-\U0010ffff]", text)]
    found = [(1, word) for word in words]
    found += [(2, (mix(0, a) + b) & MASK) for a, b in pairwise(words)]
    for word in (f" {it} " for it in re.findall(runs, text)):
        found += [(n, folded(word[i : i + n])) for n in (3, 4) for i in range(len(word) - n + 1)]
    return Counter(2 * (mix(kind, value) >> 33) + (kind > 2) for kind, value in found)


def random_texts(seed, count):
    rng = np.random.default_rng(seed)
    return ["".join(rng.choice(PIECES, rng.integers(25))) for _ in range(count)]


def dense(matrix):
    return matrix.times(np.eye(len(matrix.scales), -(-len(matrix.scales) // 8) * 8, dtype="f"))


@pytest.mark.parametrize("seed", range(3))
def test_terms_are_as_documented(seed, monkeypatch):
    monkeypatch.setattr(terms, "_BLOCK_BYTES", 100)
    written, found = ["", "a!" * 40, "!" * 50, *random_texts(seed, 200)], []
    for _, hashes, ends in terms.term_blocks(terms.cleaned(texts(written))):
        found += [Counter(part.tolist()) for part in np.split(hashes[: ends[-1]], ends[:-1])]
    assert found == list(map(terms_by_the_docs, written))


def test_case_form_and_punctuation_make_no_difference():
    spellings = ["Don't CAFÉ, １２", "don’t cafe\u0301。12", "don t\tcafé 12"]
    assert (
        len(
            {frozenset(terms_by_the_docs(it)) for it in terms.cleaned(texts(spellings)).to_pylist()}
        )
        == 1
    )


def test_a_vocabulary_has_the_terms_of_enough_rows():
    written, counts = random_texts(0, 60), np.arange(60) % 2 + 1
    rows = Counter()
    for text, count in zip(written, counts, strict=True):
        rows.update(dict.fromkeys(terms_by_the_docs(text), count))
    vocabulary = Vocabulary.of(texts(written), counts, 3)
    assert set(vocabulary.hashes.tolist()) == {term for term, count in rows.items() if count >= 3}
    has = [[term in terms_by_the_docs(text) for term in vocabulary.hashes] for text in written[:9]]
    expected = has * vocabulary.scales.T
    expected /= np.maximum(np.linalg.norm(expected, axis=1, keepdims=True), 1e-9)
    found = dense(vocabulary.matrix(texts(written[:9])))[:, : len(vocabulary)]
    np.testing.assert_allclose(found, expected, atol=1e-6)


def test_ridge_and_topics_agree_with_numpy():
    written, rng = texts(random_texts(1, 300)), np.random.default_rng(0)
    matrix = Vocabulary.of(written, np.ones(300, np.int64), 3).matrix(written)
    x = dense(matrix)[:, : len(matrix.scales)].astype(float)
    weights, y = rng.integers(3, size=(300, 8)).astype("f"), rng.normal(size=(300, 8)).astype("f")
    solved = linear.ridge(matrix, weights, weights * y, 1.0)
    for w, target, found in zip(weights.T, y.T, solved.T, strict=True):
        exact = np.linalg.solve((x.T * w) @ x + np.eye(x.shape[1]), x.T @ (w * target))
        assert np.linalg.norm(found - exact) < 0.05 * np.linalg.norm(exact)
    topics = linear.leading_topics(matrix, 16)
    np.testing.assert_allclose(topics.T @ topics, np.eye(16), atol=1e-5)
    best = np.square(np.linalg.svd(x, compute_uv=False)[:16]).sum()
    assert np.square(x @ topics).sum() > 0.95 * best


def kind_of(values, name="a", **options):
    with open_source({name: values, "x": range(len(values))}) as source:
        schema, _ = infer_schema(read_table(source), **options)
    return schema.columns[0]


def test_which_columns_are_text():
    rng, rows = np.random.default_rng(0), range(600)
    words = [a + b for a in ("ka", "lo", "mi", "nu", "pe") for b in ("rs", "tt", "vy", "wo")]
    titles = [" ".join(rng.choice(words, 3)) for _ in rows]
    assert kind_of(titles).kind == "text" and not kind_of(titles).categories
    assert kind_of(titles[:50] * 12).kind == "text" and kind_of(titles[:50] * 12).categories
    assert kind_of(["".join(rng.choice([*"山川水火木金土日月"], 9)) for _ in rows]).kind == "text"
    assert kind_of(titles[:25] * 120).kind == "categorical"
    assert kind_of(titles[:50] * 12, categorical=["a"]).kind == "categorical"
    assert kind_of([f"town {row % 50}" for row in rows]).kind == "categorical"
    assert (
        kind_of([f"{words[row % 20]}.{row}@{words[row % 7]}.example" for row in rows]).kind
        == "ignored"
    )
    assert kind_of([it.replace(" ", "_") for it in titles], "order id").kind == "ignored"
    assert kind_of(titles, "key features").kind == "text"
    assert kind_of([str(it.split()) for it in titles]).kind == "text"
    assert kind_of([it.replace(" ", "ा ") for it in titles]).kind == "text"
    assert kind_of([f"ref{row}" for row in range(2500)] + titles * 9).kind == "text"
    assert kind_of(["no comment"] * 50, text=["a"]).kind == "ignored"
    assert kind_of([f"{words[row % 20]}{row}" for row in rows], text=["a"]).kind == "text"
    assert kind_of(titles, text=["a"], categorical=["a"], min_level_rows=1).categories
