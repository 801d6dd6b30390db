"""Finds the documents that paths name, and reads each one by its format."""

import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from tutelage.console import Reporter
from tutelage.data.file_types import OLE, ZIP, identify
from tutelage.data.files import decoding, detect_encoding, read_bytes
from tutelage.data.records import unix_lines
from tutelage.documents.markup import html_blocks, markdown_blocks, word_blocks
from tutelage.documents.passages import Block, Passage, passages_of
from tutelage.documents.pdf import pdf_blocks
from tutelage.errors import UserError

_HTML, _MARKDOWN = (".html", ".htm", ".xhtml"), (".md", ".markdown")
SUFFIXES = ".pdf", ".docx", ".txt", *_HTML, *_MARKDOWN
_OTHER_DOCUMENTS = ".doc", ".rtf", ".odt", ".pptx", ".ppt", ".pages", ".epub"  # listed so that they are refused aloud
_FORMATS = "PDF, Word (.docx), HTML, Markdown or .txt"
_IS_HTML = re.compile(r"\s*<(!doctype html|html)", re.IGNORECASE)


class Document(NamedTuple):
    path: Path
    name: str  # what an answer calls it, which never shows where the given folder is
    named: bool  # whether the user named the file, and not a folder above it


def is_document(path: str | Path) -> bool:
    path = Path(path).expanduser()
    return path.is_dir() or path.suffix.lower() in (*SUFFIXES, *_OTHER_DOCUMENTS)


def find_documents(paths: Sequence[str | Path]) -> list[Document]:
    found: dict[Path, Document] = {}
    for given in (Path(path).expanduser().absolute() for path in paths):
        if not given.is_dir():
            found[given] = Document(given, given.name, True)
        for folder, inner, names in given.walk():
            # A run's private folder has a report that quotes its rows, which no answer may show.
            inner[:] = sorted(name for name in inner if not (name.startswith(".") or name.endswith(".private")))
            for name in sorted(names):
                if not name.startswith((".", "~$")) and name.lower().endswith((*SUFFIXES, *_OTHER_DOCUMENTS)):
                    path = folder / name  # "~$" starts the lock file of a document that is open in Word
                    found.setdefault(path, Document(path, path.relative_to(given).as_posix(), False))
    namesakes = Counter(document.name for document in found.values())
    return [
        own._replace(name=f"{own.path.parents[own.name.count('/')].name}/{own.name}")
        if namesakes[own.name] > 1
        else own
        for own in found.values()
    ]


def read_document(document: Document, reporter: Reporter, encoding: str | None = None) -> list[Passage]:
    name = document.name.encode(errors="replace").decode()  # a file's name need not be valid Unicode
    if not (passages := passages_of(name, _blocks(name, read_bytes(document.path), reporter, encoding))):
        raise UserError(f"{name} holds no text. If it is made of pictures, run it through OCR first.")
    return passages


def nothing_found(paths: Sequence[str | Path]) -> UserError:
    return UserError(f"There is no document to read in {', '.join(map(str, paths))}. Give {_FORMATS} files.")


def _blocks(name: str, data: bytes, reporter: Reporter, encoding: str | None) -> list[Block]:
    """The content decides the format where it can."""
    suffix = Path(name).suffix.lower()
    if data.lstrip().startswith(b"%PDF-") or (suffix == ".pdf" and b"%PDF-" in data[:1024]):
        return pdf_blocks(name, data, reporter)
    kind = identify(data) if data else None
    if data.startswith(ZIP) and (kind[0] == "a Word document" if kind else suffix == ".docx"):
        return word_blocks(name, data)
    if kind or data.startswith((ZIP, OLE)):
        what = "a spreadsheet" if not kind else "a Word file from before 2007" if "Word" in kind[0] else kind[0]
        raise UserError(f"{name} is {what}, which cannot be read as a document. Save it as {_FORMATS}.")
    if not data:
        return []
    with decoding(name, encoding := encoding or detect_encoding(name, data), data):
        text = unix_lines(data.decode(encoding).removeprefix("\ufeff"))
    if suffix in _HTML or _IS_HTML.match(text):
        return html_blocks(text)
    if suffix in _MARKDOWN:
        return markdown_blocks(text)
    if suffix != ".txt":
        raise UserError(f"{name} is not a document that can be read. Give {_FORMATS} files.")
    return [Block(paragraph) for paragraph in re.split(r"\n\s*\n", text)]
