import numpy as np
import pandas as pd
import pytest

from bisweep.errors import UsageError
from bisweep.labels.reading import delimited, files, table


def text(frame, **options):
    return frame.to_csv(index=False, lineterminator="\n", **options)


def with_line(frame, at, line):
    lines = text(frame).splitlines()
    return "\n".join([*lines[:at], line, *lines[at:]])


def with_cell(frame, column, value, row=4):
    frame = frame.astype({column: object})
    frame.loc[row, column] = value
    return frame


def european(frame):
    prices = [f"{price:,.1f}".translate(str.maketrans(",.", ".,")) for price in frame["price"]]
    return text(frame.assign(price=prices), sep=";", decimal=",")


SAME = {
    "semicolons and decimal commas": lambda f: text(f, sep=";", decimal=","),
    "quoted decimal commas": lambda f: text(f, decimal=","),
    "thousands points": european,
    "currency": lambda f: text(f.assign(price=[f"${price:,.1f}" for price in f["price"]])),
    "units": lambda f: text(f.assign(weight=[f"{weight} kg" for weight in f["weight"]])),
    "tabs": lambda f: text(f, sep="\t"),
    "mark and CRLF": lambda f: "\ufeff" + text(f).replace("\n", "\r\n"),
    "CR": lambda f: text(f).replace("\n", "\r"),
    "empty rows": lambda f: with_line(f, 5, "\n,,,\n  ") + "\n\n",
    "title": lambda f: "Fruit, by kind,,\n\n" + text(f),
    "spaces": lambda f: text(f).replace(",", ", "),
    "header case": lambda f: text(f.rename(columns=str.upper)),
    "column order": lambda f: text(f[f.columns[::-1]]),
    "label spellings": lambda f: text(f).replace("pear", " PEAR ", 5).replace("plum", "Plum.", 2),
    "id": lambda f: text(f.assign(customerId=np.arange(len(f)) * 7919)),
    "row numbers": lambda f: f.to_csv(),
    "long key": lambda f: text(f.assign(noteId=[f'line one\n"{row}", two' for row in f.index])),
    "copy of the label": lambda f: text(f.assign(code=pd.factorize(f["kind"])[0])),
    "trailing delimiter": lambda f: text(f).replace("\n", ",\n").replace(",\n", "\n", 1),
}


@pytest.mark.parametrize("form", SAME)
def test_a_table_as_people_save_it_reads_like_a_clean_one(form, read, doubtful):
    expected, found = read(doubtful), read(SAME[form](doubtful))
    np.testing.assert_array_equal(found.features, expected.features)
    np.testing.assert_array_equal(found.classes.given, expected.classes.given)
    assert [name.strip() for name in found.classes.names] == ["apple", "pear", "plum"]


def test_parquet_reads_like_csv(read, doubtful, trusted):
    stored = doubtful.astype({"origin": "category", "kind": "category"}).set_axis(doubtful.index**2)
    found = read(stored, trusted, "table.parquet")
    np.testing.assert_array_equal(found.features, read(doubtful, trusted).features)


SETTLED = {
    "cp1252": (lambda f: text(f).encode("cp1252"), "not utf-8 text.*--encoding", {"encoding": "cp1252"}),
    "utf-16": (lambda f: text(f).encode("utf-16"), "not utf-8 text.*--encoding", {"encoding": "utf-16"}),
    "totals": (lambda f: text(f) + "Total,9,,\n", "line 122.*totals.*--skip-footer 1", {"skip_footer": 1}),
    "footer": (lambda f: text(f) + "120 rows\n", "line 122, has 1 cell.*--skip-footer 1", {"skip_footer": 1}),
    "wide title": (lambda f: "a,b,c,d\n" + text(f), "line 2, pass --skip-rows 1", {"skip_rows": 1}),
    "odd delimiter": (lambda f: text(f, sep=":"), "no header.*--delimiter", {"delimiter": ":"}),
}


@pytest.mark.parametrize("form", SETTLED)
def test_the_option_that_a_refusal_names_settles_it(form, read, doubtful):
    change, message, options = SETTLED[form]
    with pytest.raises(UsageError, match=message):
        read(change(doubtful))
    np.testing.assert_array_equal(read(change(doubtful), **options).features, read(doubtful).features)


