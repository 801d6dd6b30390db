"""Records as JSONL, CSV or Excel. Cells keep their values and formats, and no text becomes a formula."""

import csv
import json
import math
import re
from collections.abc import Callable
from datetime import date, time, timedelta
from decimal import Decimal
from functools import cache
from pathlib import Path

from tutelage.data.cells import GENERAL, Cell
from tutelage.data.records import Record, json_as_written
from tutelage.errors import UserError

_FORMULA = re.compile(r"\s*[=+\-@＝＋－＠]|[\t\r]")
_NUMBER = re.compile(r"[+-]?[$€£¥]?\d+([.,]\d+)*([eE][+-]?\d+)? ?[%€]?|-")
_EXCEL_CELL, _EXCEL_ROWS, _EXCEL_DIGITS = 32_767, 2**20, 15


def writer_for(path: Path) -> Callable[[Path, list[Record]], None]:
    if writer := {".jsonl": _jsonl, ".csv": _csv, ".xlsx": _xlsx}.get(path.suffix.lower()):
        return writer
    raise UserError(f"{path.name} must end in .jsonl, .csv or .xlsx.")


def _jsonl(path: Path, records: list[Record]) -> None:
    with path.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
        file.writelines(json_as_written(record, _json_scalar) + "\n" for record in records)


def _json_scalar(value: object) -> str:
    """A cell with a number format is its shown text."""
    if not isinstance(value, Cell):
        return json.dumps(value, ensure_ascii=False, default=str)
    if isinstance(value.value, bool):
        return json.dumps(value.value)
    is_number = isinstance(value.value, int | float | Decimal) and value.number_format == GENERAL
    return str(value) if is_number else json.dumps(_text(value), ensure_ascii=False)


def _text(value: object) -> str:
    if isinstance(value, Cell) and isinstance(value.value, str):
        value = value.value  # with its white space, or an error such as #N/A
    text = "" if value is None else value if isinstance(value, str) else json_as_written(value, _json_scalar)
    return text.encode(errors="backslashreplace").decode()


def _grid(records: list[Record]) -> list[list[object]]:
    columns = list(dict.fromkeys(column for record in records for column in record))
    return [list(columns), *([record.get(column) for column in columns] for record in records)]


def _csv(path: Path, records: list[Record]) -> None:
    """Every cell is quoted, since some spreadsheets also split at semicolons. The BOM tells Excel that it is UTF-8."""

    def inert(text: str) -> str:
        return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text

    with path.open("w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file, quoting=csv.QUOTE_ALL).writerows(
            [inert(_text(cell)) for cell in row] for row in _grid(records)
        )


def _xlsx(path: Path, records: list[Record]) -> None:
    import xlsxwriter

    grid = _grid(records)
    if len(grid) > _EXCEL_ROWS or any(len(_text(cell)) > _EXCEL_CELL for row in grid for cell in row):
        raise UserError(
            f"Excel holds {_EXCEL_ROWS:,} rows, and {_EXCEL_CELL:,} characters in a cell. Write .csv or .jsonl."
        )
    with path.open("wb") as file, xlsxwriter.Workbook(file, {"in_memory": True, "remove_timezone": True}) as book:
        sheet, style_of = book.add_worksheet(), cache(lambda code: book.add_format({"num_format": code}))
        for row, cells in enumerate(grid):
            for column, cell in enumerate(cells):
                value, code = _typed(cell)
                if isinstance(value, str):  # `write` would make a formula or a link of it
                    sheet.write_string(row, column, value, style_of(code))
                else:
                    sheet.write(row, column, value, style_of(code))


def _typed(cell: object) -> tuple[object, str | int]:
    """A value that Excel can hold, and its number format."""
    value, code = (cell.value, cell.number_format) if isinstance(cell, Cell) else (cell, GENERAL)
    if value is None or value == "":
        return None, code
    if isinstance(value, bool | date | time | timedelta):
        return value, code
    if isinstance(value, float | Decimal) and math.isfinite(value):
        if padded := re.fullmatch(r"-?\d+\.(\d+0)", str(cell)):  # 12.50 in a JSON or Parquet file
            code = f"0.{'0' * len(padded[1])}" if code == GENERAL else code
        return float(value), code
    if isinstance(value, int) and (abs(value) < 10**_EXCEL_DIGITS or isinstance(cell, Cell)):
        return value, code
    return _text(cell), code
