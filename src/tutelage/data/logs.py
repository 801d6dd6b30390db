"""A log of one message a row, gathered into conversations."""

from collections import Counter, defaultdict

from tutelage.data import names
from tutelage.data.log_order import SortKey, find_sort_keys
from tutelage.data.names import format_names, matching_columns, normalize_name
from tutelage.data.records import Record, Source, is_blank
from tutelage.data.rows import Unusable
from tutelage.errors import UserError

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
    sort_keys = find_sort_keys(columns, [record for _, record in source.records])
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


def _in_order(records: list[Record], sort_keys: list[SortKey], role: str, notes: Counter[str]) -> list[Record]:
    """Sort by the first key that can be read in every message."""
    for sort_key in sort_keys:
        if ordered := sort_key.sorted(records, role):
            notes[f"conversations put in order by {sort_key}"] += ordered != records
            return ordered
    if sort_keys:
        notes[f"conversations left in the file's order, since {sort_keys[0]} is not a number or a time"] += 1
    return records
