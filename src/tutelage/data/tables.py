"""A grid of text cells, from a CSV file or a sheet, made into records under its header."""

import re
from collections.abc import Collection, Sequence
from itertools import zip_longest

from tutelage.data.names import normalize_name
from tutelage.data.records import Source

Grid = list[tuple[int, list[str]]]  # rows that are not empty: the line where each starts, and its stripped cells

HEADER_SEARCH = 30  # rows in which the header is looked for
SURE_HEADER = 2  # known names that mark a header; a title or a data row may have one by chance
_MAX_NAME_LENGTH, _MAX_NAME_WORDS = 100, 4  # characters, words
_RULED_LINE = re.compile(r"(:?[-=]{3,}:?)?")  # a cell of the line that Markdown and databases draw under a header


def find_header(grid: Grid, known: Collection[str]) -> tuple[int, int]:
    """Return the header's index in a grid that is not empty, and its count of known names up to `SURE_HEADER`.

    It is the first row with the most known names, unless those are values in a table that starts further up.
    """

    def names(cells: list[str]) -> set[str]:
        return {cell for cell in cells if len(cell) <= _MAX_NAME_LENGTH and normalize_name(cell) in known}

    top = [cells for _, cells in grid[:HEADER_SEARCH]]
    counts = [min(len(names(cells)), SURE_HEADER) for cells in top]
    best = max(range(len(top)), key=lambda i: (counts[i], counts[i] == 0 and sum(map(bool, top[i])) > 1))
    row, row_names = top[best], names(top[best])
    # A value such as "question" recurs in its column, whereas a header recurs only as a whole.
    recurs = any(a == b in row_names for other in top if other != row for a, b in zip(row, other, strict=False))
    is_data = recurs or not all(map(_is_name, row))
    for index, cells in enumerate(top[:best]):
        spans_row = all(above or not below for below, above in zip_longest(row[1:], cells[1:], fillvalue=""))
        could_be_header = spans_row and sum(map(bool, cells)) > 1 and not any(cell[:1].isdigit() for cell in cells)
        if could_be_header and (is_data or (counts[index] and len(row_names) < sum(map(bool, row)))):
            return index, counts[index]
    return best, counts[best]


def _is_name(cell: str) -> bool:
    """Whether a cell could name a column: it is no number and no sentence."""
    words = normalize_name(cell).split("_")
    return len(words) <= _MAX_NAME_WORDS and not words[0].isdigit() and not cell.endswith(tuple(".!?。！？"))


def split_header(source: Source, grid: Grid, known: Collection[str]) -> tuple[list[str], Grid]:
    """Return the header and the rows of data, counting what lies above the header or repeats it."""
    if not grid:
        return [], []
    index, _ = find_header(grid, known)
    header = grid[index][1]
    body = [row for row in grid[index + 1 :] if row[1] != header and not all(map(_RULED_LINE.fullmatch, row[1]))]
    source.notes["title rows skipped above the header"] += index
    source.notes["repeated headers and ruled lines skipped"] += len(grid) - index - 1 - len(body)
    return header, body


def add_records(source: Source, header: list[str], body: Grid, positions: Sequence[int] = ()) -> None:
    """A column with no name is called by its number and left out if empty; a name used twice is numbered.

    `positions` are the columns' places in the file, if the grid leaves some out.
    """
    columns: dict[str, int] = {}
    for index, name in enumerate(header):
        name, number = str(name), 1 + (positions[index] if positions else index)  # a plain str, and no Cell
        if name in columns:
            name = f"{name} ({number})"
        if name or any(index < len(cells) and cells[index] for _, cells in body):
            columns[name or f"column {number}"] = index
    for line, cells in body:
        padded = cells + [""] * (len(header) - len(cells))
        source.add(line, {name: padded[index] for name, index in columns.items()})
