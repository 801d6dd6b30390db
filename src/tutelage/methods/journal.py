"""Logs each answer as it arrives, so that an interrupted job resumes where it stopped."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Protocol

from tutelage.console import SILENT, Reporter
from tutelage.data.rows import Row
from tutelage.engine.clients import Answer, Seeds
from tutelage.formats.files import add_to_log, locked, read_log, write_log

FORMAT_VERSION = 1


class Answerer(Protocol):
    name: str

    def answer(self, rows: Sequence[Row], max_tokens: int, temperature: float, seeds: Seeds) -> Iterator[Answer]: ...


@contextmanager
def journal_for(out: Path) -> Iterator[Path]:
    """The path of a journal beside `out`, which stays locked. The journal is deleted only if all goes well."""
    with locked(out, out.with_name(f".{out.name}.lock"), keep=False):
        yield (journal := out.with_name(f".{out.name}.answers"))
        journal.unlink()


def answer_all(
    client: Answerer,
    rows: list[Row],
    path: Path,
    max_tokens: int,
    temperature: float,
    seed: int,
    identity: object = None,
    reporter: Reporter = SILENT,
    note: Callable[[], str] = str,
) -> list[Answer]:
    """`identity` is whatever else the answers depend on. A journal that another job wrote is discarded."""
    # Stored journals are matched by this repr. It must hold no set, whose order differs between processes.
    job = [client.name, identity, max_tokens, temperature, seed, [(row.prompt, row.tools) for row in rows]]
    head = {"format_version": FORMAT_VERSION, "job": hashlib.sha256(repr(job).encode()).hexdigest()}
    lines = read_log(path)
    answers = [Answer(*line) for line in lines[1:]] if lines[:1] == [head] else []
    if answers:
        reporter.say(f"Resuming after {len(answers):,} of {len(rows):,} answers.")
    write_log(path, [head, *answers])
    seeds = [seed * len(rows) + index for index in range(len(answers), len(rows))]
    with reporter.progress("Answering", len(rows), len(answers)) as show:
        for answer in client.answer(rows[len(answers) :], max_tokens, temperature, seeds):
            add_to_log(path, answer)
            answers.append(answer)
            show(len(answers), note())
    return answers
