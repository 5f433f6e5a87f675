"""Workbooks as people save them."""

import datetime
from pathlib import Path

import openpyxl
import pandas as pd
import pytest

import shardmill

HEADER = ["zip", "price", "day", "at", "paid"]
MIDNIGHT = datetime.datetime(2024, 1, 31)
BODY = [
    ["00501", 3, MIDNIGHT.date(), MIDNIGHT, True],
    ["12345", 2.5, MIDNIGHT.date(), MIDNIGHT.replace(hour=9), False],
    ["NA", None, None, None, None],
    ["7", 4, MIDNIGHT.date(), MIDNIGHT, True],
]
CLEAN = [dict(zip(HEADER, row, strict=True)) for row in BODY]


def write(sheets, change=len):
    book = openpyxl.Workbook()
    for name, rows in (sheets if isinstance(sheets, dict) else {"data": sheets}).items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    change(book.worksheets)
    book.save("a.xlsx")


def build(options=None, **more):
    recipe = {
        "sources": [{"excel": {"path": "a.xlsx"} | (options or {})}],
        "output": {"path": "out"},
    }
    result = shardmill.build(recipe | more, overwrite=True)
    assert result.rows_read == result.rows_written + result.rows_filtered + result.rows_rejected
    return shardmill.open("out").to_arrow().to_pylist()


LAYOUTS = {
    "clean": [HEADER, *BODY],
    "title": [["Sales in 2024"], HEADER, *BODY],
    "preamble": [["Sales"], ["Printed:", MIDNIGHT], ["By", "the shop"], [], HEADER, [], *BODY],
    "offset": [[], [], *([None, None, *row] for row in (HEADER, *BODY))],
    "footnotes": [HEADER, *BODY, [], ["All prices are in euros."], ["Source: the till"]],
    "null words": [HEADER, *BODY[:2], ["NA", "n/a", "-", "#N/A", None], [], BODY[3]],
    "padded names": [[f" {name}\n" for name in HEADER], *BODY],
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_clean_result(folder, layout):
    write(LAYOUTS[layout])
    assert build() == CLEAN


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ([["k:", "v:"], ["a", "b"]], [{"k:": "a", "v:": "b"}]),
        (
            [["k", "v"], ["a", "b", None, "x", "y"], ["c", "d"]],
            [
                {"k": "a", "v": "b", "column_3": "x", "column_4": "y"},
                {"k": "c", "v": "d", "column_3": None, "column_4": None},
            ],
        ),
        (
            [["By", "Jo"], ["For", "Al"], [], ["k", "v", "w"], ["a", "b", "c"]],
            [{"k": "a", "v": "b", "w": "c"}],
        ),
        ([["Title"], ["k", "v"], ["a", "b"]], [{"k": "a", "v": "b"}]),
        ([["k", None, "v"], ["a", "b", "c"]], [{"k": "a", "column_2": "b", "v": "c"}]),
        ([["k", 2023, 2024], ["a", 1, 2]], [{"k": "a", "2023": 1, "2024": 2}]),
        ([["k"], [5], ["5a"]], [{"k": "5"}, {"k": "5a"}]),
        (
            [["k", "v"], ["a", 1], ["New York", None]],
            [{"k": "a", "v": 1}, {"k": "New York", "v": None}],
        ),
    ],
)
def test_narrow_tables(folder, rows, expected):
    write(rows)
    assert build() == expected


def test_one_column_does_not_tell_a_title_from_its_header(folder):
    write([["Title"], [], ["word"], ["a"]])
    with pytest.raises(shardmill.DataError, match="skip_rows: 2 if it is a title"):
        build()
    assert build({"skip_rows": 2}) == [{"word": "a"}]


def test_a_frame_that_pandas_saved_with_its_index(folder):
    pd.DataFrame({"word": ["a", "b"]}).to_excel("a.xlsx")
    assert build() == [{"column_1": 0, "word": "a"}, {"column_1": 1, "word": "b"}]


def test_a_merged_cell_counts_for_each_of_its_rows(folder):
    write([["k", "v"], ["a", 1], [None, 2]], lambda sheets: sheets[1].merge_cells("A2:A3"))
    assert build() == [{"k": "a", "v": 1}, {"k": "a", "v": 2}]


def test_several_sheets_need_a_choice_which_init_suggests(folder, cli):
    write({"about": [["Read me"]], "a": [HEADER, *BODY], "b": [HEADER[::-1], BODY[0][::-1]]})
    with pytest.raises(shardmill.DataError, match="several sheets: about, a, b"):
        build()
    assert build({"sheet": ["a", "b"]}) == [*CLEAN, CLEAN[0]]
    assert "- excel: {path: a.xlsx, sheet: a}" in cli("init", "a.xlsx").out
    write(
        {"a": [HEADER, *BODY], "b": [["x"]]},
        lambda sheets: setattr(sheets[2], "sheet_state", "hidden"),
    )
    assert build() == CLEAN


@pytest.mark.parametrize(
    ("rows", "message", "options"),
    [
        (BODY, "row 1 has 3.* looks like data", {"names": HEADER}),
        ([HEADER, *BODY, ["Total", 9.5]], "row 6 starts with .Total.", {"skip_footer": 1}),
        ([HEADER, *BODY, ["Total", 9.5], ["By Jo"]], "row 6 starts with", {"skip_footer": 2}),
        ([HEADER, [None, "EUR"], *BODY], 'row 2 has "EUR"', {"skip_rows": 2, "names": HEADER}),
        ([["Sales", "by", "day", "in", "May"], HEADER, *BODY], "row 2 has", {"skip_rows": 1}),
    ],
)
def test_what_is_ambiguous_names_its_option(folder, rows, message, options):
    write(rows)
    with pytest.raises(shardmill.DataError, match=message):
        build()
    assert build(options) == CLEAN


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        ("#DIV/0!", "data: row 4: .*#DIV/0!"),
        ("lots", 'data: row 4: .*"lots" is not'),
        ("=1+1", "not saved"),
    ],
)
def test_a_cell_that_is_no_number_is_located_if_it_is_used(folder, cell, message):
    write([["Title"], ["k", "v"], ["a", 1], ["b", cell], ["c", "n/a"]])
    with pytest.raises(shardmill.DataError, match=message):
        build(features={"v": {"ops": ["log1p"]}})
    assert len(build(features={"k": {}})) == 3


def test_a_damaged_or_vast_workbook_is_refused(folder):
    write([HEADER], lambda sheets: sheets[1].cell(1_000_000, 16_000, "stray"))
    with pytest.raises(shardmill.DataError, match="the limit is 50,000,000 cells"):
        build()
    Path("a.xlsx").write_bytes(Path("a.xlsx").read_bytes()[:2000])
    with pytest.raises(shardmill.DataError, match=r"a\.xlsx: not a workbook"):
        build()
