"""Finds stop strings and other markers in streamed text."""

from collections.abc import Iterable


class Holdback:
    """Releases text up to the first marker, holding back any suffix that could be the start of one."""

    def __init__(self, marks: Iterable[str]) -> None:
        self._marks = [mark for mark in marks if mark]
        self.found: str | None = None
        self.held = ""  # once a mark is found, what follows it

    def push(self, new: str, *, final: bool = False) -> str:
        text = self.held + new
        if matches := [(at + len(mark), at, mark) for mark in self._marks if (at := text.find(mark)) >= 0]:
            end, start, self.found = min(matches)  # the one that ends first, however the text was cut into tokens
            self.held = text[end:]
            return text[:start]
        undecided = (at for at in range(len(text)) if any(mark.startswith(text[at:]) for mark in self._marks))
        settled = len(text) if final else next(undecided, len(text))
        self.held = text[settled:]
        return text[:settled]
