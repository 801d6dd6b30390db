"""Workbooks read as their programs show them."""

import io
import struct
import tracemalloc
import zipfile
from datetime import date, datetime, time, timedelta

import openpyxl
import pytest
import xlsxwriter

from tutelage.data.output import writer_for
from tutelage.errors import UserError

# value, number format, what Excel shows
CELLS = [
    (0.15, "0%", "15%"),
    (1200.5, "$#,##0.00", "$1,200.50"),
    (-20, "$#,##0;($#,##0)", "($20)"),
    (9.5, "#,##0.00\\ [$€-407]", "9.50 €"),
    (2134, "00000", "02134"),
    (1.1, "0.00", "1.10"),
    (2 / 3, "0.00", "0.67"),
    (1.5, "# ?/?", "1 1/2"),
    (4155550100, "(000) 000-0000", "(415) 555-0100"),
    (date(2024, 1, 31), "d mmmm yyyy", "31 January 2024"),
    (time(17, 30), "h:mm AM/PM", "5:30 PM"),
    (datetime(2024, 1, 31, 9, 30, 45), "dd.mm.yyyy h:mm", "31.01.2024 9:30"),
    (time(0, 1, 2, 500_000), "mm:ss.0", "01:02.5"),
    (1.5, "[$-409]0.00", "1.50"),
    (2.5, '[Red]0.0 "hrs."', "2.5 hrs."),
    (-5, '[>=1000]0.0,"K";0', "-5"),
    (2, '0.## "kg"', "2 kg"),  # where Excel leaves a bare point: "2. kg"
    (timedelta(hours=36), "[h]:mm", "36:00"),
    (date(2024, 1, 31), 14, "2024-01-31"),  # in the reader's locale
    (datetime(2024, 1, 31, 9, 30), 22, "2024-01-31 09:30"),
    (date(2024, 1, 31), 31, "2024-01-31"),  # Chinese
    (42, "General", "42"),
    (True, "General", "TRUE"),
    (" =1\r\n2", "@", "=1\n2"),
]


def xlsx(cells=CELLS, change=lambda sheet: None, **options):
    with xlsxwriter.Workbook(file := io.BytesIO(), options) as book:
        sheet = book.add_worksheet()
        sheet.write_row(0, 0, ["question", "answer"])
        for row, (value, code, _) in enumerate(cells, 1):
            sheet.write(row, 0, "Q")
            sheet.write(row, 1, value, book.add_format({"num_format": code}))
        change(sheet)
    return file.getvalue()


def zipped(members):
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return file.getvalue()


def ods(rows):
    spaces = " ".join(f'xmlns:{n}="urn:oasis:names:tc:opendocument:xmlns:{n}:1.0"' for n in ("office", "table", "text"))
    header = ods_row(ods_cell("question"), ods_cell("answer"))
    table = f'<office:spreadsheet><table:table table:name="FAQ">{header}{rows}</table:table></office:spreadsheet>'
    return zipped({"content.xml": f"<office:document-content {spaces}>{table}</office:document-content>"})


def ods_row(*cells, attributes=""):
    return f"<table:table-row {attributes}>{''.join(cells)}</table:table-row>"


def ods_cell(text, attributes=""):
    return f"<table:table-cell {attributes}><text:p>{text}</text:p></table:table-cell>"


def xls():
    """The BIFF8 records of a sheet whose one row of data is hidden, and has 0.15 in the built-in format 0%."""

    def record(kind, layout="", *values):
        return struct.pack("<HH" + layout, kind, struct.calcsize("<" + layout), *values)

    def text(row, column, value):
        return record(0x204, f"4HB{len(value)}s", row, column, 0, len(value), 0, value)

    start = record(0x809, "HH12x", 0x600, 5) + b"".join(record(0xE0, "HHH14x", 0, code, 0) for code in (0, 9))
    book = start + record(0x85, "IHH1s", len(start) + 17, 0, 1, b"S") + record(0xA)
    cells = text(0, 0, b"question") + text(0, 1, b"answer") + text(1, 0, b"Q") + record(0x203, "3Hd", 1, 1, 1, 0.15)
    stream = book + record(0x809, "HH12x", 0x600, 16) + record(0x208, "4H4xI", 1, 0, 2, 255, 0x20) + cells + record(0xA)

    # An OLE file: its header, one sector each for the allocation table and the directory, then the stream.
    def entry(name, kind, child, first, size):
        name = f"{name}\0".encode("utf-16-le")
        return struct.pack("<64sHBB3i36xii4x", name, len(name), kind, 1, -1, -1, child, first, size)

    head = b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1" + struct.pack(
        "<16x5H10x9i", 62, 3, 0xFFFE, 9, 6, 1, 1, 0, 4096, -2, 0, -2, 0, 0
    )
    table = struct.pack("<10i", -3, -2, *range(3, 10), -2)
    directory = entry("Root Entry", 5, 1, -2, 0) + entry("Workbook", 2, -1, 2, 4096)
    return (
        head.ljust(512, b"\xff") + table.ljust(512, b"\xff") + directory.ljust(512, b"\0") + stream.ljust(4096, b"\0")
    )


