"""A file's bytes, unpacked, decoded and handed to the reader of their format."""

import gzip
import zlib
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import PurePath

from tutelage.data.csv_files import read_csv, starts_with_header
from tutelage.data.json_files import looks_like_json, read_json
from tutelage.data.parquet_files import read_parquet
from tutelage.data.records import Source, unix_lines
from tutelage.data.text_files import read_text
from tutelage.data.workbooks import read_workbook
from tutelage.errors import UserError

_GZIP = b"\x1f\x8b"
_PARQUET = b"PAR1"
_WORKBOOKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")  # .xlsx and .ods are zip archives; .xls is an OLE file
# Hardly anyone saves in these, and one euro sign in a Western file is enough to suggest them.
_RARE_DOS = [f"cp{page}" for page in (737, 775, 852, 855, 856, 857, 860, 861, 862, 863, 864, 865, 869)]


def read_source(name: str, data: bytes, known: Collection[str], sheet: str | None, encoding: str | None) -> Source:
    """The content decides the format where it can, as exports are often misnamed. `known` marks a table's header."""
    source = Source(name)
    if data.startswith(_GZIP):
        try:
            data = gzip.decompress(data)
        except (OSError, EOFError, zlib.error):
            raise UserError(f"{name}: the gzip file is damaged or cut off. Copy or download it again.") from None
    if data.startswith(_PARQUET):
        read_parquet(source, data)
    elif data.startswith(_WORKBOOKS):
        read_workbook(source, data, sheet, known)
    else:
        with decoding(name, encoding := encoding or detect_encoding(name, data), data):
            text = unix_lines(data.decode(encoding).removeprefix("\ufeff"))
        _read_decoded(source, text, known)
        source.format += f", {encoding.lower()}"
    return source


def _read_decoded(source: Source, text: str, known: Collection[str]) -> None:
    suffix = suffix_of(source.name)
    if suffix in (".json", ".jsonl", ".ndjson") or looks_like_json(text):
        read_json(source, text, known)
    elif suffix in (".csv", ".tsv") or (suffix != ".md" and starts_with_header(text, known)):
        read_csv(source, text, known)
    elif suffix in (".txt", ".md", ".raw") or not text.strip():
        read_text(source, text)
    else:
        raise UserError(
            f"{source.name}: not a format that can be read. Use .jsonl, .json, .csv, .tsv, .xlsx, .parquet or .txt."
        )


def suffix_of(name: str) -> str:
    return PurePath(name.lower().removesuffix(".gz")).suffix


def detect_encoding(name: str, data: bytes) -> str:
    from chardet import EncodingEra, detect

    eras = EncodingEra.ALL & ~(EncodingEra.LEGACY_REGIONAL | EncodingEra.MAINFRAME)
    found = detect(data, encoding_era=eras, exclude_encodings=_RARE_DOS, max_bytes=len(data) + 1, prefer_superset=False)
    if encoding := found["encoding"]:
        return encoding
    raise UserError(f"{name}: this does not look like text. If it is, name its encoding, as in --encoding utf-8.")


@contextmanager
def decoding(name: str, encoding: str, data: bytes | None = None) -> Iterator[None]:
    """Explains a failure to decode a file. Given all its `data`, that includes the line."""
    try:
        yield
    except UnicodeError as error:
        line = 1 + data.count(b"\n", 0, getattr(error, "start", 0)) if data else None
        raise UserError(
            f"{name}{f':{line}' if line else ''}: the text is not {encoding}. Name its encoding with --encoding."
        ) from None
    except LookupError:
        raise UserError(f"{encoding!r} is not an encoding. Try --encoding utf-8, gbk or windows-1252.") from None
