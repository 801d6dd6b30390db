"""A log of one message a row, gathered into conversations and sorted, since exports often put the newest first."""

import re
from collections import Counter, defaultdict
from contextlib import suppress
from datetime import datetime
from itertools import pairwise

from tutelage.data import names
from tutelage.data.cells import GENERAL, Cell, cell_of
from tutelage.data.names import format_names, matching_columns, normalize_name
from tutelage.data.records import Record, Source, is_blank
from tutelage.data.rows import Unusable
from tutelage.errors import UserError
from tutelage.text.messages import role_of

_DAY_AND_MONTH = re.compile(r"(?<![\d/.:-])(\d\d?)[/.-](\d\d?)[/.-]\d\d")  # in either order
_TIME_OF_DAY = re.compile(
    r"\d\d?([:h]\d\d(:\d\d(\.\d+)?)?|\.\d\d|\d\d)? ?([ap]\.?m\.?)? ?[a-z]{0,4}([+-][\d:]+)?", re.I
)
_CHINESE = str.maketrans({"年": "/", "月": "/", "日": " "})
_HOUR = 3600  # seconds
_MESSAGE_FIELDS = ("weight", "tool_calls", "tool_call_id", "reasoning_content")


def gather_log(source: Source) -> None:
    """If the records are single messages, replace them with one record for each conversation id."""
    columns = source.columns()
    roles, contents = matching_columns(columns, names.LOG_ROLE), matching_columns(columns, names.LOG_CONTENT)
    if not roles or not contents or matching_columns(columns, names.RESPONSE):
        return
    ids, plain_roles = matching_columns(columns, names.LOG_ID), matching_columns(roles, {"role"})
    if not ids and (not plain_roles or matching_columns(columns, names.LABEL | names.MESSAGES)):
        return  # texts with an author, say
    ids, roles = ids or matching_columns(columns, {"id"}), plain_roles or roles
    if len(ids) != 1 or len(roles) > 1 or len(contents) > 1:
        raise UserError(
            f"{source.name}: this looks like a log of one message a row, which needs one column each for "
            f"conversation_id, role and content. The columns are: {format_names(columns)}. "
            "Rename them, or pass --columns."
        )

    conversations: dict[str, list[tuple[str, Record]]] = defaultdict(list)
    for place, record in source.records:
        if is_blank(record.get(ids[0])):
            source.unusable.append(Unusable(place, f"{ids[0]} is empty"))
        else:
            conversations[str(record[ids[0]])].append((place, record))
    source.notes[f"messages gathered into conversations by {ids[0]}"] = sum(map(len, conversations.values()))
    sort_keys = _sort_keys(columns, [record for _, record in source.records])
    fields = {"role": roles[0], "content": contents[0]} | {
        normalize_name(c): c for c in matching_columns(columns, _MESSAGE_FIELDS)
    }
    source.records = []
    for conversation, entries in conversations.items():
        place, records = entries[0][0], [record for _, record in entries]
        try:
            records = _in_order(records, sort_keys, roles[0], source.notes)
        except UserError as error:
            source.unusable.append(Unusable(place, str(error)))
            continue
        messages = [
            {"content": ""} | {name: record[c] for name, c in fields.items() if not is_blank(record.get(c))}
            for record in records
        ]
        source.records.append((place, {"id": conversation, "messages": messages}))


def _in_order(records: list[Record], sort_keys: list["SortKey"], role: str, notes: Counter[str]) -> list[Record]:
    """Sort by the first key that can be read in every message."""
    for sort_key in sort_keys:
        if ordered := sort_key.sorted(records, role):
            notes[f"conversations put in order by {sort_key}"] += ordered != records
            return ordered
    if sort_keys:
        notes[f"conversations left in the file's order, since {sort_keys[0]} is not a number or a time"] += 1
    return records


def _sort_keys(columns: list[str], records: list[Record]) -> list["SortKey"]:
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
