"""Turns each column into features, or says why not. Features do not depend on a column's unit."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from sklearn.decomposition import TruncatedSVD
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.pipeline import make_union

from bisweep.errors import UsageError
from bisweep.labels.encoding.cells import is_text, numbers, vectors, words
from bisweep.labels.reading.table import InputTable, some

MOST_CATEGORIES, DIRECTIONS, LONGEST_TEXT, FIT_TEXTS = 100, 512, 2000, 10_000
#: Up to this many distinct values, a mix of numbers and words ("1", "2", "3+") is a set of categories.
FEW_VALUES = 12
#: A number spans 1. At full height, one change of category would outweigh any change in a number.
CATEGORY_HEIGHT = 0.35
_ID_WORDS = r"(^|[\W_])(id|uuid|guid)|^(idx|index|key|row|nr|no\.?|#|unnamed: \d+|__index_level_\d+__)"
_ID_NAME = re.compile(rf"(?i:{_ID_WORDS})$|[a-z]I[dD]$")
#: A space, or a character outside ASCII, since some scripts have no spaces.
_PROSE = re.compile(r"[^!-~]")
_ISO_DATE = re.compile(r"\d{4}[-/]\d\d[-/]\d\d([t ].*)?")
_OTHER_DATE = re.compile(r"\d\d?([-/.]\d\d?[-/.]|[ -][a-z]{3,9}[ -])\d{2,4}( .*)?")


@dataclass(frozen=True)
class Column:
    """What became of one column."""

    name: str
    #: "number", "category", "text", "embedding", "date", "identifier" or "left out". The last two are unused.
    use: str
    detail: str = ""
    filled: int = 0


Encoded = tuple[Column, np.ndarray | None]


def encode_column(tables: list, key: str, marks: list, missing: frozenset, forced: str) -> Encoded:
    """The column's features for the rows of all tables. `forced` is the option that names it, if any."""
    name, parts = tables[0].name(key), [table.column(key) for table in tables]
    lists = [vectors(part) for part in parts]
    if all(part is not None for part in lists):
        return _embedding(name, tables, pa.concat_arrays(lists))
    if any(pa.types.is_temporal(part.type) for part in parts):
        parts = [part.cast(pa.string()) for part in parts]
    for part in parts:
        if not (is_text(part) or pa.types.is_primitive(part.type) or pa.types.is_decimal(part.type)):
            return Column(name, "left out", f"values of type {part.type}"), None
    named_as_id = not forced and bool(_ID_NAME.search(name))
    is_boolean = any(pa.types.is_boolean(part.type) for part in parts)
    if forced in ("categorical", "text") or named_as_id or is_boolean:
        return _words(name, parts, forced, as_id=named_as_id)

    floats, bad, units = zip(*map(numbers, parts, marks, [missing] * len(parts)), strict=True)
    values, unreadable, unit = np.concatenate(floats), np.concatenate(bad), max(units)
    present = ~np.isnan(values)
    if not forced and present.sum() < unreadable.sum():
        return _words(name, parts)
    is_few = not forced and (unreadable.any() or unit) and len(set(words(parts))) <= FEW_VALUES
    if unreadable.any():
        table, cells, flags = next(found for found in zip(tables, parts, bad, strict=True) if found[2].any())
        where, value = table.where(int(flags.argmax())), some([cells[flags.argmax()].as_py()])
        # A word that stands once in a file is a stray, however few the numbers are.
        if is_few and max(map(np.sum, bad)) > 1:
            column, block = _words(name, parts)
            return replace(column, detail=f"{column.detail}; {value} in {where}, is no number"), block
        raise UsageError(
            f"{where}: column {name!r} holds numbers, but {value} is not one like the others "
            f"({unreadable.sum()} such cell(s)). Correct it (a row of units must go), or pass "
            "--missing VALUE, --decimal MARK, --categorical COLUMN or --exclude COLUMN."
        )
    if is_few:
        return _words(name, parts)
    if len(set(units) - {""}) > 1:
        raise UsageError(f"column {name!r} is in {some(units)}, one in each file. Convert or --exclude it.")
    if not forced and present.any() and (values[present] % 1 == 0).all():
        own = floats[0]
        # They never repeat, and lie too close together for that to be chance.
        if np.ptp(own) < len(own) * max(len(own) / 20, 1) and len(np.unique(own)) == len(own):
            return Column(name, "identifier", "it numbers the rows"), None
        spellings = (part.unique() for part in parts if is_text(part))
        if any(pc.any(pc.match_substring_regex(part, r"^\s*0\d+\s*$")).as_py() for part in spellings):
            return _words(name, parts)
    return _number(name, values, "number", f"in {unit}" if unit else "")


