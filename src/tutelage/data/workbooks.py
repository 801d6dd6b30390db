"""A workbook's one sheet of data, read as a table."""

import io
import warnings
from bisect import bisect_right
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from zipfile import ZipFile

from tutelage.data.limits import MAX_CELLS, MAX_WORKBOOK_BYTES, check_size, too_many_cells
from tutelage.data.names import format_names
from tutelage.data.ods_sheets import ods_tabs
from tutelage.data.records import Source
from tutelage.data.sheets import Sheet, Tab, xls_tabs, xlsx_tabs
from tutelage.data.tables import SURE_HEADER, Grid, add_records, find_header, split_header
from tutelage.errors import UserError


def read_workbook(source: Source, data: bytes, title: str | None, known: Collection[str]) -> None:
    with _explained(source.name):
        tabs = list(tabs_of(data))
        if not tabs:
            raise ValueError("it has no worksheet, or is Strict Open XML")
        wanted = [tab for tab in tabs if (tab.visible if title is None else _folded(tab.title) == _folded(title))]
        if not wanted:
            raise UserError(
                f"no sheet is called {title!r}. The sheets are: {format_names([tab.title for tab in tabs])}"
            )
        sheets = {tab.title: tab.load() for tab in wanted}
        grids = {title: grid for title, sheet in sheets.items() if (grid := _grid(sheet))}
    if not grids:
        return
    likely = [title for title, grid in grids.items() if find_header(grid, known)[1] == SURE_HEADER] or list(grids)
    if len(likely) > 1:
        raise UserError(f"{source.name}: several sheets hold data ({format_names(likely)}). Choose one with --sheet.")
    [title] = likely
    source.format = f"Excel, sheet {title}"
    others = [tab.title for tab in tabs if tab.title != title]
    source.notes[f"other sheets not read ({format_names(others)})"] = len(others)
    header, body = split_header(source, grids[title], known)
    hidden = [str(line) for line, _ in body if line - 1 in sheets[title].hidden_rows]
    source.notes[f"hidden rows, read like the others (row {format_names(hidden)})"] = len(hidden)
    add_records(source, header, body, _columns(sheets[title]))


def _folded(title: str) -> str:
    return title.strip().casefold()


def tabs_of(data: bytes) -> Iterator[Tab]:
    if not data.startswith(b"PK"):
        return xls_tabs(data)
    archive = ZipFile(io.BytesIO(data))  # which unpacks no member beyond the size that it declares
    size = sum(member.file_size for member in archive.filelist if member.filename.endswith((".xml", ".rels")))
    check_size("the workbook", size, MAX_WORKBOOK_BYTES)
    return ods_tabs(data) if "content.xml" in archive.namelist() else xlsx_tabs(data)


@contextmanager
def _explained(name: str) -> Iterator[None]:
    try:
        with warnings.catch_warnings(action="ignore"):  # openpyxl warns of each feature that it could not save again
            yield
    except UserError as error:
        raise UserError(f"{name}: {error}") from None
    except Exception as error:  # the parsers raise errors of every type for a damaged file
        cause = str(error).partition("\n")[0] or type(error).__name__
        raise UserError(
            f"{name}: cannot be read as a workbook ({cause}). Save it as .xlsx with no password, or as CSV."
        ) from None


def _columns(sheet: Sheet) -> list[int]:
    return sorted({column for cells in sheet.rows.values() for column in cells})


def _grid(sheet: Sheet) -> Grid:
    """Empty rows and columns are left out, so a stray cell costs nothing for its distance."""
    rows = sorted(row for row, cells in sheet.rows.items() if any(cells.values()))
    columns = _columns(sheet)
    if len(rows) * len(columns) > MAX_CELLS:
        raise too_many_cells()
    for column, top, bottom in sheet.merged:  # such as one answer beside several questions
        if (cell := sheet.rows.get(top, {}).get(column)) is not None:
            for row in rows[bisect_right(rows, top) : bisect_right(rows, bottom)]:
                sheet.rows[row][column] = cell
    return [(row + 1, [sheet.rows[row].get(column, "") for column in columns]) for row in rows]
