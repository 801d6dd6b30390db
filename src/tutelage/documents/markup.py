"""HTML as blocks of text. Markdown and Word files are first converted to HTML."""

import io
import re
from collections.abc import Iterator
from typing import Any
from zipfile import ZipFile

from tutelage.data.limits import MAX_WORKBOOK_BYTES, check_size
from tutelage.documents.passages import Block
from tutelage.errors import UserError

_HEADINGS = {f"h{level}": level for level in range(1, 7)}
_BLOCK_TAGS = (
    "p div li dt dd pre blockquote section article header footer main aside figure figcaption caption ul ol dl table "
    "tr td th hr address details summary form"
)
_BLOCKS = {*_BLOCK_TAGS.split(), *_HEADINGS}
_NOT_BOLD = "[not(ancestor::strong or ancestor::b)]"
_UNSEEN = "//head | //script | //style | //template | //noscript | //svg | //nav | //*[@hidden]"
_FRONT_MATTER = re.compile(r"\A---\n\w[\w-]*:.*?\n---\n", re.DOTALL)
_WORD_STYLES = "p[style-name='Title'] => h1:fresh"


def markdown_blocks(text: str) -> list[Block]:
    from markdown_it import MarkdownIt

    parser = MarkdownIt("commonmark").enable("table")
    # Within a line, what looks like a tag is more often a placeholder, such as <your name>.
    parser.add_render_rule("html_inline", lambda _, tokens, at, *__: _unless_html(tokens[at].content))
    return html_blocks(parser.render(_FRONT_MATTER.sub("", text)))


def _unless_html(tag: str) -> str:
    from lxml.html.defs import tags

    name = re.match(r"</?([\w-]+)", tag)
    return tag.replace("<", "&lt;") if name and name[1].lower() not in tags else tag


def word_blocks(name: str, data: bytes) -> list[Block]:
    """Tracked changes are read as if they were accepted."""
    import mammoth

    try:
        parts = ZipFile(io.BytesIO(data)).filelist
        check_size(name, sum(part.file_size for part in parts if part.filename.endswith(".xml")), MAX_WORKBOOK_BYTES)
        converted = mammoth.convert_to_html(
            io.BytesIO(data), style_map=_WORD_STYLES, include_embedded_style_map=False, convert_image=lambda _: []
        )
    except UserError:
        raise
    except Exception as error:  # a damaged file can fail anywhere in zipfile or the XML parser
        raise UserError(f"{name} is a damaged Word file ({error}). Open it in Word and save it again.") from None
    return html_blocks(converted.value)


def html_blocks(text: str) -> list[Block]:
    from lxml import etree, html

    parser = html.HTMLParser(encoding="utf-8", remove_comments=True, remove_pis=True, huge_tree=True)
    if (root := etree.fromstring(text.encode(errors="replace"), parser)) is None:
        return []
    for element in root.xpath(_UNSEEN):
        if element is not root:
            element.drop_tree()
    for element in root.iter("br"):
        element.tail = f" {element.tail or ''}"
    for table in root.xpath("//table[not(.//table or .//h1 or .//h2 or .//h3)]"):  # any other lays out a page
        _name_cells(table)
    return list(_blocks(root))


def _name_cells(table: Any) -> None:
    """Make each row one line that can be read alone, such as "Grade: B; Days: 25"."""
    rows = table.xpath(".//tr")
    grid = [[" ".join(block.text for block in _blocks(cell)) for cell in row.xpath("td | th")] for row in rows]
    # Word marks no header unless it repeats on each page, so one is also told by its bold type.
    marked = rows and (not rows[0].xpath("td") or not rows[0].xpath("td//text()[normalize-space()]" + _NOT_BOLD))
    header = grid[0] if len(grid) > 1 and (marked or len(grid[0]) > 2) else []
    for row, cells in zip(rows, grid, strict=True):
        row.clear()
        if cells is header:
            row.text = "" if any(len(other) == len(header) for other in grid[1:]) else " | ".join(cells)
        elif len(cells) == len(header):
            row.text = "; ".join(f"{key}: {cell}" if key else cell for key, cell in zip(header, cells, strict=True))
        else:
            row.text = (": " if len(cells) == 2 else " | ").join(cells)


def _blocks(root: Any) -> Iterator[Block]:
    from lxml import etree

    pending, level = list[str](), 0
    for event, element in etree.iterwalk(root, ("start", "end")):
        if element.tag in _BLOCKS or element is root:
            if text := "".join(pending).strip():
                yield Block(text, level)
            pending = []
        if element.tag in _HEADINGS:
            level = _HEADINGS[element.tag] * (event == "start")
        pending.append((element.text if event == "start" else element.tail) or "")