def test_a_mark_that_may_be_thousands_is_not_guessed(read, doubtful):
    whole = doubtful[["price", "kind"]].assign(price=doubtful["price"].round().astype(int))
    grouped = text(whole.assign(price=[f"{price:,}".replace(",", ".") for price in whole["price"]]), sep=";")
    with pytest.raises(UsageError, match=r"line 2, column 'price'.*decimals or thousands.*--decimal"):
        read(grouped)
    np.testing.assert_array_equal(read(grouped, decimal=",").features, read(whole).features)


REFUSED = {
    "empty": (lambda f: "\n", "is empty"),
    "header only": (lambda f: text(f[:0]), "no rows"),
    "few rows": (lambda f: text(f[:5]), "5 row.*at least 10"),
    "no label": (lambda f: f.rename(columns={"kind": "kinds"}), "no column 'kind'.*Did you mean 'kinds'"),
    "one class": (lambda f: f.assign(kind="apple"), "only one class, 'apple'"),
    "a measure as label": (lambda f: f.assign(kind=f["price"]), "column of classes"),
    "nothing to learn from": (lambda f: f[["kind"]].assign(id=f.index), "no column to learn from.*'id'"),
    "same name twice": (lambda f: text(f).replace("price", "weight", 1), "more than one column named"),
    "short row": (lambda f: with_line(f, 5, "1.5,pear"), "line 6, has 2 cell"),
    "long row": (lambda f: with_line(f, 5, "1,5,20,Lyon,pear"), "line 6, has 5 cell"),
    "open quote": (lambda f: with_line(f, 5, '1.5,20,Lyon,"pear'), "line 6: a quote is not closed"),
    "two files joined": (lambda f: text(f) * 2, "line 122, repeats the header"),
    "words among numbers": (
        lambda f: with_cell(f, "price", "ask"),
        "line 6: column 'price'.*'ask'.*--missing",
    ),
    "another unit": (lambda f: with_cell(f, "weight", "40 g"), "line 6: column 'weight'.*'40 g'"),
    "both marks": (lambda f: with_cell(f, "weight", "1,5"), "decimal point.*'1,5'.*line 6.*--decimal"),
    "uneven vectors": (lambda f: with_cell(f.assign(e="[1, 2]"), "e", "[1]"), "line 6: column 'e' has 1 n"),
}


@pytest.mark.parametrize("form", REFUSED)
def test_a_refusal_names_the_cause(form, read, doubtful):
    change, message = REFUSED[form]
    with pytest.raises(UsageError, match=message):
        read(change(doubtful))


def test_a_class_given_as_the_label_does_not_turn_a_row_into_the_header(read, doubtful):
    with pytest.raises(UsageError, match="no column 'pear'"):
        read(doubtful, label="pear")


def test_missing_cells_take_the_median_however_they_are_spelt(read, doubtful):
    median = np.quantile(doubtful["price"].drop(4), 0.5, method="nearest")
    expected = read(with_cell(doubtful, "price", median)).features
    for spelling in ("", "NA", " n/a", "#DIV/0!", "inf", "ask", "-999"):
        found = read(with_cell(doubtful, "price", spelling), missing=["Ask", "-999"])
        np.testing.assert_allclose(found.features, expected, atol=1e-6)
        assert found.columns[1].filled == 1


def test_each_column_is_reported_with_its_use(read, doubtful):
    rows = doubtful.index
    frame = doubtful.assign(
        zip=[f"0{row % 4}123" for row in rows],
        rooms=[("1", "2", "3+", "2")[row % 4] for row in rows],
        day=[f"2024-01-{row % 28 + 1:02}" for row in rows],
        unclear=[f"{row % 12 + 1}/02/2024" for row in rows],
        vector=[f"[{row}, 1e-3 {-row}]" for row in rows],
        floor=rows % 5,
        same=1,
        row=rows % 50,
    )
    columns = read(frame, exclude=["Weight,price"], categorical=["floor"], numeric=["row"]).columns
    assert {column.name: column.use for column in columns} == {
        **dict.fromkeys(["weight", "price", "unclear", "same"], "left out"),
        **dict.fromkeys(["origin", "zip", "rooms", "floor"], "category"),
        **{"day": "date", "vector": "embedding", "row": "number"},
    }
    with pytest.raises(UsageError, match=r"no column 'wieght' \(--exclude\). Did you mean 'weight'"):
        read(frame, exclude=["wieght"])


