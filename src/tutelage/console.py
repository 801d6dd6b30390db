"""Reporters, which take a job's notes and progress, and text that is safe to show on a terminal."""

import json
import os
import re
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
LOG_SECONDS = 15  # between lines of progress, where there is no terminal to draw a bar on


def printable(text: str) -> str:
    """Text from a file or a model, with the characters that would command a terminal spelled out."""
    return _CONTROL.sub(lambda found: repr(found[0])[1:-1], text.replace("\r\n", "\n"))


def printable_json(value: object) -> str:
    """One line of JSON. Its own rules would leave some of those characters as they are."""
    return _CONTROL.sub(lambda found: f"\\u{ord(found[0]):04x}", json.dumps(value, ensure_ascii=False))


def is_heard() -> bool:
    """Of several ranks, only the first speaks."""
    return os.environ.get("RANK", "0") == "0" or "WORLD_SIZE" not in os.environ


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


class Reporter:
    """Where a job's notes and progress go. This one drops them. It is pickled for the ranks that a job starts."""

    def say(self, message: str) -> None:
        pass

    def once(self, message: str) -> None:
        """A note that several steps of one job may each arrive at."""
        self.say(message)

    @contextmanager
    def progress(self, title: str, total: int, done: int = 0) -> Iterator[Callable[[int, str], None]]:
        """Call what it yields with how much is done and a note."""
        yield lambda _done, _note: None


SILENT = Reporter()


class Terminal(Reporter):
    """Writes to standard error, so that standard output holds only results."""

    def __init__(self) -> None:
        self._said: set[str] = set()

    def say(self, message: str) -> None:
        if is_heard():
            print(printable(message), file=sys.stderr, flush=True)

    def once(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            self.say(message)

    @contextmanager
    def progress(self, title: str, total: int, done: int = 0) -> Iterator[Callable[[int, str], None]]:
        """A bar with the time left."""
        from rich import progress as bars
        from rich.console import Console

        console = Console(stderr=True, quiet=not is_heard())
        note_column = bars.TextColumn("{task.fields[note]}", markup=False)
        columns = (
            title,
            bars.BarColumn(20),
            bars.MofNCompleteColumn(),
            note_column,
            bars.TimeRemainingColumn(True, True),
        )
        began = logged = time.monotonic()
        with bars.Progress(*columns, console=console, refresh_per_second=2, disable=not console.is_terminal) as bar:
            task = bar.add_task(title, total=total, completed=done, note="")

            def update(now_done: int, note: str) -> None:
                nonlocal logged
                bar.update(task, completed=now_done, note=note)
                if not console.is_terminal and time.monotonic() - logged > LOG_SECONDS and now_done > done:
                    logged = time.monotonic()
                    left = (logged - began) / (now_done - done) * (total - now_done)
                    self.say("  ".join(filter(None, [f"{title} {now_done}/{total}", note, f"{left:.0f} s left"])))

            yield update
