"""Tells the user how their files were read, and which rows were left out."""

from collections import Counter

from tutelage.console import Reporter, count
from tutelage.data.columns import Layout
from tutelage.data.names import format_names
from tutelage.data.records import Source
from tutelage.data.rows import Dataset, Unusable


def describe(source: Source, layouts: Counter[Layout]) -> list[str]:
    parts = [f"{source.format}, {count(layouts.total(), 'row')}"]
    if len(layouts) > 1:
        parts += [f"{layout} ({count(rows, 'row')})" for layout, rows in layouts.items()]
    elif not source.format.startswith("plain text"):
        parts += map(str, layouts)
    used = {name for layout in layouts for column in layout.columns for name in (column, column.partition(".")[0])}
    if unused := [column for column in source.columns() if column not in used]:
        parts.append(f"unused columns: {format_names(unused)}")
    notes = [f"{note}: {times:,}" for note, times in source.notes.items() if times]
    return [f"{source.name}: {line}" for line in ["; ".join(parts), *notes]]


def list_unusable(unusable: list[Unusable], most: int | None = None) -> list[str]:
    if not unusable:
        return []
    lines = [f"Left out: {count(len(unusable), 'row')}.", *(f"  {row.place}: {row.reason}" for row in unusable[:most])]
    return lines + ["  `tutelage inspect` lists them all."] * (len(lines) <= len(unusable))


def announce(dataset: Dataset, reporter: Reporter) -> Dataset:
    """Say how the files were understood."""
    for line in dataset.understood + list_unusable(dataset.unusable, most=3):
        reporter.say(line)
    return dataset
