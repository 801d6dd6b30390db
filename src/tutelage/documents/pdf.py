"""A PDF's text, by PDFium. The format has only placed letters, so headings and paragraphs are told by size and gaps."""

import math
import re
import statistics
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from itertools import pairwise
from typing import Any, NamedTuple

from tutelage.console import Reporter, count
from tutelage.documents.passages import Block
from tutelage.documents.spans import UNSPACED, sentences
from tutelage.errors import UserError

HEADING_SIZE = 1.12  # times that of the body's type
PARAGRAPH_GAP = 1.2  # times the usual distance between lines
_PDFIUM = threading.Lock()  # the library is not thread-safe, even across documents
_JOINT = re.compile(f"(?<=[{UNSPACED}，。；：、])\n(?=[{UNSPACED}])")
_ITEM = re.compile(r"[•◦▪■●\uf0b7\uf0a7]|(-|\d{1,2}[.)]) ")  # Word's bullets are in the private use area
_ENDED = re.compile(r"""[.!?:。！？：]["”’)）」]*$""")


class _Line(NamedTuple):
    text: str
    size: float  # of its type, in points
    top: float  # its first baseline, upwards from the foot of the page
    bottom: float  # its last: PDFium joins the lines that a hyphen divides


def pdf_blocks(name: str, data: bytes, reporter: Reporter) -> list[Block]:
    pages, bookmarks, scanned = _read(name, data)
    if not any(pages := _without_running_lines(pages)):
        raise UserError(f"{name} is a scan: its pages hold no text. Run it through OCR first, as with OCRmyPDF.")
    if scanned:
        reporter.say(f"{name}: {count(len(scanned), 'page')} with a picture and no text, from page {scanned[0]}.")
    sizes = Counter[float]()
    for line in (line for page in pages for line in page):
        sizes[line.size] += len(line.text)
    [(body, _)] = sizes.most_common(1)
    levels = {size: level for level, size in enumerate(sorted(sizes, reverse=True), 1) if size > HEADING_SIZE * body}
    drops = [a.bottom - b.top for page in pages for a, b in pairwise(page) if a.size == b.size == body]
    leading = statistics.median_low([drop / body for drop in drops if drop > 0] or [1.2])

    blocks: list[Block] = []
    for number, lines in enumerate(pages, 1):
        own = [
            Block(text, levels.get(size) or (len(levels) + bookmarks[text] if text in bookmarks else 0), number)
            for text, size in _paragraphs(lines, leading, bookmarks)
        ]
        if blocks and own and not (blocks[-1].level or own[0].level or _ENDED.search(blocks[-1].text)):
            first, *rest = sentences(own[0].text)  # a sentence belongs to the page on which it starts
            if _ENDED.search(first.strip()):
                blocks[-1] = blocks[-1]._replace(text=_joined([blocks[-1].text, first]))
                own[0] = own[0]._replace(text="".join(rest))
        blocks += own
    return blocks


def _read(name: str, data: bytes) -> tuple[list[list[_Line]], dict[str, int], list[int]]:
    """Each page's lines, each bookmark's level, and the numbers of the pages that are only pictures."""
    import pypdfium2 as pdfium

    pages, scanned = [], []
    try:
        with _PDFIUM, closing(pdfium.PdfDocument(data)) as document:
            for number, page in enumerate(document, 1):
                with closing(page):
                    pages.append(lines := list(_lines(page.get_textpage())))
                    if not lines and any(page.get_objects([pdfium.raw.FPDF_PAGEOBJ_IMAGE])):
                        scanned.append(number)
            return pages, {mark.get_title().strip(): mark.level + 1 for mark in document.get_toc()}, scanned
    except pdfium.PdfiumError as error:
        if "password" in str(error).lower():
            raise UserError(f"{name} is a PDF with a password. Save a copy with none.") from None
        raise UserError(f"{name} is a damaged PDF. Copy, download or export it again.") from None


def _lines(page: Any) -> Iterator[_Line]:
    from ctypes import c_double

    from pypdfium2 import raw

    def placed(offset: int) -> tuple[float, float]:
        """A letter's size and baseline."""
        at, matrix = raw.FPDFText_GetCharIndexFromTextIndex(page, offset), raw.FS_MATRIX()
        raw.FPDFText_GetMatrix(page, at, matrix)
        raw.FPDFText_GetCharOrigin(page, at, c_double(), baseline := c_double())
        return max(1, round(raw.FPDFText_GetFontSize(page, at) * math.hypot(matrix.c, matrix.d), 1)), baseline.value

    for found in re.finditer(r"\S(?:[^\r\n]*\S)?", page.get_text_range()):
        (first, top), (last, bottom) = placed(found.start()), placed(found.end() - 1)
        middle, _ = placed((found.start() + found.end()) // 2)
        # The median overlooks a bullet or a footnote's mark. U+FFFE stands for a hyphen at a line's end.
        yield _Line(found[0].replace("\ufffe", ""), statistics.median_low([first, middle, last]), top, bottom)


def _without_running_lines(pages: list[list[_Line]]) -> list[list[_Line]]:
    """Drops headers, footers and page numbers: short outer lines that most pages have in the same place."""

    def outer(page: list[_Line]) -> dict[_Line, tuple[str, int]]:
        ends = [pick(page, key=lambda line: line.top) for pick in (min, max) if page]
        return {
            line: (re.sub(r"\d+", "0", line.text), round(line.top))
            for line in ends
            if len(line.text) < 100 and line.size <= largest
        }

    largest = HEADING_SIZE * statistics.median_low([line.size for page in pages for line in page] or [0])
    marks = list(map(outer, pages))
    seen = Counter(mark for own in marks for mark in own.values())
    running = {mark for mark, times in seen.items() if times >= max(3, len(pages) / 2)}
    kept = [[line for line in page if own.get(line) not in running] for page, own in zip(pages, marks, strict=True)]
    return kept if any(kept) else pages


def _paragraphs(lines: list[_Line], leading: float, bookmarks: dict[str, int]) -> Iterator[tuple[str, float]]:
    """Each one's text and size."""
    start = 0
    for at, (line, following) in enumerate(pairwise([*lines, _Line("", 0, 0, 0)]), 1):
        is_apart = line.bottom - following.top > PARAGRAPH_GAP * leading * line.size or _ITEM.match(following.text)
        if is_apart or following.size != line.size or line.text in bookmarks or following.text in bookmarks:
            yield _joined([each.text for each in lines[start:at]]), line.size
            start = at


def _joined(lines: list[str]) -> str:
    return _JOINT.sub("", "\n".join(lines)).replace("\n", " ").strip()
