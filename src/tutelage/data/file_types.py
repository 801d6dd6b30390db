"""What a file is that holds no rows, told by its content and whatever its name."""

import io
import mimetypes
import re
from contextlib import suppress
from zipfile import BadZipFile, ZipFile

from tutelage.errors import UserError

ZIP, OLE = b"PK\x03\x04", b"\xd0\xcf\x11\xe0"  # the containers of Office files since and before 2007
_AS_TEXT = "Save its text as .txt, or its rows as .csv or .jsonl."
_AS_DOCUMENT = "To answer questions from it, give it to `tutelage sft` with --teacher, or to --documents."
_UNPACK = "Unpack it first; only gzip is read as it is."
_WORD, _SLIDES = ("a Word document", _AS_TEXT), ("a PowerPoint presentation", _AS_TEXT)

# A container is known by a part inside it. None is a workbook that can be read.
_ZIP_PARTS = {
    "xl/workbook.bin": ("a binary Excel workbook (.xlsb)", "Save it as .xlsx."),
    "xl/": None,
    "word/": (_WORD[0], _AS_DOCUMENT),
    "ppt/": _SLIDES,
    "Index/Document.iwa": ("a Numbers, Pages or Keynote document", "Export it as .xlsx or .txt."),
    "META-INF/container.xml": ("an EPUB book", _AS_TEXT),
}
_OLE_STREAMS = {
    "WordDocument": _WORD,
    "PowerPoint Document": _SLIDES,
    "__substg1.0_": ("an Outlook message", _AS_TEXT),
    "EncryptedPackage": ("an Office file with a password", "Save it with none."),
}
_ARCHIVES = re.compile(r"zip|xz|zstd|7z|rar|tar|lz4")
_MEDIA = {"image": "an image", "audio": "a sound recording", "video": "a video"}


def check_type(name: str, data: bytes) -> None:
    """Raise a `UserError` that says what the file is, unless it may be text or a workbook."""
    if found := identify(data):
        raise UserError(f"{name} is {found[0]}, which cannot be read as data. {found[1]}")


def identify(data: bytes) -> tuple[str, str] | None:
    """What a file is and what to do with it, or None if it may be text or a workbook."""
    return _zipped(data) if data.startswith(ZIP) else _ole(data) if data.startswith(OLE) else _by_signature(data)


def _zipped(data: bytes) -> tuple[str, str] | None:
    with suppress(BadZipFile, NotImplementedError, ValueError):  # the workbook reader reports damage
        parts = ZipFile(io.BytesIO(data)).namelist()
        for prefix, found in _ZIP_PARTS.items():
            if any(part.startswith(prefix) for part in parts):
                return found
        if "content.xml" not in parts:
            return "a zip archive", _UNPACK
        if re.search(rb"opendocument\.(text|presentation|graphics)", data[:100]):
            return "an OpenDocument text, presentation or drawing", _AS_TEXT
    return None


def _ole(data: bytes) -> tuple[str, str] | None:
    """The names of an OLE file's streams are stored in UTF-16. A workbook may embed any of the others."""
    if "Workbook\0".encode("utf-16-le") in data:
        return None
    return next((found for stream, found in _OLE_STREAMS.items() if stream.encode("utf-16-le") in data), None)


def _by_signature(data: bytes) -> tuple[str, str] | None:
    from chardet import detect

    if data.startswith(rb"{\rtf"):
        return "a Rich Text document", _AS_TEXT
    found = detect(data, max_bytes=1024)
    mime = found["mime_type"] or ""
    if found["encoding"] or mime in ("", "application/octet-stream"):
        return None
    if mime == "application/pdf":
        return "a PDF", _AS_DOCUMENT
    family, _, subtype = mime.partition("/")
    label = (mimetypes.guess_extension(mime) or subtype).removeprefix("x-")
    if family in _MEDIA:
        return f"{_MEDIA[family]} ({label})", "Only text can be trained on."
    if _ARCHIVES.search(subtype):
        return f"an archive ({label})", _UNPACK
    return f"a binary file ({label})", "Export its rows as .csv or .jsonl."
