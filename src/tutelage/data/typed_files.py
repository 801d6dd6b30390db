"""Excel and Parquet, whose cells have types. Their libraries are imported only when such a file comes."""

import io
import json
import math
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tutelage.data.names import listed
from tutelage.data.records import Record, Source, unix_lines
from tutelage.data.tables import SURE_HEADER, Grid, add_records, find_header, split_header
from tutelage.errors import UserError

if TYPE_CHECKING:
    from pyarrow.parquet import ParquetFile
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


def read_parquet(source: Source, data: bytes) -> None:
    source.format = "Parquet"
    for number, record in enumerate(parquet_records(source.name, io.BytesIO(data)), 1):
        source.add(f"row {number}", record)


def parquet_records(name: str, file: Path | io.BytesIO) -> Iterator[Record]:
    with _parquet(name, file) as table:
        classes = _classes(table.schema_arrow.metadata or {})
        for batch in table.iter_batches(1024):
            for record in batch.to_pylist(maps_as_pydicts="lossy"):
                yield {key: _named(v, classes[key]) if key in classes else _as_json(v) for key, v in record.items()}


def parquet_size(file: Path) -> tuple[int, int]:
    """Its rows, and their bytes when unpacked."""
    with _parquet(str(file), file) as table:
        groups = map(table.metadata.row_group, range(table.num_row_groups))
        return table.metadata.num_rows, sum(group.total_byte_size for group in groups)


@contextmanager
def _parquet(name: str, file: Path | io.BytesIO) -> Iterator["ParquetFile"]:
    import pyarrow
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(file, pre_buffer=False) as table:  # or it holds the whole file
            yield table
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        cause = str(error).partition("\n")[0]
        raise UserError(f"{name}: cannot be read as Parquet ({cause}). Export or download it again.") from None


def _classes(metadata: dict[bytes, bytes]) -> dict[str, list[str]]:
    """The names of each class-label column's classes, which Hugging Face's tools write into the schema."""
    try:
        features = dict(json.loads(metadata[b"huggingface"])["info"]["features"])
    except (KeyError, TypeError, ValueError):
        return {}
    classes = {}
    for column, feature in features.items():
        match feature:
            case {"names": list(names)} | {"feature": {"names": list(names)}} | [{"names": list(names)}]:
                classes[column] = list(map(str, names))
    return classes


def _named(value: Any, classes: list[str]) -> Any:
    """-1 marks a row with no label. Several labels make one text, since a list of texts would be a ranking."""
    if isinstance(value, list):
        return ", ".join(str(name) for item in value if (name := _named(item, classes)) is not None)
    if type(value) is int and value < len(classes):
        return classes[value] if value >= 0 else None
    return _as_json(value)


def _grid(sheet: "CalamineSheet") -> Grid:
    """A stray cell may lie a million rows down, so empty rows are never kept."""
    filled = ((index, row) for index, row in enumerate(sheet.iter_rows()) if row.count("") < len(row))
    margin = [""] * (sheet.start or (0, 0))[1]  # which `iter_rows` leaves out, though not the empty rows above
    rows = {index: margin + list(map(_as_typed, row)) for index, row in filled}
    for (top, column), (bottom, _) in sheet.merged_cell_ranges or []:  # one answer merged down beside its questions
        for row in filter(None, map(rows.get, range(top + 1, bottom + 1))):
            if top in rows and column < len(row) and any(row):
                row[column] = rows[top][column]
    return [(index + 1, row) for index, row in rows.items() if any(row)]


def _as_typed(value: object) -> str:
    """A cell as a person would have typed it: 42 rather than 42.0, a date without its midnight."""
    match value:
        case str():
            return unix_lines(value).strip()
        case bool():
            return str(value).upper()
        case float():
            return format(Decimal(f"{value:.15g}"), "f")  # Excel shows 15 digits, which hides binary rounding
        case datetime() if value.time() == time():
            return value.date().isoformat()
        case datetime() | time():
            return str(value).removesuffix(":00") if value.tzinfo is None else str(value)
        case timedelta():
            minutes, seconds = divmod(round(value.total_seconds()), 60)
            return f"{minutes // 60}:{minutes % 60:02}:{seconds:02}"
    return str(value)


def _as_json(value: Any) -> Any:
    """Arrow gives every struct of a column the same keys, so a null one belongs to some other row and is dropped."""
    if isinstance(value, dict):
        return {str(name): _as_json(item) for name, item in value.items() if item is not None}
    if isinstance(value, list):
        return [_as_json(item) for item in value]
    if isinstance(value, float) and math.isnan(value):
        return None
    return _as_typed(value) if isinstance(value, date | time | timedelta | Decimal) else value
