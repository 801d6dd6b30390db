"""A grid of text cells, from a CSV file or a sheet, made into records under its header."""

import re
from collections.abc import Collection

from tutelage.data.names import key
from tutelage.data.records import Source

Grid = list[tuple[int, list[str]]]  # rows that are not empty: the line where each starts, and its stripped cells

HEADER_SEARCH = 30  # rows
SURE_HEADER = 2  # known names; a title or a cell of data may be one by chance
_LONGEST_NAME = 100
_RULE = re.compile(r"(:?[-=]{3,}:?)?")  # a cell of the line that Markdown and databases draw under a header


def find_header(grid: Grid, known: Collection[str]) -> tuple[int, int]:
    """Return the header's index in a grid that is not empty, and its count of known names up to `SURE_HEADER`."""

    def count(cells: list[str]) -> int:
        return min(sum(key(cell) in known for cell in set(cells) if len(cell) <= _LONGEST_NAME), SURE_HEADER)

    top = [cells for _, cells in grid[:HEADER_SEARCH]]
    index = max(range(len(top)), key=lambda i: (count(top[i]), count(top[i]) == 0 and sum(map(bool, top[i])) > 1))
    return index, count(top[index])


def split_header(source: Source, grid: Grid, known: Collection[str]) -> tuple[list[str], Grid]:
    """Return the header and the rows of data, counting what lies above the header or repeats it."""
    if not grid:
        return [], []
    index, _ = find_header(grid, known)
    header = grid[index][1]
    body = [row for row in grid[index + 1 :] if row[1] != header and not all(map(_RULE.fullmatch, row[1]))]
    source.notes["title rows skipped above the header"] += index
    source.notes["repeated headers and ruled lines skipped"] += len(grid) - index - 1 - len(body)
    return header, body


def add_records(source: Source, header: list[str], body: Grid) -> None:
    """A column with no name is called by its number and left out if empty; a name used twice is numbered."""
    columns: dict[str, int] = {}
    for index, name in enumerate(header):
        if name in columns:
            name = f"{name} ({index + 1})"
        if name or any(index < len(cells) and cells[index] for _, cells in body):
            columns[name or f"column {index + 1}"] = index
    for line, cells in body:
        padded = cells + [""] * (len(header) - len(cells))
        source.add(line, {name: padded[index] for name, index in columns.items()})
