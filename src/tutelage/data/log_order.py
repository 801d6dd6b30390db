"""The order of a log's messages, by turn or by time, since exports often put the newest first."""

import re
from contextlib import suppress
from datetime import datetime
from itertools import pairwise

from tutelage.data import names
from tutelage.data.cells import GENERAL, Cell, cell_of
from tutelage.data.names import matching_columns, normalize_name
from tutelage.data.records import Record, is_blank
from tutelage.errors import UserError
from tutelage.text.messages import role_of

_DAY_AND_MONTH = re.compile(r"(?<![\d/.:-])(\d\d?)[/.-](\d\d?)[/.-]\d\d")  # in either order
_TIME_OF_DAY = re.compile(
    r"\d\d?([:h]\d\d(:\d\d(\.\d+)?)?|\.\d\d|\d\d)? ?([ap]\.?m\.?)? ?[a-z]{0,4}([+-][\d:]+)?", re.I
)
_CHINESE = str.maketrans({"年": "/", "月": "/", "日": " "})
_HOUR = 3600  # seconds


def find_sort_keys(columns: list[str], records: list[Record]) -> list["SortKey"]:
    """The ways to order a log, best first: by turn, by a full time, by a date and a time of day, or by either."""

    def having(words: frozenset[str]) -> list[str]:
        return [column for column in columns if not words.isdisjoint(normalize_name(column).split("_"))]

    def is_time_of_day(column: str) -> bool:
        return all(_TIME_OF_DAY.fullmatch(str(r[column])) for r in records if not is_blank(r.get(column)))

    dates = [column for column in having(names.LOG_DATE) if normalize_name(column) not in names.LOG_TIME]
    times = matching_columns(columns, names.LOG_TIME) or [
        c for c in having(names.LOG_SENT) if c in having(names.LOG_TIME)
    ]
    times = [column for column in times if column not in dates]
    clocks = list(filter(is_time_of_day, times))
    keys = [[column] for column in matching_columns(columns, names.LOG_TURN) + times if column not in clocks]
    keys += [[*dates, clock] for clock in clocks if dates] + [[column] for column in clocks + dates]
    return [SortKey(each, records) for each in keys]


class SortKey:
    """Columns of numbers, dates or times. A date such as 14/03/2024 shows that the day comes first in all of them."""

    def __init__(self, columns: list[str], records: list[Record]) -> None:
        self._columns = columns
        dates = [found for r in records for column in columns if (found := _DAY_AND_MONTH.search(str(r.get(column))))]
        fitting = [day_first for day_first in (False, True) if all(int(date[1 + day_first]) <= 12 for date in dates)]
        self._day_first = fitting if dates else [False]

    def __str__(self) -> str:
        return " and ".join(self._columns)

    def sorted(self, records: list[Record], role: str) -> list[Record] | None:
        """None if a value cannot be read. `role` names the column that says who speaks."""
        try:
            readings = [
                [tuple(_seconds(record.get(column), day_first) for column in self._columns) for record in records]
                for day_first in self._day_first
            ]
        except (ValueError, OverflowError):
            return None
        first = str(records[0][self._columns[0]])
        undated = ":" in first and bool(_TIME_OF_DAY.fullmatch(first))
        orders = [_order(keys, [role_of(str(record.get(role))) for record in records], undated) for keys in readings]
        if orders[1:] and orders[0] != orders[1]:
            raise UserError(
                f"its order depends on whether {self._columns[0]} {first} has the day or the month first. "
                "Write dates like 2024-01-31"
            )
        return [records[index] for index in orders[0]] if orders else None


def _order(keys: list[tuple[float, ...]], roles: list[str | None], undated: bool) -> list[int]:
    """Messages with equal keys keep or reverse the file's order, whichever has more user turns answered.

    `undated` times may belong to several days, so over more than an hour they must also beat the file's own order.
    """

    def answered(order: list[int]) -> int:
        return sum((roles[first], roles[second]) == ("user", "assistant") for first, second in pairwise(order))

    as_filed = list(range(len(keys)))
    forwards, backwards = (sorted(indices, key=keys.__getitem__) for indices in (as_filed, as_filed[::-1]))
    if forwards == as_filed:
        return as_filed
    may_span_days = undated and max(keys)[0] - min(keys)[0] > _HOUR
    return max([as_filed] * may_span_days + [forwards, backwards], key=answered)


def _seconds(value: object, day_first: bool) -> float:
    """A number that sorts as the value does. A workbook's cell may show less of its time than it stores."""
    text = str(value)
    if isinstance(value, Cell) and isinstance(value.value, int | float) and value.number_format != GENERAL:
        with suppress(ValueError):
            return float(text)
        text = str(cell_of(value.value, "yyyy-mm-dd hh:mm:ss.000" if value.value >= 1 else "hh:mm:ss.000"))
    with suppress(ValueError):
        return float(text)
    with suppress(ValueError):
        return datetime.fromisoformat(text).timestamp()
    if not re.search(r"\d", text):
        raise ValueError(text)  # dateutil would take "Monday" for the next one
    from dateutil.parser import parse

    day_first = day_first and bool(_DAY_AND_MONTH.search(text))  # or 2024/03/04 would be in April
    return (parse(text.translate(_CHINESE), dayfirst=day_first, ignoretz=True) - datetime.min).total_seconds()
