"""CSV and TSV. Every cell stays text, and a row whose cells may have shifted is never used."""

import csv
from collections import Counter
from collections.abc import Collection
from itertools import islice

from tutelage.data.cells import cell_of
from tutelage.data.records import Source, split_lines
from tutelage.data.tables import HEADER_SEARCH, SURE_HEADER, Grid, add_records, find_header, split_header
from tutelage.errors import UserError

_FORMATS = {",": "CSV", "\t": "TSV", ";": "CSV with semicolons", "|": "CSV with bars"}
_FIELD_SIZE_LIMIT = 2**31 - 1  # the csv module stops at 128 KiB unless told, and takes a 32-bit number on Windows


def read_csv(source: Source, text: str, known: Collection[str]) -> None:
    csv.field_size_limit(_FIELD_SIZE_LIMIT)
    lines = [f"{line}\n" for line in split_lines(text)]
    delimiter = max(_FORMATS, key=lambda delimiter: _delimiter_score(lines, delimiter, known))
    source.format = _FORMATS[delimiter]
    header, body = split_header(source, _parse(source, lines, delimiter), known)
    if not body:
        return

    # Some programs end every row with a delimiter, or leave out an empty last cell. So a row may be as wide as
    # the header, or as most other rows.
    usual = Counter(len(cells) for _, cells in body).most_common(1)[0][0]
    named = max(index for index, name in enumerate(header, 1) if name)
    regular = []
    for line, cells in body:
        if len(cells) in (len(header), usual) and not any(cells[named:]):
            regular.append((line, cells))
        elif len(cells) < len(header):
            source.refuse(line, f"the row has {len(cells)} of the header's {len(header)} cells")
        else:
            hint = f"put quotes around a cell that holds {delimiter!r}"
            source.refuse(line, f"the row has {len(cells)} cells but the header names {named}; {hint}")
    add_records(source, header, regular)


def starts_with_header(text: str, known: Collection[str]) -> bool:
    """Whether the first line is a header with known names, as in the tab-separated .txt that Excel saves."""
    first = text.lstrip().partition("\n")[0][:1000]
    return any(_delimiter_score([first], delimiter, known)[0] == SURE_HEADER for delimiter in _FORMATS)


def _delimiter_score(lines: list[str], delimiter: str, known: Collection[str]) -> tuple[int, int]:
    """How many known names the delimiter finds in the header, then how many rows it makes as wide as the header."""
    rows = islice(csv.reader(lines, delimiter=delimiter, skipinitialspace=True), 2 * HEADER_SEARCH)
    grid = [(0, cells) for cells in rows if any(cells)]
    if not grid:
        return 0, 0
    index, count = find_header(grid, known)
    width = len(grid[index][1])
    return count, sum(len(cells) == width > 1 for _, cells in grid)


def _parse(source: Source, lines: list[str], delimiter: str) -> Grid:
    grid: Grid = []
    start = 0
    while start < len(lines):
        offset = start
        rest = map(lines.__getitem__, range(offset, len(lines)))
        reader = csv.reader(rest, delimiter=delimiter, skipinitialspace=True, strict=True)
        try:
            for cells in reader:
                end = offset + reader.line_num
                if end - start > 1:  # reported, because two stray quotes also swallow the rows between them
                    source.notes["rows with a quoted cell that spans lines"] += 1
                _append(grid, start + 1, cells)
                start = end
        except csv.Error:
            if delimiter == "\t" and grid and lines[start].count("\t") == len(grid[-1][1]) - 1:
                source.notes["rows whose quotes were kept as text"] += 1  # many TSV writers never quote
                _append(grid, start + 1, lines[start].removesuffix("\n").split("\t"))
            elif any(line.strip() for line in lines[start + 1 : offset + reader.line_num]):
                raise UserError(
                    f"{source.place(start + 1)}: a quote opened in this row is not closed, so the rows after it "
                    'cannot be told apart. Close it, and write a quote inside a cell as "".'
                ) from None
            else:
                source.refuse(start + 1, 'a quote is unclosed or misplaced; write a quote inside a cell as ""')
            start += 1
    return grid


def _append(grid: Grid, line: int, cells: list[str]) -> None:
    cells = [cell if cell == cell.strip() else cell_of(cell) for cell in cells]  # a Cell reads as stripped
    if any(cells):
        grid.append((line, cells))
