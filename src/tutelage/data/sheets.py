"""The filled cells of each sheet of an .xlsx or .xls file. Only those are stored, however far apart they lie."""

import io
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

from tutelage.data.cells import ISO_FORMATS, Cell, cell_of

_ESCAPED_CONTROL = re.compile(r"_x(00[01][0-9A-F])_")  # how .xlsx stores a carriage return, for example
_DAYS_TO_1904 = 1462  # from Excel's usual epoch to that of old Macs
# openpyxl's table of built-in formats has misprints in these two.
_CORRECTED = {44: r'_("$"* #,##0.00_);_("$"* \(#,##0.00\);_("$"* "-"??_);_(@_)', 47: "mm:ss.0"}


@dataclass
class Sheet:
    """Rows and columns count from 0."""

    rows: dict[int, dict[int, Cell]] = field(default_factory=dict)  # row -> column -> cell
    hidden_rows: set[int] = field(default_factory=set)
    merged: list[tuple[int, int, int]] = field(default_factory=list)  # column, first row, last row


@dataclass(frozen=True)
class Tab:
    title: str
    visible: bool
    load: Callable[[], Sheet]


def xlsx_tabs(data: bytes) -> Iterator[Tab]:
    from openpyxl import load_workbook

    for worksheet in load_workbook(io.BytesIO(data), read_only=True, keep_links=False).worksheets:
        yield Tab(worksheet.title, worksheet.sheet_state == "visible", partial(_xlsx_sheet, worksheet))


def _xlsx_sheet(worksheet: Any) -> Sheet:
    """Uses openpyxl's parser directly: its worksheets fill in every empty cell, or leave out what is hidden."""
    from openpyxl.cell.read_only import ReadOnlyCell
    from openpyxl.worksheet._reader import WorkSheetParser

    @cache
    def format_of(style: int) -> str | int:
        styled = ReadOnlyCell(worksheet, 1, 1, None, style_id=style)
        format_id = styled.style_array.numFmtId
        return format_id if format_id in ISO_FORMATS else _CORRECTED.get(format_id, styled.number_format)

    sheet, date1904 = Sheet(), worksheet.parent.epoch.year == 1904
    parser = WorkSheetParser(worksheet._get_source(), worksheet._shared_strings, data_only=True)
    for number, cells in parser.parse():
        if parser.row_dimensions.pop(str(number), {}).get("hidden") in ("1", "true"):
            sheet.hidden_rows.add(number - 1)
        for cell in cells:
            if isinstance(value := cell["value"], str):
                value = _ESCAPED_CONTROL.sub(lambda escape: chr(int(escape[1], 16)), value)
            if value not in (None, ""):
                made = _cell(value, format_of(cell["style_id"] or 0), date1904, cell["data_type"] == "e")
                sheet.rows.setdefault(number - 1, {})[cell["column"] - 1] = made
    merged = parser.merged_cells.mergeCell if parser.merged_cells else []
    sheet.merged = [(area.min_col - 1, area.min_row - 1, area.max_row - 1) for area in merged]
    return sheet


def xls_tabs(data: bytes) -> Iterator[Tab]:
    from xlrd import open_workbook

    book = open_workbook(file_contents=data, formatting_info=True, ragged_rows=True, logfile=io.StringIO())
    for worksheet in book.sheets():
        yield Tab(worksheet.name, not worksheet.visibility, partial(_xls_sheet, worksheet))


def _xls_sheet(worksheet: Any) -> Sheet:
    import xlrd

    book, sheet = worksheet.book, Sheet()
    for row, cells in enumerate(worksheet.get_rows()):
        for column, cell in enumerate(cells):
            if cell.value == "":
                continue
            is_error = cell.ctype == xlrd.XL_CELL_ERROR
            value = bool(cell.value) if cell.ctype == xlrd.XL_CELL_BOOLEAN else cell.value
            value = xlrd.error_text_from_code[value] if is_error else value
            format_id = book.xf_list[cell.xf_index].format_key
            code = format_id if format_id in ISO_FORMATS else book.format_map[format_id].format_str or "General"
            sheet.rows.setdefault(row, {})[column] = _cell(value, code, book.datemode == 1, is_error)
    sheet.hidden_rows = {row for row, details in worksheet.rowinfo_map.items() if details.hidden}
    sheet.merged = [(column, top, end - 1) for top, end, column, _ in worksheet.merged_cells]
    return sheet


def _cell(value: Any, number_format: str | int, date1904: bool, is_error: bool) -> Cell:
    """An error such as #N/A reads as empty, so that it is never trained as an answer."""
    if date1904 and type(value) in (int, float):
        from openpyxl.styles.numbers import is_datetime

        code = ISO_FORMATS.get(number_format, number_format)
        value += _DAYS_TO_1904 if is_datetime(code) in ("date", "datetime") else 0
    return cell_of(value, number_format, "" if is_error else None)