def test_labels_that_look_missing_or_differ_in_case_can_be_classes(read, doubtful):
    frame = doubtful.replace({"apple": "NA", "pear": "a", "plum": "A"})
    assert read(frame, exact_labels=True).classes.names == ["A", "NA", "a"]
    assert "'A', 'a'). --exact-labels" in read(frame).notes[0]


def test_the_two_tables_must_agree(read, doubtful, trusted):
    other = trusted.rename(columns={"origin": "town"})
    with pytest.raises(UsageError, match=r"table.csv has 'origin'.*trusted.csv has 'town'.*--exclude"):
        read(doubtful, other)
    assert read(doubtful, other, exclude=["origin", "town"]).features.shape == (150, 2)
    with pytest.raises(UsageError, match=r"no class 'plum'.*line 4.*--absent-classes keep"):
        read(doubtful, trusted[trusted["kind"] != "plum"])
    with pytest.raises(UsageError, match=r"trusted.csv, line 6: a trusted row has no label"):
        read(doubtful, with_cell(trusted, "kind", ""))
    with pytest.raises(UsageError, match=r"0 labelled row.* not among the trusted"):
        read(doubtful, doubtful)


def test_each_file_has_its_own_delimiter_and_decimal_mark(read, doubtful, trusted):
    np.testing.assert_array_equal(
        read(doubtful, european(trusted)).features, read(doubtful, trusted).features
    )


def test_rows_equal_by_chance_are_not_taken_for_trusted_rows(read, doubtful, trusted):
    assert (read(doubtful, trusted, exclude=["weight", "price"]).twins == -1).all()


@pytest.mark.parametrize("name", ["table.csv", "table.parquet"])
def test_a_table_past_the_limit_is_refused_before_it_is_parsed(name, read, doubtful, monkeypatch):
    monkeypatch.setattr(table, "MAX_CELLS", 300)
    monkeypatch.delattr(delimited, "_check_widths")
    monkeypatch.delattr(files.pq.ParquetFile, "read")
    with pytest.raises(UsageError, match=r"too large: 120 rows.*300 cells"):
        read(doubtful, name=name)
    monkeypatch.setattr(files, "MAX_BYTES", 100)
    with pytest.raises(UsageError, match=r"too large: [\d,]+ bytes"):
        read(doubtful, name=name)


def test_an_index_that_only_one_file_has_is_left_out(read, doubtful, trusted):
    np.testing.assert_array_equal(read(doubtful.to_csv(), trusted).features, read(doubtful, trusted).features)


def test_a_word_among_few_numbers_is_named_with_its_row(read, doubtful):
    frame = doubtful[["kind"]].assign(weight=doubtful["weight"].round())
    with pytest.raises(UsageError, match=r"line 2: column 'weight'.*'kg'.*row of units"):
        read(with_line(frame, 1, ",kg"))
    assert "line 2; if it is a row of units" in read(with_line(frame, 1, ",-")).notes[0]
    (column,) = read(with_cell(frame, "weight", "heavy", [4, 9])).columns
    assert column.use == "category" and "'heavy' in" in column.detail and "line 6" in column.detail


def test_text_is_told_from_keys_and_categories(read, doubtful):
    rows = doubtful.index
    frame = doubtful.assign(
        remark=[f"lot {row}" for row in rows],
        chinese=[f"第{row}批" for row in rows],
        code=[f"A{row}x" for row in rows],
        path=[f"a/{row}.png" for row in rows],
    )
    uses = [column.use for column in read(pd.concat([frame, frame[:9]]), text=["path"]).columns[2:]]
    assert uses == ["category", "text", "text", "identifier", "text"]


def test_checked_rows_are_found_again_after_a_spreadsheet_has_saved_them(read, doubtful):
    rows = doubtful.index
    table = doubtful.assign(
        zip=[f"0{row % 4}123" for row in rows], day=[f"2024-01-{row % 19 + 10}" for row in rows]
    )
    table["weight"] /= 7
    saved = (
        table[:20].round(6).astype({"zip": int}).assign(day=[f"1/{row % 19 + 10}/2024" for row in rows[:20]])
    )
    assert read(table, saved).twins.tolist() == [*range(20), *[-1] * 100]


def test_checked_rows_are_found_in_a_table_with_copies(read, doubtful):
    assert (read(pd.concat([doubtful, doubtful[:30]]), doubtful[20:40]).twins >= 0).sum() == 30
