"""The sheets of an OpenDocument file, which stores each cell's shown text and writes a run of equal cells once."""

import io
import re
from collections.abc import Iterator
from datetime import date, datetime
from functools import partial
from xml.etree import ElementTree
from xml.etree.ElementTree import Element
from zipfile import ZipFile

from tutelage.data.cells import Cell, cell_of
from tutelage.data.limits import MAX_CELLS, too_many_cells
from tutelage.data.records import cell_text
from tutelage.data.sheets import Sheet, Tab

_OFFICE, _STYLE, _TABLE, _TEXT = (
    f"{{urn:oasis:names:tc:opendocument:xmlns:{name}:1.0}}" for name in ("office", "style", "table", "text")
)
_CALC_TYPE = "{urn:org:documentfoundation:names:experimental:calc:xmlns:calcext:1.0}value-type"
_SPACES = {f"{_TEXT}s": " ", f"{_TEXT}tab": "\t", f"{_TEXT}line-break": "\n"}
_MAX_SPACES = 1000  # in one run
_SHOWN_NUMBER = re.compile(r"-?([$€£¥]?)([\d,]+)(\.\d+)?( ?[%$€£¥])?")


def ods_tabs(data: bytes) -> Iterator[Tab]:
    content = ElementTree.fromstring(ZipFile(io.BytesIO(data)).read("content.xml"))
    hidden = {style.get(f"{_STYLE}name") for style in content.iterfind(f".//*[@{_TABLE}display='false']/..")}
    for table in content.iterfind(f".//{_OFFICE}spreadsheet/{_TABLE}table"):
        visible = table.get(f"{_TABLE}style-name", "") not in hidden
        yield Tab(table.get(f"{_TABLE}name", ""), visible, partial(_sheet, table))


def _sheet(table: Element) -> Sheet:
    sheet, row, size = Sheet(), 0, 0
    for element in table.iter(f"{_TABLE}table-row"):
        rows, column = range(row, row + _number(element, "rows-repeated")), 0
        cells: dict[int, Cell] = {}
        for item in element:
            columns = range(column, column + _number(item, "columns-repeated"))
            if (cell := _cell(item)).value != "":
                if (size := size + len(rows) * len(columns)) > MAX_CELLS:
                    raise too_many_cells()
                cells |= dict.fromkeys(columns, cell)
                if (span := _number(item, "rows-spanned")) > 1:
                    sheet.merged.append((column, row, row + span - 1))
            column = columns.stop
        if cells:
            sheet.rows |= {index: dict(cells) for index in rows}
            sheet.hidden_rows.update(rows if element.get(f"{_TABLE}visibility", "visible") != "visible" else ())
        row = rows.stop
    return sheet


def _number(element: Element, of: str) -> int:
    return int(element.get(f"{_TABLE}number-{of}", 1))


def _cell(element: Element) -> Cell:
    text = "\n".join(map(_text, element.iterfind(f"{_TEXT}p")))
    shown = cell_text(text) or None
    if element.get(_CALC_TYPE) == "error":
        return cell_of(text, shown="")
    match element.get(f"{_OFFICE}value-type"):
        case "float" | "percentage" | "currency":
            return _numeric(float(element.attrib[f"{_OFFICE}value"]), shown)
        case "date":
            moment = element.attrib[f"{_OFFICE}date-value"]
            return cell_of((datetime if "T" in moment else date).fromisoformat(moment), shown=shown)
        case "boolean":
            return cell_of(element.get(f"{_OFFICE}boolean-value") == "true", shown=shown)
    return cell_of(text or element.get(f"{_OFFICE}string-value", ""))


def _numeric(value: float, shown: str | None) -> Cell:
    """The number, under an Excel format that shows it the same way: "$1,200.50" gives $#,##0.00. Else its text."""
    if shown in (None, cell_text(value)):
        return cell_of(value)
    if found := _SHOWN_NUMBER.fullmatch(str(shown)):
        before, whole, decimals, after = found.groups("")
        digits = "#,##0" if "," in whole else "0" * len(whole) if whole[0] == "0" else "0"
        if (cell := cell_of(value, before + digits + re.sub(r"\d", "0", decimals) + after)) == shown:
            return cell
    return cell_of(shown)


def _text(element: Element) -> str:
    if space := _SPACES.get(element.tag):
        return space * min(int(element.get(f"{_TEXT}c", 1)), _MAX_SPACES)
    return (element.text or "") + "".join(_text(child) + (child.tail or "") for child in element)
