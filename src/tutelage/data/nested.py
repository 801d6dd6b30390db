"""Values nested inside a record, by dotted names such as reward_model.ground_truth."""

from typing import Any

from tutelage.data.records import Record, is_blank

_REFERENCES = {"ground_truth", "groundtruth", "gold_answer", "reference_answer", "expected_answer", "gt_answer"}


def lookup(record: Record, name: str) -> Any:
    """The column of that name, or else the value at that path, or None. A number picks an item of a list."""
    if name in record:
        return record[name]
    value: Any = record
    for step in name.split("."):
        if isinstance(value, list) and step.isdecimal() and int(step) < len(value):
            value = value[int(step)]
        else:
            value = value.get(step) if isinstance(value, dict) else None
    return value


def reference_column(record: Record) -> str | None:
    """Where an RL data set such as verl's keeps the right answer: in a column, or one level inside one."""
    found = [name for name in record if name in _REFERENCES]
    found += [
        f"{c}.{name}" for c, inner in record.items() if isinstance(inner, dict) for name in inner if name in _REFERENCES
    ]
    found = [name for name in found if not is_blank(lookup(record, name))]
    return found[0] if len(found) == 1 else None


def as_reference(value: object) -> str | None:
    """A value that an answer can be compared with. An object or a list of several is not one."""
    if isinstance(value, list) and len(value) == 1:
        value = value[0]
    return None if value is None or isinstance(value, dict | list) else str(value)
