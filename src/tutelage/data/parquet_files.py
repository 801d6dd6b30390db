"""Reads Parquet. pyarrow is slow to import, so it is imported on first use."""

import io
import json
import math
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import date, time, timedelta
from decimal import Decimal
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tutelage.data.cells import cell_of
from tutelage.data.limits import check_size
from tutelage.data.records import Record, Source
from tutelage.errors import UserError

if TYPE_CHECKING:
    from pyarrow.parquet import ParquetFile


def read_parquet(source: Source, data: bytes) -> None:
    source.format = "Parquet"
    check_size(source.name, parquet_size(source.name, io.BytesIO(data))[1])
    for number, record in enumerate(parquet_records(source.name, io.BytesIO(data)), 1):
        source.add(f"row {number}", record)


def parquet_records(name: str, file: Path | io.BytesIO) -> Iterator[Record]:
    with _parquet(name, file) as table:
        classes = _classes(table.schema_arrow.metadata or {})
        for batch in table.iter_batches(1024):
            for record in batch.to_pylist(maps_as_pydicts="lossy"):
                yield {
                    key: _class_name(v, classes[key]) if key in classes else _as_json(v) for key, v in record.items()
                }


def parquet_size(name: str, file: Path | io.BytesIO) -> tuple[int, int]:
    """The number of rows, and their uncompressed size in bytes."""
    with _parquet(name, file) as table:
        groups = map(table.metadata.row_group, range(table.num_row_groups))
        return table.metadata.num_rows, sum(group.total_byte_size for group in groups)


@contextmanager
def _parquet(name: str, file: Path | io.BytesIO) -> Iterator["ParquetFile"]:
    import pyarrow
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(file, pre_buffer=False) as table:  # pre-buffering would hold the whole file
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


def _class_name(value: Any, classes: list[str]) -> Any:
    """-1 marks a row with no label. Several labels make one text, since a list of texts would be a ranking."""
    if isinstance(value, list):
        return ", ".join(str(name) for item in value if (name := _class_name(item, classes)) is not None)
    if type(value) is int and value < len(classes):
        return classes[value] if value >= 0 else None
    return _as_json(value)


def _as_json(value: Any) -> Any:
    """Arrow gives every struct of a column the same keys, so a null one belongs to some other row and is dropped."""
    if isinstance(value, dict):
        return {str(name): _as_json(item) for name, item in value.items() if item is not None}
    if isinstance(value, list):
        return [_as_json(item) for item in value]
    if isinstance(value, float) and math.isnan(value):
        return None
    return cell_of(value) if isinstance(value, date | time | timedelta | Decimal) else value
