"""The manual's pages, as their Markdown parses."""

import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from urllib.parse import unquote

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[1]


@dataclass(frozen=True)
class Page:
    path: Path

    def __str__(self):
        return self.path.name

    @cached_property
    def tokens(self):
        return MarkdownIt("commonmark").enable("table").parse(self.path.read_text("utf-8"))

    @cached_property
    def inline(self):
        return [child for token in self.tokens for child in token.children or []]

    @property
    def blocks(self):
        """The language and the text of each block of code."""
        return [(token.info, token.content) for token in self.tokens if token.type == "fence"]

    @property
    def spans(self):
        return [token.content for token in self.inline if token.type == "code_inline"]

    @property
    def links(self):
        """Where each link or image leads, and the code that is its label, if it has such a label."""
        return [
            (unquote(token.attrGet("href") or token.attrGet("src")), label.content * (label.type == "code_inline"))
            for token, label in zip(self.inline, self.inline[1:] + self.inline[:1], strict=True)
            if token.type in ("link_open", "image")
        ]

    @property
    def anchors(self):
        """As GitHub makes them of headings."""
        titles = [self.tokens[at + 1].content for at, token in enumerate(self.tokens) if token.type == "heading_open"]
        return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


README, CHINESE = Page(ROOT / "README.md"), Page(ROOT / "README.zh.md")
DOCS = [Page(path) for path in sorted(ROOT.glob("docs/*.md"))]
PAGES = [README, CHINESE, *DOCS]
