"""A file's bytes, unpacked, decoded and handed to the reader of their format."""

import gzip
import io
import re
import zlib
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path, PurePath

from tutelage.data import limits
from tutelage.data.csv_files import read_csv, starts_with_header
from tutelage.data.file_types import OLE, ZIP, check_type
from tutelage.data.json_files import looks_like_json, read_json
from tutelage.data.parquet_files import read_parquet
from tutelage.data.records import Source, unix_lines
from tutelage.data.text_files import read_text
from tutelage.data.workbooks import read_workbook
from tutelage.errors import UserError

GZIP = b"\x1f\x8b"
_PARQUET = b"PAR1"
_MARKUP = re.compile(r"\s*<(!doctype html|html|table|\?xml)", re.IGNORECASE)  # which many sites export as ".xls"
_UNDECODED_LINE = re.compile("[\udc80-\udcff].*")  # "surrogateescape" turns a byte into one of these
_NON_ASCII_LINE = re.compile(rb"[\x80-\xff].*")
_SAMPLE_LINES = 20
# Hardly anyone saves in these, and one "€" or "½" in a Windows-1252 file is enough to suggest them.
_RARE_ENCODINGS = [
    *(f"cp{page}" for page in (737, 775, 852, 855, 856, 857, 860, 861, 862, 863, 864, 865, 869)),
    *(f"iso8859-{part}" for part in (3, 4, 10, 13, 14, 15, 16)),
]


def read_bytes(file: Path) -> bytes:
    if file.is_dir():
        raise UserError(f"{file} is a folder. Name the files in it, such as {file / '*.jsonl'}.")
    try:
        limits.check_size(file.name, file.stat().st_size)
        return file.read_bytes()
    except OSError as error:
        raise UserError(f"{file}: {error.strerror}. Check the path and that you may read the file.") from None


def read_source(name: str, data: bytes, known: Collection[str], sheet: str | None, encoding: str | None) -> Source:
    """The content decides the format where it can, as exports are often misnamed. `known` marks a table's header."""
    source = Source(name)
    try:
        data = _gunzip(name, data) if data.startswith(GZIP) else data
        if data.startswith(_PARQUET):
            read_parquet(source, data)
            return source
        check_type(name, data)
        if data.startswith((ZIP, OLE)):
            read_workbook(source, data, sheet, known)
        else:
            _read_encoded(source, data, known, encoding)
    except MemoryError:
        raise UserError(f"{name} does not fit in memory. Use a part of it.") from None
    return source


def _gunzip(name: str, data: bytes) -> bytes:
    try:
        limits.check_size(name, gzip.GzipFile(fileobj=io.BytesIO(data)).seek(limits.MAX_BYTES + 1))  # keeps no bytes
        return gzip.decompress(data)
    except (OSError, EOFError, zlib.error):
        raise UserError(f"{name}: the gzip file is damaged or cut off. Copy or download it again.") from None


def _read_encoded(source: Source, data: bytes, known: Collection[str], named: str | None) -> None:
    """Bytes that do not fit a detected encoding become lone surrogates, which make only their own rows unusable."""
    encoding = named or detect_encoding(source.name, data)
    with decoding(source.name, encoding, data):
        text = unix_lines(data.decode(encoding, "strict" if named else "surrogateescape").removeprefix("\ufeff"))
    if strays := [found.start() for found in _UNDECODED_LINE.finditer(text)]:
        first = 1 + text.count("\n", 0, strays[0])
        source.notes[f"lines that are not {encoding.lower()}, from line {first}"] = len(strays)

    suffix = suffix_of(source.name)
    if suffix in (".json", ".jsonl", ".ndjson") or looks_like_json(text):
        read_json(source, text, known)
    elif suffix not in (".txt", ".md", ".raw") and _MARKUP.match(text):
        raise UserError(f"{source.name} is a web page or XML, which cannot be read as data. Save it as .xlsx or .csv.")
    elif suffix in (".csv", ".tsv") or (suffix != ".md" and starts_with_header(text, known)):
        read_csv(source, text, known)
    elif suffix in (".txt", ".md", ".raw") or not text.strip():
        read_text(source, text)
    else:
        raise UserError(
            f"{source.name}: not a format that can be read. Use .jsonl, .json, .csv, .tsv, .xlsx, .parquet or .txt."
        )
    source.format += f", {encoding.lower()}"


def suffix_of(name: str) -> str:
    return PurePath(name.lower().removesuffix(".gz")).suffix


def detect_encoding(name: str, data: bytes) -> str:
    """Only the first lines that are not ASCII are shown to chardet, which rules out UTF-8 for a single stray byte."""
    from chardet import EncodingEra, detect

    ends = [line.end() for line in islice(_NON_ASCII_LINE.finditer(data), 2 * _SAMPLE_LINES)] or [len(data)]
    found = detect(
        data,
        max_bytes=ends[(len(ends) - 1) // 2] + 1,
        encoding_era=EncodingEra.ALL & ~(EncodingEra.LEGACY_REGIONAL | EncodingEra.MAINFRAME),
        exclude_encodings=_RARE_ENCODINGS,
        prefer_superset=not data.isascii(),  # later lines may need Windows-1252 where these fit ISO-8859-1
    )
    if encoding := found["encoding"]:
        return encoding
    raise UserError(f"{name}: this does not look like text. If it is, name its encoding, as in --encoding utf-8.")


@contextmanager
def decoding(name: str, encoding: str, data: bytes | None = None) -> Iterator[None]:
    """Explain a failure to decode a file. Given all its `data`, the message includes the line."""
    try:
        yield
    except UnicodeError as error:
        line = 1 + data.count(b"\n", 0, getattr(error, "start", 0)) if data else None
        raise UserError(
            f"{name}{f':{line}' if line else ''}: the text is not {encoding}. Name its encoding with --encoding."
        ) from None
    except LookupError:
        raise UserError(f"{encoding!r} is not an encoding. Try --encoding utf-8, gbk or windows-1252.") from None