def _number(name: str, values: np.ndarray, use: str, detail: str = "") -> Encoded:
    absent = np.isnan(values)
    known = values[~absent]
    if not len(known) or (known.min() == known.max() and not absent.any()):
        return Column(name, "left out", "one value only" if len(known) else "no values"), None
    # A few wild values must not squeeze all the others into one point.
    low, middle, high = np.quantile(known / 2, [0.005, 0.5, 0.995], method="nearest")
    if low == high:
        low, high = known.min() / 2, known.max() / 2
    scaled = (np.where(absent, middle, values / 2).clip(low, high) - low) / ((high - low) or 1)
    features = [scaled * (CATEGORY_HEIGHT * 2**0.5 if np.isin(scaled, (0, 1)).all() else 1)]
    if absent.mean() > 0.01:
        features.append(absent * CATEGORY_HEIGHT)
    return Column(name, use, detail, int(absent.sum())), np.stack(features, axis=1).astype(np.float32)


def _words(name: str, parts: Sequence[pa.Array], forced: str = "", as_id: bool = False) -> Encoded:
    texts = words(parts)
    index, levels = pd.factorize(texts, sort=True)
    named, filled = [level for level in levels if level], int((texts == "").sum())
    if len(levels) == 1:
        return Column(name, "left out", "one value only" if named else "no values"), None
    if forced == "text":
        return Column(name, "text"), None
    if not forced:
        iso, other = (len([*filter(form.fullmatch, named)]) for form in (_ISO_DATE, _OTHER_DATE))
        if iso + other > 0.9 * len(named):
            if other > 1 or not iso:
                return Column(name, "left out", "dates, but not all written as 2024-01-31"), None
            times = pd.to_datetime(pd.Series(levels).str.upper(), format="ISO8601", utc=True, errors="coerce")
            return _number(name, (times - times.min()).dt.total_seconds().to_numpy()[index], "date")
        own = [text for text in texts[: len(parts[0])] if text]
        is_key = len(set(own)) > max(len(own) / (10 if as_id else 2), FEW_VALUES)
        is_prose = not as_id and sum(bool(_PROSE.search(level)) for level in named) > len(named) / 2
        if is_prose and (is_key or len(named) > MOST_CATEGORIES):
            return Column(name, "text"), None
        if is_key:
            detail = f"{len(named):,} distinct values, such as {some(named[:1])}"
            return Column(name, "identifier", detail if as_id else f"{detail}; --text keeps it"), None
    kept = np.sort(np.argsort(-np.bincount(index), kind="stable")[:MOST_CATEGORIES])
    cut = f", the commonest {len(kept)} used" if len(kept) < len(levels) else ""
    block = (index[:, None] == kept) * np.float32(CATEGORY_HEIGHT)
    return Column(name, "category", f"{len(named):,} values{cut}", filled), block


def _embedding(name: str, tables: Sequence[InputTable], lists: pa.Array) -> Encoded:
    lengths = pc.list_value_length(lists).fill_null(0).to_numpy()
    if not lengths.any():
        return Column(name, "left out", "no values"), None
    width = int(np.bincount(lengths[lengths > 0]).argmax())
    if (uneven := (lengths != width) & (lengths > 0)).any():
        row = int(uneven.argmax())
        where = tables[0].where(row) if row < len(tables[0]) else tables[1].where(row - len(tables[0]))
        found = f"column {name!r} has {lengths[row]} numbers, but most rows have {width}"
        raise UsageError(f"{where}: {found}. Correct it, or --exclude the column.")
    block = np.full((len(lists), width), np.nan, dtype=np.float32)
    block[lengths > 0] = lists.flatten().to_numpy(zero_copy_only=False).reshape(-1, width)
    absent = ~np.isfinite(block)
    block[absent] = 0
    block -= block.sum(axis=0, dtype=float) / np.maximum((~absent).sum(axis=0), 1)
    block[absent] = 0
    # One scale for the whole vector keeps its geometry; a bell-shaped number spans about five deviations.
    block /= 5 * float(block.std()) or 1
    return Column(name, "embedding", f"{width} numbers", int(absent.any(axis=1).sum())), block


def text_features(columns: list[np.ndarray], most: int) -> np.ndarray:
    """Leading directions of the TF-IDF of each row's words and pieces of words, which suits any language."""
    joined = [" ".join(row)[:LONGEST_TEXT] for row in zip(*columns, strict=True)]
    index, texts = pd.factorize(np.array(joined, dtype=object))
    some = np.random.default_rng(0).permutation(texts)[:FIT_TEXTS]
    shared = {"sublinear_tf": True, "max_features": 15_000, "dtype": np.float32}
    pieces = TfidfVectorizer(analyzer="char_wb", ngram_range=(3, 5), **shared)
    counts = make_union(TfidfVectorizer(token_pattern=r"\w+|\S", **shared), pieces)
    fitted = counts.fit_transform(some)
    reduction = TruncatedSVD(min(DIRECTIONS, most, *fitted.shape), n_iter=2, random_state=0).fit(fitted)
    parts = np.array_split(texts, len(texts) // FIT_TEXTS + 1)
    return np.concatenate([reduction.transform(counts.transform(part)) for part in parts])[index] / 2**0.5
