"""What the cells of one column say: numbers, words or vectors."""

import math
import re
import unicodedata
from collections.abc import Iterable
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bisweep.errors import UsageError
from bisweep.labels.reading.table import InputTable, fold

#: Folded spellings of "no value" in a column of numbers, spreadsheet errors among them.
MISSING = frozenset({"", "na", "n/a", "nan", "null", "none", "<na>", "?", "-", "–", "—", "."})
MISSING |= {"#n/a", "#div/0!", "#value!", "#ref!", "#num!", "#name?"}
_GROUPING = {".": ", '", ",": ". '"}
_FORM = r"[-+]?([1-9]\d{{0,2}}([{1}]\d{{3}})+(\{0}\d*)?|(\d+\{0}?\d*|\{0}\d+)([eE][-+]?\d+)?)"
_NUMBER = {mark: re.compile(_FORM.format(mark, grouping), re.ASCII) for mark, grouping in _GROUPING.items()}
_WITH_UNIT = re.compile(r"([-+]?)([$€£¥]?) ?([-+]?[\d.,' ]*\d) ?([$€£¥%]|°?[^\W\d_]{1,5}(?:/\w{1,3})?)?")
_WHOLE_NUMBER = re.compile(r"(?:0{1,20}(?=\d))?(-?\d+)([.,]0{1,2})?")
LONGEST_NUMBER = 400


def is_text(values: pa.Array) -> bool:
    return values.type in (pa.string(), pa.large_string(), pa.string_view())


def distinct(values: pa.Array) -> tuple[list, np.ndarray]:
    """The distinct values, None among them, and each row's index into them."""
    if pa.types.is_null(values.type):
        return [None], np.zeros(len(values), dtype=int)
    encoded = values.dictionary_encode(null_encoding="encode")
    return encoded.dictionary.to_pylist(), encoded.indices.to_numpy()


def word(value: object, exact: bool = False) -> str:
    """A cell as the name of a class or category: "Cat. " is "cat", and 01 or 1.0 is 1. Empty if missing."""
    if value is None or value != value:
        return ""
    if exact:
        return str(value)
    text = fold(str(value))
    text = text.removesuffix(".") if text[-2:-1].isalnum() else text
    whole = _WHOLE_NUMBER.fullmatch(text)
    return whole[1] if whole else text


def words(parts: Iterable[pa.Array]) -> np.ndarray:
    return np.concatenate([np.array([*map(word, levels)], object)[at] for levels, at in map(distinct, parts)])


def _split_unit(text: str) -> tuple[str, str]:
    text = unicodedata.normalize("NFKC", text[:LONGEST_NUMBER]).replace("−", "-").strip().strip('"')
    if text.startswith("(") and text.endswith(")"):
        text = "-" + text[1:-1]
    elif text.endswith("-"):
        text = "-" + text[:-1]
    match = _WITH_UNIT.fullmatch(text)
    return (match[1] + match[3], match[2] + (match[4] or "")) if match else (text, "")


def decimal_mark(table: InputTable, keys: Iterable[str]) -> str:
    """The mark that these columns' numbers show they use. Numbers that leave it open are refused."""
    evidence: dict[str, tuple[str, str]] = {}
    for key in keys:
        if not is_text(values := table.column(key)):
            continue
        marked = values.filter(pc.or_(pc.match_substring(values, ","), pc.match_substring(values, ".")))
        bare = {text: _split_unit(text)[0] for text in marked[:10_000].unique()[:100].to_pylist()}
        readings = [("".join(m for m in _NUMBER if _NUMBER[m].fullmatch(bare[text])), text) for text in bare]
        if sum(bool(marks) for marks, _ in readings) > 0.8 * len(readings):
            for marks, text in readings:
                evidence.setdefault(f"{marks}?" if len(marks) > 1 and "," in text else marks, (key, text))

    def example(marks: str) -> str:
        key, text = evidence[marks]
        row = pc.index(table.column(key), text).as_py()
        return f"{text!r} ({table.where(row)}, column {table.name(key)!r})"

    fix = "Pass --decimal . or --decimal , (and --categorical COLUMN for a column of codes)."
    if "." in evidence and "," in evidence:
        raise UsageError(f"{example('.')} has a decimal point, but {example(',')} a decimal comma. {fix}")
    if "." in evidence or "," in evidence:
        return "." if "." in evidence else ","
    semicolons = table.layout is not None and table.layout.delimiter == ";"
    for marks in (".,?", ".,") if semicolons else (".,?",):
        if marks in evidence and re.search("[.,]", evidence[marks][1]):
            raise UsageError(f"in {example(marks)} the mark may set off decimals or thousands. {fix}")
    return "."


def numbers(values: pa.Array, mark: str, missing: frozenset[str]) -> tuple[np.ndarray, np.ndarray, str]:
    """The cells as floats (NaN if missing), which cells are no numbers, and the unit that they carry."""
    unreadable, unit = np.zeros(len(values), dtype=bool), ""
    if (floats := _plain_numbers(values, mark, missing)) is None:
        levels, index = distinct(values)
        absent = np.array([word(level) in missing for level in levels])
        parts = [_split_unit(level or "") for level in levels]
        units = np.array([unit for _, unit in parts], dtype=object)
        # One unit on most cells is part of the column's name. Any other is not to be dropped.
        found, counts = np.unique(units[~absent], return_counts=True)
        unit = found[counts.argmax()] if len(found) else ""
        read = np.array([_number(text, mark) if own == unit else math.nan for text, own in parts])
        infinite = np.array([word(level).lstrip("+-") in ("inf", "infinity") for level in levels])
        floats = np.where(absent, math.nan, read)[index]
        unreadable = (np.isnan(read) & ~absent & ~infinite)[index]
    codes = [code for code in (_number(text, mark) for text in missing - MISSING) if code == code]
    return np.where(np.isfinite(floats) & ~np.isin(floats, codes), floats, math.nan), unreadable, unit


def _plain_numbers(values: pa.Array, mark: str, missing: frozenset[str]) -> np.ndarray | None:
    """The quick way, for columns that Arrow can read whole: as they are, or once tidied."""
    if is_text(values) and mark == ",":
        if pc.any(pc.match_substring(values, ".")).as_py():
            return None
        values = pc.replace_substring(values, ",", ".")
    for _ in range(2):
        with suppress(pa.ArrowInvalid):
            return values.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
        values = pc.utf8_trim_whitespace(values)
        values = pc.if_else(pc.is_in(pc.utf8_lower(values), pa.array(missing, values.type)), None, values)
    return None


def _number(text: str, mark: str) -> float:
    is_number = _NUMBER[mark].fullmatch(text)
    return float(re.sub(f"[{_GROUPING[mark]}]", "", text).replace(",", ".")) if is_number else math.nan


def vectors(values: pa.Array) -> pa.Array | None:
    """A column of lists of numbers, or of texts like "[0.1, 0.2]", as lists of floats; else None."""
    with suppress(pa.ArrowException):
        if is_text(values):
            if not pc.any(pc.starts_with(pc.utf8_ltrim_whitespace(values[:100]), "[")).as_py():
                return None
            inside = pc.utf8_trim(pc.replace_substring(values, ",", " "), "[] \t\r\n")
            values = pc.ascii_split_whitespace(pc.if_else(pc.equal(inside, ""), None, inside))
        if pa.types.is_nested(values.type):
            return values.cast(pa.large_list(pa.float32()), safe=False)
    return None
