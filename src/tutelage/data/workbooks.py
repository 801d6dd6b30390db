"""Excel and OpenDocument sheets. Their library is imported only when such a file comes."""

import io
from collections.abc import Collection
from typing import TYPE_CHECKING

from tutelage.data.names import listed
from tutelage.data.records import Source, as_typed
from tutelage.data.tables import SURE_HEADER, Grid, add_records, find_header, split_header
from tutelage.errors import UserError

if TYPE_CHECKING:
    from python_calamine import CalamineSheet


def read_workbook(source: Source, data: bytes, sheet: str | None, known: Collection[str]) -> None:
    from python_calamine import CalamineError, CalamineWorkbook, SheetVisibleEnum

    try:
        book = CalamineWorkbook.from_filelike(io.BytesIO(data))
        if sheet is None:
            titles = [each.name for each in book.sheets_metadata if each.visible == SheetVisibleEnum.Visible]
        else:
            titles = [title for title in book.sheet_names if title.strip().casefold() == sheet.strip().casefold()]
        merges = b"opendocument" not in data[:100]  # calamine refuses to look for merged cells in .ods
        sheets = (book.get_sheet_by_name(title, load_merged_cells=merges) for title in titles)
        grids = {each.name: grid for each in sheets if (grid := _grid(each))}
    except CalamineError as error:
        sparse = "limit exceeded" in str(error)
        cure = "Delete the cells far from the table" if sparse else "Save it as .xlsx with no password, or as CSV"
        raise UserError(f"{source.name}: cannot be read as a workbook ({error}). {cure}.") from None
    if not titles:
        raise UserError(f"{source.name}: no sheet is called {sheet!r}. The sheets are: {listed(book.sheet_names)}")
    if not grids:
        return
    likely = [title for title, grid in grids.items() if find_header(grid, known)[1] == SURE_HEADER] or list(grids)
    if len(likely) > 1:
        raise UserError(f"{source.name}: several sheets hold data ({listed(likely)}). Choose one with --sheet.")
    source.format = f"Excel, sheet {likely[0]}"
    others = [title for title in book.sheet_names if title != likely[0]]
    source.notes[f"other sheets not read ({listed(others)})"] = len(others)
    add_records(source, *split_header(source, grids[likely[0]], known))


def _grid(sheet: "CalamineSheet") -> Grid:
    """A stray cell may lie a million rows down, so empty rows are never kept."""
    filled = ((index, row) for index, row in enumerate(sheet.iter_rows()) if row.count("") < len(row))
    margin = [""] * (sheet.start or (0, 0))[1]  # which `iter_rows` leaves out, though not the empty rows above
    rows = {index: margin + list(map(as_typed, row)) for index, row in filled}
    for (top, column), (bottom, _) in sheet.merged_cell_ranges or []:  # one answer merged down beside its questions
        for row in filter(None, map(rows.get, range(top + 1, bottom + 1))):
            if top in rows and column < len(row) and any(row):
                row[column] = rows[top][column]
    return [(index + 1, row) for index, row in rows.items() if any(row)]
