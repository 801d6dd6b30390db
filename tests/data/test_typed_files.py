import io
from datetime import date, datetime, time

import openpyxl
import pyarrow
import pyarrow.parquet
import pytest

from tutelage.errors import UserError

HEADER = ("question", "answer")


def workbook(merge=None, **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
        if merge:
            sheet.merge_cells(merge)
    book.save(file := io.BytesIO())
    return file.getvalue()


def parquet(records):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), file := io.BytesIO())
    return file.getvalue()


def test_excel_cells_read_as_they_were_typed(load, said):
    cells = [42, 0.1 + 0.2, 1e-7, 13800138000, "007", True, date(2024, 1, 31), datetime(2024, 1, 31, 9, 30), time(9)]
    typed = ["42", "0.3", "0.0000001", "13800138000", "007", "TRUE", "2024-01-31", "2024-01-31 9:30:00", "9:00:00"]
    data = load("a.xlsx", workbook(FAQ=[(), ("Our FAQ",), (None, *HEADER), *[(None, "Q", cell) for cell in cells]]))
    assert said(data) == [("Q", text) for text in typed]
    assert data.rows[0].place == "a.xlsx:4"


def test_an_answer_merged_down_belongs_to_each_question(load, said):
    assert said(load("a.xlsx", workbook("B2:B3", FAQ=[HEADER, ("Q", "A"), ("R",)]))) == [("Q", "A"), ("R", "A")]


def test_the_only_sheet_with_known_columns_is_read(load, said):
    data = load("a.xlsx", workbook(Notes=[("Read me",)], FAQ=[HEADER, ("Q", "A")]))
    assert said(data) == [("Q", "A")]
    assert data.understood[1] == "a.xlsx: other sheets not read (Notes): 1"


def test_two_sheets_of_data_need_a_choice(load, said):
    book = workbook(Old=[HEADER, ("Q", "old")], New=[HEADER, ("Q", "new")])
    assert said(load("a.xlsx", book, sheet="new")) == [("Q", "new")]
    with pytest.raises(UserError, match=r"\(Old, New\). Choose one with --sheet"):
        load("a.xlsx", book)
    with pytest.raises(UserError, match="sheets are: Old, New"):
        load("a.xlsx", book, sheet="Newer")


def test_a_small_parquet_file_that_unpacks_to_too_much_is_refused(load, monkeypatch):
    monkeypatch.setattr("tutelage.data.limits.MAX_BYTES", 10**6)
    content = parquet([{"question": "Q", "answer": "a" * 2 * 10**6}])
    assert len(content) < 10**6
    with pytest.raises(UserError, match=r"a\.parquet holds more than 1 MB once unpacked"):
        load("a.parquet", content)


def test_parquet_rows_have_positions_and_typed_cells(load, said, refused):
    data = load("a.parquet", parquet([{"question": "Q", "answer": date(2024, 1, 31)}, {"question": "R"}]))
    assert said(data) == [("Q", "2024-01-31")]
    assert refused(data) == {"a.parquet:row 2": "answer is empty"}


@pytest.mark.parametrize(("name", "save"), [("a.jsonl", list), ("a.parquet", parquet)])
def test_a_row_with_tools_is_the_same_alone_as_among_others(load, name, save):
    def record(field):
        schema = {"type": "object", "properties": {field: {"type": "string"}}}
        call = {"type": "function", "function": {"name": "f", "arguments": {field: "x"}}}
        return {
            "messages": [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "", "tool_calls": [call]}],
            "tools": [{"type": "function", "function": {"name": "f", "parameters": schema}}],
        }

    records = [record("city"), record("when")]
    assert [{"messages": row.messages, "tools": row.tools} for row in load(name, save(records)).rows] == records


@pytest.mark.parametrize("name", ["a.xlsx", "a.parquet"])
def test_a_cut_off_file_is_named(load, name):
    whole = workbook(FAQ=[HEADER]) if name == "a.xlsx" else parquet([{"text": "x"}])
    with pytest.raises(UserError, match=f"{name}: cannot be read as"):
        load(name, whole[:-40])
