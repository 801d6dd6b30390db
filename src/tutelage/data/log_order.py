"""The order of a log's messages, by turn or by time, since exports often put the newest first."""

import re
from collections.abc import Iterable
from contextlib import suppress
from datetime import datetime
from itertools import pairwise

from tutelage.data.records import Record
from tutelage.errors import UserError
from tutelage.text.messages import role_of

_DAY_AND_MONTH = re.compile(r"(?<![\d/.:-])(\d\d?)[/.-](\d\d?)[/.-]\d\d")  # in either order
_CHINESE = str.maketrans({"年": "/", "月": "/", "日": " "})


class Clock:
    """Reads one column of numbers or times. A date such as 14/03/2024 shows which way round all the others are."""

    def __init__(self, column: str, records: Iterable[Record]) -> None:
        self.column = column
        dates = [found for record in records if (found := _DAY_AND_MONTH.search(str(record.get(column))))]
        ways = [day_first for day_first in (False, True) if all(int(date[1 + day_first]) <= 12 for date in dates)]
        self._ways = ways if dates else [False]

    def in_order(self, records: list[Record], role: str) -> list[Record] | None:
        """None if a time cannot be read. `role` names the column that says who speaks."""
        try:
            times = [[_moment(str(record.get(self.column)), way) for record in records] for way in self._ways]
        except (ValueError, OverflowError):
            return None
        orders = [_order(moments, [role_of(str(record.get(role))) for record in records]) for moments in times]
        if orders[1:] and orders[0] != orders[1]:
            raise UserError(
                f"its order depends on whether {self.column} {records[0][self.column]} has the day or the month "
                "first. Write dates like 2024-01-31"
            )
        return [records[index] for index in orders[0]] if orders else None


def _order(moments: list[float], roles: list[str | None]) -> list[int]:
    """Where the file runs backwards, messages of the same minute may too. They go the way that answers the user."""

    def answered(order: list[int]) -> int:
        return sum((roles[first], roles[second]) == ("user", "assistant") for first, second in pairwise(order))

    as_filed = list(range(len(moments)))
    forwards, backwards = (sorted(indices, key=moments.__getitem__) for indices in (as_filed, as_filed[::-1]))
    return as_filed if forwards == as_filed else max(forwards, backwards, key=answered)


def _moment(value: str, day_first: bool) -> float:
    with suppress(ValueError):
        return float(value)
    with suppress(ValueError):
        return datetime.fromisoformat(value).timestamp()
    from dateutil.parser import parse

    day_first = day_first and bool(_DAY_AND_MONTH.search(value))  # or 2024/03/04 would be in April
    return (parse(value.translate(_CHINESE), dayfirst=day_first, ignoretz=True) - datetime.min).total_seconds()