@pytest.mark.parametrize("date_1904", [False, True])
def test_cells_read_as_excel_shows_them(load, said, date_1904):
    assert said(load("a.xlsx", xlsx(date_1904=date_1904))) == [("Q", shown) for *_, shown in CELLS]


def test_an_error_is_no_answer_and_a_hidden_row_is_announced(load, said, refused):
    def change(sheet):
        sheet.write_formula("B2", "=NA()", None, "#N/A")
        sheet.set_row(2, options={"hidden": True})

    data = load("a.xlsx", xlsx(CELLS[:2], change))
    assert (said(data), refused(data)) == ([("Q", "$1,200.50")], {"a.xlsx:2": "answer is empty"})
    assert data.understood[-1] == "a.xlsx: hidden rows, read like the others (row 3): 1"


def test_an_old_workbook_has_formats_and_hidden_rows_too(load, said):
    data = load("a.xls", xls())
    assert (said(data), data.understood[-1]) == ([("Q", "15%")], "a.xls: hidden rows, read like the others (row 2): 1")


def test_an_opendocument_sheet_reads_as_it_is_shown(load, said):
    price = ods_cell("$1,200.50", 'office:value-type="currency" office:value="1200.5" table:number-rows-spanned="2"')
    rows = ods_row(ods_cell('a<text:s text:c="2"/><text:span>b</text:span></text:p><text:p>c'), price)
    rows += ods_row(ods_cell("R"), "<table:covered-table-cell/>", attributes='table:visibility="collapse"')
    rows += ods_row('<table:table-cell table:number-columns-repeated="16384"/>', attributes=REPEATED)
    data = load("a.ods", ods(rows))
    assert said(data) == [("a  b\nc", "$1,200.50"), ("R", "$1,200.50")]
    assert "hidden rows, read like the others (row 3)" in data.understood[-1]
    cell = data.rows[0].record["answer"]
    assert (cell.value, cell.number_format) == (1200.5, "$#,##0.00")


REPEATED = 'table:number-rows-repeated="1048000"'


@pytest.mark.parametrize(("corner", "column"), [("CM1048576", 91), ("XFD1048576", 16384)])
def test_a_stray_cell_far_away_costs_no_memory(load, said, refused, corner, column):
    book = xlsx(CELLS[:1], lambda sheet: sheet.write(corner, "x"))
    load("a.xlsx", xlsx())  # so that imports are not measured
    tracemalloc.start()
    data, peak = load("a.xlsx", book), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (said(data), list(refused(data))) == ([("Q", "15%")], ["a.xlsx:1048576"])
    assert data.understood[0].endswith(f"unused columns: column {column}")
    assert peak < 10**7


def test_a_workbook_that_is_too_large_is_refused(load, monkeypatch):
    with pytest.raises(UserError, match=r"a\.ods: a sheet may have 10,000,000 cells"):
        load("a.ods", ods(ods_row(ods_cell("x", 'table:number-columns-repeated="999"'), attributes=REPEATED)))
    with pytest.raises(UserError, match=r"a\.xlsx: a sheet may have 10,000,000 cells"):
        load("a.xlsx", xlsx([], lambda sheet: [sheet.write(n, n, 1) for n in range(3200)]))
    monkeypatch.setattr("tutelage.data.workbooks.MAX_WORKBOOK_BYTES", 10**6)
    with pytest.raises(UserError, match=r"a\.xlsx: the workbook holds more than 1 MB once unpacked"):
        load("a.xlsx", zipped({"xl/sharedStrings.xml": " " * 2 * 10**6}))


def test_cells_are_written_back_with_their_values_types_and_formats(load, tmp_path):
    records = [row.record for row in load("a.xlsx", xlsx()).rows]
    writer_for(out := tmp_path / "out.xlsx")(out, records)
    before, after = (
        [(cell.value, cell.data_type, cell.number_format) for cell in openpyxl.load_workbook(path).active["B"]]
        for path in (tmp_path / "a.xlsx", out)
    )
    assert after == before
