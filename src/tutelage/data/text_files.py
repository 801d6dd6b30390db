"""Plain text, cut into rows at the most natural break that keeps each one short."""

import re

from tutelage.data.records import Source

ROW_LENGTH = 2000  # characters; about 500 tokens of English

# Each matches up to the last break of its kind: paragraph, line, sentence, word.
_BREAKS = [re.compile(f"(?s).*(?:{end})") for end in (r"\n[ \t]*\n", r"\n", r"[.!?] |[。！？]", r"\s")]


def read_text(source: Source, text: str) -> None:
    """Each row keeps the break that ends it, so joining the rows gives the text back, less its trailing space."""
    source.format = "plain text"
    text = text.rstrip()
    start, line = 0, 1
    while start < len(text):
        end = start + ROW_LENGTH
        if end < len(text):
            # A break near the start would leave a heading as a row by itself.
            breaks = (pattern.match(text, start + ROW_LENGTH // 10, end) for pattern in _BREAKS)
            end = next((found.end() for found in breaks if found), end)
        piece = text[start:end]
        if piece.strip():
            source.add(line, {"text": piece})
        start, line = end, line + piece.count("\n")
