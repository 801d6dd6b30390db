"""A table's cell: the text that a spreadsheet shows, with the value and the number format behind it."""

import re
from contextlib import suppress
from datetime import date, datetime, time, timedelta
from typing import Any

from xlfmt import format_value

from tutelage.data.records import cell_text

GENERAL = "General"
# Excel's built-in formats that follow the reader's locale, by their ids (ECMA-376 part 1, 18.8.30). The file does not
# say how they looked, so they are read as ISO 8601.
ISO_FORMATS = (
    dict.fromkeys((14, *range(27, 32), 36, *range(50, 55), 57, 58), "yyyy-mm-dd")
    | dict.fromkeys((32, 34, 55), "hh:mm")
    | dict.fromkeys((33, 35, 56), "hh:mm:ss")
    | {22: "yyyy-mm-dd hh:mm"}
)
_LITERAL = r'"[^"]*"|[\\_*].'  # in a format code: quoted text, an escaped character, or padding
_TYPE_FORMATS = {datetime: "yyyy-mm-dd hh:mm:ss", date: "yyyy-mm-dd", time: "hh:mm:ss", timedelta: "[h]:mm:ss"}


class Cell(str):
    """Is the shown text, which is what a model sees. `tutelage answer` writes the value and the format back."""

    value: object
    number_format: str | int  # a format code such as "0.00%", or a key of ISO_FORMATS


def cell_of(value: object, number_format: str | int = GENERAL, shown: str | None = None) -> Cell:
    """`shown` is the cell's text, where the file stores that too."""
    cell = Cell(_formatted(value, number_format) if shown is None else shown)
    cell.value = value
    cell.number_format = _TYPE_FORMATS.get(type(value), GENERAL) if number_format == GENERAL else number_format
    return cell


def _formatted(value: object, number_format: str | int) -> str:
    """General keeps 15 digits, where Excel would fit the column and show a phone number as 1.38E+10."""
    code = ISO_FORMATS[number_format] if isinstance(number_format, int) else number_format
    if code.title() not in (GENERAL, "@", ""):
        with suppress(ArithmeticError, TypeError, ValueError):  # such as a negative date, which Excel shows as ####
            value = str(format_value(*_as_excel_reads(value, code)))
    return cell_text(value)


def _as_excel_reads(value: Any, code: str) -> tuple[object, str]:
    """Rewrite the values and format codes that xlfmt would show otherwise than Excel does."""
    if type(value) not in (int, float):
        return value, code
    code = re.sub(r"\[\$-[^]]*]", "", code)  # a locale with no currency, for which it writes "$"
    bare = re.sub(rf"(?i){_LITERAL}|general|\[(?![hms]+])[^]]*]", "", code).lower()
    if re.search("[dmyhs]", bare):
        code = re.sub(rf"({_LITERAL})|\.(?!0)", lambda found: found[1] or r"\.", code)  # it drops those of dd.mm.yyyy
        if "h" in bare and "s" not in bare:
            value = round(value * 86_400) // 60 / 1440  # it rounds 9:30:45 up to 9:31
    elif value < 0 and re.search(r"\[[<>=]", code):
        code = GENERAL  # it drops the sign under a condition
    elif value == int(value):
        code = re.sub(r"\.#+", "", code)  # it drops the unit of 0.## "kg"
    return value, code
