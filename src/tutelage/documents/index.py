"""Retrieval: BM25 over passages, by SQLite's FTS5. The index is in memory, and follows the files as they change."""

import re
import sqlite3
import threading
import time
import unicodedata
from collections.abc import Sequence
from itertools import count as numbers
from pathlib import Path

from tutelage.console import Reporter, count
from tutelage.documents.files import Document, find_documents, nothing_found, read_document
from tutelage.documents.passages import Passage
from tutelage.documents.spans import STOP_WORDS, UNSPACED
from tutelage.errors import UserError

RETRIEVED = 3  # passages for each question
MAX_TERMS = 64
MAX_MATCHES = 6000  # passages that one search scores. Its commonest terms are left out to keep within this.
IDLE_FACTOR = 50  # the files are looked at again after this many times as long as looking took

_RUN = re.compile(f"[{UNSPACED}]+")
type _Stamp = tuple[int, ...]


class Index:
    """Any number of threads may search at once."""

    def __init__(self, paths: Sequence[str | Path], reporter: Reporter, encoding: str | None = None) -> None:
        """A file that cannot be read is an error if it is named in `paths`, and is reported if it lies in a folder."""
        self._paths, self._reporter, self._encoding = paths, reporter, encoding
        self._database, self._lock = sqlite3.connect(":memory:", check_same_thread=False), threading.Lock()
        tokenizer = "porter unicode61 remove_diacritics 2 categories 'L* N* M*'"
        self._database.execute(f'CREATE VIRTUAL TABLE passages USING fts5(terms, tokenize="{tokenizer}")')
        self._passages: dict[int, Passage] = {}
        self._files: dict[Document, tuple[_Stamp, list[int]]] = {}
        self._ids, self._next_look = numbers(), 0.0
        self._refresh(strict=True)
        if not self._passages:
            raise nothing_found(paths)
        read = sum(bool(ids) for _, ids in self._files.values())
        reporter.say(f"Read {count(read, 'document')}, in {count(len(self._passages), 'passage')}.")

    @property
    def passages(self) -> list[Passage]:
        with self._lock:
            return list(self._passages.values())

    def freeze(self) -> None:
        """Stop following the files, so that a long job sees one version of them."""
        self._next_look = float("inf")

    def search(self, question: str, most: int = RETRIEVED) -> list[Passage]:
        """The best first. A passage that shares no term with the question is never among them."""
        with self._lock:
            if time.monotonic() >= self._next_look:
                self._refresh(strict=False)
            if not (query := " OR ".join(self._rarest(search_terms(question)))):
                return []
            sql = "SELECT rowid FROM passages(?) ORDER BY bm25(passages), rowid LIMIT ?"
            return [self._passages[number] for (number,) in self._database.execute(sql, (query, most))]

    def _rarest(self, terms: list[str]) -> list[str]:
        """As FTS5 strings, so that no word is an operator. A term holds no quotation mark."""
        sql = "SELECT count(*) FROM (SELECT 1 FROM passages(?) LIMIT ?)"
        quoted = [f'"{term}"' for term in terms]
        matches = {term: self._database.execute(sql, (term, MAX_MATCHES)).fetchone()[0] for term in quoted}
        kept, total = list[str](), 0
        for term in sorted(filter(matches.get, matches), key=matches.__getitem__):
            if (total := total + matches[term]) > MAX_MATCHES and kept and len(self._passages) > MAX_MATCHES:
                break
            kept.append(term)
        return kept

    def _refresh(self, *, strict: bool) -> None:
        began = time.thread_time()
        stamps = {document: _stamp(document.path) for document in find_documents(self._paths)}
        pause = IDLE_FACTOR * (time.thread_time() - began) if len(stamps) > 20 else 0
        with self._database:
            for document in [own for own, (stamp, _) in self._files.items() if stamps.get(own) != stamp]:
                for number in self._files.pop(document)[1]:
                    self._database.execute("DELETE FROM passages WHERE rowid = ?", (number,))
                    del self._passages[number]
            for document, stamp in stamps.items():
                if document not in self._files:
                    self._files[document] = stamp, list(map(self._add, self._read(document, strict)))
        self._next_look = time.monotonic() + pause

    def _read(self, document: Document, strict: bool) -> list[Passage]:
        try:
            return read_document(document, self._reporter, self._encoding)
        except UserError as error:
            if strict and document.named:
                raise
            self._reporter.say(f"Left out: {error}")
            return []

    def _add(self, passage: Passage) -> int:
        self._passages[number := next(self._ids)] = passage
        terms = _segmented(f"{passage.heading}\n{passage.text}")
        self._database.execute("INSERT INTO passages (rowid, terms) VALUES (?, ?)", (number, terms))
        return number


def search_terms(question: str) -> list[str]:
    """Of a very long question, those at its end, which is where people ask.

    Documents seldom ask, so BM25 would take words such as "why" for rare and telling ones.
    """
    text = _segmented(question[-20 * MAX_TERMS :]).lower()
    terms = "".join(letter if unicodedata.category(letter)[0] in "LNM" else " " for letter in text).split()
    return [term for term in dict.fromkeys(terms) if term not in STOP_WORDS][-MAX_TERMS:]


def _segmented(text: str) -> str:
    """FTS5 would take a run of Chinese for one word. Each character, and each pair of them, becomes a term."""

    def terms(run: re.Match[str]) -> str:
        return "".join(
            f" {run[0][at]} {run[0][at : at + 2] if at + 1 < len(run[0]) else ''} " for at in range(len(run[0]))
        )

    return _RUN.sub(terms, unicodedata.normalize("NFKC", text))


def _stamp(path: Path) -> _Stamp:
    try:
        status = path.stat()
    except OSError:
        return ()
    return status.st_mtime_ns, status.st_ctime_ns, status.st_size, status.st_ino
